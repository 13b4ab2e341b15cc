"""A job: a run's config, with its models, chat template, data and user functions resolved.

Preparing one loads no weights and seldom imports torch, so a mistake shows at once.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.online_stages import OnlineConfig, PpoConfig
from raytune_llm.config.option import changed, warn_of_unused
from raytune_llm.config.stages import PairConfig
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.chat.load import load_for_text, load_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.encode import Encoder
from raytune_llm.data.sources.find import find_sources
from raytune_llm.data.sources.source import Source
from raytune_llm.environments.probe import Probe, probe_episodes
from raytune_llm.errors import UserError
from raytune_llm.models.lineage import Adapter
from raytune_llm.models.source import ModelSource
from raytune_llm.rewards.functions import find_functions
from raytune_llm.storage.location import Location
from raytune_llm.training.find_models import (
    find_policy,
    find_reference,
    find_rewards,
    find_teacher,
    labels_of,
    require_same_tokens,
)
from raytune_llm.user_code import UserFunction

if TYPE_CHECKING:
    from raytune_llm.losses.own import OwnLoss
    from raytune_llm.placement.capacity import Capacity
    from raytune_llm.placement.layout import Placement
    from raytune_llm.placement.runs import PlacedRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: TrainConfig
    model: ModelSource
    template: ChatTemplate
    reward_models: list[ModelSource]
    reference_model: ModelSource | None  # None if the reference is the policy's starting weights
    teacher_model: ModelSource | None
    sources: dict[str, list[Source]]  # by split
    functions: dict[str, UserFunction]  # by the name that the config gives
    image_refusal: str | None = None  # the error for an image in a row that was not counted
    probe: Probe = field(default_factory=Probe)  # what the episodes' code was found to be

    @property
    def folder(self) -> Location:
        assert self.config.run.output_dir is not None
        return Location(self.config.run.output_dir)

    @property
    def models(self) -> dict[str, list[ModelSource]]:
        """The models that each role would load."""
        has_critic = isinstance(self.config, PpoConfig) and self.config.ppo.critic == "reward_model"
        critics = self.reward_models[:1] if has_critic else []
        if self.model.uses_towers:
            critics = [each.seeing_with(self.model.tokenizer.processor) for each in critics]
        return {
            "policy": [self.model],
            "reward": self.reward_models,
            "reference": [self.reference_model or self.model],
            "teacher": [self.teacher_model] if self.teacher_model else [],
            "critic": critics,
        }

    @property
    def has_uncounted_rows(self) -> bool:
        """The plan counts neither the rest of a stream nor what episodes add to a row."""
        return bool(self.config.data.streaming or self.config.turns.has_episodes)

    @property
    def max_length(self) -> int:
        """The maximum length of a sequence in tokens, sampled ones included."""
        config = self.config
        limit = (
            config.max_sequence_tokens
            if isinstance(config, OnlineConfig)
            else config.length.cutoff_len
        )
        return min(limit, self.model.positions or limit)

    @property
    def labels(self) -> int | None:
        """The trained model's number of labels, if it is a classifier."""
        return labels_of(self.config)

    @property
    def merged_adapters(self) -> tuple[Adapter, ...]:
        """The adapters that are merged into the base: all but one that is trained further."""
        adapters = self.model.adapters
        return adapters[:-1] if self.model.continues_adapter(self.config.tuning) else adapters

    def placed_on(
        self, capacity: "Capacity", longest: int, within: "Placement | None" = None
    ) -> "PlacedRun":
        """On GPUs, for a `longest` group of so many tokens. `within` fixes each process's GPUs."""
        from raytune_llm.models.loading import tuned_meta_model
        from raytune_llm.placement.runs import held_to, place_run

        network = tuned_meta_model(self.model, self.config.tuning, self.labels)
        config = held_to(within, self.config) if within else self.config
        return place_run(config, self.models, network, capacity, longest)

    def pair_loss(self, name: str) -> str | Callable[..., Any]:
        """The user's function of that name, or else the name of a built-in loss."""
        return self.functions[name].load() if name in self.functions else name

    def token_loss(self) -> "OwnLoss | None":
        """The user's loss in sft or grpo, if `loss_type` names one."""
        return _tried_token_loss(self.config, self.functions)

    @property
    def encoder(self) -> Encoder:
        config = self.config
        return Encoder(
            self.template,
            config.row_kind,
            config.length,
            config.masking.scale,
            config.reads_teacher_prompt,
            self.probe.toolset,
        )


def prepare_job(config: TrainConfig) -> Job:
    sources = find_sources(config)
    functions = _user_losses(config) | _user_rewards(config)
    if not config.evaluation.do_train:  # a new LoRA changes nothing, and its state is small
        idle = [key for key in changed(config.tuning) if key != "create_new_adapter"]
        warn_of_unused(dict.fromkeys(idle, "`do_train` is false"))
        tuning = TuningSettings(create_new_adapter=config.tuning.create_new_adapter)
        config = replace(config, tuning=tuning)
    config, model = find_policy(config, config.length.cutoff_len + config.completion_budget)
    rewards = find_rewards(config.rewards, config.model, model)
    is_text = config.row_kind == "text"
    probe = probe_episodes(config.turns, functions)
    template = (
        load_for_text(model.tokenizer) if is_text else load_template(model.tokenizer, config.chat)
    ).at(datetime.now())  # a run that passes midnight keeps its prompts
    config = _within_positions(config, model, config.completion_budget)
    reference, teacher = find_reference(config, model), find_teacher(config)
    job = Job(config, model, template, rewards, reference, teacher, sources, functions, probe=probe)
    for role in ("reference", "teacher", "critic"):
        for other in job.models[role]:
            if other is not model:
                require_same_tokens(role, other, template, job.max_length)
    return job


def _user_rewards(config: TrainConfig) -> dict[str, UserFunction]:
    names = [*config.rewards.reward_funcs, *config.turns.code]
    return find_functions(names, config.flat())


def _user_losses(config: TrainConfig) -> dict[str, UserFunction]:
    functions = {name: UserFunction.find(name) for name in config.own_losses}
    for function in functions.values():
        from raytune_llm.losses.pairs import try_pair_loss

        assert isinstance(config, PairConfig)
        try_pair_loss(function, config.pair)
    if name := config.own_token_loss:
        functions[name] = UserFunction.find(name)
        _tried_token_loss(config, functions)
    return functions


def _tried_token_loss(config: TrainConfig, functions: dict[str, UserFunction]) -> "OwnLoss | None":
    if not (name := config.own_token_loss):
        return None
    from raytune_llm.losses.own import OwnLoss

    return OwnLoss.tried(functions[name], dict.fromkeys(config.loss_columns, ()))


def _within_positions(
    config: TrainConfig, model: ModelSource, completion_budget: int
) -> TrainConfig:
    """The config, with `cutoff_len` lowered if need be to fit the model's context length."""
    if model.positions is None or config.length.cutoff_len + completion_budget <= model.positions:
        return config
    limit = model.positions - completion_budget
    if limit <= config.length.reserved_label_len and not completion_budget:
        raise UserError(f"`reserved_label_len` fills the model's {limit} positions. Lower it.")
    if limit < 2:
        raise UserError(
            f"`max_completion_length` {completion_budget} leaves no room for a prompt in the "
            f"model's {model.positions} positions. Lower it."
        )
    log.warning(
        "`cutoff_len` is lowered to %d: the model has %d positions.", limit, model.positions
    )
    return replace(config, length=replace(config.length, cutoff_len=limit))
