"""What a few tokens show of a decoder, at load.

They go through packed attention and through the model's own. A model whose outputs differ, or that
has an unknown kind of layer, runs on padded rows. One that is not causal is refused.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from raytune_llm.data.groups import Completion, Group
from raytune_llm.errors import UserError, first_line
from raytune_llm.models.attention import PACKED, own_attention
from raytune_llm.models.batch import Span, make_batch
from raytune_llm.models.families import adapt_to_packing
from raytune_llm.models.fusion import is_fused_mlp
from raytune_llm.models.hardware import tolerance
from raytune_llm.models.head import explaining_failure
from raytune_llm.models.indexer import pack_indexers
from raytune_llm.models.parts import attention_of, decoder_layers, decoder_of, set_attention
from raytune_llm.models.vision import VisionTower
from raytune_llm.models.vision_check import probe_tower

if TYPE_CHECKING:
    from raytune_llm.models.decoder import Decoder

_MOST_FROM_ROUNDING = 0.25  # relative error; unrelated states differ by more than 1
_ATTENTION_LAYERS = {f"{kind}_attention" for kind in ("full", "sliding", "chunked", "indexed")}
# In a hybrid. Those named "hybrid" have a mixer beside their attention.
_OTHER_LAYERS = {"linear_attention", "conv", "mamba", "attention", "hybrid", "hybrid_sliding"}
_OTHER_LAYERS |= {"mlp", "moe"}


class DecoderCheck:
    def __init__(self, decoder: "Decoder", model: Any) -> None:
        self._decoder, self._model = decoder, model
        self._allowed_error = tolerance(model.dtype)  # between two layouts, from rounding

    @torch.no_grad()
    def try_packed(self) -> str | None:
        """Switch to packed attention, or return why not: a few tokens must come out the same."""
        model, decoder = self._model, self._decoder
        if attention_of(model) == PACKED:  # a teacher both scores and samples
            decoder.probe_states(model.device)
            return None
        # Each later span lies far from where its positions would put it in a row of its own.
        completions = [Completion.trained(list(range(*ends))) for ends in ((11, 22), (22, 34))]
        groups = [Group([3, 4, 5], completions[:1]), Group([6, 7, 8, 9], completions)]
        batch, first = make_batch(groups, model.device), groups[0].size
        later = torch.arange(first, len(batch.ids), device=model.device)
        model.own_attention, embeddings = attention_of(model), model.get_input_embeddings()
        with explaining_failure(model):
            expected = decoder.padded(batch).at(later)
            with embeddings.register_forward_hook(_round_differently):
                rounding = _median_error(decoder.padded(batch).at(later), expected)

        pack_indexers(decoder_of(model))
        adapt_to_packing(decoder_of(model))
        try:
            set_attention(model, PACKED)
            decoder.probe_states(model.device)
            found = decoder.packed(batch).at(later)
            # Rounding can hide a weak leak from one row into the next, but it cannot hide a NaN.
            spoil = partial(_spoil_tokens, first)
            with embeddings.register_forward_hook(spoil):
                leaks = decoder.packed(batch).at(later).isnan().any()
        except (TypeError, AttributeError, RuntimeError, ValueError, IndexError) as failure:
            obstacle = f"its attention does not take packed batches ({first_line(failure)})"
        else:
            # Every layer rounds, and `rounding` is the effect of one.
            self._allowed_error = max(self._allowed_error, min(2 * rounding, _MOST_FROM_ROUNDING))
            # A median over all would miss a fault in the last completion alone.
            if not leaks and self._agree(found, expected, -len(completions[-1].ids)):
                return None
            obstacle = "packed batches change its outputs"
        set_attention(model, model.own_attention)
        return obstacle

    @torch.no_grad()
    def try_images(self, tower: VisionTower) -> str | None:
        """Why the model cannot take images, if so: a row with one must come out the same."""
        model, decoder = self._model, self._decoder
        try:
            with own_attention(model):
                probe = probe_tower(tower, decoder_of(model))
            if tower.two_way and not decoder.is_packed:
                return "it attends both ways inside an image, which padded rows do not."
            batch = make_batch([probe.group], model.device)
            run = decoder.packed if decoder.is_packed else decoder.padded
            hidden = run(batch, images=probe.inputs)
        except UserError as error:
            return str(error)
        except Exception as failure:  # whatever a tower raises, the model still takes text
            return f"its vision tower does not run apart from its decoder ({first_line(failure)})."
        found = hidden.at(torch.arange(probe.start, len(batch.ids), device=model.device))
        if not self._agree(found, probe.expected, len(probe.group.prompt) - probe.start):
            return "its decoder needs more of an image than features and positions."
        return None

    def _agree(self, found: Tensor, expected: Tensor, split: int) -> bool:
        """Whether the states before that token, and those from it on, differ only by rounding."""
        parts = slice(split), slice(split, None)
        return all(_median_error(found[p], expected[p]) <= self._allowed_error for p in parts)

    @torch.no_grad()
    def require_causal(self) -> None:
        """A language model's state for a token must not depend on the tokens after it."""
        model, decoder = self._model, self._decoder
        # Over 64 tokens, so that a model that computes in chunks has a whole one.
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        prompt, length = [3, 4, 5], 12 if 0 < positions < 128 else 64
        groups = [Group(prompt, [Completion.trained([id] * length)]) for id in (6, 7)]
        with explaining_failure(model):
            one, other = decoder.padded(make_batch(groups, model.device)).states.chunk(2)
        # The two rows go through the same operations, so 16 bits round them alike.
        if not _median_error(one[: len(prompt)], other[: len(prompt)]) <= tolerance(torch.float32):
            raise UserError(
                f"This {model.config.model_type} model is not causal: its tokens see those after "
                "them, so it cannot be trained or sampled as a language model. Use a decoder."
            )

    @torch.no_grad()
    def find_last_mlp(self) -> nn.Module | None:
        """The last layer's fused MLP, if a NaN in its output for one token reaches no other."""
        model, decoder = self._model, self._decoder
        found = [
            each
            for layer in decoder_layers(model)[-1:]
            for each in layer.children()
            if is_fused_mlp(each)
        ]
        if not found:
            return None
        shapes = []

        def spoil(mlp: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            shapes.append(output.shape[:-1])
            return _spoil_tokens(1, mlp, inputs, output)

        positions = torch.arange(3, device=model.device)
        with found[-1].register_forward_hook(spoil):
            states = decoder.run_spans(positions + 3, positions, [Span(0, 3)]).states
        is_last = shapes == [(1, 3)] and states.isnan().any(-1).tolist() == [True, False, False]
        return found[-1] if is_last else None


def _spoil_tokens(count: int, layer: Any, ids: Any, embedded: Tensor) -> Tensor:
    return embedded.index_fill(1, torch.arange(count, device=embedded.device), torch.nan)


def _round_differently(embeddings: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    """Moves each value by its last bit. Some models amplify that far beyond the usual rounding."""
    signs = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).sign()
    return output * (1 + torch.finfo(output.dtype).eps * signs).to(output)


def _median_error(found: Tensor, expected: Tensor) -> float:
    """Over the tokens, because rounding can send one to another expert."""
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return errors.median().item()


def known_obstacle(model: Any, is_hybrid: bool) -> str | None:
    config = model.config.get_text_config()
    if reason := getattr(model, "padded_because", None):
        return reason
    if getattr(config, "alibi", False):
        return "its attention has ALiBi's biases"
    known = _ATTENTION_LAYERS | _OTHER_LAYERS if is_hybrid else _ATTENTION_LAYERS
    if unknown := sorted(set(getattr(config, "layer_types", None) or ()) - known):
        return f"it has layers of the kind {unknown[0]}"
    return None
