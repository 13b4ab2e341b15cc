"""Choosing the weights that are trained: a new PEFT adapter, some layers, or all of them."""

import copy
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import peft
import torch
import yaml
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import constants

from raytune_llm.config.model import TuningSettings, VisionPart
from raytune_llm.config.option import refuse_unknown
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError, first_line
from raytune_llm.hub.repo import look_up
from raytune_llm.models.adapter_keys import unloadable
from raytune_llm.models.adapters import Network, task_of, unwrap, wrap
from raytune_llm.models.base import DIRECT, WeightAccess
from raytune_llm.models.llama_pro import expand, spaced_layers
from raytune_llm.models.parts import (
    decoder_layers,
    decoder_path,
    is_within,
    tower_paths,
)
from raytune_llm.models.source import ModelSource
from raytune_llm.models.targets import (
    ALL,
    NOT_IN_ALL,
    LinearMap,
    Obstacle,
    ending_in,
    kinds_of,
    linear_maps,
    named_maps,
    peft_names,
    plain_layers,
)
from raytune_llm.models.towers import VisionParts
from raytune_llm.models.vocabulary import vocabulary_layers

log = logging.getLogger(__name__)

_QUERY_AND_VALUE = ["q_proj", "v_proj", "q_b_proj", "kv_b_proj", "qkv_proj"]
_MLP_ENDS = ("down_proj", "c_proj", "dense_4h_to_h", "fc2")
# The arguments of a LoRA that PEFT refuses on experts.
_NOT_FOR_EXPERTS = {"lora_dropout", "lora_bias", "fan_in_fan_out", "use_dora", "velora_config"}

_Arguments = Callable[[TuningSettings], dict[str, Any]]

_TUNERS: dict[str, tuple[Any, _Arguments]] = {
    "lora": (
        peft.LoraConfig,
        lambda t: {
            "r": t.rank,
            "lora_alpha": t.alpha,
            "lora_dropout": t.lora_dropout,
            "use_rslora": t.use_rslora,
            "use_dora": t.use_dora,
            "init_lora_weights": t.init_lora_weights == "default" or t.init_lora_weights,
        },
    ),
    "adalora": (
        peft.AdaLoraConfig,
        lambda t: {
            "target_r": t.rank,
            "init_r": t.rank + (t.rank + 1) // 2,
            "lora_alpha": t.alpha,
            "lora_dropout": t.lora_dropout,
            "total_step": 2**31,  # until the optimiser is told the number of updates
        },
    ),
    "vera": (peft.VeraConfig, lambda t: {"r": t.rank, "vera_dropout": t.lora_dropout}),
    "oft": (
        peft.OFTConfig,
        lambda t: {
            "r": t.oft_rank,
            "oft_block_size": t.block_size,
            "module_dropout": t.module_dropout,
        },
    ),
    "boft": (peft.BOFTConfig, lambda t: {"boft_dropout": t.lora_dropout}),
    # Without this the adapter would start as noise, and not as the identity.
    "fourierft": (peft.FourierFTConfig, lambda t: {"init_weights": True}),
    "ia3": (peft.IA3Config, lambda t: {}),
    "miss": (peft.MissConfig, lambda t: {"r": t.rank, "miss_dropout": t.lora_dropout}),
}


def tune(
    model: Any, source: ModelSource, tuning: TuningSettings, access: WeightAccess = DIRECT
) -> Network:
    if tuning.freeze_language_model and not tuning.makes_adapter:
        is_full = tuning.finetuning_type == "full"  # which does not read `additional_target`
        return _train_only(model, [], replace(tuning, additional_target=()) if is_full else tuning)
    if tuning.finetuning_type == "full":
        if count := tuning.lisa_activated_layers:
            _layers_at_least(model, count, "lisa_activated_layers")
        return model.requires_grad_(True)
    if tuning.finetuning_type == "freeze":
        return _train_only(model, _unfrozen(model, tuning), tuning)
    if tuning.finetuning_type == "llamapro":
        return _train_only(model, expand(model, tuning), tuning)
    try:
        return wrap(model, adapter_config(model, source, tuning, access))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"PEFT cannot make this {tuning.finetuning_type} adapter: {first_line(error)}"
        ) from None


