# python jobs/sweep.py jobs/configs/sweep.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: raytune_llm/examples/reviews.jsonl
val_size: 16
num_train_epochs: 1
sweep:
  num_samples: 8
  space:
    learning_rate: {loguniform: [1e-4, 1e-2]}
    lora_rank: {choice: [4, 8, 16]}
