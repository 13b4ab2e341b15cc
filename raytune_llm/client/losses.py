"""Choosing the loss of a `forward_backward` call, on the driver. The workers build it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from math import inf
from typing import Any

from raytune_llm.config.client import POLICY_KEYS, ClientConfig
from raytune_llm.config.grpo import GrpoSettings
from raytune_llm.config.objects import objects_named
from raytune_llm.config.option import warn_of_unused
from raytune_llm.config.parse import parse
from raytune_llm.config.preference import DPO_LOSSES, check_pair_losses
from raytune_llm.config.stages import STAGES, KtoConfig, PairConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError
from raytune_llm.losses.grpo import GRPO_LOSSES
from raytune_llm.user_code import UserFunction

_PREFERENCE_STAGES = ("dpo", "orpo", "cpo", "simpo", "kto")
_DPO_VARIANTS = [name for name in DPO_LOSSES if name != "sft"]
_POLICY_LOSSES = ("ppo", "importance_sampling", *GRPO_LOSSES)


@dataclass(frozen=True)
class CrossEntropy:
    name: str = "cross_entropy"


@dataclass(frozen=True)
class PolicyLoss:
    name: str
    settings: GrpoSettings


@dataclass(frozen=True)
class StageLoss:
    """The loss of a preference stage, whose config has the settings."""

    name: str
    config: TrainConfig
    functions: dict[str, UserFunction] = field(default_factory=dict)


@dataclass(frozen=True)
class UserLoss:
    name: str
    function: UserFunction


Loss = CrossEntropy | PolicyLoss | StageLoss | UserLoss


@dataclass(frozen=True)
class _PolicyConfig:
    settings: GrpoSettings


def choose_loss(
    loss: Any, given: Mapping[str, Any], defaults: Mapping[str, Any], config: ClientConfig
) -> Loss:
    """`given` are the call's settings, and `defaults` the client's."""

    def settings(*valid: str) -> dict[str, Any]:
        if unknown := [key for key in given if key not in valid]:
            known = f"It takes: {', '.join(valid)}." if valid else "It takes none."
            raise UserError(f"The loss {loss} has no setting `{unknown[0]}`. {known}")
        return {key: defaults[key] for key in valid if key in defaults} | dict(given)

    if not isinstance(loss, str) or ":" in loss:
        settings()
        if not (callable(loss) or isinstance(loss, str)):
            raise UserError(f"`loss` is a name or a function, not {loss!r:.60}.")
        function = UserFunction.of(loss, "loss")
        return UserLoss(str(function), function)
    if loss == "cross_entropy":
        settings()
        return CrossEntropy()
    if loss not in (*_POLICY_LOSSES, *_PREFERENCE_STAGES, *_DPO_VARIANTS):
        names = ", ".join(("cross_entropy", *_POLICY_LOSSES, *_PREFERENCE_STAGES, *_DPO_VARIANTS))
        raise UserError(f"There is no loss {loss!r}. Give a function, or one of: {names}.")
    if config.forward.shift_attn or config.forward.neftune_noise_alpha:
        raise UserError(
            f"The loss {loss} compares log-probs, which `shift_attn` and `neftune_noise_alpha` "
            "would change. Leave them out."
        )
    if loss in _POLICY_LOSSES:
        kind = loss if loss in GRPO_LOSSES else "dapo"  # the clipped surrogate's token mean
        clips = loss != "importance_sampling"
        keys = settings(*POLICY_KEYS, *(GRPO_LOSSES[kind].options if clips else ()))
        found = parse(_PolicyConfig, {"loss_type": kind, "beta": 0} | keys).settings
        return PolicyLoss(loss, found if clips else replace(found, epsilon=inf))

    stage = STAGES[loss if loss in _PREFERENCE_STAGES else "dpo"]
    (section,) = (each.type for each in fields(stage) if each.name in ("pair", "kto"))
    named = {"pref_loss": loss} if loss in _DPO_VARIANTS else {}
    keys = settings(*(each.name for each in fields(section) if each.name not in named))  # type: ignore[arg-type]
    shared = {"model_name_or_path": "unused", "cutoff_len": config.length.cutoff_len}
    with objects_named(keys) as keys:
        parsed: PairConfig | KtoConfig = parse(stage, shared | keys | named)
        functions = {name: UserFunction.find(name) for name in parsed.own_losses}
    if isinstance(parsed, PairConfig):
        unused = check_pair_losses(parsed.stage, parsed.pair)
        warn_of_unused({key: reason for key, reason in unused.items() if key in given})
        for function in functions.values():
            from raytune_llm.losses.pairs import try_pair_loss

            try_pair_loss(function, parsed.pair)
    return StageLoss(loss, parsed, functions)
