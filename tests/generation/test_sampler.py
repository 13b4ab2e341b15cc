"""The sampler and its engine, against transformers' own forward pass and `generate`."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from raytune_llm import UserError
from raytune_llm.generation.detokenizer import Detokenizer
from raytune_llm.generation.protocol import Request, Sample, join_deltas
from raytune_llm.generation.sampling import SamplingState, sample_tokens
from tests.support import tiny

PROMPTS = [[9, 8, 7, 6, 5, 20, 21], [30], [40, 41, 42]]
FUSED = ["llama", "mistral", "qwen2", "qwen3"]


def ids(length, seed=0):
    return random.Random(seed).choices(range(5, tiny.VOCABULARY), k=length)


def step_sizes_of(sampler):
    """The number of tokens in each forward pass from now on."""
    sizes, embeddings = [], sampler.engine.runner.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("architecture", [*tiny.PACKED_ARCHITECTURES, *tiny.PADDED_ARCHITECTURES])
def test_log_probs_are_the_models_own_after_temperature_and_before_truncation(architecture):
    """The long prompt is prefilled in chunks, while the others are already decoding."""
    model, served = tiny.make_model(architecture), tiny.make_model(architecture)
    served.generation_config.repetition_penalty = 2.0  # it must not reach the rollouts
    sampler = tiny.sampler_of(served, prefill_chunk_size=90)
    assert sampler.engine.runner.is_packed == (architecture in tiny.PACKED_ARCHITECTURES)
    assert bool(sampler.engine.runner.fused.layers) == (architecture in FUSED)
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 1}
    requests = [Request(prompt, 9, **settings) for prompt in [*PROMPTS, ids(270), ids(270)]]
    for request, sample in zip(requests, sampler.sample(requests), strict=True):
        expected = tiny.own_log_probs(model, request.prompt, sample.ids, 0.7)
        assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 2}, {"kv_cache_tokens": 50}], ids=str)
def test_a_completion_does_not_depend_on_the_rest_of_its_batch(limits):
    """The small cache preempts sequences, which are then recomputed."""
    requests = [
        Request(PROMPTS[0], 24, temperature=0),
        Request(PROMPTS[1], 29, seed=1, frequency_penalty=1.0),
        Request(PROMPTS[2], 26, temperature=1.5, top_k=5, seed=2),
        Request(ids(20), 20, top_p=0.8, seed=3, prompt_log_probs=0),
    ]
    sampler = tiny.sampler_of(tiny.make_model(), prefill_chunk_size=8, **limits)
    together = sampler.sample(requests)
    alone = [tiny.sampler_of(tiny.make_model()).sample([request])[0] for request in requests]
    assert [sample.ids for sample in together] == [sample.ids for sample in alone]
    assert [len(sample.ids) for sample in together] == [24, 29, 26, 20]
    assert len(together[3].prompt_log_probs) == 19
    assert together[0].ids == tiny.greedy(tiny.make_model(), PROMPTS[0], 24)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "original_max_position_embeddings": 16, "factor": 4.0}
        | {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_a_long_row_does_not_stretch_the_positions_of_a_short_one(rope):
    def model():
        settings = {"rope_theta": 100.0} | rope
        return tiny.make_model(max_position_embeddings=16, rope_parameters=settings)

    requests = [Request(ids(length), 6, temperature=0) for length in (40, 7)]
    samples = tiny.sampler_of(model(), 64).sample(requests)
    assert [each.ids for each in samples] == [tiny.greedy(model(), r.prompt, 6) for r in requests]


def test_a_prompt_is_computed_once_for_all_samples_and_for_the_next_turn():
    sampler, prompt = tiny.sampler_of(tiny.make_model()), ids(45)
    sizes = step_sizes_of(sampler)
    first, *_ = sampler.sample([Request(prompt, 3, seed=seed) for seed in range(8)])
    assert sizes == [45 + 7, 8, 8]

    longer = [*prompt, *first.ids, *ids(4)]
    (second,) = sampler.sample([Request(longer, 5, temperature=0)])
    assert (second.cached_tokens, sizes[3]) == (47, 5)
    assert second.ids == tiny.greedy(tiny.make_model(), longer, 5)


def test_new_weights_wait_for_running_requests_and_find_no_old_prefix():
    sampler, request = tiny.sampler_of(tiny.make_model()), Request(ids(40), 30, temperature=0)
    stream, other = sampler.stream([request]), tiny.nudged(0.3)
    first = next(stream)
    version = sampler.publish([dict(other.named_parameters())])
    assert join_deltas([first, *stream])[0].ids == tiny.greedy(
        tiny.make_model(), request.prompt, 30
    )
    (sample,) = sampler.sample([request], version)
    assert (sample.cached_tokens, sample.ids) == (0, tiny.greedy(other, request.prompt, 30))
    with pytest.raises(RuntimeError, match="Asked for weights"):
        sampler.sample([request], version - 1)


def test_requests_join_a_running_batch_and_a_closed_stream_leaves_it():
    sampler = tiny.sampler_of(tiny.make_model(), None, kv_cache_tokens=10**6)
    sizes, endless = step_sizes_of(sampler), sampler.stream([Request([7], 10**5, seed=0)])
    next(endless)
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda p: sampler.sample([Request(p, 5, 0.0)])[0].ids, PROMPTS)
    assert list(answers) == [tiny.greedy(tiny.make_model(), prompt, 5) for prompt in PROMPTS]
    assert sampler.unfinished == 1 and 1 + len(PROMPTS[0]) <= max(sizes)
    endless.close()
    while sampler.unfinished:
        time.sleep(0.01)
    assert sampler.engine.scheduler.slot_manager.available == 10**6 and len(sizes) < 10**4


@pytest.mark.parametrize("architecture", FUSED)
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_fused_layers_follow_new_weights_norms_and_biases(architecture, dtype, gap):
    changes = {"architecture": architecture, "attention_bias": True, "mlp_bias": True}
    sampler, other = (
        tiny.sampler_of(tiny.make_model(**changes).to(dtype)),
        tiny.nudged(0.1, **changes),
    )
    sampler.sample([Request(ids(20), 2)])  # this makes its own copies of the first weights
    version = sampler.publish([dict(other.named_parameters())])
    (sample,) = sampler.sample([Request(ids(20), 9, seed=0)], version)
    expected = tiny.own_log_probs(other, ids(20), sample.ids)
    assert sample.log_probs == pytest.approx(expected.tolist(), abs=gap)


@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "up_proj"]], ids=str)
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-4), (torch.bfloat16, 0.2)])
def test_fused_layers_follow_a_lora(targets, dtype, gap):
    def adapted(seed):
        model, settings = tiny.make_model(), {"lora_alpha": 4, "rank_pattern": {"v_proj": 2}}
        torch.manual_seed(seed)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **settings)
        return peft.get_peft_model(model, config)

    sampler, other = tiny.sampler_of(adapted(1).to(dtype)), adapted(2)
    assert sampler.engine.runner.fused.layers
    sampler.sample([Request(ids(20), 2)])
    version = sampler.publish([{n: w for n, w in other.named_parameters() if "lora_" in n}])
    (sample,) = sampler.sample([Request(ids(20), 9, seed=0)], version)
    expected = tiny.own_log_probs(other, ids(20), sample.ids)
    assert sample.log_probs == pytest.approx(expected.tolist(), abs=gap)


def test_a_bad_request_fails_only_itself():
    model = tiny.make_model(tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[200] = torch.nan
    bad = [[7] * 512, [], [tiny.VOCABULARY], [-1], [5, 200, 6, 7]]
    requests = [Request(prompt, 4, seed=0) for prompt in bad] + [Request([5], 4, temperature=0)]
    *failed, good = join_deltas(tiny.sampler_of(model).stream(requests)).values()
    causes = ["has 512 tokens", "empty", "from 0 to 260", "from 0 to 260", "not finite"]
    assert all(cause in str(each.error) for each, cause in zip(failed, causes, strict=True))
    assert [isinstance(each.error, UserError) for each in failed] == [True] * 4 + [False]
    assert good.ids == tiny.greedy(tiny.make_model(tie_word_embeddings=False), [5], 4)


def test_a_failed_step_leaves_nothing_in_the_cache():
    model = tiny.make_model()
    sampler, request = tiny.sampler_of(model), Request(ids(40), 4, temperature=0)
    failing = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="The model failed: division by zero"):
        sampler.sample([request])
    failing.remove()
    assert sampler.sample([request])[0].ids == tiny.greedy(tiny.make_model(), request.prompt, 4)


def test_a_model_that_keeps_failing_marks_its_sampler():
    model = tiny.make_model()
    sampler = tiny.sampler_of(model)
    model.register_forward_pre_hook(lambda *_: 1 / 0)
    for _ in range(3):
        assert sampler.failure is None
        with pytest.raises(RuntimeError, match="division by zero"):
            sampler.sample([Request([7], 4)])
    assert sampler.failure


def test_a_small_call_overtakes_the_waiting_part_of_a_large_one():
    sampler = tiny.sampler_of(tiny.make_model(), max_num_seqs=2)
    large = sampler.stream([Request([7], 100, seed=seed) for seed in range(40)])
    next(large)
    sampler.sample([Request([8], 1)])
    assert sampler.unfinished > 30
    large.close()


def test_sampling_ends_at_any_stop_token_and_keeps_it():
    sampler, request = tiny.sampler_of(tiny.make_model()), Request(PROMPTS[0], 8, seed=1)
    (free,) = sampler.sample([request])
    assert not {tiny.EOS, free.ids[2]} & set(free.ids[:2])
    (stopped,) = sampler.sample([replace(request, stop_ids=(tiny.EOS, free.ids[2]))])
    assert (len(free.ids), free.stopped) == (8, False)
    assert (stopped.ids, stopped.stopped) == (free.ids[:3], True)


def test_a_completion_ends_at_the_models_length_limit():
    sampler = tiny.sampler_of(tiny.make_model("gpt2", max_position_embeddings=16), 16)
    samples = sampler.sample([Request([7] * 14, 99, seed=0), Request([7], 15, seed=0)])
    assert [(len(each.ids), each.finish) for each in samples] == [(2, "length"), (15, "length")]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.7}, {"num_beams": 3}], ids=str)
def test_a_penalty_or_beams_give_what_generate_gives(architecture, settings):
    model, request = tiny.make_model(architecture), Request(ids(30), 12, 0.0, **settings)
    sampler = tiny.sampler_of(tiny.make_model(architecture))
    sample, plain = sampler.sample([request, Request(ids(30), 12, 0.0)])
    assert sample.ids == tiny.greedy(model, request.prompt, 12, **settings) != plain.ids
    expected = tiny.own_log_probs(model, request.prompt, sample.ids)
    assert sample.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_prompt_is_scored_across_chunks_even_if_it_is_cached(architecture):
    sampler, prompt = tiny.sampler_of(tiny.make_model(architecture), prefill_chunk_size=7), ids(30)
    sampler.sample([Request(prompt, 1)])
    (sample,) = sampler.sample([Request(prompt, 0, prompt_log_probs=2)])
    rows = tiny.make_model(architecture)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    assert sample.ids == []
    for row, id, ranked in zip(rows[:-1], prompt[1:], sample.prompt_log_probs, strict=True):
        order = row.argsort(descending=True).tolist()
        assert (ranked.rank, list(ranked.top_log_probs)) == (order.index(id) + 1, order[:2])
        assert ranked.log_prob == pytest.approx(row[id].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"top_k": 2}, [0, 0.667, 0, 0.333]),
        ({"top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
        ({"min_p": 0.4}, [0, 0.667, 0, 0.333]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0]),
        ({"logit_bias": {1: -200}}, [0.2, 0, 0.3, 0.5]),
        # The completion so far is 1, 1, 3. A penalty of ln 2 halves a token's weight.
        ({"presence_penalty": 0.693}, [0.16, 0.4, 0.24, 0.2]),
        ({"frequency_penalty": 0.693}, [0.2, 0.25, 0.3, 0.25]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(settings, expected):
    states = [
        SamplingState(Request([0], 9, seed=seed, **settings), [0, 1, 1, 3]) for seed in range(4000)
    ]
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().repeat(4000, 1)
    tokens = torch.tensor([sample.ids[0] for sample in sample_tokens(logits, states)])
    rates = (tokens.bincount(minlength=4) / 4000).tolist()
    assert rates == pytest.approx(expected, abs=0.025)
    assert [rate > 0 for rate in rates] == [share > 0 for share in expected]


def test_top_k_and_top_p_keep_what_transformers_keeps_in_a_large_vocabulary():
    torch.manual_seed(0)
    cases = [(k, p) for k in (0, 3, 700) for p in (0.05, 0.6, 0.97, 1.0)] * 8
    logits = torch.randn(len(cases), 6000) * 2
    states = [
        SamplingState(Request([0], 1, 1.0, p, k, seed), [0]) for seed, (k, p) in enumerate(cases)
    ]
    together = sample_tokens(logits.clone(), states)
    for seed, ((k, p), row) in enumerate(zip(cases, logits[:, None], strict=True)):
        row = transformers.TopKLogitsWarper(k or 6000)(None, row)
        row = transformers.TopPLogitsWarper(p)(None, row)
        assert (
            together[seed].ids
            == sample_tokens(row, [SamplingState(Request([0], 1, seed=seed), [0])])[0].ids
        )


def deltas_of(text_ids, tokenizer, prompt=(0,), **settings):
    answer = Detokenizer(
        Request(list(prompt), len(text_ids), **settings), tokenizer, frozenset(range(5))
    )
    for id in text_ids:
        yield (delta := answer.update(Sample([id], [0.0])))
        if delta.finish:
            return


def test_deltas_never_split_a_character_or_leak_a_stop_string():
    tokenizer, rng = tiny.make_tokenizer().backend_tokenizer, random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices("ab\né你🙂", k=rng.randint(1, 12)))
        stops = tuple("".join(rng.choices("ab你", k=rng.randint(1, 3))) for _ in range(2))
        deltas = list(deltas_of(tokenizer.encode(text).ids, tokenizer, stop=stops))
        # The stop string that is complete first decides.
        found = [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]
        assert "".join(each.text for each in deltas) == (text[: min(found)[1]] if found else text)
        assert deltas[-1].finish == ("stop" if found else "length")


def test_only_a_continuation_keeps_its_leading_space():
    words = [*tiny.SPECIALS, "\N{LOWER ONE EIGHTH BLOCK}red", "\N{LOWER ONE EIGHTH BLOCK}lamp"]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.decoder = decoders.Metaspace()
    for continues, expected in [(False, ["lamp", "", " red"]), (True, [" lamp", "", " red"])]:
        deltas = deltas_of([6, tiny.START, 5], tokenizer, [5], continues_text=continues)
        assert [delta.text for delta in deltas] == expected


def test_a_continuation_is_not_spoilt_by_the_bytes_that_end_its_prompt():
    words = [*tiny.SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    tokenizer.decoder = decoders.ByteFallback()
    for prompt, answer in [("🙂\n", "\n"), ("你好", "你好")]:
        before, after = ([5 + byte for byte in text.encode()] for text in (prompt, answer))
        deltas = deltas_of(after, tokenizer, before, continues_text=True)
        assert "".join(delta.text for delta in deltas) == answer
