"""Telling a multimodal model's towers apart: the vision tower, its projector, and the unused."""

import re
from dataclasses import dataclass
from typing import Any

from raytune_llm.config.model import VisionPart
from raytune_llm.models.parts import is_within, tower_paths
from raytune_llm.models.source import ModelSource

_AUDIO = re.compile("audio|speech|sound")
# Beside the one that `get_encoder` gives, a few families have a second, or their own name for it.
_ENCODER = re.compile(r"(vision|video|image)_(tower|model|encoder|tokenizer)$")
_PROJECTOR = re.compile("merger|connector|projector")


@dataclass(frozen=True)
class VisionParts:
    """The names of the modules and weights that an image goes through before the decoder."""

    tower: list[str]
    projector: list[str]  # it may lie inside the tower, as Qwen's merger does

    @classmethod
    def of(cls, model: Any) -> "VisionParts":
        paths = _vision_paths(model)
        encoder = model.get_encoder(modality="image") if paths else None
        modules = dict(model.named_modules())
        tower = [p for p in paths if modules.get(p) is encoder or _ENCODER.search(p)]
        weights = [name for name, _ in model.named_parameters()]
        beside = [p for p in paths if p not in tower and any(is_within(w, [p]) for w in weights)]
        inside = [
            f"{path}.{name}"
            for path in tower
            for name, _ in modules[path].named_children()
            if _PROJECTOR.search(name)
        ]
        return cls(tower, beside or inside)

    def part_of(self, name: str) -> VisionPart | None:
        """The part that holds a module or a weight. None is the language model."""
        if is_within(name, self.projector):
            return VisionPart.PROJECTOR
        return VisionPart.TOWER if is_within(name, self.tower) else None


def unused_towers(model: Any, source: ModelSource) -> list[str]:
    """Those of `tower_paths` that this run never reaches: all, or all but those for images."""
    used = _vision_paths(model) if source.uses_towers else []
    return [path for path in tower_paths(model) if path not in used]


def _vision_paths(model: Any) -> list[str]:
    return [path for path in tower_paths(model) if not _AUDIO.search(path.rpartition(".")[2])]
