# python jobs/dpo.py jobs/configs/dpo.yaml, after the sft example
stage: dpo
model_name_or_path: saves/sft
dataset: raytune_llm/examples/review_pairs.jsonl
output_dir: saves/dpo
val_size: 8
pref_beta: 0.1
pref_loss: sigmoid
