"""Reading reasoning and tool calls out of an answer."""

import json
import random

import pytest

from raytune_llm.data.chat.replies import Reply, ReplyReader
from raytune_llm.data.chat.reply_format import find_reply_format
from tests.support import tiny
from tests.support.chats import AS_JSON, WEATHER, call, read_back, with_calls

AS_TAGS = with_calls(
    "<call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</call>"
)
CALL = '<call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</call>'


@pytest.mark.parametrize("jinja", [AS_JSON, AS_TAGS, tiny.WITH_TOOLS], ids=["json", "tags", "bare"])
def test_the_format_of_a_users_own_template_is_learnt(template_of, jinja):
    arguments = [{"city": "75001", "days": [1, 2]}, {}, {"city": 'a "b"\n{c}'}]
    turn = {"role": "assistant", "content": "I will look.", "reasoning_content": "Hm."}
    turn["tool_calls"] = [call(each)["tool_calls"][0] for each in arguments]
    found = read_back(template_of(template=jinja), turn, [WEATHER])
    assert (found.reasoning, found.content) == ("Hm.", "I will look.")
    optional = {"properties": {"city": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": optional}}
    assert (
        read_back(template_of(template=jinja), turn, [tool]).calls[0]["function"]
        == found.calls[0]["function"]
    )
    assert [json.loads(each["function"]["arguments"]) for each in found.calls] == arguments
    assert len({each["id"] for each in found.calls}) == 3


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        ("  plain <think> text \n", "", "  plain <think> text \n", 0),
        ("\n<think>\na < b\n</think>\n\nSo.", "a < b", "So.", 0),
        ("<think>cut short </thi", "cut short </thi", "", 0),
        ("<thin", "", "<thin", 0),
        (f"<think>{CALL}</think>No.", CALL, "No.", 0),
        (f"Wait.\n{CALL}\n{CALL} Done.", "", "Wait.Done.", 2),
        (CALL.replace("\n", "").replace(": ", ":"), "", "", 1),
        *(
            (text, "", text, 0)
            for text in [
                CALL[:-12],
                f"So {CALL}\n{CALL[:-12]}",
                CALL.replace("weather", "unknown"),
                CALL.replace('"Oslo"', "Oslo"),
                "a <call> b <cal",
            ]
        ),
    ],
)
def test_any_chunking_parses_alike_and_malformed_calls_stay_text(
    template_of, text, reasoning, content, calls
):
    format, rng = find_reply_format(template_of(template=AS_JSON)), random.Random(0)
    for cuts in range(12):
        ends = [0, *sorted(rng.choices(range(len(text)), k=cuts * cuts)), len(text)]
        reader, whole = ReplyReader(format, [WEATHER]), Reply()
        for number in range(1, len(ends)):
            reply = reader.read(text[ends[number - 1] : ends[number]], number == len(ends) - 1)
            for name, part in vars(reply).items():
                setattr(whole, name, getattr(whole, name) + part)
        assert (whole.reasoning, whole.content, len(whole.calls)) == (reasoning, content, calls)
