"""Models with their vision towers, and the oracles for rows with images."""

import base64
from dataclasses import replace
from functools import cache

import peft
import torch
import transformers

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


def uri_of(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def showing(*urls, role="user", text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


def about(image):
    return [showing(uri_of(image.read()))]


@cache
def own_model(folder, adapter=None):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


def answer_of(folder, messages, adapter=None, count=6):
    model, inputs = own_model(folder, adapter), own_inputs(folder, messages)
    row = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    ids = row[inputs["input_ids"].shape[1] :]
    return transformers.AutoTokenizer.from_pretrained(folder).decode(ids, skip_special_tokens=True)
