"""A multimodal model's vision tower: from an image to what the text decoder is given for it.

The model's own forward pass runs on the image alone, and is stopped where it calls its decoder.
The arguments of that call are the image's features and positions. So nothing here depends on the
family, and an image's features do not depend on its batch.

A frozen tower's features are cached in host memory, for all models in the process that have the
same tower.
"""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.tokens import ImageToken
from raytune_llm.errors import UserError
from raytune_llm.models.body import with_module
from raytune_llm.models.parts import decoder_path, is_composite, is_within, tower_paths
from raytune_llm.models.renaming import PEFT_PREFIX
from raytune_llm.models.source import ModelSource

if TYPE_CHECKING:
    import PIL.Image

Value = TypeVar("Value")

CACHE_BYTES = 2**30
_PREPARED_BYTES = 2**29  # of pixels that wait for the tower
# The words show whether an image's positions follow those before it, and where the next ones start.
_ROW = "Look at this one.{}Is it a red cat, or is it a dog?"


class ImageFeatures(NamedTuple):
    """What the decoder is given for an image's tokens. Some of those may be text between tiles."""

    ids: NDArray[np.int64]  # [tokens] for the embedding layer
    is_feature: NDArray[np.bool_]  # [tokens] whether a feature replaces the embedding
    # Each [features, hidden]: the embeddings, and then what DeepStack adds to the first layers.
    states: list[Tensor]
    offsets: NDArray[np.int64] | None  # [axes, tokens] M-RoPE's positions, from the image's start
    advance: int  # how far after its start the next token's position is

    def to(self, device: torch.device | str) -> "ImageFeatures":
        return self._replace(states=[each.to(device) for each in self.states])


class DecoderCall(NamedTuple):
    """The call that a model makes of its language model, for an image and a few words."""

    run: Callable[[], object]
    arguments: Mapping[str, Any]
    ids: list[int]  # the processor's
    embedded: Tensor  # [tokens, hidden] what the embedding layer gave
    start: int  # of the image in them
    features: ImageFeatures

    @property
    def stop(self) -> int:
        return self.start + len(self.features.ids)


class _Intercepted(Exception):
    pass


