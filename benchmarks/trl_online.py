"""TRL's side of benchmarks/online.py: STAGE MODEL DATA OUTPUT_DIR DTYPE REWARD_MODEL.

It runs as a script, in an environment that need not have raytune-llm.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl
from length_reward import length

LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


class StepLog(transformers.TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path, self.last = path, time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs or "objective/scores" in logs:
            started, self.last = self.last, time.perf_counter()
            step = {
                "seconds": self.last - started,
                "completions/mean_length": logs.get(
                    "completions/mean_length", 32
                ),  # PPO's is fixed
                "versions": f"TRL {trl.__version__}, transformers {transformers.__version__}",
            }
            with self.path.open("a") as file:
                file.write(json.dumps(step) + "\n")


def grpo(model: str, rows: datasets.Dataset, dtype: str, _: str, **common: Any) -> Any:
    settings = trl.GRPOConfig(
        model_init_kwargs={"dtype": dtype},
        per_device_train_batch_size=32,
        num_generations=8,
        max_completion_length=64,
        beta=0.04,
        loss_type="grpo",
        shuffle_dataset=False,
        **common,
    )
    return trl.GRPOTrainer(model, length, settings, rows, peft_config=peft.LoraConfig(**LORA))


def ppo(model: str, rows: datasets.Dataset, dtype: str, reward: str, **common: Any) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = (
        "<empty_output>"  # it takes every pad id for padding, and ends turns with that
    )
    prompts = tokenizer.apply_chat_template(list(rows["prompt"]), add_generation_prompt=True)[
        "input_ids"
    ]
    scorer = transformers.AutoModelForSequenceClassification
    settings = PPOConfig(
        per_device_train_batch_size=16,
        response_length=32,
        num_ppo_epochs=1,
        stop_token="eos",
        num_sample_generations=0,
        **common,
    )
    return PPOTrainer(
        args=settings,
        processing_class=tokenizer,
        model=transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype),
        ref_model=None,
        reward_model=scorer.from_pretrained(reward, dtype=dtype),
        value_model=scorer.from_pretrained(reward, dtype=dtype),
        train_dataset=datasets.Dataset.from_dict({"input_ids": prompts}),
        peft_config=peft.LoraConfig(**LORA),
    )


def main(stage: str, model: str, data: str, folder: str, dtype: str, reward: str) -> None:
    trainer = {"grpo": grpo, "ppo": ppo}[stage](
        model,
        datasets.Dataset.from_list(json.loads(Path(data).read_text())),
        dtype,
        reward,
        output_dir=folder,
        bf16=dtype == "bfloat16",
        use_cpu=True,
        temperature=0.9,
        learning_rate=1e-4,
        num_train_epochs=1,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer.add_callback(StepLog(Path(folder, "trainer_log.jsonl")))
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])
