"""Keys of a preference loss that contradict each other, or that the chosen loss does not read."""

from raytune_llm.config.option import changed
from raytune_llm.config.preference import CPO_LOSSES, DPO_LOSSES, CpoSettings, DpoSettings
from raytune_llm.config.settings import Deployment
from raytune_llm.config.stages import KtoConfig, PairConfig, PpoConfig, TrainConfig
from raytune_llm.errors import UserError

_OF_SOME_LOSS = frozenset().union(*DPO_LOSSES.values())


def check_losses(config: TrainConfig) -> None:
    if isinstance(config, KtoConfig) and config.kto.pref_loss == "kto":
        batch = config.batch
        rows = batch.per_device_train_batch_size * batch.gradient_accumulation_steps
        is_known = batch.global_batch_size or config.cluster.num_workers == 1
        if is_known and (batch.global_batch_size or rows) == 1 and not config.order.packing:
            raise UserError(
                "kto's baseline crosses the rows of a step. Give a step at least 2 rows."
            )
    if isinstance(config, PpoConfig) and config.serving.deployments.policy.local:
        raise UserError("The policy cannot be `local`. It runs as a deployment.")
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


def unused_in_losses(config: TrainConfig) -> dict[str, str]:
    unused: dict[str, str] = {}
    if not config.reference.is_own_model:
        unused |= dict.fromkeys(changed(config.reference), "`ref_model` is not set")
    for role, given in vars(config.deployments).items():
        if given != Deployment() and role not in config.roles:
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
