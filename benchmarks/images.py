"""The model and the pictures of the workloads with images."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import transformers

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE = 512  # pixels, which is one of the model's tiles


def save_with_one_tile(folder: Path, dtype: str) -> Path:
    """`VISION_MODEL`, with a processor that gives every side one tile for a picture, and not 17."""
    loader = transformers.AutoModelForImageTextToText
    loader.from_pretrained(VISION_MODEL, dtype=dtype).save_pretrained(folder)
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": SIDE}}
    transformers.AutoProcessor.from_pretrained(VISION_MODEL, **one_tile).save_pretrained(folder)
    return folder


def with_pictures(rows: Iterable[dict[str, Any]], folder: Path) -> Iterator[dict[str, Any]]:
    """The rows in TRL's format for images. No two have the same picture, so none is cached."""
    folder.mkdir()
    for number, row in enumerate(rows):
        _picture(number).save(path := folder / f"{number}.png")
        typed = {name: list(map(_in_parts, turns)) for name, turns in row.items()}
        question = next(turn for turn in typed["prompt"] if turn["role"] == "user")
        question["content"].insert(0, {"type": "image"})
        yield typed | {"images": [str(path)]}


def length_with_image(model: str) -> Callable[[list[Any]], int]:
    """Counts the tokens of a conversation that shows one picture."""
    processor = transformers.AutoProcessor.from_pretrained(model)
    images = [[_picture(0)]]

    def length(messages: list[Any]) -> int:
        text = processor.apply_chat_template(messages)
        return len(processor(text=[text], images=images, add_special_tokens=False).input_ids[0])

    return length


def _in_parts(turn: dict[str, str]) -> dict[str, Any]:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _picture(number: int) -> PIL.Image.Image:
    """The Mandelbrot set, from a little nearer for each number."""
    radius = 1.5 / (1 + number / 20)
    extent = (-0.75 - radius, -radius, -0.75 + radius, radius)
    return PIL.ImageOps.colorize(
        PIL.Image.effect_mandelbrot((SIDE, SIDE), extent, 40), "navy", "gold"
    )
