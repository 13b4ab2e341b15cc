"""What trials are compared by, and whether the space leaves that comparable."""

import logging
from collections.abc import Collection
from dataclasses import fields
from typing import NamedTuple

from raytune_llm.config.evaluation import is_better_low
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError

log = logging.getLogger(__name__)

_IMPLICIT = ["rewards/margins", "rewards/chosen", "rewards/rejected"]
_OF_PAIRS = ["accuracy", "loss", "rewards/accuracies", *_IMPLICIT]
_OF_ANSWERS = ["reward", "loss", "completions/mean_length", "completions/clipped_ratio"]
# The first is the default.
_METRICS = {
    "pt": ["loss", "perplexity"],
    "sft": ["loss"],
    **dict.fromkeys(("rm", "dpo", "orpo", "cpo", "simpo"), _OF_PAIRS),
    "kto": ["loss", *_IMPLICIT],
    "ppo": [*_OF_ANSWERS, "kl"],
    "grpo": _OF_ANSWERS,
    "gkd": ["divergence", "loss"],
}

_SECTIONS_OF_THE_LOSS = (
    "mask",
    "pair",
    "kto",
    "rm",
    "ppo",
    "grpo",
    "groups",
    "gkd",
    "ref",
    "guide",
)
_ONLY_OF_TRAINING = {"ppo_epochs", "num_iterations", "reward_timeout", "reward_num_workers"}
_OF_THE_ROWS = {"eval_dataset", "eval_split", "val_size", "template", "cutoff_len"}
_OF_THE_HELD_OUT_ROWS = {"dataset", "max_samples", "seed"}


class Metric(NamedTuple):
    name: str  # as the log has it
    mode: str

    def cost(self, value: float) -> float:
        """Less is better."""
        return value if self.mode == "min" else -value


def metrics_of(config: TrainConfig) -> list[str]:
    names = _METRICS[config.stage]
    if "reward" not in names:
        return names
    if not config.rewards.count:  # it has only a teacher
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
        fair = [each for each in known if not varied & _keys_that_rescale(each, config)]
        way_out = (
            f"Use `sweep.metric: eval_{fair[0]}`" if fair else "Sweep each of its values apart"
        )
        raise UserError(
            f"`{rescaling[0]}` changes what eval_{name} measures, so its trials cannot be "
            f"compared by it. {way_out}."
        )
    of_rows = _OF_THE_ROWS | (_OF_THE_HELD_OUT_ROWS if config.evaluation.val_size else set())
    for key in sorted(varied & (of_rows | {"model_name_or_path"})):
        log.warning("`%s` can change the evaluated tokens, and not only how well they fit.", key)
    return Metric(f"eval_{name}", settings.mode or ("min" if is_better_low(name) else "max"))


def _keys_that_rescale(name: str, config: TrainConfig) -> set[str]:
    def keys_of(*sections: str) -> set[str]:
        found = (getattr(config, each) for each in sections if hasattr(config, each))
        return {option.name for section in found for option in fields(section)} - _ONLY_OF_TRAINING

    if name in ("loss", "perplexity"):
        return keys_of(*_SECTIONS_OF_THE_LOSS, "reward") | {"temperature"}
    if name in _IMPLICIT:
        return {"pref_beta", "pref_loss", "ld_alpha"} | keys_of("ref")
    if name in ("divergence", "teacher_kl"):
        return keys_of("guide") | {"beta", "temperature", "gkd_logits_topk"}
    if name.endswith("/mean"):
        return keys_of("reward") - {"reward_weights"}
    return keys_of("reward") if name == "reward" else set()
