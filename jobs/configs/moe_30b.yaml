# python jobs/sft.py jobs/configs/moe_30b.yaml, on four GPUs of 80 GB.
# It fits by the memory plan, and has not been run.
stage: sft
model_name_or_path: Qwen/Qwen3-30B-A3B-Instruct-2507
deepspeed: zero3  # the weights alone take 57 GiB
dataset: raytune_llm/examples/reviews.jsonl
cutoff_len: 4096
global_batch_size: 32
val_size: 0.1
num_train_epochs: 2
