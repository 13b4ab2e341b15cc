"""Comparing, at load, what we compute for an image with what the model's own forward pass does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytune_llm.data.groups import Completion, Group
from raytune_llm.data.images.image import Image
from raytune_llm.data.images.tokens import ImageToken
from raytune_llm.errors import UserError
from raytune_llm.models.image_inputs import ImageInputs, lay_out, stretches_of
from raytune_llm.models.vision import DecoderCall, VisionTower


class ImageProbe(NamedTuple):
    """A row with an image among a few words."""

    group: Group  # its prompt ends with the image
    start: int  # of the image
    inputs: ImageInputs
    expected: Tensor  # [tokens, hidden] the model's own last states, from the image on


def probe_tower(tower: VisionTower, decoder: Any) -> ImageProbe:
    """Also tells the tower how the model places and masks an image. Needs the model's attention."""
    call, states = tower.dummy_call(), []
    with decoder.register_forward_hook(lambda _, args, output: states.append(output[0][0])):
        call.run()
    token = ImageToken(Image("", (0, 0), b""), call.ids[call.start : call.stop])
    prompt = call.ids[: call.start] + token.repeated()
    group = Group(prompt, [Completion.trained(call.ids[call.stop :])])
    tower.has_mrope = call.features.offsets is not None
    tower.two_way = _two_way_layers(call)
    advance = call.features.advance
    inputs = lay_out(
        stretches_of([group]), {token: call.features}, lambda _: advance, tower.two_way
    )
    _require_plain_text(call, inputs)
    _require_same_positions(call, inputs)
    return ImageProbe(group, call.start, inputs, states[0][call.start :])


def _require_plain_text(call: DecoderCall, inputs: ImageInputs) -> None:
    """Gemma 3n has other embeddings for an image's two delimiters, which a median would miss."""
    is_text = torch.from_numpy(inputs.rows < 0)
    given = call.arguments["inputs_embeds"][0][is_text]
    if not torch.equal(given, call.embedded[is_text].to(given)):
        raise UserError("it changes the embeddings of the tokens around an image.")


def _require_same_positions(call: DecoderCall, inputs: ImageInputs) -> None:
    """An image's positions must move with its place in the row. HunYuan-VL's start at 0."""
    if inputs.positions is None or call.features.offsets is None:
        return
    own = call.arguments["position_ids"][:, 0].cpu().numpy()
    if call.features.offsets.min() < 0 or not np.array_equal(own, inputs.positions):
        raise UserError("it has its own way to number the positions of an image.")


def _two_way_layers(call: DecoderCall) -> frozenset[bool]:
    """Read from the masks, since rounding in 16 bits could hide the difference in the outputs."""
    masks = call.arguments.get("attention_mask")
    by_kind = masks if isinstance(masks, Mapping) else {"full": masks, "sliding": masks}
    is_feature = np.zeros(len(call.ids), bool)
    is_feature[call.start : call.stop] = call.features.is_feature
    block = torch.from_numpy(np.where(is_feature, (~is_feature).cumsum(), -1))
    later_in_block = ((block[:, None] == block) & (block >= 0)).triu(1)
    layers = set()
    for kind, mask in by_kind.items():
        if isinstance(mask, Tensor) and mask.ndim == 4:
            later = (mask if mask.dtype == torch.bool else mask == 0)[0, 0].cpu().triu(1)
            if later.any() and not torch.equal(later, later_in_block):
                raise UserError("its attention is not causal outside an image.")
            if later.any():
                layers.add(kind.startswith("sliding"))
    return frozenset(layers)
