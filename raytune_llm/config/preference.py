"""The settings of the stages that learn from preferences, and of their reference model."""

from dataclasses import dataclass
from typing import Literal

from raytune_llm.config.option import Unused, changed, option
from raytune_llm.config.syntax import shown_key
from raytune_llm.errors import UserError

# Each loss of dpo, with the optional keys that it reads.
_SMOOTHED = frozenset({"dpo_label_smoothing"})
DPO_LOSSES: dict[str, frozenset[str]] = {
    **dict.fromkeys(("sigmoid", "robust", "exo_pair", "aot", "aot_unpaired", "udpo"), _SMOOTHED),
    **dict.fromkeys(("hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard"), frozenset()),
    **dict.fromkeys(("apo_zero", "apo_down", "sigmoid_norm", "sft"), frozenset()),
    "discopop": frozenset({"discopop_tau"}),
}
CPO_LOSSES = ("sigmoid", "hinge", "ipo")


@dataclass(frozen=True, kw_only=True)
class RmSettings:
    center_rewards_coefficient: float = option(
        0.0, help="Weight of a penalty that centres each pair's scores on 0.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class PairSettings:
    pref_beta: float = option(
        0.1, help="Beta of the preference loss. In orpo, the weight of the odds-ratio term.", gt=0
    )
    pref_ftx: float = option(
        0.0, help="Weight of an added mean cross-entropy of each chosen completion.", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class _Smoothed(PairSettings):
    dpo_label_smoothing: float = option(
        0.0, help="Assumed probability that a pair's labels are swapped.", ge=0, lt=0.5
    )


@dataclass(frozen=True, kw_only=True)
class DpoSettings(_Smoothed):
    pref_loss: tuple[str, ...] = option(
        ("sigmoid",),
        help="Preference losses by name, or your own as file.py:function.",
        code=True,
        min_length=1,
    )
    loss_weights: tuple[float, ...] = option(
        (), help="A weight for each `pref_loss` (default: all 1)."
    )
    rpo_alpha: float = option(
        0.0, help="Weight of an added cross-entropy over all chosen tokens (RPO).", ge=0
    )
    ld_alpha: float = option(
        1.0,
        help="Weight of the tokens by which one completion of a pair is the longer (LD-DPO).",
        ge=0,
        le=1,
    )
    discopop_tau: float = option(0.05, help="Temperature of the gate in the discopop loss.", gt=0)


@dataclass(frozen=True, kw_only=True)
class _WithCrossEntropy(_Smoothed):
    cpo_alpha: float = option(
        1.0, help="Weight of the cross-entropy over all chosen tokens (CPO, SimPO).", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class CpoSettings(_WithCrossEntropy):
    pref_loss: tuple[str, ...] = option(
        ("sigmoid",),
        help="The preference loss: sigmoid, hinge, ipo, or your own as file.py:function.",
        code=True,
        min_length=1,
        max_length=1,
    )


@dataclass(frozen=True, kw_only=True)
class SimpoSettings(_WithCrossEntropy):
    pref_beta: float = option(
        2.0, help="Scale of the gap between the mean log-probs (SimPO).", gt=0
    )
    simpo_gamma: float = option(
        1.0, help="Target margin between chosen and rejected (SimPO).", ge=0
    )


@dataclass(frozen=True, kw_only=True)
class KtoSettings:
    pref_beta: float = option(
        0.1, help="Scale of the log-ratio to the reference model (KTO).", gt=0
    )
    pref_loss: Literal["kto", "apo_zero_unpaired"] = option(
        "kto", help="The loss on labelled completions."
    )
    kto_chosen_weight: float = option(1.0, help="Weight of desirable rows (KTO).", gt=0)
    kto_rejected_weight: float = option(1.0, help="Weight of undesirable rows (KTO).", gt=0)


@dataclass(frozen=True, kw_only=True)
class ReferenceSettings:
    ref_model: str | None = option(
        None,
        help="The reference model (default: the policy as it was when the run began).",
        min_length=1,
    )
    ref_model_adapters: tuple[str, ...] = option(
        (), help="Adapters of the reference model; without `ref_model`, on the policy's base."
    )
    ref_model_revision: str | None = option(
        None, help="Branch, tag or commit of the reference model."
    )
    ref_model_quantization_bit: int | None = option(
        None, help="Quantise the reference model, as `quantization_bit` does the policy."
    )

    @property
    def is_own_model(self) -> bool:
        return bool(self.ref_model or self.ref_model_adapters)


def check_pair_losses(stage: str, settings: PairSettings) -> Unused:
    """Raises on an unknown loss or bad weights, and returns the keys that no chosen loss reads."""
    if not isinstance(settings, DpoSettings | CpoSettings):
        return {}
    names, known = (
        settings.pref_loss,
        DPO_LOSSES if isinstance(settings, DpoSettings) else CPO_LOSSES,
    )
    for name in names:
        if name not in known and ":" not in name:
            raise UserError(
                f"{stage} has no `pref_loss` {shown_key(name)}. Choose from "
                f"{', '.join(known)}, or give your own as file.py:function."
            )
    weights = getattr(settings, "loss_weights", ())
    if weights and len(weights) != len(names):
        raise UserError(f"`loss_weights` needs {len(names)} weight(s), one for each `pref_loss`.")
    if weights and (min(weights) < 0 or not any(weights)):
        raise UserError("`loss_weights` cannot be negative, or all 0.")

    optional = frozenset().union(*DPO_LOSSES.values())  # a user's own loss may read any of them
    read = frozenset().union(*(DPO_LOSSES.get(name, optional) for name in names))
    unused = optional.intersection(changed(settings)) - read
    return dict.fromkeys(unused, f"`pref_loss` is {', '.join(names)}")
