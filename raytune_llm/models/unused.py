"""The parts of a checkpoint that a run never uses, and that a saved model must still have.

They are the towers for what its rows do not hold, and tensors that transformers does not load at
all, such as the layers for multi-token prediction. Those towers' weights are taken out of the
model, so no engine or device sees them. What is saved comes straight from the base's files, which
are mapped and not read.
"""

import logging
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import core_model_loading as conversion
from transformers import utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict

from raytune_llm.errors import some_of
from raytune_llm.hub.repo import Repo
from raytune_llm.models.adapters import read_stored
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.origin import read_json
from raytune_llm.models.parts import is_within
from raytune_llm.models.renaming import PEFT_PREFIX
from raytune_llm.models.source import ModelSource
from raytune_llm.models.towers import unused_towers

log = logging.getLogger(__name__)

# Old checkpoints store these constants, which models compute for themselves.
_CONSTANT = re.compile(r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")


def release_towers(model: Any, source: ModelSource) -> None:
    """Set the unused towers' weights to None. An adapter's own stay, frozen, to be saved."""
    if not (towers := unused_towers(model, source)):
        return
    tensors = dict(_tensors(model))
    shared = {id(tensor) for name, tensor in tensors.items() if not is_within(name, towers)}
    for name, tensor in tensors.items():
        if id(tensor) in shared:
            continue
        if ".default" in name:
            tensor.requires_grad_(False)
        else:
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, None)


def set_aside_unused(model: Any, source: ModelSource) -> None:
    """`release_towers` for a model that is saved whole. `with_unused` then adds what it lacks."""
    # Saving undoes these. Under ZeRO-3, transformers also lists those that it did not apply.
    if steps := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [step for step in steps if step.was_used()]
    towers = unused_towers(model, source)
    is_quantized = bool(source.stored_quantization or source.dequantized_format)
    # The files do not have these as the model has them, so the model's own are kept on the CPU.
    changed = towers if is_quantized else _adapted(model, source, towers)
    own = {n: t.cpu() for n, t in model.state_dict().items() if is_within(n, changed)}

    stored = _stored_tensors(source.base, getattr(model.config, "transformers_weights", None))
    names = _loaded_names(load_meta_model(source, None if model.can_generate() else 1), stored)
    as_stored = [tower for tower in towers if tower not in changed]
    kept = [key for key, name in names.items() if is_within(name, as_stored)]
    if model.can_generate():  # a classifier has no use for a head of any kind
        ignored = [key for key in stored if key not in names and not _CONSTANT.search(key)]
        kept += _copyable(ignored, names, model, source)
    vars(model)["unused"] = in_stored_format(model, own) | {key: stored[key] for key in kept}
    release_towers(model, source)


def with_unused(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a whole checkpoint, in its files' format: `state`, and those set aside."""
    return unused_tensors(model) | in_stored_format(model, state)


def read_as_stored(
    source: ModelSource, meta_model: Any, names: Container[str]
) -> dict[str, Tensor]:
    """The tensors of the base's files that load into the named weights."""
    stored = _stored_tensors(source.base, getattr(meta_model.config, "transformers_weights", None))
    loaded = _loaded_names(meta_model, stored)
    return {key: stored[key] for key, name in loaded.items() if name in names}


def unused_tensors(model: Any) -> dict[str, Tensor]:
    return vars(model).get("unused", {})


def in_stored_format(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return conversion.revert_weight_conversion(model, dict(state))


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _adapted(model: Any, source: ModelSource, towers: list[str]) -> list[str]:
    """The towers that one of the merged adapters has weights for."""
    names = [
        key.removeprefix(PEFT_PREFIX)
        for adapter in (source.adapters if towers else ())
        for key in read_stored(model, adapter)[1]
    ]
    return [tower for tower in towers if any(is_within(name, [tower]) for name in names)]


def _stored_tensors(repo: Repo, named: str | None) -> dict[str, Tensor]:
    """The tensors of the files that transformers loads, mapped into memory.

    `named` is the file or the index that the config names, if it does.
    """
    usual = (utils.SAFE_WEIGHTS_NAME, utils.WEIGHTS_NAME)
    for single in (named.removesuffix(".index.json"),) if named else usual:
        if file := repo.file(single):
            return load_state_dict(file)
        if index := repo.file(f"{single}.index.json"):
            shards = map(repo.file, sorted(set(read_json(index)["weight_map"].values())))
            return {k: t for s in filter(None, shards) for k, t in load_state_dict(s).items()}
    return {}


def _loaded_names(meta_model: Any, stored: Mapping[str, Tensor]) -> dict[str, str]:
    """For each stored tensor that transformers loads, the name of the weight that it goes into."""
    steps, state = get_model_conversion_mapping(meta_model), meta_model.state_dict()
    renamings = [step for step in steps if isinstance(step, conversion.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, conversion.WeightConverter)]
    names, prefix = {}, meta_model.base_model_prefix
    for key in sorted(stored, key=conversion.dot_natural_key):  # some renamings depend on order
        name, _ = conversion.rename_source_key(key, renamings, converters, prefix, state)
        if name in state or key in state:
            names[key] = name if name in state else key
    return names


def _copyable(
    ignored: list[str], loaded: Mapping[str, str], model: Any, source: ModelSource
) -> list[str]:
    """The tensors that transformers ignores, unless they no longer fit. The log says which."""

    def layer_of(key: str) -> str:
        return key.partition(".weight")[0] if ".weight" in key else key.rpartition(".")[0]

    obstacle = None
    if source.stored_quantization or source.dequantized_format:
        layers = set(map(layer_of, loaded))  # their scales have been used
        ignored = [key for key in ignored if layer_of(key) not in layers]
        obstacle = "the base is stored quantised"
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    if depth != source.base_config.get("num_hidden_layers", depth):
        obstacle = "the number of layers has changed"
    if not ignored:
        return []
    subject = f"transformers does not load {some_of(ignored, most=2)} of {source.base}."
    if obstacle:
        log.warning("%s They are left out of the saved model, because %s.", subject, obstacle)
        return []
    log.info("%s They are copied into the saved model unchanged.", subject)
    return ignored
