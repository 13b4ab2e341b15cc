"""Loading a base model with transformers, without any adapter."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_submodules
from safetensors import SafetensorError
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.base import get_keys_to_not_convert

from raytune_llm.config.model import TuningSettings
from raytune_llm.errors import UserError, first_line, some_of
from raytune_llm.models.classes import expose_head, loader_of
from raytune_llm.models.find import require_packages
from raytune_llm.models.hardware import Hardware, cast, kept_by_transformers
from raytune_llm.models.parts import decoder_of, is_within, set_attention, tower_paths
from raytune_llm.models.quantization import (
    accept_any_shape,
    dequantize,
    keep_differentiable,
    quantization_config,
)
from raytune_llm.models.source import ModelSource
from raytune_llm.models.spread import device_map, route_layers
from raytune_llm.models.stored_formats import finish_dequantizing, make_trainable
from raytune_llm.models.towers import unused_towers
from raytune_llm.models.vocabulary import grow_embeddings


class WeightAccess:
    """The hook that an engine hands to the loader, for all that depends on how it holds weights.

    This default is for weights that stay ordinary tensors.
    """

    # Whether a weight can be read at any time, and not only while its own module runs.
    is_direct = True

    def loading(
        self, dtype: torch.dtype, in_fp32: Mapping[str, Tensor], needs_values_to: str | None
    ) -> AbstractContextManager[torch.dtype]:
        """Encloses the loading and tuning of a model, and gives the dtype to load it in.

        `needs_values_to` is a task in there that reads the weights, such as "merge adapters".
        """
        return nullcontext(dtype)

    def shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def fill_with_zeros(self, weight: Tensor) -> None:
        torch.nn.init.zeros_(weight)

    def usable(self, network: Any) -> AbstractContextManager[None]:
        """Inside, a network that has no engine yet can run, and its embeddings and head be read."""
        return nullcontext()

    @contextmanager
    def as_in_training(self, network: Any, hardware: Hardware) -> Iterator[None]:
        """Inside, a network that has no engine yet has the device and the dtype that will train.

        So what is probed there meets the run's kernels. Afterwards a weight that was loaded in
        another dtype has its exact values again, from which an engine makes its master weights.
        Sharded weights are gathered on the device anyway, and whole ones may not fit there.
        """
        exact = []
        if self.is_direct and network.device != hardware.device:
            weights = filter(torch.is_floating_point, network.parameters())
            exact = [(weight, weight.data) for weight in weights if weight.dtype != hardware.dtype]
            cast(network, hardware)
        try:
            yield
        finally:
            for weight, values in exact:
                weight.data = values


DIRECT = WeightAccess()


def load_base(
    source: ModelSource,
    labels: int | None,
    dtype: Any,
    device: torch.device,
    spread_over: Sequence[torch.device] = (),
    access: WeightAccess = DIRECT,
) -> Any:
    """A language model, or with `labels` a sequence classifier.

    Its weights go to the GPUs `spread_over`, or else to `device` if quantised, or to the CPU.
    """
    require_packages(source)
    options = source.base.options
    quantization, read_as = source.quantization or source.dequantized, dtype
    if spread_over:
        options["device_map"] = device_map(load_meta_model(source, labels), spread_over)
    elif source.is_quantized or quantization:
        options["device_map"] = {"": device if source.is_quantized else "cpu"}
    if quantization:
        skipped = _not_quantized(source, labels)
        options["quantization_config"] = quantization_config(quantization, dtype, skipped)
        read_as = getattr(torch, quantization.dtype) if quantization.dtype else dtype
    # For an old checkpoint, transformers would ask a service on the hub to convert it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    config = _config(source, labels)
    try:
        model, report = loader_of(config, labels is not None).from_pretrained(
            source.base.location(weights=True),
            config=config,
            dtype=read_as,
            trust_remote_code=source.settings.trust_remote_code,
            use_kernels=False,  # on a GPU it would fetch code from repositories nobody named
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"Cannot load the model {source.base}: {first_line(error)}") from None

    if spread_over:  # accelerate's hooks replace each `forward`, and leave outputs on any GPU
        remove_hook_from_submodules(model)
        route_layers(model, device)
    expose_head(model)
    missing = set(report["missing_keys"])
    if "score.weight" in missing and source.base_labels is None:
        # A new head starts at zero, so the first scores are not noise. An adapter may replace it.
        access.fill_with_zeros(model.score.weight)
        missing.remove("score.weight")
    if source.value_head:
        weight, model.score_bias = read_value_head(source)  # a classifier's head has no bias
        model.score.weight.data.copy_(weight)
    if missing:
        raise UserError(f"{source.base} lacks weights that its config needs: {some_of(missing)}.")
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        set_attention(model, "eager")  # SDPA cannot cap its scores
    if source.dequantized_format:
        finish_dequantizing(model, report["unexpected_keys"])
    if source.dequantized:
        model = dequantize(model, dtype)
    if quantization:
        # Unquantised weights are views of the files, and would keep all of those in memory.
        for weight in filter(torch.is_floating_point, model.parameters()):
            weight.data = weight.data.to(dtype if dtype == torch.float32 else None, copy=True)
    keep_differentiable(model)
    accept_any_shape(model)
    grow_embeddings(model, source)
    return model


def _not_quantized(source: ModelSource, labels: int | None) -> list[str] | None:
    """The towers, which are small and sensitive to rounding, and what transformers would skip.

    This holds with images or without, so a model is served as it was trained.
    """
    if not source.load_config().sub_configs:
        return None
    model = _on_meta(source, labels)
    towers = tower_paths(model)
    return [*towers, *get_keys_to_not_convert(model)] if towers else None


def load_meta_model(source: ModelSource, labels: int | None) -> Any:
    """The model on the meta device: its modules and shapes, with no weights."""
    model = _on_meta(source, labels)
    expose_head(model)
    grow_embeddings(model, source)
    return model


def find_fp32(source: ModelSource, labels: int | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """What stays in float32 where the model computes in `dtype`, as meta tensors by name."""
    if dtype == torch.float32:
        return {}
    return kept_by_transformers(_on_meta(source, labels, dtype=dtype))


def _on_meta(source: ModelSource, labels: int | None, **options: Any) -> Any:
    options["trust_remote_code"] = source.settings.trust_remote_code
    config = _config(source, labels)
    try:
        with torch.device("meta"):
            return loader_of(config, labels is not None).from_config(config, **options)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load the model {source.base}: {first_line(error)}") from None


def _config(source: ModelSource, labels: int | None) -> Any:
    config = source.load_config()
    if labels is not None:
        config.num_labels = labels
    make_trainable(config)
    return config


def read_value_head(source: ModelSource) -> tuple[torch.Tensor, float]:
    """The weight and bias of a LLaMA-Factory reward model's head, which has a file of its own."""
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


