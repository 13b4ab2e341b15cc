"""Keys of a preference loss that contradict each other, or that the chosen loss does not read."""

from raytune_llm.config.option import changed
from raytune_llm.config.preference import CPO_LOSSES, DPO_LOSSES, CpoSettings, DpoSettings
from raytune_llm.config.settings import Deployment
from raytune_llm.config.stages import KtoConfig, OnlineConfig, PairConfig, TrainConfig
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
    if any((role.num_gpus or 0) > 1 for role in config.deployed.values()):
        raise UserError("In training, a replica has one GPU at most. Raise `num_replicas`.")
    if not isinstance(config, PairConfig) or not isinstance(config.pair, DpoSettings | CpoSettings):
        return
    known = DPO_LOSSES if isinstance(config.pair, DpoSettings) else CPO_LOSSES
    for name in config.pair.pref_loss:
        if name not in known and ":" not in name:
            raise UserError(
                f"{config.stage} has no `pref_loss` {name}. Choose from {', '.join(known)}, or "
                "give your own as file.py:function."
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


def unused_in_losses(config: TrainConfig) -> dict[str, str]:
    unused: dict[str, str] = {}
    if not config.reference.is_own_model:
        unused |= dict.fromkeys(changed(config.reference), "`ref_model` is not set")
    for role, given in vars(config.deployments).items():
        if given not in (Deployment(), Deployment(local=True)) and role not in config.roles:
            unused[f"deployments.{role}"] = "this run has no such model of its own"
        elif given.local:
            unused |= {
                f"deployments.{role}.{key}": "it is `local`" for key in changed(given, "num_")
            }
    if isinstance(config, PairConfig) and isinstance(config.pair, DpoSettings | CpoSettings):
        names = config.pair.pref_loss
        read = frozenset().union(*(DPO_LOSSES.get(name, _OF_SOME_LOSS) for name in names))
        idle = _OF_SOME_LOSS.intersection(changed(config.pair)) - read
        unused |= dict.fromkeys(idle, f"`pref_loss` is {', '.join(names)}")
    return unused
