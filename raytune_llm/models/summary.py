"""What a tuner trains in a model and what it leaves out, as `check` shows it."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer

from raytune_llm.config.model import TuningSettings
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.parts import is_within
from raytune_llm.models.source import ModelSource
from raytune_llm.models.targets import Obstacle, kinds_of
from raytune_llm.models.towers import unused_towers
from raytune_llm.models.tuners import find_targets


@dataclass(frozen=True)
class TuningSummary:
    """The counts of modules are by kind, which is a module's name inside its layer."""

    trained: int
    total: int  # without the unused towers
    adapted: dict[str, int]
    whole: dict[str, int]  # trained in full
    left_out: dict[str, dict[str, int]]  # by reason

    def lines(self) -> Iterator[str]:
        share = 100 * self.trained / self.total
        yield f"Tuned: {self.trained:,} of {self.total:,} weights ({share:.3g}%)"
        parts = {"with an adapter": self.adapted, "in full": self.whole}
        parts |= {f"left out, as {reason}": kinds for reason, kinds in self.left_out.items()}
        for title, kinds in parts.items():
            if kinds:
                listed = ", ".join(f"{kind}({count})" for kind, count in kinds.items())
                lines = textwrap.fill(f"  {title}: {listed}", 90, subsequent_indent="    ")
                yield lines.replace("(", " (")  # only now, so that a count stays with its kind


def summarize(
    network: Network, source: ModelSource, tuning: TuningSettings, labels: int | None
) -> TuningSummary:
    """`network` is a tuned meta model."""
    model = unwrap(network)
    towers = unused_towers(model, source)
    weights = {name: w for name, w in model.named_parameters() if not is_within(name, towers)}
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BaseTunerLayer) and not is_within(name, towers)
    }
    adapted = [_target_of(name, layer) for name, layer in layers.items()]
    whole = {_owner(name) for name in trained if not is_within(name, list(layers))}

    left_out: dict[str, dict[str, int]] = {}
    chooses = not (source.continues_adapter(tuning) or source.recorded_targets)
    if tuning.makes_adapter and chooses and "target_modules" not in tuning.peft_config:
        maps = find_targets(load_meta_model(source, labels), source, tuning)
        maps = [each for each in maps if not is_within(each.name, list(whole))]
        for obstacle in dict.fromkeys(each.obstacle for each in maps if each.obstacle):
            left_out[obstacle.value] = kinds_of(m.name for m in maps if m.obstacle is obstacle)
    if towers:
        left_out.setdefault(Obstacle.UNREACHED.value, {}).update(kinds_of(towers))
    return TuningSummary(
        sum(weight.numel() for weight in trained.values()),
        sum(weight.numel() for weight in weights.values()),
        kinds_of(adapted),
        kinds_of(sorted(whole)),
        left_out,
    )


def _target_of(name: str, layer: BaseTunerLayer) -> str:
    if isinstance(layer, ParamWrapper):
        return f"{name.replace('.base_layer', '')}.{layer.parameter_name}"
    return name.replace(".token_adapter", "")


def _owner(weight: str) -> str:
    """The part of a layer that holds the weight, or outside the layers its own module."""
    if ".modules_to_save." in weight:
        return weight.partition(".modules_to_save.")[0]
    steps = weight.split(".")
    number = next((at for at, step in enumerate(steps) if step.isdigit()), None)
    return ".".join(steps[:-1] if number is None else steps[: number + 2])
