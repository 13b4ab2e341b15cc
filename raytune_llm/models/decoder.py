"""Running a model's decoder on a batch: packed where that gives the same states, else padded.

`decoder_check.py` finds out which at load. A hybrid's recurrent layers follow the same spans as its
attention: see `recurrent_layout.py`.
"""

import logging
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from raytune_llm.config.model import ForwardSettings
from raytune_llm.models.base import WeightAccess
from raytune_llm.models.batch import Batch, Span, make_batch
from raytune_llm.models.body import body_of
from raytune_llm.models.decoder_check import DecoderCheck, known_obstacle
from raytune_llm.models.fusion import fuse_layers
from raytune_llm.models.hardware import to_device
from raytune_llm.models.image_inputs import ImageInputs, read_images, stretches_of
from raytune_llm.models.indexer import find_indexers
from raytune_llm.models.micro_batcher import MicroBatcher
from raytune_llm.models.packed_layout import PackedLayout
from raytune_llm.models.packing import Packing, ReadTokens, use_packing
from raytune_llm.models.parts import decoder_of
from raytune_llm.models.prefix_tree import prefix_tree, rows_of
from raytune_llm.models.recurrent import MixerLayout, wrap_mixers
from raytune_llm.models.recurrent_layout import SpanLayout, StateProbe
from raytune_llm.models.row_rope import RowRope
from raytune_llm.models.sequence_parallel import NO_SEQUENCE_PARALLEL
from raytune_llm.models.vision import tower_of

log = logging.getLogger(__name__)


DEFAULT_FORWARD = ForwardSettings()


class Hidden(NamedTuple):
    states: Tensor  # [tokens, hidden], of the last layer
    router_loss: Tensor | None = None  # the experts' weighted load-balancing loss, in training
    places: Tensor | None = None  # of the batch's tokens in `states`, if those are a tree's

    def at(self, tokens: Tensor) -> Tensor:
        """The states of these tokens of the batch."""
        index = tokens if self.places is None else self.places.index_select(0, tokens)
        return self.states.index_select(0, index.to(self.states.device))


