"""RoPE scaling, shifted attention, noise, the balancing loss, and other libraries' kernels."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import raytune_llm
from raytune_llm import UserError
from raytune_llm.config.model import ForwardSettings
from raytune_llm.data.groups import Completion, Group
from raytune_llm.models.batch import make_batch
from raytune_llm.models.find import find_model, with_rope_scaling
from raytune_llm.models.kernels import choose_kernels
from raytune_llm.models.model import LanguageModel
from tests.support import tiny
from tests.support.models import CPU, Watched, assert_same_logits, ours, reloaded
from tests.support.runs import curve, own_loss

ROPES = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": 40},
    "llama3": {
        "original_max_position_embeddings": 40,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    },
}


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    return tiny.save_model(
        tmp_path_factory.mktemp("short"), tiny.make_model(max_position_embeddings=40)
    )


@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
@pytest.mark.parametrize("kind", ROPES)
def test_the_trained_rope_factor_is_served_and_exported(
    train, short_model, tmp_path, kind, finetuning_type
):
    keys = {"model_name_or_path": short_model, "rope_scaling": kind, "cutoff_len": 110}
    keys |= {"finetuning_type": finetuning_type, "max_samples": 1}
    folder = train("sft", adjust=(watched := Watched()), **keys)
    rope = {"rope_type": kind, "factor": 3.0, "rope_theta": 10000.0} | ROPES[kind]
    oracle = tiny.make_model(
        rope_parameters=rope, max_position_embeddings=40 if kind == "dynamic" else 120
    )
    assert curve(folder)[0] == pytest.approx(own_loss(oracle, tiny.sft_rows(1)).item(), abs=1e-4)
    assert abs(curve(folder)[0] - own_loss(tiny.make_model(), tiny.sft_rows(1))) > 1e-3

    assert with_rope_scaling(find_model(tiny.named(folder, rope_scaling="linear"))).positions == 120
    raytune_llm.export(model_name_or_path=folder, export_dir=tmp_path / "merged")
    for served in (ours(folder), reloaded(tmp_path / "merged")):
        assert served.config.rope_parameters == rope
        assert_same_logits(served, watched.network)


def test_rope_scaling_that_cannot_apply_says_so(short_model, tmp_path, caplog):
    def scaled(folder, length):
        return with_rope_scaling(find_model(tiny.named(folder, rope_scaling="linear")), length)

    assert scaled(short_model, None).positions == 80
    assert scaled(short_model, 40).positions == 40 and "takes 40 tokens as it is" in caplog.text
    gpt2 = tiny.save_model(tmp_path, tiny.make_model("gpt2"))
    assert scaled(gpt2, 9999).positions == 512 and "no rotary positions" in caplog.text


def shifted_log_probs(model, prompt, ids, row):
    """The model's own attention, under a mask for each head that is made from the definition."""
    place, size = torch.arange(len(prompt + ids)), 2 * math.ceil(row / 8)
    blocks = [place // size] * 2 + [(place + size // 2) // size] * 2
    sees = torch.stack([(block[:, None] == block) & (place[:, None] >= place) for block in blocks])
    mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None]
    logits = model(torch.tensor([prompt + ids]), attention_mask=mask).logits[
        0, len(prompt) - 1 : -1
    ]
    return logits.log_softmax(-1)[range(len(ids)), ids]


def test_shifted_attention_equals_its_mask_and_applies_only_in_training():
    model = LanguageModel(tiny.make_model(), ForwardSettings(shift_attn=True))
    groups, oracle = tiny.random_groups(0), tiny.make_model()
    expected = [
        shifted_log_probs(oracle, group.prompt, c.ids, group.length)[torch.tensor(c.weights) > 0]
        for group in groups
        for c in group.completions
    ]
    batch = make_batch(groups, CPU.device)
    shifted, whole = model.train()(batch).log_probs, model.eval()(batch).log_probs
    torch.testing.assert_close(shifted, torch.cat(expected), atol=2e-5, rtol=0)
    torch.testing.assert_close(whole, tiny.own_scored_log_probs(oracle, groups), atol=2e-5, rtol=0)
    assert (shifted - whole).abs().max() > 0.1


