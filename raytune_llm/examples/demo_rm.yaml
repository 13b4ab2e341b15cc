dataset: review_pairs.jsonl
val_size: 8
num_train_epochs: 3
learning_rate: 5e-4
