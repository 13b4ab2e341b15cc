"""TRL's side of benchmarks/offline.py: STAGE MODEL DATA OUTPUT_DIR DTYPE ROWS_PER_STEP."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

TRAINERS = {"sft": (trl.SFTConfig, trl.SFTTrainer), "dpo": (trl.DPOConfig, trl.DPOTrainer)}


class StepLog(transformers.TrainerCallback):
    """Writes what our own trainer_log.jsonl holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.started = self.seconds = self.tokens_before = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.started

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            tokens, self.tokens_before = logs["num_tokens"] - self.tokens_before, logs["num_tokens"]
            step = {
                "loss": logs["loss"],
                "tokens": tokens,
                "tokens_per_second": tokens / self.seconds,
            }
            with self.path.open("a") as file:
                file.write(json.dumps(step) + "\n")


def main(stage: str, model: str, data: str, folder: str, dtype: str, rows_per_step: str) -> None:
    config, trainer = TRAINERS[stage]
    settings = config(
        output_dir=folder,
        model_init_kwargs={"dtype": dtype},
        bf16=dtype == "bfloat16",
        use_cpu=True,
        per_device_train_batch_size=int(rows_per_step),
        max_length=512,
        learning_rate=1e-4,
        num_train_epochs=1,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer(
        model,
        args=settings,
        train_dataset=datasets.Dataset.from_list(json.loads(Path(data).read_text())),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[StepLog(Path(folder, "trainer_log.jsonl"))],
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
