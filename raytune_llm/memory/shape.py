"""The sizes of a model's parts, read from its modules on the meta device."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from raytune_llm.config.model import VisionPart
from raytune_llm.models.adapters import Network, unwrap
from raytune_llm.models.indexer import is_indexer
from raytune_llm.models.parts import (
    attention_of,
    decoder_layers,
    decoder_of,
    is_within,
    tower_paths,
)
from raytune_llm.models.recurrent import is_mixer
from raytune_llm.models.source import ModelSource
from raytune_llm.models.targets import is_experts
from raytune_llm.models.towers import VisionParts, unused_towers

_Linear = nn.Linear | transformers.Conv1D
_ADAPTER = "default"  # PEFT keeps what it adds under the adapter's name
_ATTENTION = re.compile("Attention|MLA$")  # in a class's name
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk", "moe_k")
_MERGED_SIDES = ("spatial_merge_size", "scale_factor", "pooling_kernel_size")
_STATE_SIZES = ("head_k_dim", "ssm_state_size", "head_dim")


@dataclass(frozen=True)
class LayerShape:
    """Weights are counted in all. Widths are the numbers that one token has in such a part."""

    weights: int = 0
    trained: int = 0
    trained_in_full: int = 0  # not in an adapter
    trained_matrices: int = 0
    experts: int = 0  # the weights that are stacked by expert
    sides: int = 0  # the rows plus columns of all matrices: the size of a LoRA of rank 1

    heads: int = 0  # of attention: a count, and no width
    key_heads: int = 0

    norms: int = 0
    queries: int = 0
    keys: int = 0
    values: int = 0
    outputs: int = 0  # of attention
    scores: int = 0  # tensors of them for each key, where sinks or a soft cap rule out a kernel
    indexer: int = 0  # sparse attention's own keys, and what they are pooled from
    mixer: int = 0  # summed over the projections of a recurrent or convolutional part
    other: int = 0  # summed over the other projections, of those experts that a token reaches
    routed: int = 0  # the copies of a token that go to experts
    conv_state: int = 0  # for each sequence
    recurrent_state: int = 0  # likewise, in float32


@dataclass(frozen=True)
class VisionShape:
    """Of a vision tower that a run keeps. Its widths are those of one patch."""

    layers: tuple[LayerShape, ...]
    hidden: int
    pixels: int  # the values in a patch, which a trained tower keeps as its input
    patches: float  # for each of an image's tokens
    is_trained: bool  # the tower or its projector, so the gradient passes the whole decoder

    @classmethod
    def of(cls, model: Any) -> "VisionShape":
        parts, config = VisionParts.of(model), getattr(model.config, "vision_config", None)
        stacks = [
            each
            for name, each in model.named_modules()
            if isinstance(each, nn.ModuleList) and parts.part_of(name) is VisionPart.TOWER
        ]
        layers = max(stacks, key=lambda each: _count(each.parameters()), default=nn.ModuleList())
        hidden = _first(config, "embed_dim", "hidden_size")
        return cls(
            tuple(_layer_shape(layer, config, hidden) for layer in layers if hidden),
            hidden,
            3 * _first(config, "patch_size") ** 2 * (_first(config, "temporal_patch_size") or 1),
            _patches_per_token(model.config, config),
            any(w.requires_grad and parts.part_of(name) for name, w in model.named_parameters()),
        )


@dataclass(frozen=True)
class ModelShape:
    """Of a model with its tuner. Unused towers stay off the device, and are not counted."""

    layers: tuple[LayerShape, ...]
    weights: int
    linear: int  # the weights of the decoder's linear layers, which bitsandbytes quantises
    trained: int
    trains_embeddings: bool
    hidden: int
    vocabulary: int
    has_own_attention: bool = False  # neither SDPA nor replaceable, so it may keep all scores
    vision: VisionShape | None = None

    @classmethod
    def of(cls, network: Network, source: ModelSource | None = None) -> "ModelShape":
        """Without a `source` that keeps them, no tower is counted."""
        model = unwrap(network)
        config = model.config.get_text_config()
        towers = unused_towers(model, source) if source else tower_paths(model)
        weights = [w for name, w in model.named_parameters() if not is_within(name, towers)]
        embeddings = model.get_input_embeddings()
        vocabulary, width = embeddings.weight.shape
        hidden = getattr(config, "hidden_size", width)
        return cls(
            layers=tuple(_layer_shape(layer, config, hidden) for layer in decoder_layers(model)),
            weights=_count(weights),
            linear=_count(
                module.weight
                for name, module in decoder_of(model).named_modules()
                if isinstance(module, _Linear) and f".{_ADAPTER}" not in name
            ),
            trained=_count(weight for weight in weights if weight.requires_grad),
            trains_embeddings=any(weight.requires_grad for weight in embeddings.parameters()),
            hidden=hidden,
            vocabulary=vocabulary,
            has_own_attention=not (model.is_backend_compatible() or attention_of(model) == "sdpa"),
            vision=VisionShape.of(model) if towers != tower_paths(model) else None,
        )

    def total(self, field: str) -> int:
        """The sum of one of `LayerShape`'s fields over the layers."""
        return sum(getattr(layer, field) for layer in self.layers)

    def with_lora(self, rank: int) -> "ModelShape":
        """This model, which has no adapter, with a LoRA on every matrix in place of its tuning."""
        layers = tuple(
            replace(layer, trained=(n := rank * layer.sides), trained_matrices=n, trained_in_full=0)
            for layer in self.layers
        )
        added = rank * self.total("sides")
        return replace(
            self,
            layers=layers,
            weights=self.weights + added,
            trained=added,
            trains_embeddings=False,
        )


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _first(holder: Any, *names: str) -> int:
    """The first of these sizes that a module or a config has, or else 0."""
    found = (getattr(holder, name, None) for name in names)
    return next((size for size in found if isinstance(size, int) and size), 0)


