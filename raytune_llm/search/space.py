"""The search space: the config keys that a sweep varies, and the values that each may take."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raytune_llm.config.option import options_of, refuse_unknown
from raytune_llm.config.parse import as_choice, as_list, as_mapping
from raytune_llm.config.syntax import shown
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError

_LISTS, _RANGES = ("grid", "choice"), ("uniform", "loguniform", "randint")
_KINDS = (*_LISTS, *_RANGES)
# Keys that cannot vary between trials.
_FIXED = {
    "output_dir",
    "overwrite_output_dir",
    "do_train",
    "num_workers",
    "sequence_parallel_size",
    "resources_per_worker",
    "deployments",
}


@dataclass(frozen=True)
class Dimension:
    """The values that one key may take."""

    kind: str  # one of _KINDS
    values: list[Any]  # the listed values, or a range's two ends

    @property
    def is_listed(self) -> bool:
        return self.kind in _LISTS

    @property
    def size(self) -> float:
        if self.kind == "randint":
            return self.values[1] - self.values[0]
        return len(self.values) if self.is_listed else math.inf


Space = dict[str, Dimension]
Point = dict[str, Any]  # a value for each key of the space


def read_space(given: Mapping[str, Any]) -> Space:
    return {key: _dimension(key, spec) for key, spec in _leaves(given)}


def check_keys(space: Space, stage: type[TrainConfig]) -> None:
    options, roots = options_of(stage), [key.partition(".")[0] for key in space]
    for key in roots:
        if key == "stage" or key in _FIXED or (key in options and not options[key].repr):
            raise UserError(f"`{key}` cannot vary in a sweep. Set it outside `sweep.space`.")
    refuse_unknown(roots, options, "sweep.space.")


def default_space(config: TrainConfig, makes_new_adapter: bool) -> Space:
    if not config.tuning.makes_adapter:
        return {"learning_rate": Dimension("loguniform", [1e-6, 1e-4])}
    bounds = [1e-5, 5e-4] if config.compares_log_probs else [3e-5, 2e-3]
    space = {"learning_rate": Dimension("loguniform", bounds)}
    if makes_new_adapter and config.tuning.finetuning_type == "lora":
        space["lora_rank"] = Dimension("choice", [4, 8, 16, 32, 64])
        space["lora_alpha"] = Dimension("choice", [8, 16, 32, 64])
        if config.uses_dropout:
            space["lora_dropout"] = Dimension("choice", [0.0, 0.05, 0.1])
        space["lora_target"] = Dimension("choice", ["all", "default"])
    return space


def _leaves(given: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each (dotted key, spec). The parser has nested a key such as `peft_config.init_r`."""
    for name, value in given.items():
        key = prefix + name
        is_mapping = isinstance(value, Mapping) or str(value).lstrip().startswith("{")
        if not (is_mapping and (spec := as_mapping(value, f"sweep.space.{key}"))):
            raise UserError(
                f"`sweep.space.{key}` cannot be {shown(value)}. Write it as {{grid: [a, b]}}, or "
                f"with one of {', '.join(_KINDS[1:])}."
            )
        if all(isinstance(inner, Mapping) for inner in spec.values()):
            yield from _leaves(spec, f"{key}.")
        else:
            yield key, spec


def _dimension(key: str, spec: Mapping[str, Any]) -> Dimension:
    name = f"sweep.space.{key}"
    refuse_unknown(spec, _KINDS, f"{name}.")
    if len(spec) > 1:
        raise UserError(f"`{name}` has {' and '.join(spec)}. Keep one of them.")
    ((kind, given),) = spec.items()
    values = as_choice(key, as_list(given.strip("[]") if isinstance(given, str) else given))
    if not (isinstance(values, list) and values):
        raise UserError(f"`{name}.{kind}` is empty, or no list.")
    if kind in _LISTS:
        return Dimension(kind, [v for at, v in enumerate(values) if v not in values[:at]])
    try:
        low, high = (int(str(end)) if kind == "randint" else float(end) for end in values)
    except (ValueError, TypeError):
        whole = "whole " * (kind == "randint")
        raise UserError(f"`{name}.{kind}` takes two {whole}numbers: its ends.") from None
    if not -math.inf < low < high < math.inf:
        raise UserError(f"`{name}.{kind}` is an empty range. Give its lower end first.")
    if kind == "loguniform" and low <= 0:
        raise UserError(f"`{name}.loguniform` must start above 0.")
    return Dimension(kind, [low, high])


def as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)
