"""Settings of the optimiser and of the learning-rate schedule."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.model import TuningSettings, VisionPart
from raytune_llm.config.option import (
    Unused,
    changed,
    option,
    require_count_or_share,
    require_package,
)
from raytune_llm.errors import UserError

ScheduleName = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]

# What `lr_scheduler_kwargs` may hold, as transformers names it.
SCHEDULE_KEYS: dict[ScheduleName, set[str]] = {
    "cosine": {"num_cycles"},
    "cosine_with_restarts": {"num_cycles"},
    "cosine_with_min_lr": {"num_cycles", "min_lr", "min_lr_rate"},
    "polynomial": {"lr_end", "power"},
    "inverse_sqrt": {"timescale"},
    "warmup_stable_decay": {"num_decay_steps", "min_lr_ratio"},
}


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    learning_rate: float | None = option(
        None, help="Peak learning rate (default: 1e-5 for full and freeze, else 1e-4).", ge=0
    )
    vit_lr: float | None = option(
        None, help="Peak learning rate of the vision tower (default: `learning_rate`).", ge=0
    )
    aligner_lr: float | None = option(
        None, help="Peak learning rate of the projector (default: `learning_rate`).", ge=0
    )
    lr_scheduler_type: ScheduleName = option("linear", help="Learning-rate schedule.")
    lr_scheduler_kwargs: dict[str, float] = option(
        {}, help="Arguments of the learning-rate schedule, such as {min_lr_rate: 0.1}."
    )
    warmup_steps: float = option(
        0.0, help="Steps of learning-rate warm-up, or below 1 a fraction of all steps.", ge=0
    )
    weight_decay: float = option(
        0.0, help="Decoupled weight decay. Biases and norm weights are exempt.", ge=0
    )
    max_grad_norm: float = option(
        1.0, help="Clip the gradient to this norm; 0 disables clipping.", ge=0
    )
    optim: Literal["adamw_torch", "adamw_8bit"] = option(
        "adamw_torch",
        help="Optimiser: AdamW with 32-bit or 8-bit state.",
        aliases={
            "adamw": "adamw_torch",
            "adamw_torch_fused": "adamw_torch",
            "adamw_bnb_8bit": "adamw_8bit",
        },
    )
    adam_beta1: float = option(0.9, help="Decay rate of AdamW's first moment.", ge=0, lt=1)
    adam_beta2: float = option(0.999, help="Decay rate of AdamW's second moment.", ge=0, lt=1)
    adam_epsilon: float = option(1e-8, help="Constant added to AdamW's denominator.", gt=0)
    loraplus_lr_ratio: float | None = option(
        None, help="LoRA+: learning rate of the B matrices, as a multiple of `learning_rate`.", gt=0
    )
    use_muon: bool = option(
        False, help="Update the layers' weight matrices with the Muon optimiser."
    )
    use_galore: bool = option(
        False, help="GaLore: keep AdamW's state for the layers' weight matrices at a low rank."
    )
    galore_rank: int = option(16, help="Rank of GaLore's gradient projection.", ge=1)
    galore_update_interval: int = option(
        200, help="Optimiser steps between updates of GaLore's projection.", ge=1
    )
    galore_scale: float = option(
        2.0, help="Factor that multiplies GaLore's projected update.", gt=0
    )


def check_optimizer(optimizer: OptimizerSettings, tuning: TuningSettings) -> Unused:
    require_count_or_share("warmup_steps", optimizer.warmup_steps)
    _check_schedule(optimizer)
    if optimizer.loraplus_lr_ratio and tuning.finetuning_type != "lora":
        raise UserError("`loraplus_lr_ratio` needs `finetuning_type: lora`.")
    if optimizer.optim == "adamw_8bit":
        require_package("bitsandbytes", "`optim: adamw_8bit`", "bitsandbytes")
    unused = _check_vision_rates(optimizer, tuning)
    if not optimizer.use_galore:
        return unused | dict.fromkeys(changed(optimizer, "galore_"), "`use_galore` is off")
    if tuning.makes_adapter:
        raise UserError("`use_galore` replaces an adapter. Set `finetuning_type: full`, or freeze.")
    if optimizer.use_muon:
        raise UserError("`use_galore` and `use_muon` exclude each other. Keep one of them.")
    require_package("galore_torch", "`use_galore`", "galore")
    return unused


def _check_vision_rates(optimizer: OptimizerSettings, tuning: TuningSettings) -> Unused:
    given = [part for part in VisionPart if getattr(optimizer, part.rate_key) is not None]
    if given and optimizer.learning_rate == 0:
        raise UserError(
            f"`{given[0].rate_key}` follows the schedule of `learning_rate`, which is 0. To keep "
            "the language model fixed, set `freeze_language_model`."
        )
    frozen = [part for part in given if part not in tuning.unfrozen_vision_parts]
    return {part.rate_key: f"`{part.value}` is true" for part in frozen}


def _check_schedule(optimizer: OptimizerSettings) -> None:
    name, given = optimizer.lr_scheduler_type, optimizer.lr_scheduler_kwargs
    known = SCHEDULE_KEYS.get(name, set())
    if unknown := given.keys() - known:
        raise UserError(
            f"The {name} schedule has no `{min(unknown)}`. `lr_scheduler_kwargs` may hold: "
            f"{', '.join(sorted(known)) or 'nothing'}."
        )
    if min(given.values(), default=0) < 0 or given.get("timescale") == 0:
        raise UserError("`lr_scheduler_kwargs` must be positive.")
    if name == "cosine_with_min_lr" and len(given.keys() & {"min_lr", "min_lr_rate"}) != 1:
        raise UserError(f"{name} needs one of min_lr and min_lr_rate in `lr_scheduler_kwargs`.")
    if name == "warmup_stable_decay" and "num_decay_steps" not in given:
        raise UserError(f"{name} needs num_decay_steps in `lr_scheduler_kwargs`.")
    if name == "polynomial" and 0 < (optimizer.learning_rate or 0) <= given.get("lr_end", 1e-7):
        raise UserError(f"{name} needs a `learning_rate` above lr_end.")
