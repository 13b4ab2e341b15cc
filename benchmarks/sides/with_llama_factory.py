"""The sft or dpo workload in LLaMA-Factory, in an environment of its own. Its argument is JSON."""

import json
import sys
from pathlib import Path
from typing import Any

from llamafactory.train.tuner import run_exp
from step_log import StepLog

TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
}


def register(stage: str, data: Path) -> Path:
    """Writes the rows in the shape that it reads, and gives their `dataset_dir`."""
    rows, folder = json.loads(data.read_text()), data.with_name("llama_factory")
    if stage == "sft":
        rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
    else:
        rows = [
            {"messages": row["prompt"], "chosen": row["chosen"][0], "rejected": row["rejected"][0]}
            for row in rows
        ]
    entry = {"file_name": "rows.json", "formatting": "sharegpt", "ranking": stage == "dpo"}
    entry |= {"columns": {name: name for name in rows[0]}, "tags": TAGS}
    folder.mkdir(exist_ok=True)
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(json.dumps({"rows": entry}))
    return folder


def main(stage: str, model: str, data: str, dtype: str, log: str, **keys: Any) -> None:
    settings = {
        "stage": stage,
        "do_train": True,
        "model_name_or_path": model,
        "template": "smollm2",
        "dataset": "rows",
        "dataset_dir": str(register(stage, Path(data))),
        "cutoff_len": 512,
        "finetuning_type": "lora",
        "lora_rank": 8,
        "lora_alpha": 16,
        "lora_target": "all",
        "bf16": dtype == "bfloat16",
        "use_cpu": True,
        "learning_rate": 1e-4,
        "num_train_epochs": 1,
        "disable_gradient_checkpointing": True,
        "disable_shuffling": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    run_exp(settings | keys, [StepLog(log)])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
