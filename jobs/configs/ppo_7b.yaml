# python jobs/ppo.py jobs/configs/ppo_7b.yaml, on three or more GPUs of 24 GB, or one of 80 GB.
# It fits by the memory plan, and has not been run.
stage: ppo
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
reward_model: Skywork/Skywork-Reward-V2-Qwen3-8B
dataset: raytune_llm/examples/prompts.jsonl
global_batch_size: 32
max_completion_length: 256
max_steps: 50
deployments:
  reference: {local: true}  # with a LoRA, the workers' own base model is the reference
