"""Structured output from random models, through the clients that people use."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers
import uvicorn
from tokenizers import Tokenizer, decoders, models, normalizers

from raytune_llm import ChatModel, UserError
from raytune_llm.config.load import load_infer_config
from raytune_llm.generation.grammar import GrammarCompiler
from raytune_llm.openai_api.schema import ChatRequest
from raytune_llm.serving.batch import prepare_infer
from tests.support import tiny
from tests.support.chats import speaker_of, template_in, turns
from tests.support.serving import ASK, CPU, TOKENIZER, expected, prompt_of, said, serve


class Place(pydantic.BaseModel):
    """A place."""

    city: Literal["東京", "Zürich", "Αθήνα", "😀", "<mood>"]
    is_far: bool


class Trip(pydantic.BaseModel):
    """A trip."""

    stops: list[Place] = pydantic.Field(min_length=1, max_length=2)
    days: int = pydantic.Field(ge=1, le=30)
    note: str | None = pydantic.Field(max_length=6)


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


SCHEMA = Trip.model_json_schema() | {"additionalProperties": False}
SCHEMA["$defs"]["Place"]["additionalProperties"] = False
FIELDS = {"model": "base", "messages": turns("Go"), "max_tokens": 300, "temperature": 1, "seed": 0}


def save(folder, tokenizer):
    """With an added token, and a vocabulary that is padded beyond the tokenizer's."""
    tokenizer.add_tokens(["<mood>"])
    model = tiny.make_model(vocab_size=len(tokenizer) + 45, max_position_embeddings=4096)
    tiny.save_model(folder, model, tokenizer)
    return str(folder)


def byte_fallback_tokenizer():
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    tokens = [*tiny.SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), space, *'{}":,acity東']
    vocabulary = {token: id for id, token in enumerate([*tokens, f'{space}"'])}
    backend = Tokenizer(models.BPE(vocabulary, [(space, '"')], byte_fallback=True))
    steps = [normalizers.Prepend(space), normalizers.Replace(" ", space)]
    backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(tiny.SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=tiny.CHATML, eos_token="</s>"
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), tiny.make_tokenizer())


