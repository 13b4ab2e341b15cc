"""LoRA adapters for sampling: in a portable form, and many of them on one base model.

An adapter is reduced to its factors and packed into safetensors bytes. Our engine applies those
with `MultiLora`. For vLLM they are written to a PEFT folder.
"""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor

from raytune_llm.config.model import TuningSettings
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import ServedAdapter
from raytune_llm.models.adapters import Network, attach, read_stored, unwrap
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.expert_lora import Update, is_expert_lora, updated
from raytune_llm.models.lineage import ADAPTER_CONFIG, Adapter
from raytune_llm.models.model import Weights
from raytune_llm.models.parts import is_within, tower_paths
from raytune_llm.models.renaming import PEFT_PREFIX
from raytune_llm.models.source import ModelSource
from raytune_llm.models.tuners import tune

# LoRA's A, and B times the scale: by layer, or by the name of experts' weight, with a first axis
# for the expert.
Factors = dict[str, tuple[Tensor, Tensor]]

_MAX_IDLE_ADAPTERS = 8  # adapters that stay on the device with no request


def read_factors(source: ModelSource, adapter: Adapter) -> Factors:
    network, repo = attach(load_meta_model(source, None), adapter), adapter.repo
    _, stored = read_stored(load_meta_model(source, None), adapter)
    if str(adapter.config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loft")):
        raise _cannot_share_base(str(repo), "it changes the base's weights")
    return factors_of(network, stored, str(repo))


def changes_towers(source: ModelSource, adapter: Adapter) -> bool:
    """Whether an image needs weights that `read_factors` leaves out.

    A LoRA on all linear layers that was trained on text has a B of zeros in the towers.
    """
    model = load_meta_model(source, None)
    towers = [PEFT_PREFIX + path for path in tower_paths(model)]
    return any(
        is_within(key, towers) and ".lora_A." not in key and (".lora_B." not in key or weight.any())
        for key, weight in read_stored(model, adapter)[1].items()
    )


def factors_of(network: Network, weights: Mapping[str, Tensor], name: str) -> Factors:
    """`network` may be a meta model. `weights` are named as PEFT stores or holds them."""
    model, factors = unwrap(network), {}
    towers = [PEFT_PREFIX + path for path in tower_paths(model)]  # text does not reach their layers
    unused = {
        key.replace(".default.", "."): weight.float()
        for key, weight in weights.items()
        if not is_within(key, towers)
    }
    for path, layer in model.named_modules():
        if is_within(PEFT_PREFIX + path, towers):
            continue
        is_plain = type(layer) is lora.Linear and not layer.lora_variant
        # The output head and experts that are layers do not see all of a step's tokens in order.
        if is_plain and layer is not model.get_output_embeddings() and ".experts." not in path:
            down, up = (unused.pop(f"{PEFT_PREFIX}{path}.lora_{x}.weight") for x in "AB")
            factors[path] = down, up * layer.scaling["default"]
        # Only under transformers' experts interface is each row of the input a token.
        elif is_expert_lora(layer) and hasattr(layer.get_base_layer(), "is_transposed"):
            down, up = (unused.pop(f"{PEFT_PREFIX}{path}.lora_{x}.weight") for x in "AB")
            down = down.unflatten(0, (layer.num_experts, -1))
            up = up.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            weight = f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
            factors[weight] = down, up * layer.scaling["default"]
    if unused:
        raise _cannot_share_base(name, f"it has {min(unused).removeprefix(PEFT_PREFIX)}")
    return factors


def _cannot_share_base(name: str, cause: str) -> UserError:
    return UserError(
        f"{name} cannot share a base, because {cause}. Only plain LoRAs of the linear layers can. "
        "Serve it by itself, or merge it with `raytune-llm export`."
    )


def pack(stack: Iterable[Factors]) -> bytes:
    """Serialises a stack of adapters, each trained on top of the last, as one of a higher rank."""
    layers = defaultdict(list)
    for factors in stack:
        for path, pair in factors.items():
            layers[path].append(pair)
    tensors = {}
    for path, pairs in layers.items():
        downs, ups = zip(*pairs, strict=True)
        tensors[f"{PEFT_PREFIX}{path}.lora_A.weight"] = torch.cat(downs, -2)
        tensors[f"{PEFT_PREFIX}{path}.lora_B.weight"] = torch.cat(ups, -1).contiguous()
    return safetensors.torch.save(tensors)


def rank_of(stack: Sequence[Factors]) -> int:
    """The highest rank in any layer of what `pack` makes of the stack, or 0 if it is empty."""
    ranks = (sum(len(f[path][0]) for f in stack if path in f) for path in chain(*stack))
    return max(ranks, default=0)


def unpack(packed: bytes) -> Factors:
    tensors = safetensors.torch.load(packed)
    stems = {key.rpartition(".lora_")[0] for key in tensors}
    return {
        stem.removeprefix(PEFT_PREFIX): (
            tensors[f"{stem}.lora_A.weight"],
            tensors[f"{stem}.lora_B.weight"],
        )
        for stem in stems
    }


class MultiLora:
    """Applies each request's adapter to its own tokens of a packed row, through forward hooks."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._loaded: OrderedDict[str, Factors] = OrderedDict()  # the least recently used first
        self._hooked: set[str] = set()
        self._active: list[tuple[Factors, slice]] = []

    def load(self, adapter: ServedAdapter) -> Factors:
        if adapter.id not in self._loaded:
            factors = unpack(adapter.fetch())
            for path, pair in factors.items():
                is_stacked = pair[0].ndim == 3
                owner = path.rpartition(".")[0] if is_stacked else path
                layer = self._model.get_submodule(owner)
                device = next(iter([*layer.parameters(), *layer.buffers()])).device
                down, up = (each.to(device, self._model.dtype) for each in pair)
                if is_stacked:  # in PEFT's order in memory, which is multiplied without a copy
                    up = up.permute(1, 2, 0).contiguous().permute(2, 0, 1)
                factors[path] = down, up
                if owner in self._hooked:
                    continue
                if is_stacked:
                    layer.forward = partial(self._run_experts, owner, layer, layer.forward)
                else:
                    layer.register_forward_hook(partial(self._add, path))
                self._hooked.add(owner)
            self._loaded[adapter.id] = factors
        self._loaded.move_to_end(adapter.id)
        return self._loaded[adapter.id]

    @contextmanager
    def applied(self, spans: Sequence[tuple[ServedAdapter | None, int | None]]) -> Iterator[None]:
        """`spans` gives each sequence's adapter and token count (None for all), in row order."""
        start = 0
        try:
            for _, group in groupby(spans, lambda span: span[0] and span[0].id):
                together = list(group)
                stop = start + sum(length or 0 for _, length in together)
                if adapter := together[0][0]:
                    self._active.append((self.load(adapter), slice(start, stop or None)))
                start = stop
            while len(self._loaded) > len(self._active) + _MAX_IDLE_ADAPTERS:
                self._loaded.popitem(last=False)
            yield
        finally:
            self._active = []

    @contextmanager
    def only_at(self, row: int) -> Iterator[None]:
        """Inside `applied`, gives every token the adapter of the packed row's token `row`."""
        whole = self._active
        covering = (f for f, rows in whole if rows.start <= row < (rows.stop or row + 1))
        self._active = [(factors, slice(None)) for factors in covering]
        try:
            yield
        finally:
            self._active = whole

    def _add(self, path: str, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        for factors, rows in self._active:
            if path in factors:
                down, up = factors[path]
                x = inputs[0][..., rows, :].to(down.dtype)  # the layer may be kept in fp32
                output[..., rows, :] += F.linear(F.linear(x, down), up)

    def _run_experts(
        self, path: str, experts: Any, forward: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        """Runs the experts once for each adapter's tokens. Each input has a row for each token."""
        if not self._active:
            return forward(*inputs)
        spans = {rows.indices(len(inputs[0]))[:2]: factors for factors, rows in self._active}
        outputs = []
        for start, stop in pairwise(sorted({0, len(inputs[0]), *chain(*spans)})):
            factors, updates = spans.get((start, stop), {}), {}
            for name, _ in experts.named_parameters(recurse=False):
                if pair := factors.get(f"{path}.{name}"):
                    update = Update(pair[1], pair[0])
                    updates[name] = update.transposed if experts.is_transposed else update
            with updated(experts, updates):
                outputs.append(forward(*(each[start:stop] for each in inputs)))
        return torch.cat(outputs)


_WEIGHTS = "adapter_model.safetensors"
_TRAINED = "The trained adapter"


class TrainedLora:
    """Packs the adapter in training with the frozen ones below it, since vLLM has only the base."""

    def __init__(self, source: ModelSource, tuning: TuningSettings) -> None:
        frozen, meta_model = source.adapters, load_meta_model(source, None)
        continues = source.continues_adapter(tuning)
        init = frozen[-1].config.get("init_lora_weights") if continues else tuning.init_lora_weights
        if init == "mica":
            raise _cannot_share_base(_TRAINED, "MiCA trains only one of its two factors")
        if continues:
            frozen, self._meta_model = frozen[:-1], attach(meta_model, frozen[-1])
        elif init in ("pissa", "olora"):
            raise _cannot_share_base(_TRAINED, "it changes the base's weights")
        else:
            self._meta_model = tune(meta_model, source, tuning)
        self._frozen = [read_factors(source, adapter) for adapter in frozen]
        trained = {n: w for n, w in self._meta_model.named_parameters() if w.requires_grad}
        stack = [*self._frozen, factors_of(self._meta_model, trained, _TRAINED)]
        for factors in stack:
            refuse_experts(factors)
        self.rank = rank_of(stack)

    def pack(self, buckets: Iterable[Weights]) -> bytes:
        weights = {name: weight for bucket in buckets for name, weight in bucket.items()}
        return pack([*self._frozen, factors_of(self._meta_model, weights, _TRAINED)])


def refuse_experts(factors: Factors) -> None:
    if any(down.ndim == 3 for down, _ in factors.values()):
        raise UserError(
            "An adapter of experts cannot be sent to vLLM or a rollout server. Sample with the "
            "default `infer_backend`, or merge the adapter with `raytune-llm export`."
        )


def write_adapter(packed: bytes, folder: Path, base: str) -> int:
    """Writes the folder that PEFT would save, and returns the adapter's rank."""
    factors = unpack(packed)
    refuse_experts(factors)
    rank = max(len(down) for down, _ in factors.values())
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(factors),  # a shorter name could also match towers or experts
    }
    folder.mkdir(parents=True)
    (folder / _WEIGHTS).write_bytes(packed)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return rank


def remove_adapter(folder: Path) -> None:
    """Removes only the files that `write_adapter` wrote, and follows no link."""
    if not (folder.is_symlink() or folder.parent.is_symlink()):
        with suppress(OSError):
            for name in (_WEIGHTS, ADAPTER_CONFIG):
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
