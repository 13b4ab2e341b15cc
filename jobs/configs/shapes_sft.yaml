# python jobs/sft.py jobs/configs/shapes_sft.yaml
# The data is drawn by a script, jobs/draw_shapes.py.
stage: sft
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
image_max_pixels: 262144  # one tile
dataset: jobs/configs/shapes/sft_train.jsonl
eval_dataset: jobs/configs/shapes/sft_eval.jsonl
output_dir: saves/shapes_sft
global_batch_size: 4
num_train_epochs: 10
learning_rate: 1e-3
logging_steps: 5
eval_on_start: true
eval_steps: 15
