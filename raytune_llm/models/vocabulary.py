"""The rows of a model's embeddings and head that stand for new or untrained tokens."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from raytune_llm.models.source import ModelSource

_ROWS_AT_ONCE = 4096


def grow_embeddings(model: Any, source: ModelSource) -> None:
    """Add rows for the tokens that the base lacks. They start at the mean of the others."""
    own = replace(source.tokenizer, repo=source.base, added=())
    if source.tokenizer == own:
        return
    tokens = len(source.tokenizer.load())
    rows = model.get_input_embeddings().num_embeddings
    # Some stock tokenizers have a token or two that their model has no row for.
    if tokens > rows and (source.tokenizer.added or tokens > len(own.load())):
        with torch.random.fork_rng():
            torch.manual_seed(0)  # each process that loads this model must get the same rows
            model.resize_token_embeddings(tokens, mean_resizing=model.device.type != "meta")


def vocabulary_layers(model: Any) -> dict[str, Any]:
    """The embeddings and, in a language model, the head."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: module for name, module in model.named_modules() if module in layers}


def is_partly_trained(layer: Any) -> bool:
    """Whether PEFT has wrapped it to train a few of its rows."""
    return hasattr(layer, "token_adapter")


@torch.no_grad()
def untrained(layers: Iterable[Any], ids: Iterable[int]) -> list[int]:
    """Those of `ids` whose row is frozen, and nearly zero or nearly equal to another token's.

    That is how a row ends up if its token never occurred in training.
    """
    found, ids = set(), sorted(set(ids))
    for layer in layers:
        rows = layer.weight
        trained = layer.token_adapter.token_indices["default"] if is_partly_trained(layer) else ()
        if trained or not rows.requires_grad:
            frozen = (id for id in ids if id < len(rows) and id not in trained)
            found |= {id for id in frozen if _looks_untrained(rows, id)}
    return sorted(found)


def _looks_untrained(rows: Tensor, id: int) -> bool:
    own, usual = rows[id].float(), rows[:: len(rows) // 256 + 1].float().norm(dim=1).median()
    if own.norm() < 0.01 * usual:
        return True
    chunks = rows.split(_ROWS_AT_ONCE)
    return sum(int((F.pairwise_distance(c.float(), own) < 0.05 * usual).sum()) for c in chunks) > 1
