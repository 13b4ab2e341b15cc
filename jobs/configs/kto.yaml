# python jobs/kto.py jobs/configs/kto.yaml, after the sft example
stage: kto
model_name_or_path: saves/sft
dataset: raytune_llm/examples/review_labels.jsonl
output_dir: saves/kto
val_size: 8
pref_beta: 0.1
