"""Sampling after images, against each model's own processor and `generate`."""

import asyncio
import threading

import pytest
import torch

from raytune_llm.data.images.processor import ProcessorSource
from raytune_llm.data.images.tokens import images_in
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request, join_deltas
from raytune_llm.models import vision
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.vision import VisionTower
from tests.support import tiny
from tests.support.families import load_family
from tests.support.models import CPU
from tests.support.seeing import conversations, own_greedy, own_log_probs, source_of, template_for
from tests.support.vision import VISION_FAMILIES, own_inputs


def sampler_of(folder, **settings):
    return tiny.sampler_of(load_frozen(source_of(folder), CPU), positions=2048, **settings)


def requests_of(folder, **keys):
    """Only ordinary tokens are drawn, since the model's own pass takes no stray placeholder."""
    template = template_for(folder)
    special = dict.fromkeys(template.tokenizer.get_added_tokens_decoder(), -100.0)
    keys = {"seed": 0, "logit_bias": special} | keys
    return [Request(template.prompt_ids(messages), 5, **keys) for messages in conversations()]


@torch.no_grad()
def assert_own(folder, samples, model=None):
    model = model or load_family(folder)
    for messages, sample in zip(conversations(), samples, strict=True):
        expected = own_log_probs(model, folder, messages, sample.ids).tolist()
        assert sample.log_probs == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_greedy_answers_are_generates_and_no_image_gets_anothers_prefix(vision_family, name):
    folder = vision_family(name)
    sampler, model = sampler_of(folder), load_family(folder)
    greedy = sampler.sample(requests_of(folder, temperature=0, logit_bias={}))
    expected = [own_greedy(model, folder, messages, 5) for messages in conversations()]
    assert [sample.ids for sample in greedy] == expected

    samples = sampler.sample(requests := requests_of(folder))
    assert samples[0].cached_tokens == len(requests[0].prompt) - 1
    assert_own(folder, samples, model)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_small_chunks_and_a_small_cache_change_nothing(vision_family, name):
    folder = vision_family(name)
    requests = requests_of(folder)
    room = max(len(request.prompt) for request in requests) + 8
    sampler = sampler_of(folder, prefill_chunk_size=7, kv_cache_tokens=room)
    assert_own(folder, sampler.sample(requests))


def test_others_are_answered_while_a_clients_image_is_resized(vision_family, monkeypatch):
    folder = vision_family("qwen3_vl")
    sampler, requests, resized = sampler_of(folder), requests_of(folder), []
    entered, go_on, model_inputs = (
        threading.Event(),
        threading.Event(),
        ProcessorSource.model_inputs,
    )

    def slow(*arguments):
        entered.set()
        resized.append(go_on.wait(60))
        return model_inputs(*arguments)

    monkeypatch.setattr(ProcessorSource, "model_inputs", slow)
    monkeypatch.setattr(vision, "_features", vision._LruCache(vision.CACHE_BYTES))

    async def answers(requests):
        deltas = [each async for some in sampler.stream_async(requests) for each in some.items()]
        return list(join_deltas(deltas).values())

    async def main():
        with_images = asyncio.create_task(answers(requests))
        await asyncio.to_thread(entered.wait, 60)
        assert len((await answers([Request([7], 3)]))[0].ids) == 3 and not resized
        go_on.set()
        return await with_images

    assert_own(folder, asyncio.run(main()))
    assert len(resized) == len({each.token for r in requests for each in images_in(r.prompt)})


def test_a_group_runs_the_tower_once_and_new_weights_run_it_again(vision_family, monkeypatch):
    folder = vision_family("qwen3_vl")
    sampler, model, passes = sampler_of(folder), load_family(folder), []
    computed = VisionTower._computed
    monkeypatch.setattr(VisionTower, "_computed", lambda t, i: passes.append(i) or computed(t, i))
    sampler.sample(requests_of(folder))

    bias = model.model.visual.merger.linear_fc2.bias.data.add_(0.2)
    version = sampler.publish([{"model.visual.merger.linear_fc2.bias": bias}])
    passes.clear()
    samples = sampler.sample(requests_of(folder) * 3, version)
    assert len(passes) == 4
    assert_own(folder, samples[-5:], model)


def test_penalties_and_prompt_log_probs_read_an_image_as_its_placeholders(vision_family):
    folder = vision_family("idefics3")
    request = requests_of(folder, repetition_penalty=1.3, prompt_log_probs=0)[0]
    (sample,) = sampler_of(folder).sample([request])
    inputs = own_inputs(folder, conversations()[0])
    logits = load_family(folder)(**inputs).logits[0, :-1].log_softmax(-1)
    expected = logits.gather(1, inputs["input_ids"][0, 1:, None])[:, 0].tolist()
    assert [each.log_prob for each in sample.prompt_log_probs] == pytest.approx(expected, abs=2e-4)


def test_what_cannot_show_an_image_says_so(vision_family, model_folder):
    folder = vision_family("idefics3")
    with pytest.raises(UserError, match="Beam search does not take images"):
        sampler_of(folder).sample(requests_of(folder, num_beams=2)[:1])
    (image,) = images_in(requests_of(folder)[0].prompt)
    with pytest.raises(UserError, match="takes no images"):
        sampler_of(model_folder).sample([Request(image.token.repeated(), 2)])
    with pytest.raises(UserError, match="Token ids go from 0"):
        sampler_of(folder).sample([Request(list(map(int, requests_of(folder)[0].prompt)), 2)])
