# python jobs/rm.py jobs/configs/rm.yaml, after the sft example
stage: rm
model_name_or_path: saves/sft
dataset: raytune_llm/examples/review_pairs.jsonl
output_dir: saves/rm
val_size: 8
learning_rate: 5e-4
