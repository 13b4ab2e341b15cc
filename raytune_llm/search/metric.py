"""The metric that ranks trials, and the check that the search space does not rescale it."""

import logging
from collections.abc import Collection
from dataclasses import fields
from typing import NamedTuple

from raytune_llm.config.evaluation import is_better_low
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

_IMPLICIT_REWARDS = ["rewards/margins", "rewards/chosen", "rewards/rejected"]
_PAIR_METRICS = ["accuracy", "loss", "rewards/accuracies", *_IMPLICIT_REWARDS]
_ROLLOUT_METRICS = ["reward", "loss", "completions/mean_length", "completions/clipped_ratio"]
# By stage, without the `eval_` prefix. The first is the default.
_METRICS = {
    "pt": ["loss", "perplexity"],
    "sft": ["loss"],
    **dict.fromkeys(("rm", "dpo", "orpo", "cpo", "simpo"), _PAIR_METRICS),
    "kto": ["loss", *_IMPLICIT_REWARDS],
    "ppo": [*_ROLLOUT_METRICS, "kl"],
    "grpo": _ROLLOUT_METRICS,
    "gkd": ["divergence", "loss"],
}

# Config sections whose keys change what the loss measures, except for _TRAINING_ONLY_KEYS.
_LOSS_SECTIONS = (
    "mask",
    "pair",
    "kto",
    "rm",
    "ppo",
    "grpo",
    "groups",
    "gkd",
    "ref",
    "teacher_settings",
)
_TRAINING_ONLY_KEYS = {"ppo_epochs", "num_iterations", "reward_timeout", "reward_num_workers"}
# Keys that change the evaluated tokens: always, and when `val_size` holds rows out.
_EVAL_DATA_KEYS = {"eval_dataset", "eval_split", "val_size", "template", "cutoff_len"}
_HELD_OUT_KEYS = {"dataset", "max_samples", "seed"}


class Metric(NamedTuple):
    name: str  # as in the training log, such as eval_loss
    mode: str  # min or max

    def cost(self, value: float) -> float:
        """The value with its sign set so that lower is better."""
        return value if self.mode == "min" else -value


def metrics_of(config: TrainConfig) -> list[str]:
    names = _METRICS[config.stage]
    if "reward" not in names:
        return names
    if not config.has_rewards:  # GRPO with a teacher and no reward
        return ["teacher_kl", *names[1:]]
    return [*names, *(f"rewards/{name}/mean" for name in config.rewards.names)]


def choose_metric(settings: SweepSettings, config: TrainConfig, varied: Collection[str]) -> Metric:
    known, varied = metrics_of(config), {key.partition(".")[0] for key in varied}
    name = (settings.metric or known[0]).removeprefix("eval_")
    if name not in known:
        raise UserError(
            f"`sweep.metric` cannot be {settings.metric}: {config.stage} is not evaluated by that. "
            f"Choose from: {', '.join(f'eval_{each}' for each in known)}."
        )
    if rescaling := sorted(varied & _keys_that_rescale(name, config)):
        comparable = [each for each in known if not varied & _keys_that_rescale(each, config)]
        advice = (
            f"Use `sweep.metric: eval_{comparable[0]}`"
            if comparable
            else "Sweep each of its values apart"
        )
        raise UserError(
            f"`{rescaling[0]}` changes what eval_{name} measures, so its trials cannot be "
            f"compared by it. {advice}."
        )
    data_keys = _EVAL_DATA_KEYS | (_HELD_OUT_KEYS if config.evaluation.val_size else set())
    for key in sorted(varied & (data_keys | {"model_name_or_path"})):
        log.warning("`%s` can change the evaluated tokens, and not only how well they fit.", key)
    return Metric(f"eval_{name}", settings.mode or ("min" if is_better_low(name) else "max"))


def _keys_that_rescale(name: str, config: TrainConfig) -> set[str]:
    def keys_of(*sections: str) -> set[str]:
        found = (getattr(config, each) for each in sections if hasattr(config, each))
        names = {option.name for section in found for option in fields(section)}
        return names - _TRAINING_ONLY_KEYS

    if name in ("loss", "perplexity"):
        return keys_of(*_LOSS_SECTIONS, "reward") | {"temperature"}
    if name in _IMPLICIT_REWARDS:
        return {"pref_beta", "pref_loss", "ld_alpha"} | keys_of("ref")
    if name in ("divergence", "teacher_kl"):
        return keys_of("teacher_settings") | {"beta", "temperature", "gkd_logits_topk"}
    if name.endswith("/mean"):
        return keys_of("reward") - {"reward_weights"}
    return keys_of("reward") if name == "reward" else set()
