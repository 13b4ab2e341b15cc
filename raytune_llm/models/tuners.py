"""Choosing the weights that are trained: a new PEFT adapter, some layers, or all of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import peft
import torch
import transformers
import yaml
from peft.utils import constants

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.option import refuse_unknown
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError, first_line
from raytune_llm.hub.repo import look_up
from raytune_llm.models.adapters import Network, task_of
from raytune_llm.models.base import DIRECT, WeightAccess
from raytune_llm.models.source import ModelSource
from raytune_llm.models.vocabulary import vocabulary_layers

log = logging.getLogger(__name__)

_ALL = (("all",), ("all-linear",))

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
    "boft": (peft.BOFTConfig, lambda t: {"boft_dropout": t.lora_dropout}),
    # Without this the adapter would start as noise, and not as the identity.
    "fourierft": (peft.FourierFTConfig, lambda t: {"init_weights": True}),
    "ia3": (peft.IA3Config, lambda t: {}),
    "miss": (peft.MissConfig, lambda t: {"r": t.rank, "miss_dropout": t.lora_dropout}),
}


def tune(
    model: Any, source: ModelSource, tuning: TuningSettings, access: WeightAccess = DIRECT
) -> Network:
    if tuning.finetuning_type == "full":
        return model.requires_grad_(True)
    if tuning.finetuning_type == "freeze":
        return _freeze(model, tuning)
    try:
        return peft.get_peft_model(model, adapter_config(model, source, tuning, access))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"PEFT cannot make this {tuning.finetuning_type} adapter: {first_line(error)}"
        ) from None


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
    arguments = own_arguments(tuning) | _targets(model, source, tuning, access)
    arguments |= {"task_type": task_of(model), "revision": source.base.revision}

    layers = vocabulary_layers(model)
    whole = {name for wanted in tuning.additional_target for name in _named(model, wanted)}
    saved = list(tuning.additional_target)
    if whole & layers.keys() and _is_tied(model):
        if tuning.finetuning_type != "lora":
            raise UserError("With tied embeddings, only lora can have them in `additional_target`.")
        # PEFT finds the head from the embeddings, and not always the other way round.
        others = [name for name in saved if not _ending_in(name, list(layers))]
        saved, whole = [*others, next(iter(layers)).rpartition(".")[2]], whole | layers.keys()
        arguments["ensure_weight_tying"] = True
    if saved:
        arguments["modules_to_save"] = saved
    if tuning.add_tokens and (partly := layers.keys() - whole):
        ids = source.tokenizer.load().convert_tokens_to_ids(list(tuning.add_tokens))
        # PEFT makes a tied head follow the embeddings.
        names = list(layers)[:1] if _is_tied(model) else sorted(partly)
        arguments["trainable_token_indices"] = {n.rpartition(".")[2]: sorted({*ids}) for n in names}
    return kind(**arguments | {key: typed(value) for key, value in tuning.peft_config.items()})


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


def target_names(model: Any, source: ModelSource, tuning: TuningSettings) -> list[str]:
    """The layer names that `lora_target` stands for in this model."""
    layers = [
        name
        for name, module in model.named_modules()
        if _is_linear(module) and name.startswith(f"{model.base_model_prefix}.")
    ]
    known = sorted({name.rpartition(".")[2] for name in layers})
    wanted: Sequence[str] = tuning.lora_target
    if wanted in _ALL:
        return known
    if wanted == ("default",):
        entry = look_up(source.base.name)
        usual = constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        wanted = (
            entry.lora_target.split()
            if entry
            else usual.get(model.config.model_type, ["q_proj", "v_proj"])
        )
    # PEFT raises only if no target at all matches.
    if unmatched := [target for target in wanted if not _ending_in(target, layers)]:
        raise UserError(
            f"`lora_target` {', '.join(unmatched)} matches no layer. "
            f"Use `all`, or some of: {', '.join(known)}."
        )
    return list(wanted)


def _targets(
    model: Any, source: ModelSource, tuning: TuningSettings, access: WeightAccess
) -> dict[str, Any]:
    names = target_names(model, source, tuning)
    if tuning.finetuning_type == "ia3":
        # It scales the input of the layers that end an MLP, and the output of the others.
        ends = ("down_proj", "c_proj", "dense_4h_to_h", "fc2")
        return {"target_modules": names, "feedforward_modules": [n for n in names if n in ends]}
    # PEFT's "all-linear" also reaches experts stacked in one weight, but no GPTQ or AWQ layer.
    is_all = tuning.lora_target in _ALL and not source.stored_quantization
    is_plain = not (tuning.lora_dropout or tuning.use_dora) and tuning.finetuning_type == "lora"
    is_plain &= tuning.init_lora_weights in ("default", "gaussian")
    if (
        is_all
        and not is_plain
        and any(len(access.shape(w)) == 3 for n, w in model.named_parameters() if ".experts." in n)
    ):
        log.warning(
            "The experts get no adapter: PEFT gives them only a plain LoRA, with no dropout."
        )
        is_all = False
    return {"target_modules": "all-linear" if is_all else names}


def _freeze(model: Any, tuning: TuningSettings) -> Any:
    depth = model.config.get_text_config().num_hidden_layers
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    layers = next((list(each) for each in lists if len(each) == depth), [])
    count = tuning.freeze_trainable_layers
    if abs(count) > len(layers):
        raise UserError(
            f"`freeze_trainable_layers` is {count}, and there are {len(layers)} layers."
        )

    chosen: list[Any] = layers[-count:] if count > 0 else layers[:-count]
    if tuning.freeze_trainable_modules != ("all",):
        inside = torch.nn.ModuleList(chosen)
        chosen = [
            inside.get_submodule(name)
            for wanted in tuning.freeze_trainable_modules
            for name in _named(inside, wanted, "freeze_trainable_modules")
        ]
    chosen += [model.get_submodule(n) for t in tuning.additional_target for n in _named(model, t)]
    if tuning.add_tokens:
        chosen += vocabulary_layers(model).values()
    if not model.can_generate():
        chosen += [child for child in model.children() if child is not model.base_model]
    model.requires_grad_(False)
    for module in chosen:
        module.requires_grad_(True)
    return model


def _named(model: Any, wanted: str, key: str = "additional_target") -> list[str]:
    names = [
        n for n, module in model.named_modules() if next(module.parameters(), None) is not None
    ]
    if found := _ending_in(wanted, names):
        return found
    known = sorted({last for name in names if (last := name.rpartition(".")[2]).isidentifier()})
    raise UserError(f"`{key}` {wanted} matches no module. Use some of: {', '.join(known)}.")


def _ending_in(wanted: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{wanted}")]


def _is_linear(module: torch.nn.Module) -> bool:
    """GPTQ's and AWQ's layers are known by their packed weight."""
    return isinstance(module, torch.nn.Linear | transformers.Conv1D) or hasattr(module, "qweight")


def _is_tied(model: Any) -> bool:
    return model.can_generate() and getattr(model.config, "tie_word_embeddings", False)
