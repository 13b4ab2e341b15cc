"""Under each stock template, a grammar takes the turns that are trained, and only valid ones."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest
import transformers

from raytune_llm.errors import UserError
from raytune_llm.generation.grammar import GrammarCompiler
from raytune_llm.openai_api.schema import ChatRequest
from tests.data.test_stock_replies import USUAL, stock
from tests.support.chats import speaker_of, text_of, turns
from tests.support.replies import REASONING, read, served, trained_ids, turn
from tests.support.stock import STOCK_NAMES

_USUAL = [*USUAL, "llama3_1", "glm4moe", "qwen3"]
NAMES = [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in _USUAL)) for n in STOCK_NAMES]


def closed(required, **properties):
    described = {key: {"description": "."} | each for key, each in properties.items()}
    schema = {"type": "object", "properties": described, "required": required}
    return schema | {"additionalProperties": False}


SMALL = {"type": "integer", "minimum": 1, "maximum": 30}
STOP = closed(["city"], city={"type": "string", "enum": ["東京", "Zürich"]}, days=SMALL)
TRIP = closed(
    ["zip", "count", "stops"],
    zip={"type": "string", "pattern": "^[0-9]{5}$"},
    count=SMALL,
    note={"type": "string", "maxLength": 12},
    flag={"type": "boolean"},
    day={"type": "string", "format": "date"},
    mode={"anyOf": [{"type": "string", "enum": ["été", "b"]}, {"type": "null"}]},
    stops={"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
) | {"$defs": {"stop": STOP}}
SCHEMAS = {"plan": TRIP, "plan-stop": STOP, "now": closed([])}
ARGUMENTS = {"zip": "75001", "count": 3, "note": "a < b\n天", "flag": False, "mode": "été"}
ARGUMENTS["stops"] = [{"city": "東京", "days": 12}, {"city": "Zürich"}]
ANSWER = closed(["name"], name={"enum": ["é", "天"]})
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": ANSWER}}}


def tools_of(schemas, **more):
    functions = ({"name": k, "description": ".", "parameters": v} for k, v in schemas.items())
    return [{"type": "function", "function": each | more} for each in functions]


TOOLS = tools_of(SCHEMAS)


@cache
def compiler_of(name):
    template = stock(name)
    eos = template.id_to_token(template.eos_id)
    own = transformers.PreTrainedTokenizerFast(tokenizer_object=template.tokenizer, eos_token=eos)
    return GrammarCompiler(lambda: own, len(own))


@cache
def speaker(name):
    return speaker_of(stock(name))


def matcher_for(name, **fields):
    (request,) = speaker(name).chat(ChatRequest(messages=turns("Well?"), **fields)).requests
    compiler = compiler_of(name)
    return compiler.start(compiler.compile(request.grammar).result(), request.stop_ids)


def allowed_by(matcher):
    return np.unpackbits(matcher.allowed(), bitorder="little").nonzero()[0]


def takes(name, answer, **fields):
    matcher, template = matcher_for(name, **fields), stock(name)
    ids = trained_ids(template, answer, fields.get("tools", []))
    for at, id in enumerate(ids):
        if id not in allowed_by(matcher) or matcher.advance(id):
            print("Refused after", repr(text_of(template, ids[:at])), repr(text_of(template, ids)))
            return False
    return True


@pytest.mark.parametrize("name", NAMES)
def test_the_turns_that_are_trained_are_allowed_and_wrong_ones_are_not(name):
    template = stock(name)
    reasoning = REASONING * template.capabilities.thought.is_native
    one, several = [("plan", ARGUMENTS)], [("now", {}), ("plan-stop", {"city": "東京"})] * 2
    forced, strict = {"tools": TOOLS, "tool_choice": "required"}, tools_of(SCHEMAS, strict=True)
    content = '{"name": "天"}'

    assert takes(name, turn(content, reasoning), **AS_JSON)
    assert not takes(name, turn('{"name": "e"}', reasoning), **AS_JSON)
    for fields in (forced, {"tools": strict}, {"tools": strict} | AS_JSON):
        assert takes(name, turn("", reasoning, one), **fields)
        assert takes(name, turn("", "", several[:1]), **fields)
        assert takes(name, turn("Mild."), **fields) == (fields == {"tools": strict})
        for wrong in ({"zip": "7500"}, {"count": 31}, {"mode": "c"}, {"stops": []}, {"x": 1}):
            assert not takes(name, turn(calls=[("plan", ARGUMENTS | wrong)]), **fields)
    assert takes(name, turn(content), tools=strict, **AS_JSON)
    assert takes(name, turn(calls=[("plan", {"x": "y", "z": [1]})]), tools=TOOLS, **AS_JSON)
    if template.capabilities.parallel_calls:
        assert takes(name, turn(calls=several), **forced)
        assert not takes(name, turn(calls=several), **forced, parallel_tool_calls=False)
    named = {"type": "function", "function": {"name": "now"}}
    assert not takes(name, turn(calls=one), tools=TOOLS, tool_choice=named)


def random_walk(name, seed, **fields):
    """Any allowed token, and a marker soon, so that reasoning ends."""
    matcher, template, rng = matcher_for(name, **fields), stock(name), np.random.default_rng(seed)
    added, ids = list(template.tokenizer.get_added_tokens_decoder()), []
    while not ids or ids[-1] not in template.stop_ids:
        allowed = allowed_by(matcher)
        weights = np.where(np.isin(allowed, added), 20.0, 1.0)
        ids.append(int(rng.choice(allowed, p=weights / weights.sum())))
        assert not matcher.advance(ids[-1])
        if len(ids) > 3000:  # in reasoning that only a spelled-out marker ends
            return None
    texts, make_reader = served(template, ids, **{"tools": []} | fields)
    return read(make_reader(), texts)


@pytest.mark.parametrize("name", NAMES)
def test_whatever_is_allowed_is_read_as_valid(name):
    for seed in range(6):
        if reply := random_walk(name, seed, tools=TOOLS, tool_choice="required"):
            content, _, calls = reply
            assert calls and not content, content
            for called, arguments in calls:
                checker = jsonschema.FormatChecker()
                jsonschema.validate(arguments, SCHEMAS[called], format_checker=checker)
        if reply := random_walk(name, seed, **AS_JSON):
            jsonschema.validate(json.loads(reply[0]), ANSWER)
        if reply := random_walk(name, seed, structured_outputs={"choice": ["ja", "nej"]}):
            assert reply[0] in ("ja", "nej")


@pytest.mark.parametrize("name", ["diffusion_gemma", "nemotron_3_nano", "lfm2_2_5", "qwen3"])
def test_a_schema_may_refer_to_itself(name):
    tree = closed(["n"], n=SMALL, more={"type": "array", "items": {"$ref": "#"}})
    fields = {"tools": tools_of({"f": tree}), "tool_choice": "required"}
    for deepest, fits in ((3, True), (31, False)):
        arguments = {"n": 1, "more": [{"n": 2, "more": [{"n": deepest}]}]}
        assert takes(name, turn(calls=[("f", arguments)]), **fields) == fits


@pytest.mark.parametrize("name", ["nemotron_3_nano", "llama3", "qwen3"])
def test_text_may_come_before_a_strict_call_and_does_not_free_it(name):
    tools = tools_of(SCHEMAS, strict=True)
    for city, fits in (("東京", True), ("Rome", False)):
        answer = turn("A <b> look.", calls=[("plan-stop", {"city": city})])
        assert takes(name, answer, tools=tools) == fits


@pytest.mark.parametrize("name", ["qwen3", "nemotron_3_nano", "glm4moe", "diffusion_gemma"])
def test_without_thinking_the_answer_starts_at_once(name):
    matcher = matcher_for(name, chat_template_kwargs={"enable_thinking": False}, **AS_JSON)
    assert {text_of(stock(name), [id]) for id in allowed_by(matcher)} - {"\n"} == {"{"}


def test_gpt_oss_may_name_the_recipient_after_the_channel():
    matcher = matcher_for("gptoss", tools=tools_of(SCHEMAS, strict=True))
    text = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}<|call|>"
    assert not any(map(matcher.advance, stock("gptoss").encode(text)))


def test_a_keyword_that_only_json_can_enforce_is_refused_in_another_layout():
    fields = {"tools": tools_of({"f": closed([], a=SMALL) | {"minProperties": 1}})}
    with pytest.raises(UserError, match="`minProperties`, which cannot be enforced"):
        matcher_for("nemotron_3_nano", tool_choice="required", **fields)
