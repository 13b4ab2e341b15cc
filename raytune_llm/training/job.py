"""Everything about a run that is settled before weights load. This module imports no torch."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from raytune_llm.config.option import changed, user_path
from raytune_llm.config.stages import PpoConfig, TrainConfig
from raytune_llm.data.counts import RowCounts
from raytune_llm.data.encode import Encoder
from raytune_llm.data.template import ChatTemplate
from raytune_llm.data.tokenizer import load_template, load_tokenizer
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

    @property
    def folder(self) -> Path:
        assert self.config.run.output_dir is not None
        return Path(self.config.run.output_dir)

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.template, self.config.row_kind, self.config.data.cutoff_len)

    @property
    def files(self) -> dict[str, list[str]]:
        """The files of each split that has any."""
        splits = {"train": self.config.data.dataset, "eval": self.config.evaluation.eval_dataset}
        return {
            split: [str(user_path(name)) for name in names]
            for split, names in splits.items()
            if names
        }


@dataclass(frozen=True)
class Plan:
    """The steps, once the rows are counted."""

    counts: dict[str, RowCounts]  # by split
    global_batch_size: int
    rows_per_step: int
    steps_per_epoch: int
    total_steps: int
    held_out: frozenset[int]  # positions among the usable rows of `dataset`
    steps_done: int = 0  # the checkpoint to resume from


def prepare_job(config: TrainConfig) -> Job:
    name = config.model.model_name_or_path
    model = find_model(name) if config.stage == "rm" else find_language_model(name)
    if model.labels not in (None, 1):
        raise UserError(f"{name} has {model.labels} labels. An rm run can only continue from one.")
    if model.adapter and config.tuning.finetuning_type == "lora":
        log.info("Continuing the adapter in %s.", model.adapter)
        for key in changed(config.tuning, "lora_"):
            log.warning("`%s` has no effect, because that adapter keeps its own settings.", key)

    reward_model, answer_room = None, 0
    if isinstance(config, PpoConfig):
        reward_model = find_reward_model(config.rollout.reward_model)
        load_tokenizer(reward_model.tokenizer)  # to find a missing one now
        answer_room = config.rollout.max_completion_length
    template = load_template(model.tokenizer, config.model.default_system)
    return Job(_within_positions(config, model, answer_room), model, template, reward_model)


def _within_positions(config: TrainConfig, model: ModelSource, answer_room: int) -> TrainConfig:
    if model.positions is None or config.data.cutoff_len + answer_room <= model.positions:
        return config
    limit = model.positions - answer_room
    if limit < 2:
        raise UserError(
            f"`max_completion_length` {answer_room} leaves no room for a prompt in the model's "
            f"{model.positions} positions. Lower it."
        )
    log.warning(
        "`cutoff_len` is lowered to %d: the model has %d positions.", limit, model.positions
    )
    return replace(config, data=replace(config.data, cutoff_len=limit))


def make_plan(config: TrainConfig, counts: dict[str, RowCounts], workers: int) -> Plan:
    for split, count in counts.items():
        if not count.kept:
            key = "dataset" if split == "train" else "eval_dataset"
            raise UserError(f"`{key}` has no usable row: {count.describe()}")
        log.log(
            logging.WARNING if count.dropped else logging.INFO, "%s: %s", split, count.describe()
        )

    held_out = _hold_out(counts["train"].kept, config.evaluation.val_size, config.run.seed)
    batch = config.batch
    global_batch_size = batch.global_batch_size or (
        batch.per_device_train_batch_size * batch.gradient_accumulation_steps * workers
    )
    updates = config.ppo.ppo_buffer_size if isinstance(config, PpoConfig) else 1
    rows_per_step = global_batch_size * updates
    steps_per_epoch = math.ceil((counts["train"].kept - len(held_out)) / rows_per_step)
    total_steps = config.run.max_steps
    if total_steps < 0:
        total_steps = math.ceil(config.run.num_train_epochs * steps_per_epoch)
    return Plan(counts, global_batch_size, rows_per_step, steps_per_epoch, total_steps, held_out)


def _hold_out(rows: int, val_size: float, seed: int) -> frozenset[int]:
    count = math.ceil(round(val_size * rows, 6)) if val_size < 1 else int(val_size)
    if count >= rows:
        raise UserError(f"`val_size` takes {count} of the {rows} usable rows. Leave some to train.")
    return frozenset(np.random.default_rng(seed).choice(rows, count, replace=False).tolist())
