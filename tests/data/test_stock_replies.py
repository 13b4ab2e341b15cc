"""Under each template that TRL ships, a turn is read back from the tokens that are trained."""

import json
import random
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from tempfile import TemporaryDirectory

import pytest
from trl.chat_template_utils import add_response_schema

from raytune_llm.data.chat.replies import ReplyReader
from raytune_llm.data.chat.reply_format import find_reply_format
from raytune_llm.rewards.extraction import without_reasoning
from raytune_llm.rewards.trajectory import CompletionDecoder
from tests.support.chats import encode, template_in, text_of, trained_runs, turns
from tests.support.replies import (
    ARGUMENTS,
    CONTENT,
    REASONING,
    TOOLS,
    divided,
    read,
    served,
    trained_ids,
    turn,
)
from tests.support.stock import STOCK_NAMES, stock_tokenizer

# One for each way to write arguments, and to mark reasoning.
USUAL = ["diffusion_gemma", "gptoss", "lfm2_2_5", "mistral_medium_3_5", "nemotron_3_nano"]
USUAL += ["deepseekv4_1_flash", "inkling"]
NAMES = [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in USUAL)) for n in STOCK_NAMES]

ONE = [("look_up", ARGUMENTS)]
SEVERAL = [("look_up", {}), ("maps.find-city", {"zip": "1"}), ("look_up", {"count": 1})]


@cache
def stock(name, thinks=True):
    with TemporaryDirectory() as folder:
        stock_tokenizer(name).save_pretrained(folder)
        return template_in(folder, enable_thinking=thinks)


def with_trls_response_template(name):
    tokenizer = stock_tokenizer(name)
    with suppress(ValueError):
        add_response_schema(tokenizer)
    return replace(stock(name), response_template=tokenizer.response_template)


def check_turns(name, template):
    rng = random.Random(0)
    several = SEVERAL if template.capabilities.parallel_calls else SEVERAL[1:2]
    for content, reasoning, calls in [
        (CONTENT, "", []),
        (CONTENT, REASONING, []),
        ("", "", ONE),
        ("", REASONING, several),
        (CONTENT, "", several),
    ]:
        tools = TOOLS if calls else []
        ids = trained_ids(template, turn(content, reasoning, calls), tools)
        if content and calls and name == "gptoss":  # it writes that content as reasoning
            content, reasoning = "", content
        elif content and calls and name.startswith(("llama3_1", "llama3_2", "muse_glimmer")):
            content *= content in text_of(template, ids)  # these leave it out
        texts, make_reader = served(template, ids, tools)
        whole = "".join(texts)
        for pieces in (texts, [whole], list(whole), divided(whole, rng)):
            found = read(make_reader(), pieces)
            assert found == (content, reasoning, calls), whole
            assert json.dumps(found[2], sort_keys=True) == json.dumps(calls, sort_keys=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_is_read_back_however_it_is_divided(name):
    check_turns(name, stock(name))


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_is_read_back_if_the_tokenizer_has_a_response_template(name):
    if (template := with_trls_response_template(name)).response_template:
        check_turns(name, template)


@pytest.mark.parametrize("name", NAMES)
def test_words_are_sent_as_they_come_and_a_truncated_completion_shows_no_marker(name):
    template, content, reasoning = stock(name), "Mild now.", "Hm, why?"
    ids = trained_ids(template, turn(content, reasoning))
    texts, make_reader = served(template, ids)
    reader, sent = make_reader(), ["", ""]
    for count, text in enumerate(texts[:-1], 1):
        reply, so_far = reader.read(text, False), "".join(texts[:count])
        sent = [sent[0] + reply.content, sent[1] + reply.reasoning]
        assert (content in so_far, reasoning in so_far) == (
            sent[0] == content,
            sent[1] == reasoning,
        )
        cut = read(make_reader(), [so_far])
        assert not template.special_token_in(cut[0] + cut[1])


@pytest.mark.parametrize("name", NAMES)
def test_a_truncated_call_is_content(name):
    template, calls = stock(name), [("look_up", {"zip": "Oslo", "count": 12})]
    texts, make_reader = served(template, trained_ids(template, turn(calls=calls)))
    whole = "".join(texts).rstrip()
    for end in range(whole.index("look_up"), len(whole)):
        content, _, found = read(make_reader(), [whole[:end]])
        assert found in ([], calls)
        assert found or end < whole.index("look_up") + 7 or "look_up" in content
        assert found or ("Oslo" in content) == ("Oslo" in whole[:end])


@pytest.mark.parametrize("name", NAMES)
def test_a_forced_call_goes_on_as_it_was_trained(name):
    template, calls = stock(name), [("look_up", {"zip": "Oslo"})]
    whole = "".join(served(template, trained_ids(template, turn(calls=calls)))[0])
    named = {"type": "function", "function": {"name": "look_up"}}
    format = find_reply_format(template)
    for choice, start in (("required", None), (named, "look_up")):
        _, make_reader = served(template, [0], is_trained=True, tool_choice=choice)
        _, is_written, rest = whole.partition(format.call_start.text(start).strip())
        assert is_written and read(make_reader(), [rest]) == ("", "", calls)


@pytest.mark.parametrize("name", NAMES)
def test_a_reward_function_gets_the_calls_and_can_tell_the_reasoning(name):
    template = stock(name)
    decoder, prompt = CompletionDecoder(template), template.prompt_ids(turns("Well?"), TOOLS)
    text = decoder.text(prompt, trained_ids(template, turn("Mild.", REASONING)), stopped=True)
    assert REASONING in text and without_reasoning(text) == "Mild."
    text = decoder.text(prompt, trained_ids(template, turn(calls=ONE)), stopped=True)
    assert read(ReplyReader(decoder.format, TOOLS), [text]) == ("", "", ONE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*USUAL, "qwen3", "llama3_1", "muse_spark", "olmo3_instruct"])
