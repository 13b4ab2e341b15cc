"""What lm-eval's API backend sends, and how it reads the reply."""

import pytest
import torch

from tests.support import tiny
from tests.support.serving import TOKENIZER, serve

backends = pytest.importorskip("lm_eval.models.openai_completions")
IDS = TOKENIZER("a red lamp").input_ids
A, B = TOKENIZER("ab").input_ids


@pytest.fixture(scope="module")
def api(model_folder):
    return serve(model_folder)


@pytest.fixture(scope="module")
def client():
    return backends.LocalCompletionsAPI(model="base", tokenizer_backend=None)


def complete(api, body):
    response = api.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("last", [tiny.END, tiny.EOS, A])
def test_a_continuation_is_scored_whole_whatever_token_follows_it(api, client, last):
    model = tiny.make_model()
    prompts = [IDS, IDS[:4] + tiny.greedy(model, IDS[:4], 3), [*IDS[:4], tiny.END, B]]
    body = client._create_payload(prompts) | {"logit_bias": {last: 100}, "stop": "a"}
    scores = client.parse_logprobs(complete(api, body), ctxlens=[4] * 3)
    own = [tiny.own_log_probs(model, ids[:4], ids[4:]).sum().item() for ids in prompts]
    assert [score for score, _ in scores] == pytest.approx(own, abs=1e-4)
    assert [is_greedy for _, is_greedy in scores] == [False, True, False]


def test_a_token_is_not_greedy_because_the_likeliest_has_its_text(api, client, monkeypatch):
    assert tiny.make_model()(torch.tensor([IDS[:-1]])).logits[0, -1].argmax() != IDS[-1]
    monkeypatch.setattr("raytune_llm.openai_api.choices._bytes_of", lambda *_: b"same")
    reply = complete(api, client._create_payload([IDS]))
    assert not client.parse_logprobs(reply, ctxlens=[len(IDS) - 1])[0][1]


def test_a_tasks_generation_settings_are_used(api, client):
    def generate(**settings):
        body = client._create_payload([IDS], generate=True, gen_kwargs=settings)
        return complete(api, body)["usage"]["completion_tokens"]

    until = ["", *map(str, range(1000, 1020))]
    assert generate(until=until, max_new_tokens=3, num_beams=1, logit_bias={A: 100}) == 3
    special = next(id for id in TOKENIZER.all_special_ids if id not in (tiny.END, tiny.EOS))
    settings = {"max_gen_toks": 5, "logit_bias": {special: 100}}
    assert generate(**settings) == 5
    assert generate(until=[TOKENIZER.decode(special)], **settings) == 1
