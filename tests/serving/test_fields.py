"""vLLM's further fields of a request. The oracles are transformers' `generate` and templates."""

from unittest.mock import Mock

import pytest
import transformers
from tokenizers.processors import TemplateProcessing

from raytune_llm.config.load import load_infer_config
from raytune_llm.openai_api.prompts import with_special_tokens
from tests.support import tiny
from tests.support.chats import WEATHER, turns
from tests.support.serving import ASK, TOKENIZER, prompt_of, said, scripted, serve

A, B = TOKENIZER("ab").input_ids
SWITCH = "{{ 'off' if enable_thinking is false }}"
LEVELS = "{{ reasoning_effort }}"


@pytest.fixture(scope="module")
def api(model_folder):
    return serve(model_folder)


def chat(api, **fields):
    response = api.post("/v1/chat/completions", json=ASK | {"return_token_ids": True} | fields)
    assert response.status_code == 200, response.text
    (choice,) = (reply := response.json())["choices"]
    return reply | choice | choice["message"]


def with_template(folder, template, **keys):
    tokenizer = tiny.make_tokenizer(template, **keys)
    return serve(tiny.save_model(folder, None, tokenizer)), tokenizer


def test_min_tokens_and_ignore_eos_put_off_the_end(api):
    eager = {"logit_bias": {tiny.END: 100}}
    assert chat(api, **eager)["token_ids"] == [tiny.END]
    own = tiny.greedy(tiny.make_model(), prompt_of(ASK["messages"]), 3)
    assert chat(api, min_tokens=3, **eager)["token_ids"] == [*own, tiny.END]
    assert chat(api, ignore_eos=True, **eager)["token_ids"] == [tiny.END] * 12
    assert chat(api, ignore_eos=True, stop_token_ids=[tiny.END], **eager)["token_ids"] == [tiny.END]
    reply = chat(api, min_tokens=4, stop=["a", "aab"], logit_bias={A: 100})
    assert (reply["content"], reply["finish_reason"]) == ("aaaa", "stop")


def test_bad_words_are_never_written(api):
    fields = {"logit_bias": {A: 100, B: 50}, "max_tokens": 6}
    assert chat(api, **fields)["content"] == "aaaaaa"
    assert chat(api, bad_words=["aaa"], **fields)["content"] == "aabaab"
    assert chat(api, bad_words=[" a"], temperature=1, **fields)["content"] == "bbbbbb"
    body = {"prompt": "a", "bad_words": ["aa"]} | fields  # the prompt starts no word
    assert api.post("/v1/completions", json=body).json()["choices"][0]["text"] == "ababab"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": ""}, "abcd"),
        ({"stop": "bc", "include_stop_str_in_output": True}, "abc"),
        ({"stop_token_ids": [B], "include_stop_str_in_output": True}, "ab"),
        ({"skip_special_tokens": False}, "a<s>bcd"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<s>bcd<|end|>"),
    ],
)
def test_what_the_text_keeps(api, monkeypatch, fields, text):
    scripted(monkeypatch, "a<s>bcd<|end|>")
    reply = chat(api, temperature=1, logprobs=True, **fields)
    tokens = "".join(each["token"] for each in reply["logprobs"]["content"])
    assert reply["content"] == text and tokens.replace("<s>", "") == text.replace("<s>", "")


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_prompts_are_those_of_apply_chat_template(tmp_path, trim):
    template = tiny.CHATML.replace("m.content }}", f"m.content{trim} }}}}")
    api, tokenizer = with_template(tmp_path, template, adds_bos=True)
    messages = turns("It is?", "It is ")
    for fields in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        own = tokenizer.apply_chat_template(messages, **fields).input_ids
        assert chat(api, messages=messages, **fields)["prompt_token_ids"] == [tiny.BOS, *own]
    own = prompt_of(ASK["messages"])
    assert chat(api, add_special_tokens=True)["prompt_token_ids"] == [tiny.BOS, *own]
    backend = tokenizer.backend_tokenizer
    backend.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", tiny.EOS)])
    assert with_special_tokens(own, Mock(tokenizer=backend)) == [*own, tiny.EOS]
    for adds, own in [(True, [tiny.BOS, A, B]), (False, [A, B])]:
        body = {"prompt": "ab", "add_special_tokens": adds, "return_token_ids": True}
        (choice,) = api.post("/v1/completions", json=body).json()["choices"]
        assert choice["prompt_token_ids"] == own


