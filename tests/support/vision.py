"""Tiny random vision checkpoints, each with its family's real processor and chat template.

An image takes a few dozen tokens. Those of `SIZES` take different numbers, except in Gemma 3.
"""

import copy
import io
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from raytune_llm.data.images.image import IMAGE_MARK, Image
from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.hub.repo import Repo
from tests.support import families, tiny

SIZES = [(96, 96), (160, 64), (64, 128)]


class Vision(NamedTuple):
    processor: dict  # processor_config.json
    ids: dict[str, str]  # the tokens that the model's config names
    named: dict[str, str]  # the tokens that the tokenizer has as attributes
    others: tuple[str, ...] = ()
    config: dict | None = None  # changes to that of the family


_QWEN = Vision(
    {
        "processor_class": "Qwen3VLProcessor",
        "image_processor": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 16,
            "size": {"shortest_edge": 64 * 64, "longest_edge": 192 * 192},
        },
        "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"},
    },
    {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    {},
)
_GEMMA3_TOKENS = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
_GEMMA4 = Vision(
    {
        "processor_class": "Gemma4Processor",
        "image_seq_length": 70,
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    },
    {f"{name}_id": token for name, token in _GEMMA4_TOKENS.items() if name != "eoa_token"}
    | {"eoa_token_index": "<audio|>", "video_token_id": "<|video|>"},
    _GEMMA4_TOKENS,
    config={"vision_config": {"position_embedding_size": 256}},
)

VISION_FAMILIES = {
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": Vision(
        {
            "processor_class": "Gemma3Processor",
            "image_seq_length": 9,
            "image_processor": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 84, "width": 84},
            },
        },
        {f"{name}_index": token for name, token in _GEMMA3_TOKENS.items()},
        _GEMMA3_TOKENS,
        config={"vision_config": {"image_size": 84}, "mm_tokens_per_image": 9},
    ),
    "gemma4_e": _GEMMA4,
    "gemma4_moe": _GEMMA4,
    "mistral3": Vision(
        {
            "processor_class": "PixtralProcessor",
            "patch_size": 14,
            "spatial_merge_size": 2,
            "image_processor": {
                "image_processor_type": "PixtralImageProcessor",
                "patch_size": 14,
                "size": {"longest_edge": 140},
            },
        },
        {"image_token_index": "[IMG]"},
        {},
        ("[IMG_BREAK]", "[IMG_END]"),
        {"vision_config": {"image_size": 140}},
    ),
    "llama4": Vision(
        {
            "processor_class": "Llama4Processor",
            "image_processor": {
                "image_processor_type": "Llama4ImageProcessor",
                "size": {"height": 56, "width": 56},
                "max_patches": 4,
            },
        },
        {
            "image_token_index": "<|patch|>",
            "boi_token_index": "<|image_start|>",
            "eoi_token_index": "<|image_end|>",
        },
        {},
        ("<|tile_x_separator|>", "<|tile_y_separator|>"),
        {"vision_config": {"image_size": 56}},
    ),
    "idefics3": Vision(
        {
            "processor_class": "Idefics3Processor",
            "image_seq_len": 4,
            "image_processor": {
                "image_processor_type": "Idefics3ImageProcessor",
                "size": {"longest_edge": 64},
                "max_image_size": {"longest_edge": 32},
            },
        },
        {"image_token_id": "<image>"},
        {},
        (
            "<fake_token_around_image>",
            "<global-img>",
            *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
        ),
    ),
}
_IDEFICS3 = families.Family(
    "Idefics3ForConditionalGeneration",
    {
        "text_config": families._TEXT | {"model_type": "llama"},
        "vision_config": families._VISION | {"image_size": 32, "patch_size": 8},
        "scale_factor": 2,
    },
    "smolvlm",
    "<end_of_utterance>",
    "Idefics3Processor",
)
_BASES = families.FAMILIES | {
    "idefics3": _IDEFICS3,
    "llama4": families.FAMILIES["llama4"]._replace(eos="<|eot|>"),
}