@pytest.fixture(scope="module")
def api(folder, tmp_path_factory):
    adapter = tiny.save_adapter(tmp_path_factory.mktemp("adapter"), folder, 1)
    api = serve(folder, adapters={"tuned": adapter})
    server = uvicorn.Server(uvicorn.Config(api.app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(server.run, [listener])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        api.openai = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60)
        yield api
        server.should_exit = True


@pytest.mark.parametrize("make", [tiny.make_tokenizer, byte_fallback_tokenizer])
def test_a_random_model_writes_valid_json_for_every_seed(tmp_path, make):
    model = ChatModel(model_name_or_path=save(tmp_path, make()))
    responses = model.chat("Go", n=100, seed=0, max_tokens=300, response_format=as_format(SCHEMA))
    trips = [json.loads(each.response_text) for each in responses]
    for trip in trips:
        jsonschema.validate(trip, SCHEMA)
    assert [each.finish_reason for each in responses] == ["stop"] * 100
    assert len({stop["city"] for trip in trips for stop in trip["stops"]}) == 5


@pytest.mark.parametrize("model", ["base", "tuned"])
def test_the_client_parses_it_whole_and_streamed(api, model):
    fields = FIELDS | {"model": model, "response_format": Trip, "n": 3}
    whole = [c.message.parsed for c in api.openai.chat.completions.parse(**fields).choices]
    with api.openai.chat.completions.stream(**fields) as stream:
        assert [c.message.parsed for c in stream.get_final_completion().choices] == whole
    assert all(isinstance(each, Trip) for each in whole) and whole[0] != whole[1]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_a_forced_call_fits_its_schema(api, choice):
    tools = list(map(openai.pydantic_function_tool, (Trip, Place)))
    fields = FIELDS | {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "n": 8}
    choices = api.openai.chat.completions.parse(**fields).choices
    kinds = [
        [type(call.function.parsed_arguments) for call in c.message.tool_calls] for c in choices
    ]
    assert all(each == [Trip] or (each == [Place] and choice == "required") for each in kinds)
    assert {(each.finish_reason, each.message.content) for each in choices} == {
        ("tool_calls", None)
    }


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchains_structured_output(api, method):
    from langchain_openai import ChatOpenAI

    # In JSON mode nothing but the model ends the object.
    bias = dict.fromkeys(TOKENIZER('"}').input_ids, 8)
    fields = {key: FIELDS[key] for key in ("model", "max_tokens", "temperature", "seed")}
    chat = ChatOpenAI(base_url=str(api.openai.base_url), api_key="none", logit_bias=bias, **fields)
    is_free = method == "json_mode"
    structured = chat.with_structured_output(
        None if is_free else Trip, method=method, strict=None if is_free else True
    )
    assert isinstance(structured.invoke("Go"), dict if is_free else Trip)


def test_a_regex_and_a_choice_on_both_routes(api):
    regex, choices = r"\d{2}/[é-ë]{1,3}", ["ja", "jaja", 'n"ej']
    for given, fits in [
        ({"regex": regex}, re.compile(regex, re.A).fullmatch),
        ({"choice": choices}, choices.count),
    ]:
        fields = {"model": "base", "n": 8, "seed": 0, "extra_body": {"structured_outputs": given}}
        chat = api.openai.chat.completions.create(messages=turns("Go"), **fields).choices
        plain = api.openai.completions.create(prompt="Go", **fields).choices
        assert all(map(fits, [each.message.content for each in chat] + [c.text for c in plain]))


def test_log_probs_are_the_models_own_and_the_rest_of_the_batch_is_free(api, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    fields = FIELDS | {"response_format": as_format(SCHEMA), "logprobs": True}
    with ThreadPoolExecutor(1) as other:
        free = other.submit(lambda: [said(api, "base") for _ in range(4)])
        body = api.post("/v1/chat/completions", json=fields | {"return_token_ids": True}).json()
    assert free.result() == [expected(model)] * 4
    (choice,), prompt = body["choices"], prompt_of(FIELDS["messages"])
    ids = choice["token_ids"][:-1]
    own = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert found == pytest.approx(own[range(len(ids)), ids].tolist(), abs=1e-3)


def test_a_grammar_compiles_once_and_holds_up_no_other_request(api, monkeypatch):
    compiler = api.backends["policy"].model.engine._grammars
    started, may_end, vocabulary = threading.Event(), threading.Event(), compiler._vocabulary()

    def slowly():
        started.set()
        assert may_end.wait(60)
        return vocabulary

    monkeypatch.setattr(compiler, "_vocabulary", slowly)
    fields = {"extra_body": {"structured_outputs": {"choice": ["only"]}}}
    compiled = compiler.compile.cache_info().misses
    with ThreadPoolExecutor(1) as other:
        constrained = other.submit(said, api, "base", **fields)
        assert started.wait(60) and said(api, "base") is not None and not constrained.done()
        may_end.set()
    assert constrained.result() == said(api, "base", **fields) == "only"
    assert compiler.compile.cache_info().misses == compiled + 1


def test_an_eos_that_would_not_stop_the_request_is_not_offered():
    compiler = GrammarCompiler(tiny.make_tokenizer, tiny.VOCABULARY)
    compiled = compiler.compile(f"start: <[{tiny.END}]>?").result()
    assert compiler.start(compiled, [tiny.END]).allowed()[0] == 1 << tiny.END
    assert compiler.start(compiled, [tiny.EOS]).allowed()[0] == 1 << tiny.END | 1 << tiny.EOS


UNIQUE = {"type": "array", "uniqueItems": True}
STRICT = {"type": "function", "function": {"name": "f", "strict": True, "parameters": UNIQUE}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": as_format({"type": "list"})}, "Invalid type: list"),
        ({"response_format": as_format(UNIQUE)}, "uniqueItems"),
        ({"response_format": as_format(UNIQUE | {"x-guidance": {"lenient": True}})}, "uniqueItems"),
        ({"response_format": as_format({"$ref": "other.json"})}, "does not fetch"),
        ({"response_format": as_format({"$ref": "#"})}, "constraint"),
        ({"response_format": as_format({"enum": ["x" * 2**17]})}, "131,072 bytes at most"),
        ({"response_format": {"type": "json_schema"}}, "need each other"),
        ({"structured_outputs": {"json": "{"}}, "not JSON"),
        ({"structured_outputs": {"regex": "a\\"}}, "lone backslash"),
        ({"structured_outputs": {"regex": "(a"}}, "cannot be enforced"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "give one of"),
        ({"structured_outputs": {"regex": "a"}, "response_format": as_format({})}, "not both"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 5}, "`min_tokens`"),
        ({"structured_outputs": {"regex": "a"}, "add_generation_prompt": False}, "a new turn"),
        ({"tools": [STRICT]}, "`f` cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_gets_status_400(api, fields, message):
    response = api.post("/v1/chat/completions", json=ASK | fields | {"stream": True})
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_infer_constrains_each_row(folder, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"messages": turns(q)} for q in "abc"]))
    keys = {"model_name_or_path": folder, "dataset": str(tmp_path / "rows.json")}
    keys |= {"output_file": str(tmp_path / "out.jsonl")}
    job, _ = prepare_infer(load_infer_config(keys | {"response_format": as_format(SCHEMA)}))
    records = job.start(CPU)(list(job.items()))
    assert len([Trip.model_validate_json(each["predict"]) for each in records]) == 3
    with pytest.raises(UserError, match="uniqueItems"):
        prepare_infer(load_infer_config(keys | {"structured_outputs": {"json": UNIQUE}}))


def test_what_is_trained_is_never_constrained(folder):
    speaker = speaker_of(template_in(folder), is_trained=True)
    with pytest.raises(UserError, match="cannot be used in training"):
        speaker.chat(ChatRequest(**ASK, response_format={"type": "json_object"}))
    read = speaker.chat(ChatRequest(**ASK, tools=[STRICT], tool_choice="required"))
    assert read.forced and read.requests[0].grammar is None
