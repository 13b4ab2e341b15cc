import pytest
import torch

from raytune_llm.generation.choice import TokenChooser
from raytune_llm.generation.protocol import Request
from raytune_llm.generation.sampler import LocalSampler
from tests import tiny

PROMPTS = [[9, 8, 7, 6, 5, 20, 21], [30], [40, 41, 42]]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt2", "bloom"])
def test_log_probs_are_the_models_own_after_temperature_and_before_truncation(architecture):
    model = tiny.make_model(architecture)
    model.generation_config.repetition_penalty = 2.0  # it must not reach the rollouts
    requests = [Request(p, 9, temperature=0.7, top_k=20, top_p=0.9, seed=1) for p in PROMPTS]
    for prompt, sample in zip(
        PROMPTS, LocalSampler(model, [tiny.END], 512).sample(requests), strict=True
    ):
        expected = tiny.own_log_probs(model, prompt, sample.ids, 0.7)
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_an_answer_does_not_depend_on_the_rest_of_its_batch():
    model = tiny.make_model()
    sampler = LocalSampler(model, [tiny.END], 512)
    requests = [
        Request(PROMPTS[0], 4, temperature=0),
        Request(PROMPTS[1], 9, seed=1),
        Request(PROMPTS[2], 6, temperature=1.5, top_k=5, seed=2),
    ]
    together = [sample.ids for sample in sampler.sample(requests)]
    assert together == [sampler.sample([request])[0].ids for request in requests]
    assert list(map(len, together)) == [4, 9, 6]
    greedy = tiny.make_model().generate(torch.tensor(PROMPTS[:1]), max_new_tokens=4)
    assert together[0] == greedy[0, -4:].tolist()


def test_sampling_ends_at_any_stop_token_and_keeps_it():
    request = Request(PROMPTS[0], 8, seed=0)
    (free,) = LocalSampler(tiny.make_model(), [tiny.EOS], 512).sample([request])
    (stopped,) = LocalSampler(tiny.make_model(), [tiny.EOS, free.ids[2]], 512).sample([request])
    assert (len(free.ids), free.stopped) == (8, False)
    assert (stopped.ids, stopped.stopped) == (free.ids[:3], True)


def test_a_long_prompt_and_a_long_answer_do_not_overrun_the_positions_together():
    sampler = LocalSampler(tiny.make_model("gpt2", max_position_embeddings=16), [tiny.END], 16)
    samples = sampler.sample([Request([7] * 14, 2, seed=0), Request([7], 15, seed=0)])
    assert [len(sample.ids) for sample in samples] == [2, 15]


def test_another_version_than_the_one_asked_for_is_never_used():
    sampler = LocalSampler(tiny.make_model(), [tiny.END], 512)
    version = sampler.publish({})
    with pytest.raises(RuntimeError, match="Asked for weights"):
        sampler.sample([Request([7], 1)], version - 1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"top_k": 2}, [0, 0.667, 0, 0.333]),
        ({"top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_at_the_right_rates(settings, expected):
    requests = [Request([0], 1, seed=seed, **settings) for seed in range(4000)]
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(4000, -1)
    tokens, _ = TokenChooser(requests, torch.device("cpu"))(logits)
    rates = (tokens.bincount(minlength=4) / 4000).tolist()
    assert rates == pytest.approx(expected, abs=0.025)
    assert [rate > 0 for rate in rates] == [share > 0 for share in expected]
