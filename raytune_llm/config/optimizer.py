"""The settings of the optimiser and of the learning rate."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import option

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
        None, help="The peak rate (default: 1e-4 for an adapter, 1e-5 otherwise).", ge=0
    )
    lr_scheduler_type: ScheduleName = option("linear", help="How the rate changes over the run.")
    lr_scheduler_kwargs: dict[str, float] = option(
        {}, help="That schedule's own arguments, such as {min_lr_rate: 0.1}."
    )
    warmup_steps: float = option(0.0, help="Steps of warm-up, or below 1 a share of the run.", ge=0)
    weight_decay: float = option(0.0, help="Decoupled decay; biases and norms have none.", ge=0)
    max_grad_norm: float = option(1.0, help="Clip the gradient to this norm; 0 does not.", ge=0)
    optim: Literal["adamw_torch", "adamw_8bit"] = option(
        "adamw_torch",
        help="AdamW with its state in 32 or 8 bits.",
        aliases={
            "adamw": "adamw_torch",
            "adamw_torch_fused": "adamw_torch",
            "adamw_bnb_8bit": "adamw_8bit",
        },
    )
    adam_beta1: float = option(0.9, help="AdamW's memory of the gradient.", ge=0, lt=1)
    adam_beta2: float = option(0.999, help="AdamW's memory of its square.", ge=0, lt=1)
    adam_epsilon: float = option(1e-8, help="Added to AdamW's denominator.", gt=0)
    loraplus_lr_ratio: float | None = option(
        None, help="LoRA+: the rate of the B matrices, as a multiple of the others'.", gt=0
    )
    use_muon: bool = option(False, help="Update the layers' matrices with Muon.")
    use_galore: bool = option(False, help="Keep AdamW's state for those matrices at a low rank.")
    galore_rank: int = option(16, help="That rank.", ge=1)
    galore_update_interval: int = option(200, help="Updates between new projections.", ge=1)
    galore_scale: float = option(2.0, help="Multiplies the projected update.", gt=0)
