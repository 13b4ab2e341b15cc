"""The bytes of a model's weights, caches and activations, and what it needs to score or sample."""

from typing import NamedTuple

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.memory.need import PROCESS, USEFUL_TOKENS, Need
from raytune_llm.memory.shape import LayerShape, ModelShape
from raytune_llm.models.base import load_meta_model
from raytune_llm.models.budgets import KEYS_WITH_KEPT_SCORES, logit_rows, micro_batch_tokens
from raytune_llm.models.source import ModelSource
from raytune_llm.models.stored_formats import stored_settings
from raytune_llm.models.tuners import apply_freezing

USABLE = 0.9  # of a device's memory; the rest goes to the process itself, and to fragmentation


class Device(NamedTuple):
    """What an estimate is for."""

    is_gpu: bool
    dtype: str
    workers: int
    capacity: float | None  # bytes for each worker; None if that is not known
    share: float = 1  # of its GPU; deployments may have the rest

    @property
    def itemsize(self) -> int:
        """Bytes per number in the compute dtype."""
        return 4 if self.dtype == "float32" else 2


_BYTES_PER_QUANTIZED = {4: 0.53, 8: 1.0}  # with the scales
_SCAN_CHUNK = {False: 32, True: 64}  # by `is_gpu`: a scan keeps its state after so many tokens
BYTES_PER_LOGIT = {"training": 12, "scoring": 6, "sampling": 16}  # with its copies in fp32
_MOST_IMAGE_TOKENS = 16_384  # of one image, with Qwen's processors
_USEFUL_SEQUENCES = 8  # a sampler whose state pool holds fewer hardly batches
_IN_FULL = TuningSettings(finetuning_type="full")
_UNUSED_BY_VLLM = 0.1  # of its share


class Sampling(NamedTuple):
    """What one sampler is asked for."""

    settings: SamplerSettings
    longest: int  # the tokens of a sequence that it must be able to hold
    sequences: int  # at once
    tokens: int  # of all those


class Quantized(NamedTuple):
    bits: int
    has_experts: bool = False  # GPTQ and AWQ store each expert as linear layers


def quantized_of(source: ModelSource) -> Quantized | None:
    """None for a checkpoint that is dequantised as it loads."""
    if source.quantization:
        return Quantized(source.quantization.bits)
    if not source.stored_quantization:
        return None
    stored = stored_settings(source.load_config())
    bits = 8 if stored.get("bits") == 8 or stored.get("load_in_8bit") else 4
    return Quantized(bits, source.stored_quantization != "bitsandbytes")


def weight_bytes(shape: ModelShape, quantized: Quantized | None, device: Device) -> float:
    if not quantized:
        return shape.weights * device.itemsize
    narrow = shape.linear + shape.total("experts") * quantized.has_experts
    saved = narrow * (device.itemsize - _BYTES_PER_QUANTIZED[quantized.bits])
    return shape.weights * device.itemsize - saved


def cache_bytes(shape: ModelShape, device: Device, tokens: int, sequences: int) -> int:
    """The sampler's KV cache, and its pool of recurrent and convolutional states."""
    per_token = sum(map(shape.total, ("keys", "values", "indexer"))) * device.itemsize
    per_sequence = shape.total("conv_state") * device.itemsize + shape.total("recurrent_state") * 4
    return tokens * per_token + sequences * per_sequence