def _patches_per_token(whole: Any, vision: Any) -> float:
    """Most projectors merge a square of patches. Gemma 3's pools to a fixed number of tokens."""
    if tokens := _first(whole, "mm_tokens_per_image"):
        return (_first(vision, "image_size") // (_first(vision, "patch_size") or 1)) ** 2 / tokens
    return (_first(whole, *_MERGED_SIDES) or _first(vision, *_MERGED_SIDES) or 2) ** 2


def _layer_shape(layer: nn.Module, config: Any, hidden: int) -> LayerShape:
    trained = {name: w for name, w in layer.named_parameters() if w.requires_grad}
    sizes = Counter(
        weights=_count(layer.parameters()),
        trained=_count(trained.values()),
        trained_in_full=_count(w for name, w in trained.items() if f".{_ADAPTER}" not in name),
        trained_matrices=_count(weight for weight in trained.values() if weight.ndim == 2),
    )
    active = _first(config, *_ACTIVE_EXPERTS) or 1

    def visit(module: Any, part: str, share: float) -> None:
        """`part` is the field that a projection's width counts in, for that `share` of tokens."""
        kind = type(module).__name__
        if is_mixer(module):
            part = "mixer"
            sizes.update(_states(module, hidden))
        elif is_indexer(module):
            sizes["indexer"] += 2 * _first(module, "index_head_dim", "head_dim")
        elif (
            part == "other"
            and _ATTENTION.search(kind)
            and (heads := _heads(module, config, hidden))
        ):
            part = "attention"
            sizes.update(heads)
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, _Linear) and weight.ndim == 2:
                rows, columns = weight.shape
                sizes["sides"] += rows + columns
                sizes[part] += int(share * (rows if columns == hidden else columns))
            elif is_experts(module) and weight.ndim == 3:
                experts, rows, columns = weight.shape
                sizes.update(experts=weight.numel(), sides=experts * (rows + columns))
                # Outside transformers' experts interface, every expert computes every token.
                reached = active if hasattr(module, "is_transposed") else experts
                sizes["other"] += reached * rows * columns // hidden
                sizes["routed"] = reached * hidden
            elif "Norm" in kind and name == "weight":
                is_of_heads = part == "attention" and weight.numel() < hidden
                sizes["norms"] += sizes["queries"] if is_of_heads else weight.numel()
        for name, child in module.named_children():
            is_list = name == "experts" and isinstance(child, nn.ModuleList)
            if name != _ADAPTER:
                visit(child, part, share * active / len(child) if is_list else share)

    visit(layer, "other", 1.0)
    del sizes["attention"]  # its projections give the queries, keys and values
    return LayerShape(**sizes)


def _heads(attention: Any, config: Any, hidden: int) -> dict[str, int]:
    """The widths that reach the attention kernel and the KV cache, even from a latent."""
    first = partial(_first, attention)
    own = getattr(attention, "config", config)
    heads = first("num_heads", "num_attention_heads") or _first(own, "num_attention_heads")
    if not heads:
        return {}
    size = first("qk_head_dim", "head_dim", "head_size") or hidden // heads
    value_size = first("v_head_dim") or size
    key_heads = first("num_kv_heads") or heads // (first("num_key_value_groups") or 1)
    has_sinks = getattr(attention, "sinks", None) is not None
    is_capped = bool(getattr(own, "attn_logit_softcapping", None))
    return {
        "heads": heads,
        "key_heads": key_heads,
        "scores": heads * (2 if is_capped else has_sinks),
        "queries": heads * size,
        "keys": key_heads * size,
        "values": key_heads * value_size,
        "outputs": heads * value_size,
    }


def _states(mixer: Any, hidden: int) -> dict[str, int]:
    """A scan's state is a vector for each channel that goes into the mixer's last projection."""
    convolutions = (each.weight for each in mixer.modules() if isinstance(each, nn.Conv1d))
    size = _first(mixer, *_STATE_SIZES)
    last = getattr(mixer, "out_proj", None) or getattr(mixer, "o_proj", None)
    channels = getattr(last, "in_features", hidden)
    return {"conv_state": _count(convolutions), "recurrent_state": channels * size}
