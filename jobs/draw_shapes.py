"""Draws jobs/configs/shapes/: the pictures and rows of shapes_sft.yaml and shapes_grpo.yaml."""

import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).with_name("configs") / "shapes"
SIDE = 512
CORNERS = {"circle": 0, "triangle": 3, "square": 4}
COLOURS = {"train": ("red", "green", "blue", "yellow"), "eval": ("red", "purple")}


def draw(shape: str, colour: str, rng: random.Random) -> Image.Image:
    picture = Image.new("P", (SIDE, SIDE), "white")
    radius = rng.randint(120, 190)
    x, y = (rng.randint(radius + 10, SIDE - radius - 10) for _ in "xy")
    if shape == "circle":
        ImageDraw.Draw(picture).circle((x, y), radius, colour)
    else:
        ImageDraw.Draw(picture).regular_polygon((x, y, radius), CORNERS[shape], fill=colour)
    return picture


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rng = random.Random(0)
    for split, colours in COLOURS.items():
        rows: dict[str, list[dict[str, object]]] = {"sft": [], "grpo": []}
        for colour, (shape, corners) in product(colours, CORNERS.items()):
            draw(shape, colour, rng).save(FOLDER / (name := f"{split}_{colour}_{shape}.png"))
            description = f"Shape: {shape}. Colour: {colour}. Corners: {corners}."
            asked = {"images": [name], "prompt": "<image>Describe the picture."}
            rows["sft"].append(asked | {"response": description})
            asked = {"images": [name], "prompt": "<image>How many corners does it have?"}
            rows["grpo"].append(asked | {"solution": str(corners)})
        for stage, own in rows.items():
            lines = "".join(json.dumps(row) + "\n" for row in own)
            (FOLDER / f"{stage}_{split}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
