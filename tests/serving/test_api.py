"""The routes, with the official client and the models in this process."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
import transformers

from raytune_llm import UserError
from tests.support import tiny
from tests.support.chats import AS_JSON, WEATHER, call, result, turns
from tests.support.models import merged_in_order, reloaded
from tests.support.serving import ASK, TOKENIZER, expected, prompt_of, said, serve


@pytest.fixture(scope="module")
def adapters(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    tiny.save_adapter(root / "one", model_folder, 1)
    tiny.save_adapter(root / "two", model_folder, 2, use_rslora=True, rank_pattern={"v_proj": 2})
    tiny.save_adapter(root / "dora", model_folder, 3, use_dora=True)
    return root


@pytest.fixture(scope="module")
def api(model_folder, classifier_folder, adapters):
    named = {name: str(adapters / name) for name in ("one", "two")}
    more = {"reward_model": classifier_folder, "ref_model_adapters": named["one"]}
    return serve(model_folder, adapters=named, adapter_dir=adapters, **more)


def test_a_chat_response_equals_generate_whole_or_streamed(api):
    reply = api.openai.chat.completions.create(model="base", n=2, temperature=0, **ASK)
    assert [each.message.content for each in reply.choices] == [expected(tiny.make_model())] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (25, 24)

    fields = ASK | {"model": "one", "n": 3, "seed": -5, "logprobs": True, "top_logprobs": 2}
    whole = api.openai.chat.completions.create(**fields)
    options = {"include_usage": True}
    chunks = list(api.openai.chat.completions.create(stream=True, stream_options=options, **fields))
    assert len({each.message.content for each in whole.choices}) == 3
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own if each.finish_reason] == [choice.finish_reason]
        tokens = [token.bytes for each in own for token in each.logprobs.content]
        assert tokens == [token.bytes for token in choice.logprobs.content]


def test_chat_log_probs_are_the_models_own_whatever_the_temperature(api):
    more = {"logprobs": True, "top_logprobs": 3, "extra_body": {"return_token_ids": True}}
    reply = api.openai.chat.completions.create(model="base", temperature=0.6, seed=1, **ASK | more)
    (choice,) = reply.choices
    own = tiny.own_log_probs(tiny.make_model(), reply.prompt_token_ids, choice.token_ids)
    tokens = choice.logprobs.content
    assert [token.logprob for token in tokens] == pytest.approx(own.tolist(), abs=1e-4)
    assert all(len(t.top_logprobs) == 3 and t.top_logprobs[0].logprob >= t.logprob for t in tokens)
    spelt = bytes(byte for token in tokens for byte in token.bytes)
    assert spelt.decode(errors="replace") == choice.message.content


def test_completions_take_texts_or_ids_and_score_their_prompts(api):
    ids, model = TOKENIZER("a lamp").input_ids, tiny.make_model()
    reply = api.openai.completions.create(model="base", prompt=["a lamp", "on"], n=2, temperature=0)
    text = TOKENIZER.decode(tiny.greedy(model, ids, 16), skip_special_tokens=True)
    assert [each.text == text for each in reply.choices] == [True, True, False, False]
    assert reply.usage.prompt_tokens == 8
    chunks = api.openai.completions.create(model="base", prompt=ids, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text

    more = {"echo": True, "logprobs": 1, "max_tokens": 0, "extra_body": {"prompt_logprobs": 2}}
    (choice,) = api.openai.completions.create(model="base", prompt=[ids], **more).choices
    own = pytest.approx(tiny.own_log_probs(model, ids[:1], ids[1:]).tolist(), abs=1e-4)
    assert (choice.text, choice.logprobs.tokens) == ("a lamp", list("a lamp"))
    assert choice.logprobs.text_offset == list(range(6))
    assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.token_logprobs[1:] == own
    first, *rest = choice.prompt_logprobs
    assert first is None and all({1, 2} <= {v["rank"] for v in each.values()} for each in rest)
    assert [each[str(id)]["logprob"] for each, id in zip(rest, ids[1:], strict=True)] == own


def test_a_stop_string_ends_the_completion_before_it(api):
    bias = {str(TOKENIZER("a").input_ids[0]): 100, str(TOKENIZER("b").input_ids[0]): 98}
    fields = {"logit_bias": bias, "seed": 3, "temperature": 2, "max_tokens": 40}
    text = said(api, "base", **fields)
    assert set(text) == {"a", "b"} and said(api, "base", stop="ab", **fields) == text.split("ab")[0]


def test_log_probs_show_no_stop_string_and_offsets_count_characters(api):
    fields = {
        "logit_bias": {str(TOKENIZER("a").input_ids[0]): 100},
        "logprobs": True,
        "stop": "aaa",
    }
    chunks = api.openai.chat.completions.create(model="base", stream=True, **ASK | fields)
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == []
    fields |= {"logprobs": 0, "stop": None, "max_tokens": 2, "echo": True}
    (choice,) = api.openai.completions.create(model="base", prompt="aé b", **fields).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aé baa", [0, 1, 1, 2, 3, 4, 5])


def test_a_requests_own_stop_token_has_no_log_prob(api):
    (id,) = TOKENIZER("a").input_ids
    more = {"stop_token_ids": [id]}
    fields = {"model": "base", "logit_bias": {str(id): 100}, "extra_body": more}
    (choice,) = api.openai.chat.completions.create(logprobs=True, **ASK | fields).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "")
    assert choice.logprobs.content == []
    (choice,) = api.openai.completions.create(prompt="b", logprobs=0, **fields).choices
    assert (choice.text, choice.logprobs.tokens) == ("", [])
    more["return_token_ids"] = True
    (choice,) = api.openai.completions.create(prompt="b", logprobs=0, **fields).choices
    assert (choice.token_ids, choice.logprobs.tokens) == ([id], ["a"])


def test_turns_may_come_in_any_order(api, model_folder, tmp_path):
    messages = [*turns("", "Hello.")[1:], *turns("a"), *turns("lamp")]
    assert said(api, "base", messages=messages) == expected(tiny.make_model(), messages)
    skips = tiny.CHATML.replace(
        "{{ m.content }}", "{{ m.content if loop.last or m.role != loop.nextitem.role }}"
    )
    (tmp_path / "skips.jinja").write_text(skips)
    strict = serve(model_folder, template=tmp_path / "skips.jinja")
    joined = expected(tiny.make_model(), turns("xyz\n\nb"))
    assert said(strict, "base", messages=[*turns("xyz"), *turns("b")]) == joined


def test_served_prompt_ids_are_trainings_and_each_adapter_keeps_its_template(
    train, check, model_folder, tmp_path
):
    (tmp_path / "own.jinja").write_text(AS_JSON)
    keys = {"template": tmp_path / "own.jinja", "default_system": "Be brief."}
    api = serve(model_folder, adapters={"tuned": str(train("sft", **keys))})
    messages = [*turns("Oslo?"), call('{"city": "Oslo"}'), result("3"), *turns("", "Mild.")[1:]]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages, "tools": [WEATHER]}])
    (group,) = check(rows, mask_history=True, **keys)["groups"]
    fields = {"max_tokens": 1, "extra_body": {"return_token_ids": True}}
    create = api.openai.chat.completions.create
    reply = create(model="tuned", messages=messages[:-1], tools=[WEATHER], **fields)
    assert reply.prompt_token_ids == group["prompt"]
    reply = create(model="base", messages=turns("a"), **fields)
    assert reply.prompt_token_ids == prompt_of(turns("a"))


def test_tool_calls_and_reasoning_arrive_in_openais_fields(model_folder, tmp_path, monkeypatch):
    (tmp_path / "own.jinja").write_text(AS_JSON)
    api, script = serve(model_folder, template=tmp_path / "own.jinja"), []
    monkeypatch.setattr(
        "raytune_llm.generation.sampling._draw", lambda *_: torch.tensor([script.pop(0)])
    )
    fields = {"model": "base", "messages": turns("Oslo?"), "tools": [WEATHER], "temperature": 1}
    end = ' {"city": "Oslo"}}\n</call><|end|>'
    script += TOKENIZER(f'<think>Hm.</think><call>{{"name": "weather", "arguments":{end}').input_ids
    chunks = [c.choices[0] for c in api.openai.chat.completions.create(stream=True, **fields)]
    assert "".join(getattr(each.delta, "reasoning_content", "") for each in chunks) == "Hm."
    assert not any(each.delta.content for each in chunks)
    assert chunks[-1].finish_reason == "tool_calls" and chunks[-1].delta.tool_calls[0].index == 0

    script += TOKENIZER(f'\n<call>\n{{"name": "weather", "arguments":{end}').input_ids
    (choice,) = api.openai.chat.completions.create(tool_choice="required", **fields).choices
    (made,) = choice.message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")

    script += TOKENIZER("Mild.<|end|>").input_ids
    fields["messages"] += [choice.message, result("3", made.id)]
    assert api.openai.chat.completions.create(**fields).choices[0].message.content == "Mild."


def test_adapters_in_one_batch_each_equal_peft_alone(api, adapters):
    models = {name: reloaded(adapters / name) for name in ("one", "two")}
    models |= {"base": tiny.make_model(), "reference": models["one"]}
    cases = [(name, turns("a red lamp " * size)) for size in (1, 2, 3) for name in models]
    with api, ThreadPoolExecutor(len(cases)) as pool:
        found = list(pool.map(lambda case: said(api, case[0], messages=case[1]), cases))
    assert found == [expected(models[name], messages) for name, messages in cases]
    assert len(set(found[:3])) == 3


def test_a_run_folder_shares_its_base_with_one_that_was_trained_on_top_of_it(train):
    first = train("sft", "first", learning_rate=0.05)
    second = train("sft", "second", model_name_or_path=first, create_new_adapter=True)
    api = serve(first, adapters={"second": str(second)})
    stacked = merged_in_order(first, second)
    assert said(api, "base") == expected(reloaded(first)) == said(serve(first), "base")
    assert said(api, "second") == expected(stacked) != said(api, "base")


def test_a_quantised_base_takes_an_adapter(model_folder, adapters):
    api = serve(model_folder, quantization_bit=4, adapters={"one": str(adapters / "one")})
    alone = serve(adapters / "one", quantization_bit=4)
    assert said(api, "one") == said(alone, "base") != said(api, "base")


def test_adapters_come_and_go_but_only_from_the_allowed_folder(
    api, adapters, model_folder, tmp_path
):
    def load(**body):
        return api.post("/v1/load_lora_adapter", json={"lora_name": "new"} | body)

    assert load(lora_path="one").status_code == 200 and said(api, "new") == said(api, "one")
    assert load(lora_path="two").status_code == 400
    assert load(lora_path=str(adapters / "two"), load_inplace=True).status_code == 200
    assert said(api, "new") == said(api, "two")  # not from the first one's cached prefix
    assert api.post("/v1/unload_lora_adapter", json={"lora_name": "new"}).status_code == 200
    assert [card.id for card in api.openai.models.list()][:4] == ["base", "one", "two", "reference"]

    outside = tiny.save_adapter(tmp_path / "outside", model_folder, 4)
    (adapters / "link").symlink_to(outside)
    for path in [outside, "link", f"../{tmp_path.name}/outside", ".", "owner/name", "x" * 999]:
        assert load(lora_path=path).status_code == 404
    for name in ["new", outside, str(adapters / "one")]:
        with pytest.raises(openai.NotFoundError, match="There is no model"):
            said(api, name)
    assert "Only plain LoRAs" in load(lora_name="dora").json()["error"]["message"]
    assert load(lora_name="base", lora_path="one", load_inplace=True).status_code == 400
    assert api.post("/v1/unload_lora_adapter", json={"lora_name": "base"}).status_code == 400
    closed = serve(model_folder).post("/v1/load_lora_adapter", json={"lora_name": outside})
    assert closed.status_code == 403


def test_texts_and_conversations_are_scored(api, classifier_folder):
    def own(text):
        logits = tiny.make_classifier()(
            **tiny.make_tokenizer(adds_bos=True)(text, return_tensors="pt")
        )
        return pytest.approx((logits.logits[0, 1] - logits.logits[0, 0]).item(), abs=1e-5)

    only_scores, body = serve(classifier_folder), {"messages": ["good", turns("How?", "Well.")]}
    for server in (api, only_scores):
        scores = server.post("/v1/score/evaluation", json=body).json()["scores"]
        assert scores == [own("good"), own("How?\n\nWell.")]
    assert only_scores.post("/v1/chat/completions", json=ASK).status_code == 405
    assert [card.id for card in only_scores.openai.models.list()] == [Path(classifier_folder).name]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat/completions", {"messages": []}, "`messages`"),
        (
            "chat/completions",
            {"messages": [*turns("a"), result("3")]},
            "turn 2 is tool, after user",
        ),
        ("chat/completions", {"messages": turns("x" * 600)}, "the model takes 512"),
        ("chat/completions", {"messages": turns("x" * 600), "stream": True}, "takes 512"),
        ("chat/completions", {"messages": turns("\ud83d")}, "surrogates"),
        (
            "chat/completions",
            {"messages": turns([{"type": "image_url"}])},
            "images and marks differ",
        ),
        ("chat/completions", ASK | {"temperature": 3}, "`temperature`"),
        ("chat/completions", ASK | {"n": 129}, "less than or equal to 128"),
        ("chat/completions", ASK | {"stop": "a" * 257}, "`stop.0`"),
        ("chat/completions", ASK | {"top_logprobs": 2}, "needs `logprobs`"),
        ("chat/completions", ASK | {"logit_bias": {"999": 1}, "stream": True}, "from 0 to 260"),
        ("chat/completions", ASK | {"reasoning_effort": "low"}, "has no setting for"),
        ("chat/completions", ASK | {"cache_salt": "a"}, "is not supported"),
        ("chat/completions", ASK | {"response_format": {"type": "yaml"}}, "response_format"),
        ("chat/completions", ASK | {"chat_template_kwargs": {"mood": 1}}, "never reads `mood`"),
        ("chat/completions", ASK | {"tool_choice": "required"}, "needs `tools`"),
        ("chat/completions", [], "The body is not valid"),
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": [5, 10**30]}, "an id that no token has"),
        ("completions", {"prompt": [[5], [999]]}, "from 0 to 260"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, "128 at most"),
        ("completions", {"prompt": [[5] * 500] * 20, "prompt_logprobs": 128}, "log-probs in all"),
        ("score/evaluation", {"messages": turns("a", "b")}, "whole conversations"),
        ("score/evaluation", {"messages": [turns("a")]}, "must end with the assistant's turn"),
    ],
)
def test_a_bad_request_gets_400_in_openais_shape(api, route, body, cause):
    headers = {"Content-Type": "application/json"}
    response = api.post(f"/v1/{route}", content=json.dumps(body), headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_the_key_guards_all_but_health_and_other_origins_are_off_unless_named(api, model_folder):
    guarded = serve(model_folder, api_key="sésame", allowed_origins="http://app.test/")
    for route in guarded.app.routes:
        method = min(route.methods)
        for key in ({}, {"Authorization": "Bearer sesame"}):
            status = guarded.request(method, route.path, headers=key).status_code
            assert status == (200 if route.path == "/health" else 401)
    key = {"Authorization": "Bearer sésame".encode()}
    assert "/v1/completions" in guarded.get("/openapi.json", headers=key).json()["paths"]
    assert api.get("/docs").status_code == 200 and "error" in api.get("/nothing").json()

    def allowed(server, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return server.options("/v1/completions", headers=asking).headers.get(
            "access-control-allow-origin"
        )

    assert allowed(guarded, "http://app.test") == "http://app.test"
    assert allowed(guarded, "http://other.test") is None is allowed(api, "http://app.test")
    # A page can send this kind of body without asking first.
    plain = api.post(
        "/v1/completions", content='{"prompt": "a"}', headers={"Content-Type": "text/plain"}
    )
    assert plain.status_code == 400 and "application/json" in plain.text


def test_a_large_body_gets_413_and_a_full_queue_429(model_folder):
    api = serve(model_folder, max_body_bytes=500, max_queued_requests=1)
    body, headers = json.dumps({"prompt": "a" * 500}).encode(), {"Content-Type": "application/json"}
    for content in (body, iter([body[:300], body[300:]])):
        response = api.post("/v1/completions", content=content, headers=headers)
        assert response.status_code == 413 and "500 bytes" in response.json()["error"]["message"]

    entered, go_on = threading.Event(), threading.Event()
    model = api.backends["policy"].model.engine.runner.model
    model.register_forward_pre_hook(lambda *_: entered.set() or (go_on.wait(60) and None))
    with api, ThreadPoolExecutor(1) as pool:
        first = pool.submit(said, api, "base")
        assert entered.wait(60)
        with pytest.raises(openai.RateLimitError):
            said(api, "base")
        assert api.get("/health").status_code == 200
        go_on.set()
        assert first.result() == said(api, "base")


def test_a_default_comes_from_the_config_then_from_the_model(tmp_path):
    model = tiny.make_model()
    own = {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0}
    model.generation_config = transformers.GenerationConfig(**own)
    folder, plain = tiny.save_model(tmp_path, model), expected(tiny.make_model(), count=40)
    penalised = expected(model, count=40)
    assert said(serve(folder), "base", max_tokens=40) == penalised != plain
    api = serve(folder, repetition_penalty=1, max_new_tokens=40)
    assert said(api, "base", max_tokens=None) == plain
    assert said(api, "base", max_tokens=40, extra_body={"repetition_penalty": 3}) == penalised


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"adapter_dir": "/no/such/folder"}, "is not a folder"),
        ({"deployments.policy.num_replicas": "3-2"}, "a rising range"),
        ({"deployments.policy.num_gpus": 1.5}, "a whole number"),
        ({"num_beams": 2, "temperature": 0.5}, "does not sample"),
        ({"infer_backend": "vllm"}, r"raytune-llm\[vllm\]"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(model_folder, keys, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)  # as if it were not installed
    with pytest.raises(UserError, match=cause):
        serve(model_folder, **keys)
