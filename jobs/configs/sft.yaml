# python jobs/sft.py jobs/configs/sft.yaml
stage: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: raytune_llm/examples/reviews.jsonl
output_dir: saves/sft
val_size: 0.1
num_train_epochs: 2
learning_rate: 1e-3
