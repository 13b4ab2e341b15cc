# python jobs/gkd.py jobs/configs/gkd.yaml
stage: gkd
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model: HuggingFaceTB/SmolLM2-360M-Instruct
dataset: raytune_llm/examples/prompts.jsonl
output_dir: saves/gkd
lmbda: 1
max_completion_length: 24
max_steps: 16
learning_rate: 5e-4
val_size: 24
eval_on_start: true
eval_steps: 8