def apply_freezing(network: Network, source: ModelSource, tuning: TuningSettings) -> Network:
    """Make a tuned network that keeps its vision tower follow the three `freeze_` switches."""
    if not source.uses_towers:
        return network
    model, unfrozen = unwrap(network), tuning.unfrozen_vision_parts
    parts, trained = VisionParts.of(model), set()
    for name, weight in model.named_parameters():
        if part := parts.part_of(name):
            is_tuned = weight.requires_grad or not tuning.makes_adapter
            weight.requires_grad_(is_tuned and part in unfrozen)
        elif tuning.freeze_language_model and _adapts_a_layer(name):
            weight.requires_grad_(False)
        if weight.requires_grad:
            trained.add(part)
    wanted = [*unfrozen, *[None] * (not tuning.freeze_language_model)]
    for part in (each for each in wanted if each not in trained):
        key = part.value if part else "freeze_language_model"
        advice = f"Set `{key}: true`"
        if source.continues_adapter(tuning):
            advice += ", or `create_new_adapter` to merge the adapter and start another"
        raise UserError(f"`{key}` is false, and that part has no weight to train. {advice}.")
    return network


def _adapts_a_layer(weight: str) -> bool:
    return ".default" in weight and not re.search("modules_to_save|trainable_tokens", weight)


def adapter_config(
    model: Any, source: ModelSource, tuning: TuningSettings, access: WeightAccess = DIRECT
) -> Any:
    kind, own_arguments = _TUNERS[tuning.finetuning_type]
    known = [each.name for each in fields(kind)]
    refuse_unknown(tuning.peft_config, known, "peft_config.")
    if "_niter_" in str(tuning.peft_config.get("init_lora_weights")):
        raise UserError(
            "PiSSA's fast SVD is random, so no one could make this adapter's base again. "
            "Set `init_lora_weights: pissa`."
        )
    arguments = own_arguments(tuning)
    arguments |= {"task_type": task_of(model), "revision": source.base.revision}

    layers = vocabulary_layers(model)
    whole = {name for wanted in tuning.additional_target for name in _named(model, wanted)}
    saved = peft_names(model, whole)
    if whole & layers.keys() and _is_tied(model):
        if tuning.finetuning_type != "lora":
            raise UserError("With tied embeddings, only lora can have them in `additional_target`.")
        # PEFT finds the head from the embeddings, and not always the other way round.
        others = [name for name in saved if not ending_in(name, list(layers))]
        saved, whole = [*others, next(iter(layers)).rpartition(".")[2]], whole | layers.keys()
        arguments["ensure_weight_tying"] = True
    saved += _vision_saved_whole(model, source, tuning)
    arguments |= _targets(model, source, tuning, saved, access)
    if saved:
        arguments["modules_to_save"] = saved
    if tuning.add_tokens and (partly := layers.keys() - whole):
        ids = source.tokenizer.load().convert_tokens_to_ids(list(tuning.add_tokens))
        # PEFT makes a tied head follow the embeddings.
        names = list(layers)[:1] if _is_tied(model) else sorted(partly)
        arguments["trainable_token_indices"] = {n.rpartition(".")[2]: sorted({*ids}) for n in names}
    return kind(**arguments | typed(tuning.peft_config))


