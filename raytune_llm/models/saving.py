"""Writing a trained network in the form that plain transformers and PEFT load."""

from collections.abc import Mapping
from pathlib import Path

import peft
import torch

from raytune_llm.data.chat.load import save_template
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.data.chat.tokenizer import TokenizerSource
from raytune_llm.models.loading import Network, unwrap


def save_network(
    network: Network,
    weights: Mapping[str, torch.Tensor],
    template: ChatTemplate,
    tokenizer: TokenizerSource,
    folder: Path,
) -> None:
    """`weights` are the trained ones, whole and in fp32: the network's own may be sharded."""
    model = unwrap(network)
    pad_id = None
    if model.can_generate():
        model.generation_config.eos_token_id = list(template.stop_ids)
    else:
        pad_id = model.config.pad_token_id = _classifier_pad_id(template, tokenizer)
    save_template(template, tokenizer, folder, pad_id)

    if isinstance(network, peft.PeftModel):
        network.save_pretrained(folder, state_dict=dict(weights), save_embedding_layers=False)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    else:
        # The weights as they were computed with, and the buffers that belong in a checkpoint.
        state = model.state_dict()
        state = {name: state[name] for name, _ in model.named_buffers() if name in state}
        state |= {name: weight.to(model.dtype) for name, weight in weights.items()}
        model.save_pretrained(folder, state_dict=state)


def _classifier_pad_id(template: ChatTemplate, source: TokenizerSource) -> int | None:
    """A pad token that ends no conversation: transformers scores the last token that is not it."""
    tokenizer = source.load()
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids]
    return next((id for id in candidates if id not in (None, *template.stop_ids)), None)
