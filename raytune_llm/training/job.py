"""What a run is given: its config, models, template and data. That seldom needs torch."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raytune_llm.config.checks import warn_of_unused
from raytune_llm.config.model import TuningSettings
from raytune_llm.config.option import changed
from raytune_llm.config.stages import PairConfig, PpoConfig, TrainConfig
from raytune_llm.data.chat.load import load_for_text, load_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.encode import Encoder
from raytune_llm.data.sources.find import find_sources
from raytune_llm.data.sources.source import Source
from raytune_llm.errors import UserError, some_of
from raytune_llm.models.lineage import Adapter
from raytune_llm.models.source import (
    ModelSource,
    find_reference_model,
    find_reward_model,
    require_packages,
)
from raytune_llm.training.start import find_start, labels_of
from raytune_llm.user_code import UserFunction

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: ModelSource
    template: ChatTemplate
    reward_model: ModelSource | None
    reference_model: ModelSource | None  # if it is not the policy as the run found it
    sources: dict[str, list[Source]]  # by split
    functions: dict[str, UserFunction]  # by the name that the config gives

    @property
    def folder(self) -> Path:
        assert self.config.run.output_dir is not None
        return Path(self.config.run.output_dir)

    @property
    def labels(self) -> int | None:
        """The outputs of the trained model, if it is a classifier."""
        return labels_of(self.config)

    @property
    def merged_adapters(self) -> tuple[Adapter, ...]:
        adapters = self.model.adapters
        return adapters[:-1] if self.model.continues_adapter(self.config.tuning) else adapters

    def pair_loss(self, name: str) -> str | Callable[..., Any]:
        return self.functions[name].load() if name in self.functions else name

    @property
    def encoder(self) -> Encoder:
        config = self.config
        return Encoder(self.template, config.row_kind, config.length, config.masking.scale)


def prepare_job(config: TrainConfig) -> Job:
    sources = find_sources(config)
    functions = _own_losses(config)
    if not config.evaluation.do_train:  # a new LoRA changes nothing, and its state is small
        idle = [key for key in changed(config.tuning) if key != "create_new_adapter"]
        warn_of_unused(dict.fromkeys(idle, "`do_train` is false"))
        tuning = TuningSettings(create_new_adapter=config.tuning.create_new_adapter)
        config = replace(config, tuning=tuning)
    answer_room = config.rollout.max_completion_length if isinstance(config, PpoConfig) else 0
    config, model = find_start(config, config.length.cutoff_len + answer_room)

    reward_model = None
    if isinstance(config, PpoConfig):
        reward_model = find_reward_model(config.rollout.model_beside(config.model))
        require_packages(reward_model)
        reward_model.tokenizer.load()  # to find a missing one now
    is_text = config.row_kind == "text"
    template = (
        load_for_text(model.tokenizer) if is_text else load_template(model.tokenizer, config.chat)
    )
    config = _within_positions(config, model, answer_room)
    reference = _find_reference(config, model, template)
    return Job(config, model, template, reward_model, reference, sources, functions)


def _own_losses(config: TrainConfig) -> dict[str, UserFunction]:
    functions = {name: UserFunction.find(name) for name in config.own_losses}
    for function in functions.values():
        from raytune_llm.objectives.own import try_pair_loss

        assert isinstance(config, PairConfig)
        try_pair_loss(function, config.pair)
    return functions


def _find_reference(
    config: TrainConfig, policy: ModelSource, template: ChatTemplate
) -> ModelSource | None:
    given = config.reference
    if not given.is_own_model:
        if config.compares_passes and not config.evaluation.do_train:
            log.warning("Without `ref_model` the model is its own reference, so every reward is 0.")
        return None
    reference = find_reference_model(given, policy)
    require_packages(reference)
    theirs = reference.tokenizer.load().get_vocab()
    if unknown := [t for t, id in template.tokenizer.get_vocab().items() if theirs.get(t) != id]:
        raise UserError(
            f"The reference {reference.name} reads the policy's token ids, and has another "
            f"vocabulary: it differs in {some_of(unknown)}."
        )
    if (reference.positions or math.inf) < config.length.cutoff_len:
        raise UserError(
            f"The reference takes {reference.positions} tokens. Lower `cutoff_len` to that."
        )
    return reference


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
