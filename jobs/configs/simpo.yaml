# python jobs/simpo.py jobs/configs/simpo.yaml, after the sft example
stage: simpo
model_name_or_path: saves/sft
dataset: raytune_llm/examples/review_pairs.jsonl
output_dir: saves/simpo
val_size: 8
pref_beta: 2.0
simpo_gamma: 1.0
