"""A trainer's full weights, in the form that vLLM's loaders read."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

import safetensors.torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from raytune_llm.models.base import load_meta_model
from raytune_llm.models.model import Weights
from raytune_llm.models.parts import is_within, tower_paths
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tensor_files import in_batches
from raytune_llm.models.unused import read_as_stored

_MESSAGE_BYTES = 2**28  # or one tensor; a message can have 4 GiB, and a layer of experts more


def as_checkpoint(source: ModelSource, buckets: Iterable[Weights]) -> Iterator[bytes]:
    """The language model in safetensors messages, named and split as a checkpoint stores it."""
    meta_model = load_meta_model(source, None)
    state, sent = meta_model.state_dict(keep_vars=True), set()
    weights = (each for bucket in buckets for each in bucket.items())
    # A layer at a time, since a checkpoint may join several of a layer's weights.
    for _, group in groupby(weights, lambda each: re.sub(r"(\.\d+)\..*", r"\1", each[0])):
        layer = {name: weight.cpu() for name, weight in group}
        sent |= {id(state[name]) for name in layer}  # by identity, for tied weights
        yield from _messages(revert_weight_conversion(meta_model, layer))

    # vLLM wants every weight again, also those that are not trained, such as a router's bias.
    towers = tower_paths(meta_model)
    rest = {n for n, each in state.items() if id(each) not in sent and not is_within(n, towers)}
    if rest:
        yield from _messages(read_as_stored(source, meta_model, rest))


def _messages(weights: Mapping[str, Tensor]) -> Iterator[bytes]:
    for names in in_batches(weights, lambda name: weights[name].nbytes, _MESSAGE_BYTES):
        # Cloned, since safetensors refuses views of one tensor.
        yield safetensors.torch.save({name: weights[name].contiguous().clone() for name in names})
