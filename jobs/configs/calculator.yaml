# python jobs/grpo.py jobs/configs/calculator.yaml
stage: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: jobs/configs/products.jsonl
multi_turn_scheduler: jobs/configs/calculator.py:reply
max_turns: 2
reward_funcs: [accuracy, "jobs/configs/calculator.py:called"]
reward_weights: [1, 0.2]
output_dir: saves/calculator
global_batch_size: 32
max_completion_length: 16
max_steps: 8
learning_rate: 5e-4
lr_scheduler_type: constant
log_completions: true
