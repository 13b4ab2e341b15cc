model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
default_system: You are a reviewer.
dataset: reviews.jsonl
val_size: 8
num_train_epochs: 2
learning_rate: 1e-3
