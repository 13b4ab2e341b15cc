# PPO towards positive answers, as a sentiment classifier judges them.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
dataset: prompts.jsonl
global_batch_size: 16
max_completion_length: 16
max_steps: 15
ppo_epochs: 2
learning_rate: 5e-4
lr_scheduler_type: constant
