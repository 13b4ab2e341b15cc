# python jobs/grpo.py jobs/configs/grpo_8b.yaml, on four GPUs of 80 GB.
# It fits by the memory plan, and has not been run.
stage: grpo
model_name_or_path: Qwen/Qwen3-8B
lora_rank: 32
dataset: jobs/configs/sums.jsonl  # rows with a `prompt` and a `solution`
reward_funcs: accuracy
cutoff_len: 1024
max_completion_length: 4096
num_generations: 8
global_batch_size: 256
learning_rate: 1e-5
lr_scheduler_type: constant
max_steps: 100
log_completions: true
