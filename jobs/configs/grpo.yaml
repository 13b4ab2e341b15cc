# python jobs/grpo.py jobs/configs/grpo.yaml
stage: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: jobs/configs/sums.jsonl
reward_funcs: jobs/configs/sums.py:last_number
output_dir: saves/grpo
global_batch_size: 32
num_generations: 8
max_completion_length: 16
max_steps: 12
learning_rate: 5e-4
lr_scheduler_type: constant
val_size: 32
num_generations_eval: 2
eval_on_start: true
eval_steps: 6
log_completions: true
