"""`/v1/responses`, with the official client. Its types judge the events, and chat the prompts."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import tiny
from tests.support.chats import AS_JSON, WEATHER, call, result, turns
from tests.support.serving import expected, scripted, serve

TOOL = {"type": "function"} | WEATHER["function"]
CALL = '<call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</call>'
SCRIPT = f"<think>Hm.</think>One moment.\n{CALL}\n{CALL}<|end|>"
ASK = {"model": "base", "input": "Oslo?", "temperature": 1}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    template = AS_JSON.replace("{{ m.content", "{{ m.reasoning_content or '' }}{{ m.content")
    model, tokenizer = tiny.make_model(max_position_embeddings=1024), tiny.make_tokenizer(template)
    return serve(tiny.save_model(tmp_path_factory.mktemp("model"), model, tokenizer))


@pytest.fixture
def prompts(api, monkeypatch):
    backend, seen = api.backends["policy"], []
    stream = backend.stream
    monkeypatch.setattr(
        backend, "stream", lambda given: seen.append(given[0].prompt) or stream(given)
    )
    return seen


def events_of(api, **fields):
    *blocks, end = api.post("/v1/responses", json=ASK | {"stream": True} | fields).text.split(
        "\n\n"
    )
    events = [EVENT.validate_json(block.partition("\ndata: ")[2], strict=True) for block in blocks]
    assert not end and [each.sequence_number for each in events] == list(range(len(events)))
    assert all(b.startswith(f"event: {e.type}\n") for b, e in zip(blocks, events, strict=True))
    return events


def test_a_response_equals_generate_and_says_when_it_is_cut_short(model_folder):
    api, fields = serve(model_folder), {"input": "a lamp", "max_output_tokens": 12}
    reply = Response.model_validate_json(api.post("/v1/responses", json=fields).text, strict=True)
    assert reply.output_text == expected(tiny.make_model())
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (25, 12)
    last = events_of(api, temperature=0, **fields)[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", reply.output_text)


def test_a_stream_opens_fills_and_closes_each_item_in_turn(api, monkeypatch):
    scripted(monkeypatch, SCRIPT)
    events = events_of(api, tools=[TOOL])
    kinds = [each.type.removeprefix("response.") for each in events]
    steps = [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after]

    def item(*inside):
        return ["output_item.added", *inside, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    calls = 2 * item("function_call_arguments.delta", "function_call_arguments.done")
    items = [*text("reasoning_text"), *text("output_text"), *calls]
    assert steps == ["created", "in_progress", *items, "completed"]
    response = events[-1].response
    assert (
        events[0].response.output == []
        and response.usage.output_tokens_details.reasoning_tokens == 3
    )
    assert [e.item for e in events if e.type.endswith("item.done")] == response.output
    deltas = [each for each in events if each.type.endswith(".delta")]
    texts = ["".join(e.delta for e in deltas if e.item_id == each.id) for each in response.output]
    assert texts == ["Hm.", "One moment.", *['{"city": "Oslo"}'] * 2]


@pytest.mark.parametrize("streams", [False, True])
def test_output_that_is_sent_back_gives_the_prompt_of_the_same_chat(
    api, monkeypatch, prompts, streams
):
    def respond(**fields):
        fields = ASK | {"tools": [TOOL], "instructions": "Be brief.", "store": False} | fields
        if not streams:
            return api.openai.responses.create(**fields)
        with api.openai.responses.stream(**fields) as stream:
            return stream.get_final_response()

    scripted(monkeypatch, SCRIPT)
    first = respond()
    ids = [each.call_id for each in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id, "output": "3"} for id in ids]
    scripted(monkeypatch, "Mild.<|end|>")
    assert respond(input=[*turns("Oslo?"), *first.output, *results]).output_text == "Mild."

    calls = [call('{"city": "Oslo"}', id)["tool_calls"][0] for id in ids]
    answer = {"reasoning_content": "Hm.", "content": "One moment.", "tool_calls": calls}
    messages = [*turns("Oslo?", system="Be brief."), {"role": "assistant"} | answer]
    messages += [result("3", id) for id in ids]
    api.openai.chat.completions.create(
        model="base", messages=messages, tools=[WEATHER], max_tokens=1
    )
    assert prompts[1] == prompts[2] and "Hm." in tiny.make_tokenizer().decode(prompts[1])


@pytest.mark.parametrize("streams", [False, True])
def test_parse_gives_the_clients_own_types(api, streams):
    class Sky(pydantic.BaseModel):
        state: Literal["klar", "bewölkt"]
        windy: bool

    def parse(**fields):
        if not streams:
            return api.openai.responses.parse(**ASK | fields)
        with api.openai.responses.stream(**ASK | fields) as stream:
            return stream.get_final_response()

    assert isinstance(parse(text_format=Sky).output_parsed, Sky)
    tool = {"type": "function", "name": "sky", "parameters": Sky.model_json_schema()}
    named = {"type": "function", "name": "sky"}
    (made,) = parse(tools=[tool], tool_choice=named, parallel_tool_calls=False).output
    assert made.name == "sky" and Sky.model_validate_json(made.arguments)


def test_langchain_goes_through_a_tool_call(api, monkeypatch):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(
        model="base",
        temperature=1,
        use_responses_api=True,
        api_key="none",
        base_url="http://testserver/v1",
        http_client=api,
    )
    chat = chat.bind_tools([WEATHER])
    scripted(monkeypatch, SCRIPT)
    answer = chat.invoke("Oslo?")
    assert [each["args"] for each in answer.tool_calls] == [{"city": "Oslo"}] * 2
    scripted(monkeypatch, "Mild.<|end|>")
    messages = [*turns("Oslo?"), answer, *(result("3", each["id"]) for each in answer.tool_calls)]
    assert "".join(chunk.text for chunk in chat.stream(messages)) == "Mild."


def test_a_failure_in_a_stream_is_its_last_event(api, monkeypatch):
    scripted(monkeypatch, "abc")  # and then it raises
    last = events_of(api)[-1]
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id` needs a server that stores"),
        ({"store": True}, "`store` needs a server that stores"),
        ({"tools": [{"type": "web_search"}]}, "`tools.0.type`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": turns([{"type": "input_file", "file_id": "a"}])}, "input_file"),
        ({"input": "x" * 1100, "stream": True}, "1024"),
        ({"temperature": 3}, "`temperature`"),
        ({"text": {"format": {"type": "yaml"}}}, "`text.format.type`"),
        ({"reasoning": {"effort": "low"}}, "has no setting for"),
        ({"truncation": "auto"}, "`truncation`"),
    ],
)
def test_what_cannot_be_done_gets_400(api, fields, cause):
    with pytest.raises(openai.BadRequestError) as error:
        api.openai.responses.create(**ASK | fields)
    assert cause in error.value.body["message"]
