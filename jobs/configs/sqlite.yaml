# python jobs/grpo.py jobs/configs/sqlite.yaml
# The data is made by a script, jobs/make_pets.py.
stage: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: jobs/configs/pets/train.jsonl
eval_dataset: jobs/configs/pets/eval.jsonl
environment_factory: jobs/configs/database.py:Database
reward_funcs: accuracy
max_turns: 2
output_dir: saves/sqlite
global_batch_size: 24
max_completion_length: 48
max_steps: 8
beta: 0
learning_rate: 5e-4
lr_scheduler_type: constant
num_generations_eval: 2
eval_on_start: true
eval_steps: 8
log_completions: true
deployments: {policy: {local: true}}
