"""The core on a CUDA device. These need only torch, transformers, PEFT and pyarrow."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from raytune_llm.config.optimizer import OptimizerSettings
from raytune_llm.config.stages import STAGES
from raytune_llm.engines.optimizers import OptimizerFactory, set_learning_rate
from raytune_llm.generation.decode_attention import DecodeAttention
from raytune_llm.generation.protocol import Request
from raytune_llm.models import attention, packed_layout
from raytune_llm.models.attention import AttentionParams, Window
from raytune_llm.models.attention_kernels import attend_at_once
from raytune_llm.models.batch import make_batch
from raytune_llm.models.hardware import Hardware, cast
from raytune_llm.models.model import LanguageModel
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.decoding import by_formula, random_contexts, states_for
from tests.support.updates import first_update
from tests.support.ways import WAYS

pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LONG = ((70, [190]), (300, [40, 210, 1]), (1, [6]), (130, [8, 129]))


def relative_gap(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


def log_probs_and_gradient(network, compute):
    log_probs = compute()
    coefficients = torch.randn(len(log_probs), generator=torch.Generator().manual_seed(0))
    (log_probs @ coefficients.to(DEVICE)).backward()
    return log_probs.detach(), torch.cat([weight.grad.flatten() for weight in network.parameters()])


@pytest.mark.rehearsed
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("architecture", tiny.PACKED_ARCHITECTURES | tiny.PADDED_ARCHITECTURES)
def test_the_fast_path_is_as_close_to_fp32_as_the_models_own_forward(architecture, dtype):
    hardware, groups = Hardware.detect(dtype), tiny.random_groups(0, LONG)
    exact = tiny.make_model(architecture).to(DEVICE)
    own, ours = (cast(copy.deepcopy(exact), hardware) for _ in range(2))
    model = LanguageModel(ours)
    assert model.decoder.is_packed == (architecture in tiny.PACKED_ARCHITECTURES)

    expected = log_probs_and_gradient(exact, lambda: tiny.own_scored_log_probs(exact, groups))
    rounded = log_probs_and_gradient(own, lambda: tiny.own_scored_log_probs(own, groups))
    found = log_probs_and_gradient(
        ours, lambda: model(make_batch(groups, hardware.device)).log_probs
    )
    for mine, theirs, truth in zip(found, rounded, expected, strict=True):
        assert relative_gap(mine, truth) < 2 * relative_gap(theirs, truth) + 1e-4


@pytest.mark.parametrize("window", [None, 1, 50])
def test_the_kernel_equals_attention_by_span(window):
    batch = make_batch(tiny.random_groups(0, LONG), torch.device("cuda"))
    layout = packed_layout.PackedLayout(batch.spans, batch.ids.device)
    scores = AttentionParams(0.2, window and Window(window), 0.0, None, None)
    torch.manual_seed(0)
    states = [
        torch.randn(1, heads, len(batch.ids), 64, device="cuda").half() for heads in (8, 2, 2)
    ]
    assert attention.suits_varlen_kernel(states[0], states[2], scores, max(layout.key_lengths))

    results = []
    for attend, dtype in [
        (attend_at_once, torch.half),
        (packed_layout._attend_by_span, torch.float),
    ]:
        inputs = [state.to(dtype, copy=True).requires_grad_() for state in states]
        output = attend(*inputs, layout, scores)
        output.backward(states[0].transpose(1, 2).to(dtype))
        results.append(torch.cat([output.flatten(), *(each.grad.flatten() for each in inputs)]))
    assert relative_gap(*(result.detach() for result in results)) < 2e-3


@pytest.mark.rehearsed
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt_oss", "bloom"])
@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
def test_the_samplers_log_probs_are_the_models_own(architecture, dtype, gap):
    prompts = [[9, 8, 7, 6, 5] * 60, [30], [9, 8, 7]]
    requests = [Request(prompt, 9, temperature=0.7, top_p=0.9, seed=0) for prompt in prompts]
    sampler = tiny.sampler_of(
        tiny.make_model(architecture).to(DEVICE, dtype), prefill_chunk_size=64
    )
    model = tiny.make_model(architecture).to(DEVICE, dtype)
    for prompt, sample in zip(prompts, sampler.sample(requests), strict=True):
        expected = tiny.own_log_probs(model, prompt, sample.ids, 0.7).cpu()
        assert (torch.tensor(sample.log_probs) - expected).abs().median() < gap


@pytest.mark.rehearsed
@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_learns_in_bfloat16_whatever_the_micro_batch_size(
    stage, finetuning_type, stage_keys, tmp_path
):
    keys = stage_keys[stage] | {"torch_dtype": "auto", "finetuning_type": finetuning_type}
    keys |= {"global_batch_size": 11, "max_steps": 6, "learning_rate": 3e-3, "ppo_epochs": 1}
    if stage == "grpo":
        keys["global_batch_size"] *= keys["num_generations"]
    if stage == "gkd":  # on the rows' own completions, so that the steps' losses can be compared
        keys |= {"lmbda": 0.0, "max_steps": 12, "learning_rate": 1e-2}
    for tokens in (4096, 100):
        train_locally(
            tiny.config_of(
                keys | {"max_tokens_per_pass": tokens, "output_dir": str(tmp_path / str(tokens))}
            )
        )
    whole, cut = tiny.read_log(tmp_path / "4096"), tiny.read_log(tmp_path / "100")
    assert cut[0]["loss"] == pytest.approx(whole[0]["loss"], abs=1e-2)
    assert cut[0]["grad_norm"] == pytest.approx(whole[0]["grad_norm"], rel=2e-2)
    if stage == "ppo":
        assert whole[0]["val/ratio"] == pytest.approx(1, abs=1e-3)
        assert whole[0]["kl"] == pytest.approx(0, abs=2e-2)
    if stage in ("ppo", "grpo"):  # their losses do not fall, since advantages are centred
        assert max(record["sampler_gap"] for record in whole) < 0.05
        assert min(record["grad_norm"] for record in whole) > 0
    else:
        assert whole[-1]["loss"] < whole[0]["loss"] - 0.05


@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
@pytest.mark.parametrize("stage", STAGES)
def test_no_micro_batch_waits_for_the_gpu(
    stage, finetuning_type, checkpointing, stage_keys, tmp_path
):
    keys = {"torch_dtype": "auto", "finetuning_type": finetuning_type}
    keys |= {"gradient_checkpointing": checkpointing}
    learner, groups, loss = first_update(stage_keys[stage] | keys, tmp_path)
    with mock.patch.object(torch.Tensor, "pin_memory", lambda unpinned: unpinned):
        learner.forward_backward(groups, loss)
    expected = learner.optim_step(0.0)

    torch.cuda._sleep(10**8)  # the copies queue up behind this, while the host goes on
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.forward_backward(groups, loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found = learner.optim_step(0.0)
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-2)


def test_adamw_is_fused_and_takes_the_steps_of_the_plain_one():
    model = LanguageModel(tiny.make_model().cuda())
    weights = model.trainable()
    twins = {weight: weight.detach().clone() for weight in weights.values()}
    (fused,) = OptimizerFactory(OptimizerSettings(weight_decay=0.1))(model, weights)
    assert all(group["fused"] for group in fused.param_groups)
    unfused = {"fused": False, "foreach": False}
    plain = torch.optim.AdamW(
        [g | unfused | {"params": [twins[w] for w in g["params"]]} for g in fused.param_groups]
    )
    set_learning_rate([fused, plain], 1e-2)
    for _ in range(3):
        for weight, twin in twins.items():
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        fused.step()
        plain.step()
    torch.testing.assert_close(list(twins), list(twins.values()))


def run_sft(stage_keys, folder, **keys):
    keys = (
        stage_keys["sft"] | {"torch_dtype": "auto", "global_batch_size": 11, "max_steps": 5} | keys
    )
    train_locally(tiny.config_of(keys | {"output_dir": str(folder)}))
    return tiny.read_log(folder)


FORWARD = {
    "shifted": {"shift_attn": True, "neftune_noise_alpha": 1.0, "upcast_layernorm": True},
    "tokens": {"add_tokens": "lamp", "flash_attn": "disabled"},
}


@pytest.mark.rehearsed
@pytest.mark.parametrize("way", WAYS | FORWARD)
def test_each_tuner_optimiser_and_quantisation_learns(stage_keys, tmp_path, way):
    keys = FORWARD.get(way) or WAYS[way][0]
    if keys.keys() & {"quantization_bit", "optim"}:
        pytest.importorskip("bitsandbytes")
    if "use_galore" in keys:
        pytest.importorskip("galore_torch")
    if way == "nora":
        pytest.importorskip("peft", minversion="0.22")
    log = run_sft(stage_keys, tmp_path, **keys)
    assert log[-1]["loss"] < log[0]["loss"] - 0.03


@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
def test_ligers_kernels_take_the_same_steps(stage_keys, tmp_path, monkeypatch, finetuning_type):
    pytest.importorskip("liger_kernel")
    llama = transformers.models.llama.modeling_llama
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # Liger replaces these
        monkeypatch.setattr(llama, name, getattr(llama, name))
    keys = {"finetuning_type": finetuning_type, "torch_dtype": "float32", "learning_rate": 1e-3}
    plain = run_sft(stage_keys, tmp_path / "plain", **keys)
    fused = run_sft(stage_keys, tmp_path / "fused", enable_liger_kernel=True, **keys)
    assert "liger" in llama.apply_rotary_pos_emb.__name__
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in fused] == pytest.approx([r[key] for r in plain], rel=1e-3)


@pytest.mark.rehearsed
@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_decoding_in_place_equals_the_formula(dtype, softcap, caplog):
    params = AttentionParams(0.3, None, 0.0, softcap, None)
    for contexts in map(random_contexts, range(10)):
        states = states_for(contexts, device=DEVICE, dtype=dtype)
        found = DecodeAttention(contexts, states[0].device)(*states, params)
        assert relative_gap(found, by_formula(contexts, *states, params)) < 0.01
    assert "without the variable-length kernel" not in caplog.text
