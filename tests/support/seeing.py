"""Models with their vision towers, and the oracles for rows with images."""

from dataclasses import replace

import torch

from raytune_llm.data.chat.load import load_template
from raytune_llm.models.find import find_model
from tests.support import tiny
from tests.support.vision import SIZES, image_of, own_inputs

_PER_TOKEN = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}


def source_of(folder, **keys):
    return replace(find_model(tiny.named(folder, **keys)), uses_towers=True)


def template_for(folder):
    return load_template(source_of(folder).tokenizer)


def asking(text, *images):
    return {"role": "user", "content": text} | ({"images": list(images)} if images else {})


def conversations():
    """The first two differ only in their pixels, and the third shares the first's image."""
    red, green, wide, tall = image_of(0), image_of(1), image_of(2, SIZES[1]), image_of(3, SIZES[2])
    answer = {"role": "assistant", "content": "A square."}
    return [
        [asking("<image>What is it?", red)],
        [asking("<image>What is it?", green)],
        [asking("<image>What is it?", red), answer, asking("And <image>, here?", wide)],
        [asking("No picture at all.")],
        [asking("Compare <image><image>", tall, tall)],
    ]


@torch.no_grad()
def own_greedy(model, folder, messages, count):
    inputs = own_inputs(folder, messages)
    row = model.generate(**inputs, max_new_tokens=count, eos_token_id=None, do_sample=False)[0]
    return row[inputs["input_ids"].shape[1] :].tolist()


def own_log_probs(model, folder, messages, ids):
    """Of the tokens that follow the prompt: the model's own processor and pass, on one row."""
    inputs, added = dict(own_inputs(folder, messages)), torch.tensor([ids])
    length = inputs["input_ids"].shape[1]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], added], 1)
    for name in inputs.keys() & _PER_TOKEN:
        inputs[name] = torch.cat([inputs[name], torch.full_like(added, _PER_TOKEN[name])], 1)
    logits = model(**inputs).logits[0, length - 1 : -1]
    return logits.float().log_softmax(-1).gather(1, added.T)[:, 0]
