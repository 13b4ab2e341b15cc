# python jobs/sft.py jobs/configs/sft_7b.yaml, on one or more GPUs of 24 GB.
# It fits by the memory plan, and has not been run.
stage: sft
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset: raytune_llm/examples/reviews.jsonl
val_size: 0.1
num_train_epochs: 2
