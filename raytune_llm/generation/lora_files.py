"""The adapter that is being trained, as files for an engine that is not ours."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from raytune_llm.config.model import TuningSettings
from raytune_llm.generation.mixed_lora import factors_of, pack, read_factors, unpack
from raytune_llm.models.adapters import attach
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.lineage import ADAPTER_CONFIG
from raytune_llm.models.model import Weights
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tuners import tune

_WEIGHTS = "adapter_model.safetensors"


class TrainedLora:
    """With the adapters that it was started on top of, since the engine has only the base."""

    def __init__(self, source: ModelSource, tuning: TuningSettings) -> None:
        under, outline = source.adapters, load_meta_model(source, None)
        if source.continues_adapter(tuning):
            under, self._outline = under[:-1], attach(outline, under[-1])
        else:
            self._outline = tune(outline, source, tuning)
        self._under = [read_factors(source, adapter) for adapter in under]

    def pack(self, buckets: Iterable[Weights]) -> bytes:
        weights = {name: weight for bucket in buckets for name, weight in bucket.items()}
        return pack([*self._under, factors_of(self._outline, weights, "The trained adapter")])


def write_adapter(packed: bytes, folder: Path, base: str) -> int:
    """As PEFT would save it. Gives its rank."""
    factors = unpack(packed)
    rank = max(len(down) for down, _ in factors.values())
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({path.rpartition(".")[2] for path in factors}),
    }
    folder.mkdir(parents=True)
    (folder / _WEIGHTS).write_bytes(packed)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return rank


def remove_adapter(folder: Path) -> None:
    """What `write_adapter` wrote, and nothing that has joined it or been linked in its place."""
    if not (folder.is_symlink() or folder.parent.is_symlink()):
        with suppress(OSError):
            for name in (_WEIGHTS, ADAPTER_CONFIG):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
