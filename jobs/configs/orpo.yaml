# python jobs/orpo.py jobs/configs/orpo.yaml, after the sft example
stage: orpo
model_name_or_path: saves/sft
dataset: raytune_llm/examples/review_pairs.jsonl
output_dir: saves/orpo
val_size: 8
pref_beta: 0.1
