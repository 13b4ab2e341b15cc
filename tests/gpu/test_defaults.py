"""What a GPU does when no key asks for it: fused attention and experts, graphs, no recomputing."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from raytune_llm.generation.protocol import Request
from raytune_llm.models import attention_kernels, expert_kernel, packed_layout
from raytune_llm.models.attention import AttentionParams, Window
from raytune_llm.models.batch import Span
from raytune_llm.models.budgets import NeedsCheckpointing
from raytune_llm.models.packed_layout import PackedLayout
from raytune_llm.training.learner import Learner
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.attention import TREE, results_and_expected
from tests.support.updates import first_update

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("window", [None, Window(50), Window(256, is_chunked=True)])
@pytest.mark.parametrize("scores", ["plain", "capped", "sinks"])
def test_attention_stays_on_a_fused_kernel(scores, window, monkeypatch):
    params = AttentionParams(0.2, window, 0.0, 2.0 if scores == "capped" else None, None)
    if scores == "sinks":
        params = replace(params, sinks=torch.arange(4.0, device=CUDA, requires_grad=True))
    for spans in (TREE[:3], [Span(0, 1500)]):
        layout = PackedLayout(spans, CUDA)
        for found, expected in zip(
            *results_and_expected(layout, params, 64, torch.half), strict=True
        ):
            assert (found - expected).float().norm() < 5e-3 * expected.float().norm()
    assert all(attention_kernels._verdicts.values())

    monkeypatch.setattr(packed_layout, "_attend_by_span", None)
    states = [torch.randn(1, heads, 1500, 64, device=CUDA).half() for heads in (4, 2, 2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        PackedLayout(spans, CUDA).attend(
            *(s.requires_grad_() for s in states), params
        ).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("finetuning_type", ["lora", "full"])
def test_experts_run_on_grouped_products(finetuning_type, stage_keys, tmp_path):
    assert expert_kernel._grouped_product_agrees(CUDA, torch.bfloat16, 128, 192)
    folder = tiny.save_model(tmp_path / "model", tiny.make_model("qwen3_moe"))
    keys = {"model_name_or_path": folder, "torch_dtype": "auto", "finetuning_type": finetuning_type}
    learner, groups, loss = first_update(stage_keys["sft"] | keys, tmp_path / "run")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        learner.forward_backward(groups, loss)
        learner.optim_step(0.0)
    assert {"aten::_grouped_mm", "aten::_fused_adamw_"} <= {each.name for each in profile.events()}


def test_decoding_uses_graphs():
    sampler = tiny.sampler_of(tiny.make_model().to(CUDA, torch.bfloat16))
    sampler.sample([Request([9, 8, 7], 5, seed=0)])
    assert sampler.engine.runner.graphs.captured


@pytest.mark.parametrize(("keys", "is_on"), [({}, False), ({"device_memory": 0.001}, True)])
def test_checkpointing_is_on_only_if_it_is_needed(keys, is_on, stage_keys, tmp_path):
    learner, *_ = first_update(stage_keys["sft"] | keys, tmp_path)
    assert any(getattr(m, "gradient_checkpointing", 0) for m in learner.model.modules()) == is_on


def test_lack_of_memory_asks_for_checkpointing(stage_keys, tmp_path):
    too_much = mock.patch.object(Learner, "optim_step", lambda *_: torch.empty(2**42, device=CUDA))
    with too_much, pytest.raises(NeedsCheckpointing):
        train_locally(tiny.config_of(stage_keys["sft"] | {"output_dir": str(tmp_path)}))