@pytest.mark.parametrize(
    ("begun", "written", "reasoning", "content"),
    [
        ("It is", " mild.", None, " mild."),
        ("<think>Let me", " see.</think>\nMild.", " see.", "Mild."),
        ("<think>Hm.</think>", "\nMild.", None, "\nMild."),
    ],
)
def test_a_continued_message_goes_on_where_it_was(
    api, monkeypatch, begun, written, reasoning, content
):
    scripted(monkeypatch, f"{written}<|end|>")
    fields = {"continue_final_message": True, "temperature": 1, "max_tokens": 50}
    reply = chat(api, messages=turns("Oslo?", begun), **fields)
    assert (reply.get("reasoning_content"), reply["content"]) == (reasoning, content)


def test_a_prompt_is_truncated_on_request(api):
    messages = turns("xy" * 300)
    own = prompt_of(messages)
    for count, side, kept in [(9, "left", own[-9:]), (9, "right", own[:9]), (-1, None, own[-500:])]:
        reply = chat(api, messages=messages, truncate_prompt_tokens=count, truncation_side=side)
        assert reply["prompt_token_ids"] == kept
    body = {"prompt": "a lamp", "echo": True, "max_tokens": 0, "truncate_prompt_tokens": 3}
    assert api.post("/v1/completions", json=body).json()["choices"][0]["text"] == "amp"


@pytest.mark.parametrize(
    ("start", "shown"),
    [
        (SWITCH, {"none": "off", "high": ""}),
        (LEVELS, {"none": None, "high": "high"}),
        (SWITCH + LEVELS, {"none": "off", "low": "low"}),
    ],
)
def test_reasoning_effort_sets_what_the_template_has(tmp_path, start, shown):
    api, _ = with_template(tmp_path, start + tiny.CHATML)
    for effort, text in shown.items():
        body = ASK | {"reasoning_effort": effort}
        if text is None:
            assert api.post("/v1/chat/completions", json=body).status_code == 400
        else:
            prompt = TOKENIZER.decode(chat(api, **body)["prompt_token_ids"])
            assert prompt.startswith(f"{text}<|start|>")


