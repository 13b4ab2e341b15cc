# python jobs/pt.py jobs/configs/pt.yaml
stage: pt
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset: raytune_llm/examples/reviews.jsonl
columns: {text: output}
output_dir: saves/pt
val_size: 0.1
cutoff_len: 128
global_batch_size: 2
learning_rate: 1e-3
