# python jobs/sft.py jobs/configs/full_8b.yaml, on eight GPUs of 80 GB.
# It fits by the memory plan, and has not been run.
stage: sft
model_name_or_path: Qwen/Qwen3-8B
finetuning_type: full
deepspeed: zero2
dataset: raytune_llm/examples/reviews.jsonl
cutoff_len: 8192
global_batch_size: 64
val_size: 0.1
num_train_epochs: 2
