import json
import logging
from types import SimpleNamespace

import pytest

from raytune_llm.config.load import load_eval_configs
from raytune_llm.evaluation.comparison import Comparison
from raytune_llm.models.hardware import Hardware

CPU = Hardware.detect("float32", gpu=False)


@pytest.fixture
def evaluate(tmp_path, model_folder, caplog):
    caplog.set_level(logging.INFO, "raytune_llm")

    def run(name="out", **keys):
        keys = {"model_name_or_path": model_folder, "torch_dtype": "float32"} | keys
        folder, records = tmp_path / name, []

        def here(work):
            records[:] = work.start(CPU)(json.loads(json.dumps(list(work.items()))))
            return records

        scores = Comparison.prepare(load_eval_configs(keys, {"save_dir": folder})).run(here)
        chosen = folder / "results.json"
        return SimpleNamespace(
            folder=folder,
            records=records,
            scores=list(scores.values()),
            choices=json.loads(chosen.read_text()) if chosen.exists() else None,
        )

    return run
