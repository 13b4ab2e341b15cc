"""Kinds of attention and of output layer beyond Llama's, against each model's own forward pass."""

import pytest
import torch
import transformers

from raytune_llm.config.model import ForwardSettings
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request
from raytune_llm.models import attention, decoder, decoder_check
from raytune_llm.models.batch import Span, make_batch
from raytune_llm.models.model import LanguageModel
from tests.support import tiny
from tests.support.families import FAMILIES

CPU = torch.device("cpu")
SHAPES = ((7, [9]), (22, [4, 19, 1]), (1, [6]), (3, [8, 2]))
_MLP = {"intermediate_size": 48}
_LATENT = _MLP | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}

# With few heads, or a pad token's zero embedding, an indexer scores many keys as exactly 0. How it
# breaks such ties depends on its input's size, so the model would disagree with itself.
ATTENTION = {
    "llama4_text": _MLP
    | {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 2}
    | {"intermediate_size_mlp": 48, "attention_chunk_size": 6, "floor_scale": 5, "attn_scale": 1.0},
    "deepseek_v32": _LATENT
    | {"index_topk": 6, "index_n_heads": 32, "index_head_dim": 16, "first_k_dense_replace": 2},
    "qwen4_text": FAMILIES["qwen4"].config["text_config"]
    | {"vocab_size": tiny.VOCABULARY, "indexer_budget": 8, "indexer_n_heads": 32}
    | {"pad_token_id": None},
}
# Their layers pass no keyword arguments on, or they take no position ids.
OLDER = {
    "stablelm": _MLP | {"num_key_value_heads": 2},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48},
}
HEADS = {
    "bert": _MLP | {"is_decoder": True},  # a dense layer and a norm before the output layer
    "minicpm3": _LATENT | {"dim_model_base": 8},  # a scale before it
    "dory": _MLP | {"num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 3},
}


def make(architecture, **changes):
    if architecture == "dory":
        changes |= {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    model = tiny.make_model(architecture, **(ATTENTION | OLDER | HEADS)[architecture] | changes)
    if architecture == "dory":  # a learnt scale for each token, inside the output layer
        model.lm_head.logit_scale.data.uniform_(0.1, 2)
    return model


def gradients(network, log_probs):
    network.zero_grad()
    log_probs.sum().backward()
    return {name: w.grad for name, w in network.named_parameters() if w.grad is not None}


@pytest.mark.parametrize("architecture", ATTENTION | OLDER | HEADS)
def test_packed_log_probs_and_gradients_are_the_models_own(architecture):
    network, groups = make(architecture), tiny.random_groups(0, SHAPES)
    expected = tiny.own_scored_log_probs(network, groups)
    expected_gradients = gradients(network, expected)

    model = LanguageModel(network)
    model.enable_gradient_checkpointing()
    found = model.train()(make_batch(groups, CPU)).log_probs
    assert model.decoder.is_packed
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(network, found), expected_gradients, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "without"),
    [
        ("llama4_text", {"attention_chunk_size": 512}),
        ("llama4_text", {"floor_scale": 512}),
        ("deepseek_v32", {"index_topk": 512}),
        ("qwen4_text", {"indexer_budget": 512}),
    ],
)
def test_these_inputs_would_expose_a_forgotten_feature(architecture, without):
    groups = tiny.random_groups(0, SHAPES)
    with torch.no_grad():
        usual, other = (
            tiny.own_scored_log_probs(make(architecture, **keys), groups) for keys in ({}, without)
        )
    assert (usual - other).abs().max() > 0.01


@pytest.mark.parametrize("architecture", ATTENTION)
def test_batched_sampling_gives_the_models_own_log_probs(architecture):
    prompts = [group.prompt for group in tiny.random_groups(1, SHAPES)]
    prompts.append([*prompts[1][:18], 9])  # it shares cached tokens
    sampler = tiny.sampler_of(make(architecture), prefill_chunk_size=9)
    requests = [Request(p, max_new_tokens=13, seed=n) for p in prompts for n in range(2)]
    own = make(architecture)
    for request, sample in zip(requests, sampler.sample(requests), strict=True):
        expected = tiny.own_log_probs(own, request.prompt, sample.ids).tolist()
        assert sample.log_probs == pytest.approx(expected, abs=1e-3)


