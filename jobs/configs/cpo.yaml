# python jobs/cpo.py jobs/configs/cpo.yaml, after the sft example
stage: cpo
model_name_or_path: saves/sft
dataset: raytune_llm/examples/review_pairs.jsonl
output_dir: saves/cpo
val_size: 8
pref_beta: 0.1
cpo_alpha: 1.0
