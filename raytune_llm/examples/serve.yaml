model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
