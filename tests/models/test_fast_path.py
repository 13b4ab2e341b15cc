"""Packed batches, shared prompts and the chunked head against each model's own forward pass."""

import copy
import random

import peft
import pytest
import torch

from raytune_llm.data.groups import Completion, Group
from raytune_llm.errors import UserError
from raytune_llm.models import attention, decoder, head
from raytune_llm.models.batch import make_batch
from raytune_llm.models.micro_batcher import assign_micro_batches
from raytune_llm.models.model import LanguageModel
from tests.support import tiny

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(head, "logit_rows", lambda *_: 7)


def with_lora(network):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(network, config).eval()


def assert_same_as_own_forward(network, *, packed, temperature=1.0, recompute=False):
    oracle, groups = copy.deepcopy(network), tiny.random_groups(0)
    model = LanguageModel(network, temperature=temperature)
    assert model.decoder.is_packed is packed
    if recompute:
        model.enable_gradient_checkpointing()

    found = model.train()(make_batch(groups, CPU)).log_probs
    expected = tiny.own_scored_log_probs(oracle, groups, temperature)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)

    coefficients = torch.randn(len(found), generator=torch.Generator().manual_seed(0))
    (found @ coefficients).backward()
    (expected @ coefficients).backward()
    gradients = [
        {name: weight.grad for name, weight in each.named_parameters() if weight.requires_grad}
        for each in (network, oracle)
    ]
    assert max(gradient.abs().max() for gradient in gradients[1].values()) > 0.1
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("tune", [lambda network: network, with_lora], ids=["full", "lora"])
@pytest.mark.parametrize("architecture", tiny.PACKED_ARCHITECTURES)
def test_log_probs_and_gradients_equal_the_models_own(architecture, tune):
    assert_same_as_own_forward(tune(tiny.make_model(architecture)), packed=True)


@pytest.mark.parametrize("architecture", tiny.PACKED_ARCHITECTURES)
def test_blocks_of_queries_keep_the_equality(architecture, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK", 2)
    assert_same_as_own_forward(tiny.make_model(architecture), packed=True)


@pytest.mark.parametrize("architecture", tiny.PADDED_ARCHITECTURES)
def test_alibi_models_fall_back_to_padded_rows(architecture, caplog):
    assert_same_as_own_forward(tiny.make_model(architecture), packed=False)
    assert f"{architecture} runs on padded rows" in caplog.text


def test_a_model_that_mixes_tokens_unannounced_is_caught_by_the_probe(monkeypatch):
    monkeypatch.setattr(decoder, "known_obstacle", lambda *_: None)
    monkeypatch.setattr(decoder, "wrap_mixers", lambda decoder: [])
    assert_same_as_own_forward(tiny.make_model("lfm2"), packed=False)


def test_temperature_and_checkpointing_keep_the_equality_and_dropout_stays_off():
    network = tiny.make_model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    assert_same_as_own_forward(network, packed=True, temperature=0.7, recompute=True)


@pytest.mark.parametrize(
    ("architecture", "without"),
    [
        ("mistral", {"sliding_window": None}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("granite", {"logits_scaling": 1.0}),
    ],
)
def test_these_inputs_would_expose_a_forgotten_feature(architecture, without):
    found = [
        tiny.own_scored_log_probs(tiny.make_model(architecture, **changes), tiny.random_groups(0))
        for changes in ({}, without)
    ]
    assert (found[0] - found[1]).abs().max() > 0.01


def test_an_unknown_output_layer_is_refused():
    network = tiny.make_model()
    network.lm_head.register_forward_hook(lambda module, inputs, logits: logits.sin())
    with pytest.raises(UserError, match="output layer"):
        LanguageModel(network)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "bloom"])
def test_rows_in_one_batch_do_not_see_each_other(architecture):
    model, groups = LanguageModel(tiny.make_model(architecture)), tiny.random_groups(1)
    together = model(make_batch(groups, CPU)).log_probs
    rows = [Group(group.prompt, [c]) for group in groups for c in group.completions]
    alone = torch.cat([model(make_batch([row], CPU)).log_probs for row in rows])
    torch.testing.assert_close(together, alone, atol=2e-5, rtol=1e-5)


def test_a_prompt_is_laid_out_once_and_no_label_crosses_a_row():
    pair = Group([1, 2], [Completion([3, 4], [1, 1]), Completion([5, 6], [1, 0])])
    batch = make_batch([pair, Group([7], [Completion([8, 9], [0, 1])])], CPU)
    assert batch.ids.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9]
    assert batch.positions.tolist() == [0, 1, 2, 3, 2, 3, 0, 1, 2]
    assert batch.ids[batch.sources].tolist() == [2, 3, 2, 8]
    assert batch.targets.tolist() == [3, 4, 5, 9]
    assert batch.ids[batch.ends].tolist() == [4, 6, 9]


def test_only_scored_positions_reach_the_vocabulary_a_chunk_at_a_time(monkeypatch):
    model, batch = LanguageModel(tiny.make_model()), make_batch(tiny.random_groups(0), CPU)
    rows, logits = [], model.head.logits
    monkeypatch.setattr(model.head, "logits", lambda h: rows.append(len(h)) or logits(h))
    model(batch)
    assert max(rows) == 7
    assert sum(rows) == len(batch.targets) < len(batch.ids)


@pytest.mark.parametrize("seed", range(30))
def test_every_group_is_assigned_once_and_every_worker_has_as_many_micro_batches(seed):
    rng = random.Random(seed)
    sizes, workers = [rng.randint(2, 130) for _ in range(rng.randint(1, 20))], rng.randint(1, 5)
    assigned = assign_micro_batches(sizes, 100, workers)
    batches = [indices for share in assigned for indices in share]
    assert sorted(index for indices in batches for index in indices) == list(range(len(sizes)))
    assert len({len(share) for share in assigned}) == 1
    assert all(sum(sizes[i] for i in indices) <= 100 or len(indices) == 1 for indices in batches)
    loads = [sum(sizes[i] for indices in share for i in indices) for share in assigned]
    assert max(loads) - min(loads) <= max(sizes)
