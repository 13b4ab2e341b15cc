# python jobs/sft.py jobs/configs/vision_8b.yaml, on one GPU of 48 GB.
# It fits by the memory plan, and has not been run.
stage: sft
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
image_max_pixels: 1048576  # 1,024 tokens
dataset: jobs/configs/shapes/sft_train.jsonl
eval_dataset: jobs/configs/shapes/sft_eval.jsonl
cutoff_len: 4096
global_batch_size: 16
num_train_epochs: 2
