"""What a run is given: its config, models, template and data. This module imports no torch."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from raytune_llm.config.option import changed
from raytune_llm.config.stages import PpoConfig, TrainConfig
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.encode import Encoder
from raytune_llm.data.sources.find import find_sources
from raytune_llm.data.sources.source import Source
from raytune_llm.errors import UserError
from raytune_llm.models.source import (
    ModelSource,
    find_language_model,
    find_model,
    find_reward_model,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: ModelSource
    template: ChatTemplate
    reward_model: ModelSource | None
    sources: dict[str, list[Source]]  # of each split that has any

    @property
    def folder(self) -> Path:
        assert self.config.run.output_dir is not None
        return Path(self.config.run.output_dir)

    @property
    def encoder(self) -> Encoder:
        config = self.config
        return Encoder(self.template, config.row_kind, config.length, config.masking.scale)


def prepare_job(config: TrainConfig) -> Job:
    sources = find_sources(config)
    name, trusts = config.model.model_name_or_path, config.model.trust_remote_code
    model = (find_model if config.stage == "rm" else find_language_model)(name, trusts)
    if model.labels not in (None, 1):
        raise UserError(f"{name} has {model.labels} labels. An rm run can only continue from one.")
    if model.adapter and config.tuning.finetuning_type == "lora":
        log.info("Continuing the adapter in %s.", model.adapter)
        for key in changed(config.tuning, "lora_"):
            log.warning("`%s` has no effect, because that adapter keeps its own settings.", key)

    reward_model, answer_room = None, 0
    if isinstance(config, PpoConfig):
        reward_model = find_reward_model(config.rollout.reward_model, trusts)
        reward_model.tokenizer.load()  # to find a missing one now
        answer_room = config.rollout.max_completion_length
    template = load_template(model.tokenizer, config.chat)
    config = _within_positions(config, model, answer_room)
    return Job(config, model, template, reward_model, sources)


def _within_positions(config: TrainConfig, model: ModelSource, answer_room: int) -> TrainConfig:
    if model.positions is None or config.length.cutoff_len + answer_room <= model.positions:
        return config
    limit = model.positions - answer_room
    if limit <= config.length.reserved_label_len and not answer_room:
        raise UserError(f"`reserved_label_len` fills the model's {limit} positions. Lower it.")
    if limit < 2:
        raise UserError(
            f"`max_completion_length` {answer_room} leaves no room for a prompt in the model's "
            f"{model.positions} positions. Lower it."
        )
    log.warning(
        "`cutoff_len` is lowered to %d: the model has %d positions.", limit, model.positions
    )
    return replace(config, length=replace(config.length, cutoff_len=limit))
