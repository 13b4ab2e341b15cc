# python jobs/ppo.py jobs/configs/ppo.yaml, after the sft and rm examples
stage: ppo
model_name_or_path: saves/sft
reward_model: saves/rm
dataset: raytune_llm/examples/review_pairs.jsonl
output_dir: saves/ppo
global_batch_size: 16
max_completion_length: 20
max_steps: 10
ppo_epochs: 2
learning_rate: 2e-4
