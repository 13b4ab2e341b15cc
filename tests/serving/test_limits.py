"""No client harms another: the real routes under uvicorn, on a tiny model."""

import asyncio
import random
from contextlib import asynccontextmanager

import httpx
import openai
import pytest
import uvicorn
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from raytune_llm.data.chat.long_text import overlong_part
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.generation.protocol import Request
from raytune_llm.openai_api import limits, open_requests
from raytune_llm.openai_api.errors import ApiError
from tests.support import tiny
from tests.support.chats import turns
from tests.support.serving import ASK, expected, prompt_of, serve

ENDLESS = {"prompt": "a", "max_tokens": 90_000, "logit_bias": dict.fromkeys(range(5), -100)}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    model = tiny.make_model(max_position_embeddings=100_000)
    return tiny.save_model(tmp_path_factory.mktemp("long"), model)


@pytest.fixture(scope="module")
def api(model_folder, classifier_folder):
    return serve(model_folder, reward_model=classifier_folder)


@asynccontextmanager
async def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None))
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    try:
        async with openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0) as client:
            yield client
    finally:
        server.should_exit = server.force_exit = True
        await task


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def stall(client, body=b"{"):
    """A task that ends with all that the server says, once it has closed the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 1000\r\n\r\n" + body)

    async def answer():
        try:
            return await reader.read()
        finally:
            writer.close()

    return asyncio.create_task(answer())


async def short_answer(client):
    reply = await client.chat.completions.create(model="base", **ASK)
    return reply.choices[0].message.content


def test_a_short_request_ends_while_every_completion_of_a_large_one_still_runs(long_model):
    api = serve(long_model, max_num_seqs=4, kv_cache_tokens=100_000)

    async def main():
        async with listening(api.app) as client:
            create = client.completions.create
            async with await create(model="base", n=128, stream=True, **ENDLESS) as large:
                await anext(large)
                assert await short_answer(client) == expected(tiny.make_model())
                assert api.backends["policy"].model.unfinished >= 128

    asyncio.run(main())


def test_completions_that_made_way_for_other_clients_are_those_of_a_lone_request():
    sampler = tiny.sampler_of(tiny.make_model(), max_num_seqs=4, kv_cache_tokens=150)
    calls = [[Request([5 + k] * 20, 30, seed=seed) for seed in range(6)] for k in range(3)]
    alone = [[each.ids for each in sampler.sample(requests)] for requests in calls]

    async def ids_of(requests):
        found = [[] for _ in requests]
        async for deltas in sampler.stream_async(requests):
            for index, delta in deltas.items():
                found[index] += delta.ids
        return found

    async def main():
        return await asyncio.gather(*map(ids_of, calls))

    assert asyncio.run(main()) == alone


def test_unfinished_bodies_keep_no_one_out_and_the_stalest_are_dropped(model_folder):
    api = serve(model_folder, max_queued_requests=1, max_body_bytes=1000)

    async def main():
        async with listening(api.app) as client:
            stalled = [await stall(client) for _ in range(257 + 3)]
            await until(lambda: sum(each.done() for each in stalled) >= 3)
            assert await short_answer(client) == expected(tiny.make_model())
            assert (await stalled[0]).startswith(b"HTTP/1.1 408") and not stalled[-1].done()
            large = [await stall(client, b"{" * 999) for _ in range(6)]  # four fit
            await until(lambda: sum(each.done() for each in large) == 2)
            assert not large[-1].done()

    asyncio.run(main())


def test_a_body_that_stops_gets_408_and_its_connection_is_closed(api, monkeypatch):
    monkeypatch.setattr(open_requests, "BODY_SECONDS", 0.05)

    async def main():
        async with listening(api.app) as client:
            return await asyncio.wait_for(await stall(client), 60)

    assert asyncio.run(main()).startswith(b"HTTP/1.1 408")


def test_a_shutdown_refuses_new_requests_and_ends_running_ones_with_an_error(long_model):
    api = serve(long_model, shutdown_timeout=0.3)
    sampler = api.backends["policy"].model

    async def main():
        async with listening(api.app) as client, httpx.AsyncClient(trust_env=False) as http:
            stalled = await stall(client)
            stream = await client.completions.create(model="base", stream=True, **ENDLESS)
            plain = asyncio.create_task(client.completions.create(model="base", **ENDLESS))
            await until(lambda: sampler.unfinished == 2)
            await api.app.state.open_requests.drain()
            with pytest.raises(openai.APIError, match="shutting down"):
                [chunk async for chunk in stream]
            for request in (plain, short_answer(client)):
                with pytest.raises(openai.InternalServerError, match=r"503.*shutting down"):
                    await request
            assert (await stalled).startswith(b"HTTP/1.1 503")
            health = await http.get(f"http://127.0.0.1:{client.base_url.port}/health")
            assert health.status_code == 503
            await until(lambda: sampler.unfinished == 0)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", lambda text: {"prompt": ["a", text]}),
        ("/v1/chat/completions", lambda text: {"messages": turns(text)}),
        ("/v1/responses", lambda text: {"input": text}),
        ("/tokenize", lambda text: {"prompt": text}),
        ("/tokenize", lambda text: {"messages": turns(text)}),
    ],
)
def test_an_overlong_prompt_is_refused_before_it_is_tokenised(api, monkeypatch, route, body):
    lengths, tokenize = [0], ChatTemplate._tokenize

    def noting(template, text, *rest, **keys):
        lengths.append(len(text))
        return tokenize(template, text, *rest, **keys)

    monkeypatch.setattr(ChatTemplate, "_tokenize", noting)
    error = api.post(route, json=body("a lamp " * 500_000)).json()["error"]
    assert error["code"] == "context_length_exceeded" and max(lengths) < 1000


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_overlong_prompt_may_be_truncated_instead(api, side):
    text = " ".join(map(str, range(100_000)))
    fields = {"truncate_prompt_tokens": 99, "truncation_side": side, "return_token_ids": True}
    reply = api.post("/v1/chat/completions", json=ASK | fields | {"messages": turns(text)})
    whole = prompt_of(turns(text[:200] + text[-200:]))
    assert reply.json()["prompt_token_ids"] == (whole[-99:] if side == "left" else whole[:99])


def test_an_overlong_text_is_scored_by_its_end(api):
    text = tiny.words(random.Random(0), 9) + " a lamp sings" * 20_000
    reply = api.post("/v1/score/evaluation", json={"messages": [text, text[-2000:]]}).json()
    assert reply["truncated"] == [True, True]
    assert reply["scores"][0] == pytest.approx(reply["scores"][1], abs=1e-6)


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_no_text_that_fits_is_called_overlong(kind):
    """Here one token stands for any number of characters, so no count of those would do."""
    rng, unknown = random.Random(0), {"unk_token": "<unk>"}
    tokenizer = Tokenizer(getattr(models, kind)(**{} if kind == "Unigram" else unknown))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    options = {"special_tokens": ["<unk>"], "show_progress": False}
    trainer = getattr(trainers, f"{kind.replace('BPE', 'Bpe')}Trainer")(
        **options | unknown if kind == "Unigram" else options
    )
    tokenizer.train_from_iterator([tiny.words(rng, 30) for _ in range(50)], trainer)
    tokenizer.add_special_tokens([AddedToken("<end>", lstrip=True)])
    prose = " ".join(tiny.words(rng, 9) for _ in range(4000))
    texts = [prose, "a" + "\0" * 99_000, "\u0416" * 99_000, "lamp" * 25_000, " " * 99_000 + "<end>"]
    for text in texts:
        assert overlong_part(tokenizer, text, len(tokenizer.encode(text))) is None, text[:9]
    end = overlong_part(tokenizer, prose, 100)
    assert prose.endswith(end) and len(end) < len(prose) / 4
    assert tokenizer.encode(end).ids[-100:] == tokenizer.encode(prose).ids[-100:]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": "a", "logprobs": 20}),
        ("chat/completions", {"messages": turns("a"), "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_generated_log_probs_have_a_limit(api, monkeypatch, route, body):
    reply = api.post(f"/v1/{route}", json=body | {"n": 128, "max_tokens": 400})
    assert reply.status_code == 400 and "log-probs in all" in reply.json()["error"]["message"]
    monkeypatch.setattr(limits, "MAX_TOP_LOG_PROBS", 2 * 5 * 20)
    reply = api.post(f"/v1/{route}", json=body | {"n": 2, "logit_bias": ENDLESS["logit_bias"]})
    assert reply.json()["usage"]["completion_tokens"] == 2 * 5
    assert {each["finish_reason"] for each in reply.json()["choices"]} == {"length"}


def test_the_limit_on_log_probs_counts_only_what_can_be_returned():
    lm_eval = [Request([5] * 4095, 1, top_log_probs=1, prompt_log_probs=1)] * 128
    assert limits.limit_log_probs(lm_eval, 8192, True, True) == lm_eval
    endless = [Request([5], 10**9)] * 128
    assert limits.limit_log_probs(endless, None, False, False) == endless
    assert limits.limit_log_probs(endless, 8192, True, True) == endless
    with pytest.raises(ApiError, match="log-probs in all"):
        limits.limit_log_probs(endless, 8194, True, True)


def test_a_body_within_the_limit_for_text_is_not_serialised_again(api, monkeypatch):
    monkeypatch.setattr(limits, "json", None)
    assert api.post("/v1/chat/completions", json=ASK).status_code == 200