@pytest.mark.parametrize("load", [stock, with_trls_response_template])
def test_repeated_markers_and_spaces_take_linear_time(name, load):
    template = load(name)
    ids = trained_ids(template, turn("", "Hm.", [("look_up", {"zip": "Oslo", "list": ["a"]})]))
    texts, make_reader = served(template, ids)
    whole, rng = "".join(texts), random.Random(0)

    def seconds(text):
        start = time.process_time()
        read(make_reader(), [text])
        read(make_reader(), [text[at : at + 40] for at in range(0, len(text), 40)])
        return time.process_time() - start

    for _ in range(6):
        start, end = sorted(rng.sample(range(len(whole)), 2))
        for part in (whole[start:end], " "):
            short, long = (whole[:start] + part * (size // len(part)) for size in (8000, 128_000))
            assert seconds(long) < 64 * seconds(short) + 0.1, (whole[:start], part)


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_after_a_tools_result_is_read_back(name):
    result = {"role": "tool", "content": "3", "tool_call_id": "call00000"}
    history = [*turns("Well?"), turn(calls=SEVERAL[:1]), result]
    for template in (stock(name), stock(name, thinks=False)):
        row = {"messages": [*history, turn(CONTENT, REASONING)], "tools": TOOLS}
        *_, (_, ids) = trained_runs(encode(template, row, cutoff_len=50_000))
        texts, make_reader = served(template, ids, history=history)
        reasoning = REASONING * (REASONING in text_of(template, ids))
        assert read(make_reader(), texts) == (CONTENT, reasoning, [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>",
        " to=functions.look_up<|channel|>commentary <|constrain|>json<|message|>",
    ],
)
def test_gpt_oss_may_write_headers_that_its_template_does_not(header):
    then = "<|end|><|start|>assistant"
    text = f"<|channel|>analysis<|message|>Hm.{then}<|channel|>commentary<|message|>Wait.{then}"
    text += header + '{"count":1}'
    for pieces in ([text], list(text)):
        reader = ReplyReader(find_reply_format(stock("gptoss")), TOOLS)
        assert read(reader, pieces) == ("Wait.", "Hm.", [("look_up", {"count": 1})])