def leaves_base_unchanged(source: ModelSource, tuning: TuningSettings) -> bool:
    """Whether a run leaves the base's weights unchanged, so that `BaseModelCache` may share them.

    A merge, a stored embedding and some LoRA initialisations write to them.
    """
    is_plain = tuning.init_lora_weights in ("default", "gaussian") and not tuning.peft_config
    return tuning.makes_adapter and is_plain and not (source.adapters or tuning.add_tokens)


class BaseModelCache:
    """Keeps one base model loaded, for consecutive runs that each train an adapter on it."""

    def __init__(self) -> None:
        self._arguments: tuple[Any, ...] | None = None
        self._model: Any = None

    def load(
        self, source: ModelSource, labels: int | None, dtype: Any, device: torch.device
    ) -> Any:
        """As `load_base`, but the new modules share the cached decoder's and towers' weights."""
        if self._arguments != (arguments := (source, labels, dtype, device)):
            self.forget()
            self._model, self._arguments = load_base(*arguments), arguments
        weights = [*decoder_of(self._model).parameters()]  # a classifier's head is trained
        towers, unused = tower_paths(self._model), unused_towers(self._model, source)
        for name, weight in self._model.named_parameters():
            if is_within(name, unused):  # each run releases them, so only this model has them
                weight.data = weight.data.cpu()
            if is_within(name, towers):
                weights.append(weight)
        return copy.deepcopy(self._model, {id(weight): weight for weight in weights})

    def forget(self) -> None:
        self._arguments = self._model = None