class ModelSize(NamedTuple):
    shape: ModelShape
    quantized: Quantized | None
    is_classifier: bool = False

    @classmethod
    def of(cls, source: ModelSource) -> "ModelSize":
        model = load_meta_model(source, source.labels)
        # As a critic is tuned in full: with its vision tower frozen.
        shape = ModelShape.of(apply_freezing(model, source, _IN_FULL), source)
        return cls(shape, quantized_of(source), bool(source.labels))

    def need(self, device: Device, row: int, sampling: Sampling | None = None) -> Need:
        """To score rows of up to `row` tokens, a micro-batch at a time, or else to sample."""
        shape, is_gpu = self.shape, device.is_gpu
        weights = weight_bytes(shape, self.quantized, device)
        per_token = max((layer_bytes(each, device, row) for each in shape.layers), default=0)
        parts = (shape.vocabulary * shape.hidden, *(layer.weights for layer in shape.layers))
        need = Need(weights, largest_part=max(parts) * weights / shape.weights)
        if not sampling:
            logits = logit_rows(shape.vocabulary, is_gpu) * shape.vocabulary
            logits *= BYTES_PER_LOGIT["scoring"] * (not self.is_classifier)
            work = max(micro_batch_tokens(is_gpu), row) * per_token + logits
            return need._replace(work=max(work, tower_work(shape, device, row)))

        settings, longest, sequences, tokens = sampling
        if not (is_gpu or self.quantized) and device.dtype == "bfloat16":  # a packed copy
            weights += (shape.weights - shape.total("experts")) * device.itemsize
        is_vllm = settings.infer_backend == "vllm"
        given = None if is_vllm else settings.kv_cache_tokens
        least = given or max(longest, min(tokens, USEFUL_TOKENS))
        running = settings.max_num_seqs or min(sequences, _USEFUL_SEQUENCES)
        rows = settings.sequences(is_gpu) if is_vllm else sequences  # it warms up with them all
        logits = rows * shape.vocabulary * BYTES_PER_LOGIT["sampling"]
        if is_vllm and "tensor_parallel_size" not in settings.vllm_config:
            heads = ((layer.heads, layer.key_heads) for layer in shape.layers if layer.key_heads)
            need = need._replace(heads=frozenset(heads))
        if is_vllm:  # its engine is a second process
            weights += max(_UNUSED_BY_VLLM * weights, PROCESS)
        return need._replace(
            weights=weights,
            work=max(settings.chunk(is_gpu) * per_token + logits, tower_work(shape, device, row)),
            cache=cache_bytes(shape, device, least, running),
            full_cache=cache_bytes(
                shape, device, given or max(least, tokens), max(running, sequences)
            ),
        )


def tower_work(shape: ModelShape, device: Device, row: int) -> float:
    """The bytes of a vision tower's widest layer. It runs on one image, which may fill a `row`."""
    if not (vision := shape.vision):
        return 0
    widest = max((layer_bytes(layer, device, row) for layer in vision.layers), default=0)
    return min(row, _MOST_IMAGE_TOKENS) * vision.patches * widest


def layer_bytes(layer: LayerShape, device: Device, row: int, fused_lora: bool = False) -> float:
    """The bytes that a token in a `row` of tokens leaves in a layer for the backward pass.

    `fused_lora` is for a plain LoRA without dropout, on a base that is whole and not quantised.
    """
    itemsize = device.itemsize
    norms = 2 * layer.norms * itemsize  # their inputs and outputs
    if device.is_gpu:  # its kernel takes a key and a value for each query
        attention = 2.0 * (layer.queries + layer.outputs) * itemsize
    else:  # in fp32
        attention = (layer.queries + layer.keys + layer.values + layer.outputs) * 4
        attention += layer.outputs * itemsize
    # On a CPU, blocks of queries skip most of the scores that the mask would hide.
    keys = min(row, KEYS_WITH_KEPT_SCORES)
    attention += layer.scores * keys * (4 + itemsize) * (1 if device.is_gpu else 0.6)
    # A gated MLP has three projections. It keeps the outputs of two, and their product unless a
    # fused LoRA computes that again. Experts are not fused, and also keep the activation's output.
    kept = 4 if layer.routed else 2 if fused_lora else 3
    feed_forward = (layer.other * kept / 3 + 2 * layer.routed) * itemsize
    # Measured: the numbers that a scan, or a convolution alone, keeps for each projected one.
    mixer = layer.mixer * (4.5 if layer.recurrent_state else 2.3) * itemsize
    mixer += layer.recurrent_state / _SCAN_CHUNK[device.is_gpu] * itemsize
    return norms + attention + feed_forward + mixer
