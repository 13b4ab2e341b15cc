"""The HTTP API for tests: in this process or as a command, and what it should reply."""

import signal
from contextlib import contextmanager, suppress

import requests
import torch
from fastapi.testclient import TestClient

from raytune_llm.config.load import load_serve_config
from raytune_llm.generation.protocol import join_deltas
from raytune_llm.generation.sampler import load_sampler
from raytune_llm.models.hardware import Hardware
from raytune_llm.rewards.scorer import load_scorer
from raytune_llm.serving.http import make_routes
from raytune_llm.serving.registry import ModelRegistry, ModelSources, in_memory
from tests.support import tiny
from tests.support.chats import turns

CPU = Hardware.detect("float32", gpu=False)
ASK = {"messages": turns("a lamp"), "max_tokens": 12}
TOKENIZER = tiny.make_tokenizer()


class LocalBackend:
    """Stands in for a deployment."""

    def __init__(self, model):
        self.model = model

    def stream(self, requests):
        return self.model.stream_async(requests)

    async def sample(self, requests):
        pieces = [piece async for some in self.stream(requests) for piece in some.items()]
        return list(join_deltas(pieces).values())

    async def score(self, items, max_length):
        return self.model.score(items, max_length)


def serve(model, **keys):
    keys = {"model_name_or_path": model, "served_model_name": "base"} | keys
    return client_of(load_serve_config(keys))


def client_of(config):
    """A test client of the routes, with the official client as its `openai`."""
    import openai  # a GPU host may lack it

    found = ModelSources.find(config)
    sources = {"policy": found.policy and found.base, "reference": found.reference}
    backends = {
        k: LocalBackend(load_sampler(v, found.sampler, CPU, expects_grammars=True))
        for k, v in sources.items()
        if v
    }
    if found.reward:
        backends["reward"] = LocalBackend(load_scorer(found.reward, CPU))
    routes = make_routes(ModelRegistry(found, backends, in_memory), config.api, find_down=list)
    http = TestClient(routes, raise_server_exceptions=False)
    http.backends = backends
    http.openai = openai.OpenAI(
        base_url="http://testserver/v1", api_key="none", http_client=http, max_retries=0
    )
    return http


def prompt_of(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True).input_ids


def expected(model, messages=ASK["messages"], count=12):
    """The text that transformers' greedy `generate` gives."""
    ids = tiny.greedy(model, prompt_of(messages), count, eos_token_id=[tiny.END, tiny.EOS])
    return TOKENIZER.decode(ids, skip_special_tokens=True)


def scripted(monkeypatch, text):
    """Makes the model write the text, in any request that has a temperature."""
    ids = TOKENIZER(text).input_ids
    monkeypatch.setattr(
        "raytune_llm.generation.sampling._draw",
        lambda _, states: torch.tensor(
            [ids[len(s.tokens) - len(s.request.prompt)] for s in states]
        ),
    )


def said(api, model, **fields):
    reply = api.openai.chat.completions.create(model=model, **ASK | fields)
    return reply.choices[0].message.content


@contextmanager
def serving(command, env, folder, port=8000):
    """Runs a server command, and yields a client. At the end, Ctrl-C must stop the command."""
    import openai

    from tests.support.on_ray import exposed_ports, started, wait_for  # slow: it imports Ray

    def is_up():
        assert process.poll() is None, (folder / "output").read_text()
        with suppress(requests.ConnectionError, requests.Timeout):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok

    with (folder / "output").open("w") as output, started(command, env, folder, output) as process:
        wait_for(is_up)
        yield openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0, timeout=120
        )
        assert exposed_ports() == []
        process.send_signal(signal.SIGINT)
        process.wait(120)
