"""A checkpoint's own processor: loading it, its size settings and its saved files."""

import pytest
import torch

from tests.support.families import load_family
from tests.support.vision import SIZES, VISION_FAMILIES, image_of, own_inputs


def asking(*images, text="<image>What is it?"):
    return [{"role": "user", "content": text, "images": list(images)}]


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_tiny_checkpoint_sees_its_picture(vision_family, name):
    folder = vision_family(name)
    model = load_family(folder)
    with torch.no_grad():
        first, second = (
            model(**own_inputs(folder, asking(image_of(seed)))).logits[0, -1] for seed in (0, 1)
        )
    assert (first - second).abs().max() > 0.1
    rows = [own_inputs(folder, asking(image_of(0, size)))["input_ids"] for size in SIZES]
    counts = {int((ids == model.config.image_token_id).sum()) for ids in rows}
    assert (len(counts) == 1) == (name == "gemma3")
