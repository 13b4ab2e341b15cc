"""LLaMA-Factory's reward models: a language model, with a head in a file of its own."""

import torch
from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict

from raytune_llm.errors import UserError, first_line
from raytune_llm.models.source import ModelSource


def read_value_head(source: ModelSource) -> tuple[torch.Tensor, float]:
    """Its weight and its bias."""
    assert source.value_head is not None
    repo, name = source.value_head
    try:
        stored = load_state_dict(str(repo.file(name)))
        weight, bias = stored["v_head.summary.weight"], float(stored["v_head.summary.bias"])
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"Cannot read a value head from {repo}/{name}: {first_line(error)}"
        ) from None
    if weight.shape != (1, source.base_config["hidden_size"]):
        raise UserError(f"The value head in {repo} does not fit {source.base}.")
    return weight, bias
