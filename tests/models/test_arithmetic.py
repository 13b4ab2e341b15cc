"""A row's result is that of plain transformers on it alone, and micro-batches keep their budget."""

from dataclasses import replace

import pytest
import torch
import transformers

import raytune_llm
from raytune_llm.data.groups import Completion, Group
from raytune_llm.generation.engine import BatchingEngine
from raytune_llm.generation.protocol import Request
from raytune_llm.models.batch import make_batch
from raytune_llm.models.find import find_model
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.inference import infer
from raytune_llm.models.kernels import require_padded
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.model import LanguageModel, RewardModel
from tests.support import tiny
from tests.support.models import CPU, Watched, logits, reloaded
from tests.support.runs import curve, own_loss, weights_of

LONG = {"rope_type": "longrope", "original_max_position_embeddings": 16, "factor": 4.0}
LONG |= {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "rope_theta": 100.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
ROPES = {
    "longrope": ("llama", {"rope_parameters": LONG, "max_position_embeddings": 64}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 16}),
    "by layer": (
        "gemma3_text",
        {
            "rope_parameters": {
                "full_attention": DYNAMIC,
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            },
            "layer_types": ["sliding_attention", "full_attention"],
            "max_position_embeddings": 16,
            "num_key_value_heads": 2,
            "intermediate_size": 48,
            "query_pre_attn_scalar": 4,
            "head_dim": 8,
        },
    ),
}
# Rows on both sides of 16 tokens and at it, also within one group. All start alike.
GROUPS = [
    replace(group, prompt=[20, 21, 22, *group.prompt])
    for group in tiny.random_groups(0, [(2, [5]), (9, [30]), (6, [3, 7, 8, 20]), (20, [4, 9])])
]


def rotating(kind, **more):
    architecture, changes = ROPES[kind]
    return tiny.make_model(architecture, **changes | more)


@pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])
@pytest.mark.parametrize("kind", ROPES)
def test_a_rows_log_probs_and_gradient_do_not_depend_on_its_neighbours(kind, padded):
    network = rotating(kind)
    if padded:
        require_padded(network, "of this test")
    model = LanguageModel(network).train()
    model.enable_gradient_checkpointing()
    model.train()(make_batch(tiny.random_groups(1, [(30, [30])]), CPU.device))  # an earlier one
    found = model(make_batch(GROUPS, CPU.device)).log_probs
    found.sum().backward()

    expected, gradient = [], 0
    for group in GROUPS:
        for completion in group.completions:
            oracle = rotating(kind)
            expected += [tiny.own_scored_log_probs(oracle, [Group(group.prompt, [completion])])]
            expected[-1].sum().backward()
            gradient += oracle.get_input_embeddings().weight.grad
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)
    own = network.get_input_embeddings().weight.grad
    torch.testing.assert_close(own, gradient, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_rows_reward_does_not_depend_on_its_neighbours(kind):
    def scorer():
        loader = transformers.AutoModelForSequenceClassification
        return rotating(kind, loader=loader, num_labels=1, pad_token_id=None)

    found = [each.score for group in infer(RewardModel(scorer()), GROUPS, CPU) for each in group]
    rows = [group.prompt + each.ids for group in GROUPS for each in group.completions]
    expected = [scorer()(torch.tensor([row])).logits.item() for row in rows]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("cache", [None, 64], ids=["roomy", "preempted"])
@pytest.mark.parametrize("kind", ROPES)
def test_a_completion_does_not_depend_on_other_requests(kind, cache):
    prompts = [list(range(30, 30 + length)) for length in (30, 18, 12, 3)]
    requests = [Request(prompt, 13, temperature=0) for prompt in prompts]
    samples = tiny.sampler_of(rotating(kind), 64, kv_cache_tokens=cache).sample(requests)
    for request, sample in zip(requests, samples, strict=True):
        (alone,) = tiny.sampler_of(rotating(kind), 64).sample([request])
        assert sample.log_probs == pytest.approx(alone.log_probs, abs=1e-4)
        if kind != "longrope":  # only Phi-3's `generate` makes its keys again at the switch
            assert sample.ids == tiny.greedy(rotating(kind), request.prompt, 13)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_run_under_dynamic_rope_is_the_same_in_any_micro_batches(train, tmp_path, caplog, stage):
    base = tiny.save_model(tmp_path / "base", tiny.make_model(max_position_embeddings=40))
    keys = {"model_name_or_path": base, "rope_scaling": "dynamic", "cutoff_len": 120}
    one, many = (train(stage, str(n), max_tokens_per_pass=n, **keys) for n in (1, 4096))
    assert curve(one, "grad_norm") == pytest.approx(curve(many, "grad_norm"), rel=1e-4)
    assert "Dynamic RoPE" not in caplog.text


def shapes_seen(network):
    seen = []
    network.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].shape)
    )
    return seen