@pytest.mark.parametrize("architecture", tiny.PACKED_ARCHITECTURES)
def test_a_prefix_that_all_groups_share_is_computed_once(architecture):
    groups = [replace(g, prompt=[*range(20, 29), *g.prompt]) for g in tiny.random_groups(0)]
    network, oracle, lengths = tiny.make_model(architecture), tiny.make_model(architecture), []
    model, batch = LanguageModel(network), make_batch(groups, CPU.device)
    network.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].numel())
    )
    found, expected = model(batch).log_probs, tiny.own_scored_log_probs(oracle, groups)
    assert lengths == [len(batch.ids) - 9 * (len(groups) - 1)]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    (found.sum() + expected.sum()).backward()
    gradients = [each.get_input_embeddings().weight.grad for each in (network, oracle)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_under_shifted_attention_no_token_sees_a_later_one():
    model = LanguageModel(tiny.make_model(), ForwardSettings(shift_attn=True)).train()
    rows = [Group([9], [Completion.trained([*range(10, 38), *[last] * 3])]) for last in (50, 60)]
    first, second = (model(make_batch([row], CPU.device)).log_probs for row in rows)
    assert first[:28].equal(second[:28])


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_neftune_scales_with_each_rows_own_length(architecture):
    network, seen = tiny.make_model(architecture), []
    model = LanguageModel(network, ForwardSettings(neftune_noise_alpha=5))
    following = (
        network.base_model.layers[0]
        if architecture == "llama"
        else network.base_model.word_embeddings_layernorm
    )
    following.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].detach()))
    batch = make_batch(
        [Group([n], [Completion.trained([8] * (n - 1))]) for n in (16, 100)], CPU.device
    )
    model.eval()(batch), model.eval()(batch), model.train()(batch)
    assert seen[0].equal(seen[1])
    noise = (seen[2] - seen[0]).abs()
    rows = noise[0].split([16, 100]) if model.decoder.is_packed else noise
    assert [row.max().item() for row in rows] == pytest.approx(
        [5 / (n * 32) ** 0.5 for n in (16, 100)], rel=0.02
    )


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_balancing_loss_and_its_gradient_are_the_models_own(
    train, tmp_path, architecture, recompute
):
    oracle = tiny.make_model(architecture, router_aux_loss_coef=0.5)
    keys = {"model_name_or_path": tiny.save_model(tmp_path / "moe", oracle), "max_samples": 1}
    keys |= {"finetuning_type": "full", "gradient_checkpointing": recompute}
    record = tiny.read_log(train("sft", router_aux_loss_coef=0.5, **keys))[0]

    (row,) = tiny.sft_rows(1)
    text = f"<|start|>user\n{row['instruction']}<|end|>\n<|start|>assistant\n{row['output']}<|end|>"
    ids = torch.tensor([tiny.make_tokenizer().encode(text)])
    balance = 0.5 * oracle(ids, output_router_logits=True).aux_loss
    (own_loss(oracle, [row]) + balance).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in oracle.parameters()])
    assert (record["penalty"], record["grad_norm"]) == pytest.approx(
        (balance.item(), norm.item()), abs=1e-4
    )


@pytest.mark.parametrize(
    ("architecture", "name"), [("llama", "model.norm"), ("gpt2", "transformer.ln_f")]
)
def test_upcast_norms_round_only_their_result(architecture, name):
    model = tiny.make_model(architecture)
    norm, states = model.get_submodule(name), torch.randn(50, 32).bfloat16()
    norm.weight.data = torch.randn(32)
    expected = model.bfloat16().float().get_submodule(name)(states.float()).bfloat16()
    choose_kernels(model.bfloat16(), tiny.named("", upcast_layernorm=True), CPU)
    (found := norm(states)).sum().backward()
    assert found.equal(expected) and norm.weight.grad.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"flash_attn": True}, "`flash_attn` has no effect, because it needs a GPU"),
        ({"flash_attn": "disabled"}, "padded rows, which is slower: `flash_attn` is disabled"),
        (
            {"enable_liger_kernel": True},
            "`enable_liger_kernel` has no effect, because it needs a GPU",
        ),
        ({"use_unsloth": True}, "`use_unsloth` has no effect, because it needs a GPU"),
        ({"router_aux_loss_coef": 1}, "llama reports no routing"),
        ({"use_rslora": False, "freeze_trainable_layers": 1}, "because `finetuning_type` is lora"),
    ],
)
def test_an_option_that_cannot_apply_says_so_and_the_run_goes_on(train, caplog, keys, message):
    assert curve(train("sft", **keys)) == pytest.approx(curve(train("sft", "plain")), abs=1e-5)
    assert message in caplog.text


def test_ppo_refuses_shifted_attention(train):
    with pytest.raises(UserError, match="ppo cannot use `shift_attn`"):
        train("ppo", shift_attn=True)


def test_unsloth_is_given_the_model_and_the_lora_and_runs_padded_rows(train, monkeypatch, caplog):
    """A stand-in with the names of Unsloth's arguments. Unsloth itself needs a GPU."""

    def from_pretrained(model_name, dtype, load_in_4bit=True, use_exact_model_name=False, **_):
        assert use_exact_model_name and not load_in_4bit
        return transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype), None

    def get_peft_model(model, use_gradient_checkpointing, random_state, **lora):
        torch.manual_seed(random_state)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))

    loader = SimpleNamespace(from_pretrained=from_pretrained, get_peft_model=get_peft_model)
    monkeypatch.setitem(sys.modules, "unsloth", SimpleNamespace(FastLanguageModel=loader))
    monkeypatch.setattr("raytune_llm.models.unsloth.can_use", lambda *_: True)
    monkeypatch.setenv("UNSLOTH_DISABLE_STATISTICS", "1")
    keys = {"lora_rank": 4, "use_rslora": True}
    theirs = train("sft", use_unsloth=True, **keys)
    assert "Unsloth has its own attention" in caplog.text
    assert curve(theirs) == pytest.approx(curve(train("sft", "plain", **keys)), abs=1e-4)


def test_no_kernel_is_taken_from_the_hub(model_folder):
    """On a GPU, transformers would by default download some and put them in the layers."""
    assert transformers.AutoModelForCausalLM.from_pretrained(model_folder).use_kernels
    assert not ours(model_folder).use_kernels
