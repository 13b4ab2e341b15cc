"""The config of a `TrainingClient`: train's keys, without those of the data and the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from raytune_llm.config.cluster import Deployment, check_cluster
from raytune_llm.config.data import MaskSettings, check_data, check_masking
from raytune_llm.config.inputs import Keys
from raytune_llm.config.load import with_defaults
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.option import changed, options_of, refuse_unknown, warn_of_unused
from raytune_llm.config.parse import parse, with_choices
from raytune_llm.config.peers import stage_rules, translate
from raytune_llm.config.peers.layers import TRAINING_KEYS
from raytune_llm.config.preference import (
    DpoSettings,
    KtoSettings,
    ReferenceSettings,
    SimpoSettings,
)
from raytune_llm.config.run import check_run
from raytune_llm.config.sampling import check_sampler
from raytune_llm.config.stages import STAGES
from raytune_llm.config.train_config import RowKind, check_training
from raytune_llm.errors import UserError
from raytune_llm.losses.grpo import GRPO_LOSSES

# The settings of every loss of `GRPO_LOSSES`, besides each one's own.
POLICY_KEYS = ("beta", "off_policy_sequence_mask_delta", "teacher_kl_coef")
LOSS_KEYS = {
    *POLICY_KEYS,
    *(key for each in GRPO_LOSSES.values() for key in each.options),
    *(each.name for kind in (DpoSettings, KtoSettings, SimpoSettings) for each in fields(kind)),
}

_WHOLE_SECTIONS = (
    *("model", "chat", "length", "tuning", "forward", "optimizer", "cluster"),
    *("mask", "sampler", "offload", "serving", "ref"),
)
_SINGLE_KEYS = {
    *("columns", "media_dir", "image_hosts", "max_tokens_per_pass", "seed"),
    *("output_dir", "overwrite_output_dir", "save_total_limit"),
    *("resume_from_checkpoint", "resume_only_model"),
    *("max_completion_length", "temperature", "top_p", "top_k", "use_vllm", "vllm_mode"),
}
_SCHEDULE_KEYS = {"lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"}
# `streaming` says that the rows cannot be counted beforehand.
_DEFAULTS = {"temperature": 1.0, "streaming": True}


@dataclass(frozen=True, kw_only=True)
class ClientConfig(OnlineConfig):
    """`cutoff_len` limits every sequence, with what is sampled for it."""

    stage = "client"
    uses_dropout = True  # each call decides, by its loss

    mask: MaskSettings
    ref: ReferenceSettings

    @property
    def row_kind(self) -> RowKind:  # type: ignore[override]
        """A sampler that is built from the config alone cannot take a trained stop token."""
        is_apart = "policy" in self.deployed or self.sampler.infer_backend == "vllm"
        return "prompt" if is_apart else "supervised"

    @property
    def samples(self) -> bool:
        """Whether a key describes the sampler, so that the placement keeps room for it."""
        is_described = self.deployments.policy != Deployment() or self.servers.use_vllm
        return bool(is_described or changed(self.sampler) or changed(self.offload))

    @property
    def roles(self) -> list[str]:
        return ["policy"] * self.samples + ["reference"] * self.reference.is_own_model

    @property
    def deployed(self) -> dict[str, Deployment]:
        """Only the roles that `deployments` configures."""
        return {role: each for role, each in super().deployed.items() if each != Deployment()}

    @property
    def completion_budget(self) -> int:
        return 0

    def with_local_sampler(self) -> "ClientConfig":
        deployments = replace(self.deployments, policy=Deployment(local=True))
        return replace(self, serving=replace(self.serving, deployments=deployments))


class ClientKeys(NamedTuple):
    config: ClientConfig
    stage: str | None  # if one is named, `encode` reads rows as it does
    loss_keys: Keys  # defaults for the settings of `forward_backward`


def load_client_config(*layers: Mapping[str, Any]) -> ClientKeys:
    """It takes the keys of all stages at once, since each call names its own loss."""
    given = with_choices(layers)
    stage = stage_rules.named_stage(given)
    others = TRAINING_KEYS - options_of(STAGES[stage]).keys()
    keys = translate.for_training(
        [{key: each[key] for key in each if key not in others} for each in given], is_one_run=True
    )
    keys |= {key: each[key] for each in given for key in each if key in others}
    is_named = any(key in each for each in given for key in ("stage", "rlhf_type"))
    stage = str(keys.pop("stage", stage))
    if stage == "rm":
        raise UserError("A TrainingClient trains language models. For rm, call `train`.")
    refuse_unknown(keys, {*TRAINING_KEYS, "sweep"})

    sections: list[Any] = [f.type for f in fields(ClientConfig) if f.name in _WHOLE_SECTIONS]
    read = ({f.name for each in sections for f in fields(each)} | _SINGLE_KEYS) - _SCHEDULE_KEYS
    if str(keys.get("finetuning_type")) == "adalora":
        read.add("max_steps")
    own = {key: value for key, value in keys.items() if key in read}
    config = with_defaults(parse(ClientConfig, _DEFAULTS | own), own)
    assert isinstance(config, ClientConfig)
    _check(config)
    warn_of_unused(
        {
            key: "`optim_step` is given each step's learning rate"
            if key in _SCHEDULE_KEYS
            else "a TrainingClient leaves that to your loop"
            for key in keys
            if key not in read and key not in LOSS_KEYS
        }
    )
    loss_keys = {key: value for key, value in keys.items() if key in LOSS_KEYS}
    return ClientKeys(config, stage if is_named else None, loss_keys)


def _check(config: ClientConfig) -> None:
    check_cluster(config.cluster)
    check_masking(config.masking)
    if (
        config.servers.use_vllm != bool(config.servers.vllm_mode)
        or config.servers.vllm_mode == "server"
    ):
        raise UserError(
            "A TrainingClient has its own sampler. In place of `use_vllm` and `vllm_mode`, set "
            "`infer_backend: vllm`."
        )
    if config.tuning.finetuning_type == "adalora" and config.run.max_steps < 1:
        raise UserError("adalora prunes by a schedule. Give `max_steps`, your loop's steps.")
    unused = check_run(config.run) | check_training(config) | check_sampler(config.sampler)
    unused |= check_data(config.data, config.length, config.order)
    if not config.reference.is_own_model:
        unused |= dict.fromkeys(changed(config.reference), "`ref_model` is not set")
    for role, given in vars(config.deployments).items():
        if given != Deployment() and role not in config.roles:
            unused[f"deployments.{role}"] = "this client has no such model"
    warn_of_unused(unused)
