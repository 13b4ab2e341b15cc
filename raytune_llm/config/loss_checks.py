"""What a stage's loss needs of a step, the metrics that it gives, and the keys that it reads."""

from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.option import Unused, changed
from raytune_llm.config.preference import CPO_LOSSES, DPO_LOSSES, CpoSettings, DpoSettings
from raytune_llm.config.stages import KtoConfig, PairConfig
from raytune_llm.config.syntax import shown_key
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.errors import UserError

_OF_SOME_LOSS = frozenset().union(*DPO_LOSSES.values())
_REWARDS = ["rewards/chosen", "rewards/rejected", "rewards/margins"]
_RANKING = ["accuracy", "rewards/accuracies", *_REWARDS]
_SIDES = ["logps/chosen", "logps/rejected", "logits/chosen", "logits/rejected"]
_METRICS = {
    "text": ["perplexity"],
    "scored pair": [*_RANKING, "center_rewards_loss"],
    "pair": [*_RANKING, *_SIDES, "nll_loss", "log_odds_chosen", "log_odds_ratio"],
    "labelled": [*_REWARDS, *_SIDES, "kl"],
}


def check_losses(config: TrainConfig) -> None:
    if config.batch.global_batch_size:
        check_step_size(config, config.batch.global_batch_size)
    _check_best_metric(config)
    if not isinstance(config, PairConfig) or not isinstance(config.pair, DpoSettings | CpoSettings):
        return
    known = DPO_LOSSES if isinstance(config.pair, DpoSettings) else CPO_LOSSES
    for name in config.pair.pref_loss:
        if name not in known and ":" not in name:
            raise UserError(
                f"{config.stage} has no `pref_loss` {shown_key(name)}. Choose from "
                f"{', '.join(known)}, or give your own as file.py:function."
            )
    weights, losses = getattr(config.pair, "loss_weights", ()), len(config.pair.pref_loss)
    if weights and len(weights) != losses:
        raise UserError(f"`loss_weights` needs {losses} weight(s), one for each `pref_loss`.")
    if weights and (min(weights) < 0 or not any(weights)):
        raise UserError("`loss_weights` cannot be negative, or all 0.")


def check_step_size(config: TrainConfig, rows: int) -> None:
    config.rows_per_step(rows)
    has_baseline = isinstance(config, KtoConfig) and config.kto.pref_loss == "kto"
    if has_baseline and rows == 1 and config.evaluation.do_train:
        raise UserError("kto's baseline crosses the rows of a step. Give a step at least 2 rows.")


def _check_best_metric(config: TrainConfig) -> None:
    """The first evaluation also checks it, and knows which of these this run really has."""
    name = config.evaluation.metric_for_best_model.removeprefix("eval_")
    known = ["loss", *_METRICS.get(config.row_kind, ())]
    is_open = isinstance(config, OnlineConfig)  # its reward functions name metrics of their own
    if config.evaluation.seeks_best and name not in known and not is_open:
        raise UserError(
            f"`metric_for_best_model` cannot be {name}. Choose from: {', '.join(known)}."
        )


def unused_in_losses(config: TrainConfig) -> Unused:
    if not isinstance(config, PairConfig) or not isinstance(config.pair, DpoSettings | CpoSettings):
        return {}
    names = config.pair.pref_loss
    read = frozenset().union(*(DPO_LOSSES.get(name, _OF_SOME_LOSS) for name in names))
    idle = _OF_SOME_LOSS.intersection(changed(config.pair)) - read
    return dict.fromkeys(idle, f"`pref_loss` is {', '.join(names)}")
