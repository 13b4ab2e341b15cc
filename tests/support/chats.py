"""Conversations to write, and ways to read what they are encoded as."""

import json
from itertools import groupby

from raytune_llm.config.data import LengthSettings, TemplateSettings
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.replies import Reply
from raytune_llm.data.chat.tokenizer import TokenizerSource
from raytune_llm.data.encode import Encoder
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.row import Row
from raytune_llm.generation.detokenizer import Detokenizer
from raytune_llm.generation.protocol import Request, Sample
from raytune_llm.hub.repo import Repo
from raytune_llm.openai_api.input_processor import InputProcessor
from raytune_llm.openai_api.schema import ChatRequest
from tests.support import tiny

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}


def turns(*texts, system=None, keys=("role", "content"), roles=("user", "assistant")):
    pairs = [("system", system)] if system else []
    pairs += [(roles[index % 2], text) for index, text in enumerate(texts)]
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def sharegpt(*texts, system=None):
    return turns(*texts, system=system, keys=("from", "value"), roles=("human", "gpt"))


def call(arguments, id="call00001"):
    function = {"name": "weather", "arguments": arguments}
    calls = [{"type": "function", "function": function, "id": id}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text, id="call00001"):
    return {"role": "tool", "content": text, "name": "weather", "tool_call_id": id}


def template_in(folder, **settings):
    return load_template(TokenizerSource(Repo(str(folder))), TemplateSettings(**settings))


def encode_row(template, row, kind="supervised", scale="default", columns=None, **length):
    """The examples, and the notes."""
    parsed = Row(json.dumps(row), Columns().renamed(columns or {}))
    encoder = Encoder(template, kind, LengthSettings(**({"cutoff_len": 5000} | length)), scale)
    return encoder(parsed).examples, parsed.notes


def encode(template, row, kind="supervised", **settings):
    (example,), _ = encode_row(template, row, kind, **settings)
    return example


def text_of(template, ids):
    return template.tokenizer.decode(ids, skip_special_tokens=False)


def trained_runs(example):
    """Each stretch of trained ids, with all the ids that it follows."""
    for group in example.groups:
        for completion in group.completions:
            seen = list(group.prompt)
            tokens = zip(completion.weights, completion.ids, strict=True)
            for weight, run in groupby(tokens, lambda token: token[0]):
                ids = [id for _, id in run]
                if weight:
                    yield list(seen), ids
                seen += ids


def trained_text(template, example):
    return "".join(text_of(template, ids) for _, ids in trained_runs(example))


def marked(template, example):
    """Each sequence as text, with its trained stretches in brackets."""
    texts = []
    for group in example.groups:
        for completion in group.completions:
            text = text_of(template, group.prompt)
            tokens = zip(completion.weights, completion.ids, strict=True)
            for weight, run in groupby(tokens, lambda token: token[0]):
                stretch = text_of(template, [id for _, id in run])
                text += f"[{stretch}]" if weight else stretch
            texts.append(text)
    return texts


def speaker_of(template, is_trained=False):
    return InputProcessor(
        "tiny",
        template,
        None,
        Request([], 999, stop_ids=template.stop_ids),
        False,
        is_trained=is_trained,
    )


def read_back(template, answer, tools=()):
    """What serving makes of the very tokens that training has for this answer, one at a time."""
    row = {"messages": [*turns("Well?"), answer], "tools": list(tools)}
    ((_, ids),) = trained_runs(encode(template, row))
    asked = ChatRequest(messages=turns("Well?"), tools=list(tools))
    (request,), make_reader, *_ = speaker_of(template).chat(asked)
    added = template.tokenizer.get_added_tokens_decoder()
    text = Detokenizer(request, template.tokenizer, frozenset(added))
    reader, whole = make_reader(), Reply()
    for id in ids:
        delta = text.update(Sample([id], [0.0]))
        for name, part in vars(reader.read(delta.text, bool(delta.finish))).items():
            setattr(whole, name, getattr(whole, name) + part)
    return whole


def with_calls(written):
    calls = "{% for c in m.tool_calls %}" + written + "{% endfor %}"
    return "{{ tools | tojson if tools }}" + tiny.CHATML.replace("<|end|>", calls + "<|end|>")


AS_JSON = with_calls("\n<call>\n{{ c.function | tojson }}\n</call>")
