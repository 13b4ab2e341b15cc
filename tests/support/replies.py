"""Assistant turns that are hard to parse, and ways to read a completion in pieces."""

import json
from itertools import pairwise

from raytune_llm.generation.detokenizer import Detokenizer
from raytune_llm.generation.protocol import Sample
from raytune_llm.openai_api.schema import ChatRequest
from tests.support.chats import encode, speaker_of, trained_runs, turns

ARGUMENTS = {
    "zip": "75001",
    "word": "true",
    "code": "f('a', b=\"\\n\") }]\n\té 天 😀 </tool_call> [1]",
    "padded": "\n x\n",
    "empty": "",
    "count": 3,
    "ratio": -1.5e-07,
    "flag": False,
    "nothing": None,
    "list": ["a", True, 2, None],
    "nested": {"x y": [{"z": 'it\'s "so",\n w: 1'}, []], "e": {}},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
_PROPERTIES = {k: {"type": _TYPES[type(v)], "description": "."} for k, v in ARGUMENTS.items()}
_SCHEMA = {"type": "object", "properties": _PROPERTIES}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": _SCHEMA}}
    for name in ("look_up", "maps.find-city")
]
CONTENT = "It is {mild}, f(x) <b>\n\n  to 天气 [1]."
REASONING = "Is a < b?\n\nYes."


def turn(content="", reasoning="", calls=()):
    message = {"role": "assistant", "content": content}
    made = [
        {"type": "function", "id": f"call0000{n}", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    more = {"reasoning_content": reasoning, "tool_calls": made}
    return message | {key: value for key, value in more.items() if value}


def trained_ids(template, answer, tools=TOOLS):
    row = {"messages": [*turns("Well?"), answer], "tools": tools}
    ((_, ids),) = trained_runs(encode(template, row, cutoff_len=50_000))
    return ids


def served(template, ids, tools=TOOLS, history=None, is_trained=False, **fields):
    """The texts that the sampler gives for those tokens, and a function that makes a reader."""
    messages = history or turns("Well?")
    asked = ChatRequest(messages=messages, tools=tools, max_tokens=len(ids), **fields)
    (request,), make_reader, *_ = speaker_of(template, is_trained).chat(asked)
    added = template.tokenizer.get_added_tokens_decoder()
    special = frozenset(id for id, token in added.items() if token.special)
    detokenizer = Detokenizer(request, template.tokenizer, special)
    texts = []
    for id in ids:
        texts.append((delta := detokenizer.update(Sample([id], [0.0]))).text)
        if delta.finish:
            break
    return texts, make_reader


def read(reader, texts):
    """The content, the reasoning, and each call's name and arguments."""
    parts = [reader.read(text, number == len(texts)) for number, text in enumerate(texts, 1)]
    functions = [call["function"] for part in parts for call in part.calls]
    return (
        "".join(part.content for part in parts),
        "".join(part.reasoning for part in parts),
        [(each["name"], json.loads(each["arguments"])) for each in functions],
    )


def divided(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1 + len(text) // 3)))
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]