def save_vision_family(folder, name):
    """In bfloat16. For Llama 4, it skips the test unless torchvision is installed."""
    if name == "llama4" and not find_spec("torchvision"):
        pytest.skip("Llama 4's processor needs torchvision; run `make test-torchvision`")
    folder, family, vision = Path(folder), _BASES[name], VISION_FAMILIES[name]
    tokenizer = _tokenizer(name)
    config = copy.deepcopy(family.config)
    for key, value in (vision.config or {}).items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    config |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in vision.ids.items()}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        config["text_config"][key] = getattr(tokenizer, key)
    if name == "idefics3":
        config["pad_token_id"] = tokenizer.pad_token_id
    config["vision_config"]["initializer_range"] = 0.1

    torch.manual_seed(0)
    model_class = getattr(transformers, family.class_name)
    model = model_class(model_class.config_class(**config))
    for key, weight in model.named_parameters():
        if key.endswith("mm_input_projection_weight"):  # Gemma 3's starts at zero
            weight.data.normal_(std=0.1)
    stops = [family.eos, *families._OTHER_STOPS.get(name, [])]
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(stops)
    tiny.save_model(folder, model.bfloat16(), tokenizer)
    _save_processor(folder, vision.processor, is_nested=name.startswith(("gemma4", "qwen3_5")))
    return folder


def _tokenizer(name):
    family, vision = _BASES[name], VISION_FAMILIES[name]
    if name == "llama4":
        from transformers.models.llama4.processing_llama4 import chat_template as template
    else:
        templates = Path(find_spec("trl").origin).parent / "chat_templates"
        template = (templates / f"{family.template}.jinja").read_text()
    if name == "mistral3":  # its own default system text takes 1,500 tokens of one byte
        template = re.sub(r"(?s)(?<=You are Mistral) Medium.*?(?=\.' %\})", "", template)
    tokenizer = tiny.make_tokenizer(template)
    bos = "<|im_start|>" if name == "idefics3" else "<bos>"
    tokenizer.add_special_tokens({"eos_token": family.eos, "bos_token": bos, "pad_token": "<pad>"})
    special = {*re.findall(families._SPECIAL, template), *vision.ids.values(), *vision.others}
    tokenizer.add_tokens(sorted(special), special_tokens=True)
    # Real vocabularies merge newlines, also across the edge of an image's expansion.
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "\n\n", "\n\n\n"])
    tokenizer.init_kwargs |= vision.named
    assert len(tokenizer) <= families.VOCABULARY
    return tokenizer


def _save_processor(folder, config, is_nested):
    """Newer checkpoints have one file, and older ones a file for each part."""
    config = dict(config)
    files = {"processor_config.json": config}
    if not is_nested:
        named = {"processor_class": config["processor_class"]}
        files["preprocessor_config.json"] = config.pop("image_processor") | named
        if "video_processor" in config:
            files["video_preprocessor_config.json"] = config.pop("video_processor") | named
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))


def smolvlm():
    """The name of a real checkpoint. The test is skipped unless its small files can be had."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    if not Repo(name, "hf").file("config.json"):
        pytest.skip(f"needs {name}")
    return name


def picture(seed, size=SIZES[0]):
    """Random patches of colour, with soft edges."""
    colours = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return PIL.Image.fromarray(colours).resize(size, PIL.Image.Resampling.BILINEAR)


def image_of(seed, size=SIZES[0]):
    file = io.BytesIO()
    picture(seed, size).save(file, "PNG")
    return Image.of(file.getvalue())


def own_processor(folder):
    """The checkpoint's real processor. `AutoProcessor` needs torchvision for most of them."""
    repo = Repo(str(folder), None if Path(folder).is_dir() else "hf")
    return ProcessorSource(repo, placeholder_id=0).load()


def own_inputs(folder, messages, **kwargs):
    """The oracle: the tensors of the processor's own `apply_chat_template`, for one row.

    A message has typed parts, or `images` and marks. Unless the last is the assistant's, the
    generation prompt is added.
    """
    kwargs = {"add_generation_prompt": messages[-1]["role"] != "assistant"} | kwargs
    processor = own_processor(folder)
    reads_strings = type(processor).__name__ != "Idefics3Processor"  # its template skips them
    typed = [dict(m) if reads_strings and not m.get("images") else _typed(m) for m in messages]
    inputs = processor.apply_chat_template(
        typed, tokenize=True, return_dict=True, return_tensors="pt", **kwargs
    )
    return inputs.to(torch.float32)  # Llama 4's pixels come in bfloat16


def _typed(message):
    if not isinstance(text := message["content"], str):
        return dict(message)
    if not message.get("images"):
        return message | {"content": [{"type": "text", "text": text}]}
    images = iter(message["images"])
    parts = [
        {"type": "image", "image": next(images).open()}
        if piece == IMAGE_MARK
        else {"type": "text", "text": piece}
        for piece in re.split(f"({IMAGE_MARK})", text)
        if piece
    ]
    return families.without(message, "images") | {"content": parts}
