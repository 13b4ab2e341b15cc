"""Finding and checking a run's models without loading them: policy, reward, reference, teacher."""

import logging
import math
from dataclasses import replace
from typing import cast

from raytune_llm.config.model import TUNER_KEYS, LoraInit, ModelSettings, TunerName
from raytune_llm.config.online_stages import OnlineConfig
from raytune_llm.config.option import changed
from raytune_llm.config.rewards import RewardSettings
from raytune_llm.config.train_config import TrainConfig, check_quantized, check_training
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError, some_of
from raytune_llm.models.find import (
    find_language_model,
    find_model,
    find_reference_model,
    find_reward_model,
    require_packages,
    with_rope_scaling,
    with_value_head,
)
from raytune_llm.models.lineage import trained_token_ids
from raytune_llm.models.source import ModelSource

log = logging.getLogger(__name__)


def labels_of(config: TrainConfig) -> int | None:
    return 1 if config.stage == "rm" else None


def find_policy(config: TrainConfig, length: int) -> tuple[TrainConfig, ModelSource]:
    """The model to train, and the config with the tuner type of any adapter that is continued."""
    model = with_rope_scaling(_find(config), length)
    if model.continues_adapter(config.tuning):
        config = _continuing(config, model)
    model = replace(model, tokenizer=replace(model.tokenizer, added=config.tuning.add_tokens))
    if isinstance(config, OnlineConfig) and config.samples:
        is_outside = config.sampler.infer_backend == "vllm" or bool(config.servers.rollout_url)
        model = replace(model, is_sampled_outside=is_outside)
    if config.tuning.freeze_language_model:
        if model.tokenizer.processor is None:
            raise UserError(
                f"{model.name} takes no images, so `freeze_language_model` leaves nothing to train."
            )
        model = replace(model, uses_towers=True)  # rows without images will be refused
    if model.is_quantized:
        _check_quantized(config, model)
    if config.names_modules:
        from raytune_llm.models.loading import tuned_meta_model

        tuned_meta_model(model, config.tuning, labels_of(config))
    return config, model


def _find(config: TrainConfig) -> ModelSource:
    labels, settings = labels_of(config), config.model
    model = with_value_head(find_model(settings)) if labels else find_language_model(settings)
    require_packages(model)
    if model.labels not in (None, 1):
        raise UserError(
            f"{model.name} has {model.labels} labels. An rm run can only continue from one."
        )
    if model.quantization and not (
        settings.quantization_bit or model.continues_adapter(config.tuning)
    ):
        log.info("%s is merged into the dequantised weights that it was trained on.", model.name)
        return model.for_merging()
    return model


def _continuing(config: TrainConfig, model: ModelSource) -> TrainConfig:
    """Check that the model's last adapter can be trained further. It keeps its own settings."""
    adapter, tuning = model.adapters[-1], config.tuning
    kind = str(adapter.config.get("peft_type")).lower()
    start_anew = "Set `create_new_adapter` to merge it and start another."
    if kind not in TUNER_KEYS or tuning.finetuning_type not in ("lora", kind):
        raise UserError(
            f"{adapter.repo} is a {kind} adapter, not {tuning.finetuning_type}. {start_anew}"
        )
    if tuning.add_tokens:
        ids = model.tokenizer.load().get_vocab()
        trained = trained_token_ids(adapter.config)
        whole = " ".join(adapter.config.get("modules_to_save") or [])
        if "embed" in whole or "wte" in whole:
            trained = set(ids.values())
        if new := [token for token in tuning.add_tokens if ids.get(token) not in trained]:
            raise UserError(f"{adapter.repo} does not train the token {new[0]}. {start_anew}")
    log.info("Continuing the adapter in %s.", adapter.repo)
    for key in TUNER_KEYS[tuning.finetuning_type].intersection(changed(tuning)):
        log.warning("`%s` has no effect, because that adapter keeps its own settings.", key)
    config = replace(config, tuning=replace(tuning, finetuning_type=cast(TunerName, kind)))
    check_training(config)
    return config


def _check_quantized(config: TrainConfig, model: ModelSource) -> None:
    tuning, kept = config.tuning, model.adapters[-1].config if model.adapters else {}
    init = str(kept.get("init_lora_weights", tuning.init_lora_weights)).partition("_")[0]
    effective = replace(tuning, init_lora_weights=cast(LoraInit, init))
    check_quantized(replace(config, tuning=effective), f"as {model.name} is loaded")
    is_packed = model.stored_quantization not in (None, "bitsandbytes")
    if is_packed and (tuning.finetuning_type not in ("lora", "vera") or tuning.use_dora):
        raise UserError(
            f"A model stored as {model.stored_quantization} takes lora without DoRA, or vera."
        )
    if model.adapters and config.tuning.create_new_adapter:
        raise UserError(
            "A quantised base takes one adapter, so `create_new_adapter` cannot merge into it. "
            "Continue the adapter, or merge it with `raytune-llm export`."
        )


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
    model.tokenizer.load()  # so that a missing tokenizer fails early
    return model


def find_reference(config: TrainConfig, policy: ModelSource) -> ModelSource | None:
    """None if the reference is the policy's starting weights."""
    if not config.reference.is_own_model:
        is_offline = config.compares_log_probs and not config.completion_budget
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
    """A model that reads the policy's token ids needs its vocabulary, and enough positions."""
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
