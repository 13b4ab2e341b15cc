"""Finding the models that a run calls beside the one that it trains, without loading them."""

import logging
import math
from dataclasses import replace

from raytune_llm.config.model import ModelSettings
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.train_config import TrainConfig
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError, some_of
from raytune_llm.models.find import (
    find_language_model,
    find_reference_model,
    find_reward_model,
    require_packages,
)
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)


def find_rewards(
    rewards: RewardSettings, common: ModelSettings, policy: ModelSource
) -> list[ModelSource]:
    return [_find_reward(name, rewards, common, policy) for name in rewards.loaded_models]


def _find_reward(
    name: str, rewards: RewardSettings, common: ModelSettings, policy: ModelSource
) -> ModelSource:
    settings = rewards.model_beside(common, name)
    if rewards.reward_model_type == "lora":
        settings = replace(
            settings,
            model_name_or_path=policy.base.name,
            model_revision=policy.base.revision,
            adapter_name_or_path=(name, *settings.adapter_name_or_path),
        )
    model = find_reward_model(settings)
    require_packages(model)
    model.tokenizer.load()  # to find a missing one now
    return model


def find_reference(config: TrainConfig, policy: ModelSource) -> ModelSource | None:
    if not config.reference.is_own_model:
        is_offline = config.compares_passes and not config.answer_room
        if is_offline and not config.evaluation.do_train:
            log.warning("Without `ref_model` the model is its own reference, so every reward is 0.")
        return None
    model = find_reference_model(config.reference, policy)
    require_packages(model)
    return model


def find_teacher(config: TrainConfig) -> ModelSource | None:
    given = config.teacher
    if "teacher" not in config.roles or not given.teacher_model:
        return None
    model = find_language_model(
        config.model.of_another(
            given.teacher_model, given.teacher_adapters, given.teacher_model_revision
        )
    )
    require_packages(model)
    return model


def require_same_tokens(role: str, model: ModelSource, template: ChatTemplate, length: int) -> None:
    theirs = model.tokenizer.load().get_vocab()
    if unknown := [t for t, id in template.tokenizer.get_vocab().items() if theirs.get(t) != id]:
        raise UserError(
            f"The {role} {model.name} reads the policy's token ids, and has another "
            f"vocabulary: it differs in {some_of(unknown)}."
        )
    if (model.positions or math.inf) < length:
        raise UserError(
            f"The {role} takes {model.positions} tokens, and a sequence may have {length}. "
            "Lower `cutoff_len`."
        )
