"""Writing GGUF files with llama.cpp's `gguf` package, one tensor in memory at a time."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata
from torch import Tensor

from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.errors import UserError
from raytune_llm.models.gguf.architectures import ARCHITECTURES, Architecture, Metadata
from raytune_llm.models.gguf.vocabulary import describe_chat, describe_vocabulary
from raytune_llm.models.parts import decoder_of

DIRECT_TYPES = ("f32", "f16", "bf16", "q8_0")  # the others come from llama-quantize


def describe(model: Any, template: ChatTemplate) -> Metadata:
    """Raises UserError, with a clause, if the model cannot be written. It may be a meta model."""
    config = model.config.get_text_config()
    if not (architecture := ARCHITECTURES.get(config.model_type)):
        known = ", ".join(name.removesuffix("_text") for name in ARCHITECTURES)
        raise UserError(f"the built-in writer takes {known}, and not {config.model_type}")
    rows = len(model.get_input_embeddings().weight)
    return architecture.describe(config) | describe_vocabulary(template, rows)


def write_gguf(model: Any, template: ChatTemplate, file: Path, kind: str, name: str) -> None:
    """The language model, without any tower, as one of `DIRECT_TYPES`."""
    metadata = describe(model, template) | describe_chat(template)
    architecture = ARCHITECTURES[model.config.get_text_config().model_type]
    with closing(gguf.GGUFWriter(file, architecture.name)) as writer:
        writer.add_name(name)
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            writer.add_key_value(key, value, _type_of(value))
        for key, weight in _tensors(model, architecture, "meta"):
            stored = _stored_as(key, weight, kind)
            block, size = gguf.GGML_QUANT_SIZES[stored]
            size = weight.numel() // block * size
            writer.add_tensor_info(key, weight.shape, np.dtype("float32"), size, stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, weight in _tensors(model, architecture, "cpu"):
            stored = _stored_as(key, weight, kind)
            if stored == Type.F16 and weight.half().isinf().any():
                raise UserError(f"{key} has values too large for f16. Use `export_gguf: bf16`.")
            writer.write_tensor_data(gguf.quantize(weight.contiguous().numpy(), stored))


def copy_with(source: Path, file: Path, metadata: Metadata) -> None:
    reader = gguf.GGUFReader(source)
    changes = {key: MetadataDetails(_type_of(value), value) for key, value in metadata.items()}
    with closing(gguf.GGUFWriter(file, reader.fields["general.architecture"].contents())) as writer:
        copy_with_new_metadata(reader, writer, changes, remove_metadata=[])


def _type_of(value: Any) -> gguf.GGUFValueType:
    """llama.cpp reads single integers as unsigned."""
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def _tensors(model: Any, architecture: Architecture, device: str) -> Iterator[tuple[str, Tensor]]:
    """In float32, by llama.cpp's names."""
    config = model.config.get_text_config()
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    weights = dict(decoder_of(model).named_parameters("model"))
    # By the weights and not the config: llama.cpp ties the head if the file has none.
    if (head := model.get_output_embeddings().weight) is not model.get_input_embeddings().weight:
        weights["lm_head.weight"] = head
    for name, weight in weights.items():
        key = names.get_name(name.replace(".dt_bias", ".dt_proj.bias"), (".weight", ".bias"))
        assert key, name
        yield key, architecture.weight(config, name, weight.detach().to(device).float())
    if (divisors := architecture.rope_divisors(config)) is not None:
        yield "rope_freqs.weight", divisors


def _stored_as(key: str, weight: Tensor, kind: str) -> Type:
    if weight.ndim == 1 or "conv1d" in key:
        return Type.F32
    stored = Type[kind.upper()]
    return Type.F16 if weight.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0] else stored
