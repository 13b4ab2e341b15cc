dataset: review_pairs.jsonl
global_batch_size: 16
max_completion_length: 20
max_steps: 10
ppo_epochs: 2
learning_rate: 2e-4
lr_scheduler_type: constant
missing_eos_penalty: 1