class Decoder:
    """Computes a batch's last hidden states. It does not own the model's weights."""

    def __init__(self, model: Any, settings: ForwardSettings = DEFAULT_FORWARD) -> None:
        self._decoder, self._embeddings = decoder_of(model), model.get_input_embeddings()
        has_values = model.device.type != "meta"  # not in `check`, which so compares nothing
        self.body = body_of(model) if has_values else self._decoder
        self.sequence_parallel = NO_SEQUENCE_PARALLEL
        self.rope = RowRope(model)
        self.mixers = wrap_mixers(self._decoder)
        # Whether they can start several tokens from a state. If not, they read a prompt again.
        self.carries_states = True
        self.has_indexers = bool(find_indexers(self._decoder))
        self.tower = tower_of(model)
        check = DecoderCheck(self, model)
        obstacle = known_obstacle(model, bool(self.mixers))
        if has_values and not obstacle:
            obstacle = check.try_packed()
        self.is_packed = obstacle is None
        self.last_mlp: nn.Module | None = None  # if it may skip the tokens that are not read
        name = model.config.model_type
        if has_values and obstacle and model.get_output_embeddings() is not None:
            check.require_causal()
        if obstacle:
            log.warning("%s runs on padded rows, which is slower: %s.", name, obstacle)
        if obstacle and settings.shift_attn:
            log.warning("`shift_attn` has no effect on padded rows.")
        elif self.has_indexers and settings.shift_attn:
            log.warning("`shift_attn` has no effect, because %s selects its own keys.", name)
            settings = replace(settings, shift_attn=False)
        if (
            settings.router_aux_loss_coef
            and "router_logits" not in self._decoder.can_record_outputs
        ):
            log.warning(
                "`router_aux_loss_coef` has no effect, because %s reports no routing.", name
            )
            settings = replace(settings, router_aux_loss_coef=0.0)
        self._training_settings = settings
        if has_values and self.tower and not self.tower.is_checked:
            self.tower.obstacle, self.tower.is_checked = check.try_images(self.tower), True

    @property
    def is_by_row(self) -> bool:
        return _is_by_row(self._training_settings)

    @property
    def balances_experts(self) -> bool:
        return bool(self._training_settings.router_aux_loss_coef)

    def fuse(self, model: Any, access: WeightAccess) -> None:
        fuse_layers(self._decoder, access)
        if self.is_packed and model.device.type != "meta":
            self.last_mlp = DecoderCheck(self, model).find_last_mlp()

    def runnable(self, batch: Batch) -> Batch:
        """The batch to call this with: completions whose RoPE differs each get their own prompt."""
        groups = MicroBatcher(False, self.rope.are_alike).split_unshared(batch.groups)
        if len(groups) == len(batch.groups):
            return batch
        return make_batch(groups, batch.ids.device, batch.tower_passes)

    def __call__(self, batch: Batch, training: bool = False, read: Tensor | None = None) -> Hidden:
        """With `read`, only the states of those tokens of the batch are valid."""
        settings = self._training_settings if training else DEFAULT_FORWARD
        images = read_images(self.tower, stretches_of(batch.groups), batch.tower_passes)
        if self.is_packed:
            return self.packed(batch, settings, read, images)
        return self.padded(batch, settings, images)

    def unmasked(self, ids: Tensor) -> Tensor | None:
        """The `attention_mask` of a packed batch, which hides nothing.

        Without one, transformers searches the positions for rows, and waits for the GPU. For a
        hybrid it would also wait to search a mask of two dimensions for padding, and an
        indexer takes no other.
        """
        if self.mixers and self.has_indexers:
            return None
        mask = torch.ones_like(ids, dtype=torch.bool)
        return mask[None] if self.mixers else mask

    def packed(
        self,
        batch: Batch,
        settings: ForwardSettings = DEFAULT_FORWARD,
        read: Tensor | None = None,
        images: ImageInputs | None = None,
    ) -> Hidden:
        if not self.rope.are_alike(lengths := [group.length for group in batch.groups]):
            sizes = torch.tensor([group.size for group in batch.groups])
            of_tokens = torch.tensor(self.rope.longest_alike(lengths)).repeat_interleave(sizes)
            local = self.sequence_parallel.local_tokens(of_tokens)
            with self.rope.by_length(local[None].clamp(min=1)):
                return self.run_spans(batch.ids, batch.positions, batch.spans, settings, images)
        if _is_by_row(settings):
            return self.run_spans(batch.ids, batch.positions, batch.spans, settings, images)
        tree = prefix_tree(batch)
        ids, positions = batch.ids[tree.kept], batch.positions[tree.kept]
        only = None if read is None else self._read_tokens(tree.places[read], len(ids))
        images = images.at(tree.kept_on_host) if images else None
        hidden = self.run_spans(ids, positions, tree.spans, settings, images, read=only)
        return hidden._replace(places=tree.places)

    def _read_tokens(self, tokens: Tensor, total: int) -> ReadTokens | None:
        saves_work = 0 < len(tokens) < total and self.sequence_parallel.size == 1
        if self.last_mlp is None or not saves_work:
            return None
        order = torch.arange(len(tokens), device=tokens.device)
        return ReadTokens(self.last_mlp, tokens, order.new_zeros(total).scatter_(0, tokens, order))

    def run_spans(
        self,
        ids: Tensor,
        positions: Tensor,
        spans: list[Span],
        settings: ForwardSettings = DEFAULT_FORWARD,
        images: ImageInputs | None = None,
        probe: MixerLayout | None = None,
        read: ReadTokens | None = None,
    ) -> Hidden:
        parallel, two_way = self.sequence_parallel, None
        if images:
            two_way = images.two_way([span.length for span in spans])
            images = images.at(parallel.local_tokens(torch.arange(len(ids))).numpy()[None])
        layout = PackedLayout(spans, ids.device, settings.shift_attn, two_way)
        lengths = None
        if settings.neftune_noise_alpha:
            lengths = torch.tensor(layout.row_lengths)
            lengths = lengths.repeat_interleave(torch.tensor(layout.query_lengths))
            lengths = to_device(parallel.local_tokens(lengths).clamp(min=1)[None], ids.device)
        own = parallel.local_tokens(ids)[None]
        mixing = probe or SpanLayout(spans, ids.device, self.carries_states, parallel)
        packing = Packing(
            parallel.local_tokens(positions)[None],
            parallel.layout_for(layout, len(ids)),
            mixing,
            read,
        )
        with use_packing(packing):
            states, router_loss, _ = self._decode(
                settings,
                lengths,
                images,
                input_ids=own,
                position_ids=packing.positions,
                attention_mask=self.unmasked(own),
            )
        return Hidden(parallel.all_tokens(states[0], len(ids)), router_loss)

    def padded(
        self,
        batch: Batch,
        settings: ForwardSettings = DEFAULT_FORWARD,
        images: ImageInputs | None = None,
    ) -> Hidden:
        rows = rows_of(batch.groups)
        lengths = [len(row.ids) for row in rows]
        tokens = np.full((len(rows), max(lengths)), -1)  # their indices in the batch
        row_of_token = np.empty(len(batch.ids), np.int64)
        for number, row in reversed(list(enumerate(rows))):  # a prompt is read from its first row
            tokens[number, : len(row.ids)], row_of_token[row.indices] = row.indices, number
        indices = to_device(tokens, batch.ids.device)
        mask = (indices >= 0).long()
        by_length = self.rope.by_length(torch.tensor(self.rope.longest_alike(lengths))[:, None])
        with nullcontext() if self.rope.are_alike(lengths) else by_length:
            states, router_loss, _ = self._decode(
                settings,
                mask.sum(1, keepdim=True),
                images.at(tokens) if images else None,
                input_ids=batch.ids[indices] * mask,
                attention_mask=mask,
            )
        at = to_device(row_of_token, states.device), batch.positions.to(states.device)
        return Hidden(states[at], router_loss)

    def _decode(
        self,
        settings: ForwardSettings,
        lengths: Tensor | None,
        images: ImageInputs | None,
        **inputs: Any,
    ) -> Hidden:
        """`lengths` gives each token the length of its row, for NEFTune."""
        if settings.router_aux_loss_coef:
            inputs["output_router_logits"] = True
        with ExitStack() as hooks:
            if settings.neftune_noise_alpha and lengths is not None:
                noise = partial(_add_noise, settings.neftune_noise_alpha, lengths)
                hooks.enter_context(self._embeddings.register_forward_hook(noise))
            if images:  # after the noise, which is for text alone
                device = inputs["input_ids"].device
                inputs |= hooks.enter_context(images.applied(self._embeddings, device))
            output = self.body(use_cache=False, **inputs)
        if not settings.router_aux_loss_coef:
            return Hidden(output.last_hidden_state)
        experts = output.router_logits[0].shape[-1]
        chosen = self._decoder.config.num_experts_per_tok
        mask = None if self.is_packed else inputs["attention_mask"]
        loss = load_balancing_loss_func(output.router_logits, experts, chosen, mask)
        return Hidden(output.last_hidden_state, settings.router_aux_loss_coef * loss)

    def probe_states(self, device: torch.device) -> None:
        """Sets `carries_states`. The model must be set to packed attention."""
        if self.mixers:
            positions, probe = torch.arange(12, device=device), StateProbe()
            self.run_spans(positions + 3, positions, [Span(0, 12)], probe=probe)
            self.carries_states = probe.carries_states


def _is_by_row(settings: ForwardSettings) -> bool:
    """Under these settings each row counts for itself, so groups share no prefix."""
    return bool(
        settings.shift_attn or settings.neftune_noise_alpha or settings.router_aux_loss_coef
    )


def _add_noise(alpha: float, lengths: Tensor, layer: Any, ids: Any, embedded: Tensor) -> Tensor:
    """NEFTune. A row's own length scales its noise, whatever else is in the micro-batch."""
    size = alpha / (lengths.to(embedded.device)[..., None] * embedded.shape[-1]).sqrt()
    return embedded + (torch.empty_like(embedded).uniform_(-1, 1) * size).to(embedded.dtype)
