# python jobs/sft.py jobs/configs/qlora_8b.yaml, on one GPU of 24 GB, with the bitsandbytes extra.
# It fits by the memory plan, and has not been run.
stage: sft
model_name_or_path: Qwen/Qwen3-8B
quantization_bit: 4
lora_rank: 16
dataset: raytune_llm/examples/reviews.jsonl
cutoff_len: 4096
global_batch_size: 16
val_size: 0.1
num_train_epochs: 2
