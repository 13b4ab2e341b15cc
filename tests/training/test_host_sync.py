"""No micro-batch of a step makes the host wait for the device.

The `meta` device stands in for a GPU. It has no values, so whatever reads one raises. The two modes
here refuse the copies from the host that would block.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from raytune_llm.config.preference import DPO_LOSSES
from raytune_llm.config.stages import STAGES
from raytune_llm.losses.grpo import GRPO_LOSSES
from raytune_llm.models import attention, flex, packed_layout
from raytune_llm.models.batch import make_batch
from raytune_llm.models.hardware import Hardware, cast, to_device
from raytune_llm.models.model import Outputs
from raytune_llm.models.student import Student
from tests.support import tiny
from tests.support.attention import TREE
from tests.support.hybrids import make_hybrid
from tests.support.updates import first_update

aten = torch.ops.aten
META = Hardware(torch.device("meta"), torch.bfloat16)


class NoTensorsFromLists(TorchFunctionMode):
    """For `meta`, torch leaves out the copies that these would make."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        found, name = function(*args, **kwargs or {}), function.__name__
        if name in ("tensor", "as_tensor", "new_tensor"):
            assert not found.is_meta, f"{name} waits"
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                is_on_host = isinstance(index, list) or getattr(index, "is_cpu", False)
                assert not is_on_host, "an index from the host waits"
        return found


class NoBlockingCopies(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found = function(*args, **(kwargs := kwargs or {}))
        assert function is not aten.segment_reduce.default, "its checks wait"
        if function is aten._to_copy.default and args[0].is_cpu and found.is_meta:
            assert kwargs.get("non_blocking"), "a plain copy waits"
        if function is aten.copy_.default and args[1].is_cpu and found.is_meta:
            assert args[2:] == (True,), "a plain copy waits"
        return found


@pytest.fixture(scope="module")
def keys_of(stage_keys, tmp_path_factory):
    """One layer is enough, and operations on `meta` are slow."""
    folder = tiny.save_model(tmp_path_factory.mktemp("thin"), tiny.make_model(num_hidden_layers=1))
    small = {"model_name_or_path": folder, "global_batch_size": 3, "lora_target": "q_proj"}
    return lambda stage, **keys: stage_keys[stage] | small | keys


def update_on_meta(learner, groups, loss):
    model = cast(learner.model, META)
    if isinstance(model, Student):
        cast(model.head._spec.teacher_head, META)
    learner.engine = mock.Mock(forward=model, backward=torch.Tensor.backward)
    learner.hardware = META
    with (
        # Its own would choose kernels for the device, and knows none for `meta`.
        mock.patch.object(transformers.PreTrainedModel, "train", torch.nn.Module.train),
        NoTensorsFromLists(),
        NoBlockingCopies(),
    ):
        learner.forward_backward(groups, loss)
    assert any(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: x.long().repeat_interleave(x.long()),
        lambda x: x.new_tensor(1.0),
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.ones(3).to(x.device),
        lambda x: torch.tensor([1], device=x.device),
    ],
)
def test_a_wait_would_be_noticed(waits):
    with NoTensorsFromLists(), NoBlockingCopies():
        values = to_device([1.0, 2.0, 3.0], META.device)
        with pytest.raises((AssertionError, RuntimeError)):
            waits(values)


@pytest.mark.parametrize(
    ("stage", "tuning", "checkpointing"),
    [  # the stages take turns at the two ways of tuning
        pytest.param(stage, *way, marks=[pytest.mark.exhaustive] * ((number + turn) % 2))
        for number, stage in enumerate(STAGES)
        for turn, way in enumerate([("lora", True), ("full", False)])
    ],
)
def test_no_micro_batch_of_a_stage_waits(
    keys_of, tmp_path, monkeypatch, stage, tuning, checkpointing
):
    keys = keys_of(stage, finetuning_type=tuning, gradient_checkpointing=checkpointing)
    update = first_update(keys, tmp_path)
    monkeypatch.setattr(packed_layout, "suits_varlen_kernel", lambda *_: True)
    update_on_meta(*update)


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        ("dpo", {"pref_loss": ",".join(DPO_LOSSES), "gradient_checkpointing": False}),
        ("sft", {"finetuning_type": "full", "gradient_checkpointing": True}),
        ("sft", {"neftune_noise_alpha": 1.0, "shift_attn": True}),
        ("sft", {"flash_attn": "disabled"}),
        ("gkd", {"gkd_logits_topk": 4, "sft_alpha": 0.5}),
    ],
)
def test_no_micro_batch_waits_with_other_options_and_attention_by_span(
    keys_of, tmp_path, stage, keys
):
    update_on_meta(*first_update(keys_of(stage, **keys), tmp_path))


@pytest.mark.parametrize(
    "architecture",
    [
        "olmo_hybrid",
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("bamba", "mamba")),
    ],
)
def test_no_micro_batch_of_a_hybrid_waits(keys_of, tmp_path, architecture):
    folder = tiny.save_model(tmp_path / "hybrid", make_hybrid(architecture))
    keys = keys_of("dpo", model_name_or_path=folder, lora_target="all", global_batch_size=1)
    update_on_meta(*first_update(keys, tmp_path / "run"))


def test_no_mask_of_flex_attention_waits(monkeypatch):
    def kernel(query, *_, **__):
        return query, mock.Mock(lse=query[..., 0])

    monkeypatch.setattr(flex, "_compiled", compiled := mock.Mock(return_value=kernel))
    states, sinks = torch.empty(1, 2, 670, 16, device="meta"), torch.empty(2, device="meta")
    params = attention.AttentionParams(1.0, attention.Window(50), 0.0, 30.0, sinks)
    with NoTensorsFromLists(), NoBlockingCopies():
        layout = packed_layout.PackedLayout(TREE, META.device)
        flex.attend_flexibly(
            states, states, states, layout.mask(params.window, META.device), params
        )
    assert compiled.called


def test_no_loss_of_grpo_waits(keys_of, tmp_path):
    keys = keys_of("grpo", importance_sampling_level="sequence", off_policy_sequence_mask_delta=0.1)
    _, groups, grpo_loss = first_update(keys, tmp_path)
    with NoTensorsFromLists(), NoBlockingCopies():
        batch = make_batch(groups, META.device)
        for loss in GRPO_LOSSES:
            settings = replace(grpo_loss.settings, loss_type=loss)
            objective = replace(grpo_loss, settings=settings, staleness_cap=2.0)
            outputs = Outputs(torch.ones_like(batch.weights, requires_grad=True))
            objective(outputs, batch).loss.value.backward()


def test_a_step_reads_the_norm_and_then_all_its_metrics_at_once(keys_of, tmp_path):
    learner, groups, loss = first_update(keys_of("dpo"), tmp_path)
    reads = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__float__", "__int__", "__bool__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    with Reads():
        learner.forward_backward(groups, loss)
        metrics = learner.optim_step(0.0)
    assert len(metrics) > 5 and reads == ["__float__", "tolist"]


@pytest.mark.slow
def test_deepspeed_times_no_micro_batch_unless_a_file_asks_for_it():
    from deepspeed.utils.config import get_timers_config

    from raytune_llm.engines.zero import _complete

    given = {"zero_optimization": {"stage": 1}}
    assert not get_timers_config(_complete(given, META)).enabled
    given["timers"] = {"throughput": {"synchronized": False}}
    assert get_timers_config(_complete(given, META)).enabled
