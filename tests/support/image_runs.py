"""Rows with images for each stage, and what a model's own forward pass makes of them."""

from pathlib import Path

import peft
import torch
import transformers

from raytune_llm.data.images.image import Image
from tests.support import tiny
from tests.support.vision import SIZES, own_inputs, own_processor, picture

_ROWS = {"kto": tiny.labelled_rows} | dict.fromkeys(
    ("rm", "dpo", "orpo", "cpo", "simpo"), tiny.pair_rows
)


def write_image_rows(folder, stage="sft", seed=0, shown=(0, 1, 3), count=4):
    """The rows that `shown` numbers have an image each. `seed` changes nothing but the pixels."""
    folder.mkdir(exist_ok=True)
    rows = _ROWS.get(stage, tiny.sft_rows)(count)
    for number in shown:
        picture(100 * seed + number, SIZES[number % len(SIZES)]).save(folder / f"{number}.png")
        row = rows[number]
        key = "instruction" if "instruction" in row else "prompt"
        rows[number] = row | {key: f"<image>{row[key]}", "images": [str(folder / f"{number}.png")]}
    tiny.write_rows(folder / "rows.jsonl", rows)
    return str(folder / "rows.jsonl"), rows


def question_of(row):
    images = [Image.of(Path(file).read_bytes()) for file in row.get("images", ())]
    turn = {"role": "user", "content": row.get("instruction") or row["prompt"]}
    return turn | {"images": images} if images else turn


def plain_model(folder, base=None, **options):
    """As plain transformers and PEFT load a run's folder, in float32."""
    is_adapter = (folder / "adapter_config.json").exists()
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        base if is_adapter else folder, dtype=torch.float32, **options
    )
    return (peft.PeftModel.from_pretrained(model, folder) if is_adapter else model).eval()


@torch.no_grad()
def own_loss(model, base, rows):
    """The mean cross-entropy of the answers and their stop token, without a thought."""
    tokenizer, losses = own_processor(base).tokenizer, []
    for row in rows:
        turns = in_parts([question_of(row), {"role": "assistant", "content": row["output"]}])
        whole, text = (
            own_inputs(base, turns)["input_ids"][0].tolist(),
            tokenizer.encode(row["output"]),
        )
        start = max(at for at in range(len(whole)) if whole[at : at + len(text)] == text)
        inputs, stop = dict(own_inputs(base, turns[:1], enable_thinking=False)), start + len(text)
        if whole[: len(prompt := inputs["input_ids"][0].tolist())] == prompt:
            start = len(prompt)  # SmolVLM's answer begins with a space
        answer = torch.tensor([whole[start : stop + 1]])
        added = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
        added |= {key: torch.zeros_like(answer) for key in inputs if key.endswith("token_type_ids")}
        inputs |= {key: torch.cat([inputs[key], more], 1) for key, more in added.items()}
        logits = model(**inputs).logits[0, -answer.shape[1] - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, answer[0], reduction="none"))
    return float(torch.cat(losses).mean())


def in_parts(messages):
    """Some templates read only typed parts. `own_inputs` makes those of a turn with images."""
    return [
        turn
        if "images" in turn
        else turn | {"content": [{"type": "text", "text": turn["content"]}]}
        for turn in messages
    ]