def typed(value: Any) -> Any:
    """Config files and flags give text, and PEFT's fields have no types to convert it by."""
    if isinstance(value, list):
        return list(map(typed, value))
    if isinstance(value, dict):
        return {key: typed(each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    for read in (int, float, partial(parse_yaml, loader=yaml.SafeLoader)):
        try:
            return read(value)
        except ValueError:
            continue
    return value


def find_targets(
    model: Any, source: ModelSource, tuning: TuningSettings, access: WeightAccess = DIRECT
) -> list[LinearMap]:
    """The linear maps of `lora_target` and of unfrozen vision parts. An obstacle keeps one out."""
    maps, wanted = linear_maps(model, access), tuning.lora_target
    if wanted == ("default",):
        wanted = _usual_targets(model, source, maps)
    found = [] if tuning.freeze_language_model else named_maps(model, maps, wanted)
    if source.uses_towers:
        found += _vision_layers(model, tuning.unfrozen_vision_parts)
    if tuning.finetuning_type == "lora":
        lost = unloadable(model, {each.module for each in found if not each.obstacle})
        found = [m._replace(obstacle=Obstacle.REFUSED) if m.module in lost else m for m in found]
    if _suits_experts(tuning) and not source.is_sampled_outside:
        return found
    obstacle = Obstacle.SAMPLED_OUTSIDE if _suits_experts(tuning) else Obstacle.NEEDS_LORA
    return [m._replace(obstacle=m.obstacle or obstacle) if m.is_stacked else m for m in found]


def _vision_layers(model: Any, wanted: Sequence[VisionPart]) -> list[LinearMap]:
    parts = VisionParts.of(model)
    return plain_layers(model, lambda name: parts.part_of(name) in wanted)


def _vision_saved_whole(model: Any, source: ModelSource, tuning: TuningSettings) -> list[str]:
    """An unfrozen projector with no linear layer, such as Gemma 3's, is trained in full."""
    is_unfrozen = source.uses_towers and not tuning.freeze_multi_modal_projector
    if not is_unfrozen or _vision_layers(model, [VisionPart.PROJECTOR]):
        return []
    modules = dict(model.named_modules())
    return peft_names(model, [name for name in VisionParts.of(model).projector if name in modules])


def _usual_targets(model: Any, source: ModelSource, maps: Sequence[LinearMap]) -> tuple[str, ...]:
    """The catalogue's set, or PEFT's, or the queries and values; all, if the model has none."""
    entry = look_up(source.base.name)
    usual = constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    types = (model.config.model_type, model.config.get_text_config().model_type)
    names = [each.name for each in maps if not each.obstacle]
    for wanted in (entry and entry.lora_target.split(), *map(usual.get, types), _QUERY_AND_VALUE):
        if isinstance(wanted, list) and (found := [t for t in wanted if ending_in(t, names)]):
            return tuple(found)
    return ("all",)


def _suits_experts(tuning: TuningSettings) -> bool:
    if tuning.finetuning_type != "lora":
        return False
    given = _TUNERS["lora"][1](tuning) | typed(tuning.peft_config)
    is_variant = any(value for key, value in given.items() if key in _NOT_FOR_EXPERTS)
    return not is_variant and given["init_lora_weights"] in (True, False, "gaussian")


def _targets(
    model: Any, source: ModelSource, tuning: TuningSettings, saved: list[str], access: WeightAccess
) -> dict[str, Any]:
    """PEFT's arguments that name the targets. Modules in `saved` are trained in full instead."""
    if source.recorded_targets:
        return copy.deepcopy(source.recorded_targets)
    given = typed(tuning.peft_config)
    if "target_modules" in given:
        return {}
    limits = SimpleNamespace(**given | {"modules_to_save": given.get("modules_to_save", saved)})
    found = [each for each in find_targets(model, source, tuning, access) if _allows(limits, each)]
    if tuning.use_llama_pro:
        blocks = spaced_layers(model, tuning.freeze_trainable_layers)
        paths = [name for name, module in model.named_modules() if module in blocks]
        found = [each for each in found if is_within(each.name, paths + tower_paths(model))]
    is_all = tuning.lora_target in ALL
    usual = [each for each in found if not (is_all and each.obstacle in NOT_IN_ALL)]
    left_out = describe_left_out(usual)
    if not (chosen := [each for each in found if not each.obstacle]):
        if tuning.freeze_language_model:
            raise UserError(
                "`freeze_language_model` leaves no linear layer to adapt. To train only this "
                "projector, set `finetuning_type: full`."
            )
        raise UserError(" ".join(["`lora_target` leaves no layer to adapt.", *left_out]))
    if model.device.type != "meta":  # `check` has its own report
        for line in left_out:
            log.warning("%s", line)

    names = peft_names(model, {each.name for each in chosen if not each.is_stacked})
    arguments: dict[str, Any] = {"target_modules": names}
    if stacked := {each.name for each in chosen if each.is_stacked}:
        arguments["target_parameters"] = peft_names(model, stacked)
    if tuning.finetuning_type == "ia3":
        # It scales the input of the layers that end an MLP, and the output of the others.
        arguments["feedforward_modules"] = [n for n in names if n.rpartition(".")[2] in _MLP_ENDS]
    return arguments


def _allows(limits: SimpleNamespace, target: LinearMap) -> bool:
    """Whether `exclude_modules`, `layers_to_transform` and the like let a target through.

    PEFT would apply them to layers, and not to experts.
    """
    config = SimpleNamespace(**vars(limits), target_modules=[target.module.rpartition(".")[2]])
    return bool(check_target_module_exists(config, target.module))


def describe_left_out(maps: Sequence[LinearMap]) -> list[str]:
    """A sentence for each obstacle, with the kinds of map that it keeps from having an adapter."""
    return [
        f"No adapter on {', '.join(kinds)}: {obstacle.value}."
        for obstacle in Obstacle
        if (kinds := kinds_of(each.name for each in maps if each.obstacle is obstacle))
    ]


def _layers_at_least(model: Any, count: int, key: str) -> list[Any]:
    if abs(count) > len(layers := list(decoder_layers(model))):
        raise UserError(f"`{key}` is {count}, and there are {len(layers)} layers.")
    return layers


def _unfrozen(model: Any, tuning: TuningSettings) -> list[Any]:
    """The modules of the decoder's layers that `finetuning_type: freeze` trains."""
    count = tuning.freeze_trainable_layers
    layers = _layers_at_least(model, count, "freeze_trainable_layers")
    chosen = layers[-count:] if count > 0 else layers[:-count]
    if tuning.use_llama_pro:
        chosen = spaced_layers(model, count)
    if tuning.freeze_trainable_modules != ("all",):
        inside = torch.nn.ModuleList(chosen)
        chosen = [
            inside.get_submodule(name)
            for wanted in tuning.freeze_trainable_modules
            for name in _matching(wanted, _with_weights(inside), "freeze_trainable_modules")
        ]
    return chosen


def _train_only(model: Any, chosen: list[Any], tuning: TuningSettings) -> Any:
    """Freeze all but these modules, `additional_target`, new tokens and a classifier's head."""
    chosen += [model.get_submodule(n) for t in tuning.additional_target for n in _named(model, t)]
    if tuning.add_tokens:
        chosen += vocabulary_layers(model).values()
    if not model.can_generate():
        beside = [*tower_paths(model), decoder_path(model).partition(".")[0]]
        chosen += [child for name, child in model.named_children() if name not in beside]
    model.requires_grad_(False)
    for module in chosen:
        module.requires_grad_(True)
    return model


def _named(model: Any, wanted: str) -> list[str]:
    """The modules outside the towers that an `additional_target` stands for."""
    towers = tower_paths(model)
    return _matching(wanted, [n for n in _with_weights(model) if not is_within(n, towers)])


def _with_weights(module: Any) -> list[str]:
    return [n for n, each in module.named_modules() if next(each.parameters(), None) is not None]


def _matching(wanted: str, names: Sequence[str], key: str = "additional_target") -> list[str]:
    if found := ending_in(wanted, names):
        return found
    known = sorted({last for name in names if (last := name.rpartition(".")[2]).isidentifier()})
    raise UserError(
        f"`{key}` {wanted} matches no module of the language model. "
        f"Use some of: {', '.join(known)}."
    )


def _is_tied(model: Any) -> bool:
    return model.can_generate() and getattr(model.config, "tie_word_embeddings", False)