def test_a_weak_leak_between_rows_is_caught_in_bfloat16():
    network = tiny.make_model().bfloat16()
    network.model.layers[0].mlp.register_forward_hook(
        lambda layer, inputs, output: output + 1e-3 * output.cumsum(1)
    )
    assert not LanguageModel(network).decoder.is_packed


def _one_row(ids, positions, spans):
    return ids, positions, [Span(0, len(ids))]


def _completions_in_one_span(ids, positions, spans):
    """The first row stays apart, so the probe's NaNs show neither this nor the faults below."""
    return ids, positions, [spans[0], Span(spans[1].start, len(ids) - spans[1].start)]


def _prompt_unseen(ids, positions, spans):
    return ids, positions, [span._replace(prompt=None) for span in spans]


def _positions_run_on(ids, positions, spans):
    return ids, torch.arange(len(ids)), spans


def _positions_restart(ids, positions, spans):
    return ids, torch.cat([torch.arange(span.length) for span in spans]), spans


@pytest.mark.parametrize("rounding", ["own", "extreme"])
@pytest.mark.parametrize(
    "fault",
    [
        _one_row,
        _prompt_unseen,
        _positions_restart,
        _completions_in_one_span,
        _positions_run_on,
    ],
)
def test_a_wrong_layout_is_refused_in_bfloat16(monkeypatch, fault, rounding):
    """The probe allows more error to a model that is sensitive to rounding, up to a limit."""
    if rounding == "extreme":
        monkeypatch.setattr(decoder_check, "_round_differently", lambda _, __, output: -output)
    assert decoder.Decoder(tiny.make_model().bfloat16()).is_packed
    run = decoder.Decoder.run_spans
    monkeypatch.setattr(
        decoder.Decoder, "run_spans", lambda self, *a, **k: run(self, *fault(*a[:3]), *a[3:], **k)
    )
    assert not decoder.Decoder(tiny.make_model().bfloat16()).is_packed


def test_a_model_that_is_not_causal_is_refused():
    with pytest.raises(UserError, match="not causal"):
        LanguageModel(make("bert", is_decoder=False))


def test_a_models_banned_tokens_get_no_probability():
    network = tiny.make_model()
    forward = network.forward

    def ban_images(**inputs):
        logits = forward(**inputs).logits[..., :-1].clone()
        logits[..., 100:200] = torch.finfo(logits.dtype).min
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)

    network.forward = ban_images
    ids = torch.tensor([[5, 6, 7]])
    expected = network(input_ids=ids).logits[0].softmax(-1)
    hidden = network.model(ids).last_hidden_state[0]
    torch.testing.assert_close(LanguageModel(network).head.logits(hidden).softmax(-1), expected)


@pytest.mark.parametrize("architecture", ["gpt_oss", "gemma2"])
def test_long_rows_keep_no_scores_where_no_kernel_applies(architecture, monkeypatch):
    monkeypatch.setattr(attention, "KEYS_WITH_KEPT_SCORES", 8)
    monkeypatch.setattr(attention, "_MOST_SCORES", 1024)
    network, groups = tiny.make_model(architecture), tiny.random_groups(0, SHAPES)
    expected = tiny.own_scored_log_probs(network, groups)
    expected_gradients = gradients(network, expected)
    model = LanguageModel(network)
    model.enable_gradient_checkpointing()
    found = model.train()(make_batch(groups, CPU)).log_probs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradients(network, found), expected_gradients, atol=2e-3, rtol=1e-3)

    states, kept = torch.randn(1, 2, 64, 4, requires_grad=True), set()
    params = attention.AttentionParams(1.0, None, 0.0, 30.0, None)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.shape[-1:]), lambda _: None):
        attention.attend(states, states, states, params)
    assert kept <= {(4,), (0,)}


def test_shift_attn_has_no_effect_on_sparse_attention(caplog):
    network, groups = make("deepseek_v32"), tiny.random_groups(0, SHAPES)
    expected = tiny.own_scored_log_probs(network, groups)
    model = LanguageModel(network, ForwardSettings(shift_attn=True)).train()
    found = model(make_batch(groups, CPU)).log_probs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert "`shift_attn` has no effect" in caplog.text