class Measured(Watched):
    def engine(self, model, optimizer, hardware):
        self.shapes = shapes_seen(model.network)
        return super().engine(model, optimizer, hardware)


@pytest.mark.parametrize("stage", ["sft", "dpo", "grpo"])
def test_padded_micro_batches_keep_the_token_budget(train, tmp_path, stage):
    texts = ["a" * 70, *["b"] * 9]
    rows = [{"prompt": text, "completion": "c"} for text in texts]
    if stage == "dpo":
        rows = [{"prompt": text, "chosen": "c", "rejected": "d"} for text in texts]
    keys = {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 1}
    keys |= {"global_batch_size": 30 if stage == "grpo" else 10, "max_tokens_per_pass": 220}
    padded = train(stage, adjust=(measured := Measured()), flash_attn="disabled", **keys)
    assert max(shape.numel() for shape in measured.shapes) <= 220
    assert max(shape[0] for shape in measured.shapes) > 3
    packed = train(stage, "packed", **keys)
    assert curve(padded, "grad_norm") == pytest.approx(curve(packed, "grad_norm"), rel=1e-3)


def test_a_padded_reference_keeps_the_token_budget():
    network = tiny.make_model("bloom")
    model, seen = LanguageModel(network), shapes_seen(network)
    groups = [Group([7] * 300, [Completion.trained([n]) for n in range(8)])]
    groups += [Group([n], [Completion.trained([9])]) for n in range(40)]
    found = [each.log_probs[0] for group in infer(model, groups, CPU) for each in group]
    assert max(shape.numel() for shape in seen) <= CPU.micro_batch_tokens
    assert found == pytest.approx(tiny.own_scored_log_probs(network, groups).tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("deepseek"), tiny.make_deepseek())


def routers(weights):
    found = {n: w for n, w in weights.items() if ".mlp.gate." in n and "lora_" not in n}
    assert len(found) == 4
    return [found[name] for name in sorted(found)]


@pytest.mark.parametrize("tuning", ["lora", "freeze", "full"])
def test_float32_routers_stay_so_in_training_serving_and_export(train, deepseek, tmp_path, tuning):
    keys = {"model_name_or_path": deepseek, "torch_dtype": "bfloat16", "finetuning_type": tuning}
    keys |= {"global_batch_size": 11, "max_steps": 1, "learning_rate": 1e-7}
    folder = train("sft", adjust=(watched := Watched()), **keys)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(deepseek, dtype=torch.bfloat16)
    assert curve(folder) == [pytest.approx(own_loss(oracle, tiny.sft_rows(11)).item(), abs=5e-3)]

    served = load_frozen(find_model(tiny.named(folder)), Hardware.detect("bfloat16", gpu=False))
    merged = tmp_path / "merged"
    raytune_llm.export(model_name_or_path=folder, export_dir=merged, torch_dtype="bfloat16")
    for weights in (watched.network.state_dict(), served.state_dict(), weights_of(merged)):
        torch.testing.assert_close(
            routers(weights), routers(oracle.state_dict()), atol=2e-6, rtol=0
        )
    assert weights_of(merged)["lm_head.weight"].dtype == torch.bfloat16
    assert (logits(reloaded(merged)) - logits(served)).abs().max() < 0.1


def test_the_sampler_is_sent_float32_routers(train, deepseek, monkeypatch):
    load, held = BatchingEngine.load, []

    def load_and_look(engine, buckets):
        load(engine, buckets)
        held.append(routers(engine.runner.model.state_dict()))

    monkeypatch.setattr(BatchingEngine, "load", load_and_look)
    keys = {"model_name_or_path": deepseek, "torch_dtype": "bfloat16", "finetuning_type": "full"}
    train("ppo", learning_rate=1e-7, max_steps=2, **keys)
    expected = routers(tiny.make_deepseek().state_dict())
    torch.testing.assert_close(held[-1], expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_weight_has_the_dtype_that_transformers_gives_it(tmp_path, dtype):
    """It keeps the norms of gpt-oss in float32 only beside float16."""
    folder = tiny.save_model(tmp_path, tiny.make_model("gpt_oss"))
    served = load_frozen(find_model(tiny.named(folder)), Hardware.detect(dtype, gpu=False))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    torch.testing.assert_close(served.state_dict(), oracle.state_dict(), atol=0, rtol=0)