class _LruCache(Generic[Value]):
    """Drops the least recently used values beyond its capacity. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[object, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: object) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: object) -> Value | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._room += size
            return value

    def put(self, key: object, value: Value, size: int = 1) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key], self._room = (value, size), self._room - size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]


_features: _LruCache[ImageFeatures] = _LruCache(CACHE_BYTES)


class VisionTower:
    """It does not own the model's weights."""

    def __init__(self, model: Any, processor: ProcessorSource, is_sharded: bool) -> None:
        self._model, self._processor = model, processor
        self._owner, self._child = _caller_of_decoder(model)
        self._paths = tower_paths(model)
        self._modules = [each for name, each in model.named_modules() if name in self._paths]
        self._is_sharded = is_sharded
        self._is_trained = any(weight.requires_grad for weight in self._weights())
        self._advances: _LruCache[int] = _LruCache(2**16)
        self._prepared: _LruCache[dict[str, Any]] = _LruCache(_PREPARED_BYTES)
        # `Decoder` finds these out, by comparing its outputs with the model's own.
        self.is_checked = False
        self.obstacle: str | None = None  # why it cannot take images
        self.has_mrope = False
        self.two_way: frozenset[bool] = frozenset()  # see `TwoWay.layers`

    @property
    def runs_in_step(self) -> bool:
        """Whether all workers must now run it equally often, whatever images they have.

        ZeRO-3 gathers its weights in each pass, and ZeRO-2 reduces gradients as they come.
        """
        return self._is_sharded or (self._is_trained and torch.is_grad_enabled())

    @property
    def least_passes(self) -> int:
        """A trained tower gets a gradient from every micro-batch, if only one of zeros."""
        return int(self._is_trained and torch.is_grad_enabled())

    def features(self, token: ImageToken) -> ImageFeatures:
        if self._is_trained or self._is_sharded:
            return self._computed(token)
        key = self._identity, int(token)
        if cached := _features.get(key):
            self._advances.put(int(token), cached.advance)
            return cached.to(self._model.device)
        with torch.no_grad():
            features = self._computed(token)
        _features.put(key, features.to("cpu"), sum(each.nbytes for each in features.states))
        return features

    def prepare(self, token: ImageToken) -> None:
        """Decodes and resizes a new image ahead of `features`. Any thread may call this."""
        if not (self._advances.get(int(token)) or self._prepared.get(int(token))):
            inputs = self._inputs(token.image.open())
            size = sum(each.nbytes for each in inputs.values() if isinstance(each, Tensor))
            self._prepared.put(int(token), inputs, size)

    def advance(self, token: ImageToken) -> int:
        """`ImageFeatures.advance`, which is remembered for longer than the features are."""
        if not self.has_mrope:
            return len(token.ids)
        return self._advances.get(int(token)) or self.features(token).advance

    def dummy_call(self) -> DecoderCall:
        """For a small picture. A wide one makes few tiles."""
        import PIL.Image

        colors = np.random.default_rng(0).integers(256, size=(64, 256, 3), dtype=np.uint8)
        return self._decoder_call(self._inputs(PIL.Image.fromarray(colors)))

    def freeze(self) -> None:
        """For a sampler, whose weights change only between requests."""
        self._is_trained = False

    def eval_if_frozen(self) -> None:
        """Its features are cached, so it must have no dropout, and its batch norms stay fixed."""
        for module in () if self._is_trained else self._modules:
            module.eval()

    def notice_changes(self, names: list[str]) -> None:
        """After the named weights of the model, or of its adapter, have been replaced."""
        if any(is_within(name.removeprefix(PEFT_PREFIX), self._paths) for name in names):
            vars(self).pop("_identity", None)

    @cached_property
    def _identity(self) -> object:
        """Equal for towers that give the same features. A name alone may be reused."""
        # An earlier adapter of a chain may be held in buffers.
        buffers = (
            each for name, each in self._model.named_buffers() if is_within(name, self._paths)
        )
        tensors = (*self._weights(), *buffers)
        sums = [each.detach().sum(dtype=torch.float64).item() for each in tensors]
        return self._processor, self._model.dtype, hash(tuple(sums))

    def _weights(self) -> Iterator[Tensor]:
        return (w for name, w in self._model.named_parameters() if is_within(name, self._paths))

    def _computed(self, token: ImageToken) -> ImageFeatures:
        call = self._decoder_call(
            self._prepared.pop(int(token)) or self._inputs(token.image.open())
        )
        if tuple(call.ids[call.start : call.stop]) != token.ids:
            raise UserError(
                f"An image was encoded as {len(token.ids)} tokens, and the processor of "
                f"{self._processor.repo} gives other ones. Use the same processor for both."
            )
        self._advances.put(int(token), call.features.advance)
        return call.features

    def _inputs(self, picture: "PIL.Image.Image") -> dict[str, Any]:
        return self._processor.model_inputs(picture, _ROW)

    def _decoder_call(self, inputs: Mapping[str, Any]) -> DecoderCall:
        embeddings = self._model.get_input_embeddings()
        ids = inputs["input_ids"][0].numpy()
        lookups: list[tuple[Tensor, Tensor]] = []

        def record(given: Tensor, output: Tensor) -> Tensor:
            lookups.append((given, output.detach()))
            return output.detach()

        owner, child = self._owner, self._owner.get_submodule(self._child)
        try:
            with on_embedding(embeddings, record):
                # Not by a call of the module: ZeRO-3's hooks must not see a pass that never ends.
                stopping = with_module(owner, self._child, _intercepting(child))
                type(owner).forward(stopping, **self._on_device(inputs), use_cache=False)
        except _Intercepted as call:
            args, arguments = call.args
        else:
            raise TypeError("it never calls its language model")
        if not lookups or arguments.get("inputs_embeds") is None:
            raise TypeError("it does not put an image among the embeddings")
        places = np.flatnonzero(ids == self._processor.placeholder_id)
        own = slice(int(places[0]), int(places[-1]) + 1)
        given, embedded = lookups[0]
        features = _features_in(arguments, given.flatten().cpu().numpy(), places, own)
        run = partial(child, *args, **arguments)
        return DecoderCall(run, arguments, ids.tolist(), embedded[0], own.start, features)

    def _on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        model = self._model
        return {
            name: value.to(model.device, model.dtype if value.is_floating_point() else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }


def attach_tower(model: Any, source: ModelSource, is_sharded: bool = False) -> None:
    """Call it once the weights that are trained are marked."""
    if source.uses_towers and source.tokenizer.processor and tower_paths(model):
        vars(model)["attached_tower"] = VisionTower(model, source.tokenizer.processor, is_sharded)


def tower_of(model: Any) -> VisionTower | None:
    return vars(model).get("attached_tower")


def require_tower(tower: VisionTower | None) -> VisionTower:
    if tower is None:
        raise UserError("This model takes no images.")
    if tower.obstacle:
        raise UserError(f"This model cannot take images here: {tower.obstacle}")
    return tower


@contextmanager
def on_embedding(layer: nn.Module, change: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """`change` gets the ids and their embeddings. Other threads may run the model meanwhile."""
    thread = threading.get_ident()

    def hook(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return change(args[0], output) if threading.get_ident() == thread else output

    with layer.register_forward_hook(hook):
        yield


def _features_in(
    arguments: Mapping[str, Any], ids: NDArray[np.int64], places: NDArray[np.intp], own: slice
) -> ImageFeatures:
    """`places` are the placeholders' in the call's row, and `own` is the image's stretch of it."""
    embeddings, positions = arguments["inputs_embeds"][0], arguments.get("position_ids")
    states = [embeddings[torch.from_numpy(places)]]
    states += arguments.get("deepstack_visual_embeds") or []
    is_feature = np.isin(np.arange(own.start, own.stop), places)
    if positions is None or positions.ndim < 3:
        return ImageFeatures(ids[own], is_feature, states, None, len(is_feature))
    offsets = positions[:, 0].cpu().numpy() - own.start
    return ImageFeatures(
        ids[own], is_feature, states, offsets[:, own], int(offsets[:, own.stop].min())
    )


def _caller_of_decoder(model: Any) -> tuple[Any, str]:
    """The innermost multimodal module, and the name of the language model in it."""
    found, part = (model, ""), model
    for step in decoder_path(model).split("."):
        if isinstance(part, PreTrainedModel) and is_composite(part.config):
            found = part, step
        part = getattr(part, step)
    return found


def _intercepting(module: nn.Module) -> nn.Module:
    """A shallow copy whose call runs nothing, and raises its arguments."""

    def forward(*args: Any, **arguments: Any) -> NoReturn:
        raise _Intercepted(args, arguments)

    stub = copy.copy(module)
    vars(stub).update(forward=forward, _forward_pre_hooks={}, _forward_hooks={})
    return stub
