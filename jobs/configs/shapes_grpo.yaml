# python jobs/grpo.py jobs/configs/shapes_grpo.yaml
# The data is drawn by a script, jobs/draw_shapes.py. The base model gives a circle one corner.
stage: grpo
model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
image_max_pixels: 262144  # one tile
dataset: jobs/configs/shapes/grpo_train.jsonl
eval_dataset: jobs/configs/shapes/grpo_eval.jsonl
reward_funcs: accuracy
output_dir: saves/shapes_grpo
global_batch_size: 48
num_generations: 12
max_completion_length: 8
max_steps: 18
learning_rate: 5e-4
lr_scheduler_type: constant
num_generations_eval: 4
eval_on_start: true
eval_steps: 9
log_completions: true