def test_usage_can_come_with_each_chunk_and_hints_change_nothing(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    more = {"return_token_ids": True, "ignore_eos": True, "request_id": "mine"}
    *chunks, last = api.openai.chat.completions.create(
        model="base", n=2, stream=True, stream_options=options, extra_body=more, **ASK
    )
    counts = [0, 0]
    for chunk in chunks:
        (choice,) = chunk.choices
        counts[choice.index] += len(choice.token_ids)
        assert (chunk.usage.prompt_tokens, chunk.usage.completion_tokens) == (
            25,
            counts[choice.index],
        )
    assert (last.id, last.usage.total_tokens) == ("chatcmpl-mine", 25 + 24)
    assert said(api, "base", prompt_cache_retention="24h", verbosity="medium") == said(api, "base")


def test_without_a_limit_an_answer_may_fill_the_context(tmp_path):
    def limit(folder, length=1, **keys):
        api = serve(folder, **keys)
        api.backends["policy"].model.engine.add = lambda _, request, *rest: (
            found.append(request) or 1 / 0
        )
        api.post("/v1/chat/completions", json={"messages": turns("a" * length)})
        return found.pop().max_new_tokens

    found, size = [], len(prompt_of(turns("a")))
    folder = tiny.save_model(tmp_path / "long", tiny.make_model(max_position_embeddings=4096))
    assert limit(folder) == 4096 - size
    assert limit(folder, kv_cache_tokens=2048) == 2048 - size
    assert limit(folder, max_new_tokens=1024) == limit(folder, num_beams=2) == 1024
    keys = {"model_name_or_path": folder, "dataset": "a.jsonl", "output_file": tmp_path / "out"}
    assert load_infer_config(keys).generation.max_new_tokens == 1024

    config = transformers.AutoConfig.from_pretrained(folder)
    factors = dict.fromkeys(("short_factor", "long_factor"), [1.0] * (config.head_dim // 2))
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 2048, "factor": 2.0}
    config.rope_parameters |= rope | factors
    config.save_pretrained(folder)
    assert (limit(folder), limit(folder, 1501)) == (2048 - size, 4096 - size - 1500)


def test_a_server_with_beam_search_follows_the_fields_for_stop_tokens(tmp_path):
    model = tiny.make_model()
    greedy = tiny.greedy(model, prompt_of(ASK["messages"]), 12)
    model.generation_config.eos_token_id = greedy[:1]
    api = serve(tiny.save_model(tmp_path, model), num_beams=3)
    assert chat(api, ignore_eos=True)["token_ids"] == greedy
    for id in (-1, 10**30):  # the second would fail the step, and all requests in it
        reply = api.post("/v1/chat/completions", json=ASK | {"stop_token_ids": [id]})
        assert reply.status_code == 400 and "stop_token_ids" in reply.text


def test_answers_without_a_limit_share_a_small_cache(model_folder):
    api = serve(model_folder, kv_cache_tokens=128)
    model, batches = api.backends["policy"].model, []
    step = model.engine.step
    model.engine.step = lambda: batches.append(step()) or batches[-1]
    fields = {"messages": turns("a"), "n": 3, "extra_body": {"ignore_eos": True}}
    usage = api.openai.chat.completions.create(model="base", **fields).usage
    assert usage.completion_tokens == 3 * (128 - usage.prompt_tokens)
    assert max(map(len, batches)) == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"min_tokens": 13}, "above `max_tokens`"),
        ({"min_tokens": 1, "stop_token_ids": [999]}, "from 0 to 260"),
        ({"bad_words": [" "]}, "`bad_words.0`"),
        ({"bad_words": [letter * 250 for letter in "abc"]}, "512 tokens in all"),
        ({"truncate_prompt_tokens": 0}, "`truncate_prompt_tokens"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 512}, "no room"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "only one of"),
        ({"continue_final_message": True, "tool_choice": "required"}, "starts a new turn"),
        ({"bad_words": ["a"], "structured_outputs": {"choice": ["a"]}}, "A constraint decides"),
        ({"priority": 1}, "`priority`"),
    ],
)
def test_a_field_that_cannot_be_met_gets_400(api, fields, cause):
    response = api.post("/v1/chat/completions", json=ASK | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_tokenize_gives_a_prompts_ids_and_detokenize_its_text(tmp_path):
    api, tokenizer = with_template(tmp_path, tiny.CHATML, adds_bos=True)
    text = "aé<|end|>" * 200  # more than the model takes
    for more, adds in [({}, True), ({"add_special_tokens": False}, False)]:
        own = tokenizer(text, add_special_tokens=adds).input_ids
        reply = api.post("/tokenize", json={"prompt": text, "return_token_strs": True} | more)
        sizes = {"count": len(own), "max_model_len": 512}
        texts = tokenizer.convert_ids_to_tokens(own)
        assert reply.json() == sizes | {"tokens": own, "token_strs": texts}
    assert api.post("/detokenize", json={"tokens": own}).json() == {"prompt": text}
    for more in ({}, {"tools": [{"name": "now"}]}, {"continue_final_message": True}):
        body = {"messages": turns("a", "b")} | more
        tokens = api.post("/tokenize", json=body).json()["tokens"]
        assert tokens == chat(api, **body)["prompt_token_ids"]
    for body in ({}, {"prompt": "a", "messages": turns("a")}, {"prompt": "a", "tools": [WEATHER]}):
        assert api.post("/tokenize", json=body).status_code == 400
    assert "in parts" in api.post("/tokenize", json={"prompt": "a" * 2**20}).text
    for id in (-1, 999, 2**40):
        assert api.post("/detokenize", json={"tokens": [id]}).status_code == 400
