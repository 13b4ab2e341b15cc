"""Choosing gradient checkpointing for a GPU that is only described."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from raytune_llm import worker
from raytune_llm.config.load import load_train_config
from raytune_llm.data.groups import Completion, Group
from raytune_llm.engines.base import PlainEngine
from raytune_llm.memory.checkpointing import choose_checkpointing
from raytune_llm.memory.estimate import Device
from raytune_llm.memory.need import GIB
from raytune_llm.memory.shape import ModelShape
from raytune_llm.models.budgets import NeedsCheckpointing
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import tuned_meta_model
from raytune_llm.preview import check_data
from raytune_llm.training.auto_checkpointing import settle_checkpointing
from raytune_llm.training.distributed import Communicator
from raytune_llm.training.job import prepare_job
from tests.support import tiny
from tests.support.sizes import QWEN_7B, config_only
from tests.support.updates import first_update

LAYER_BYTES = 223_000  # for a token, so 4,096 tokens leave about 25 GiB in this model's layers
GPU = Hardware(torch.device("cuda", 0), torch.bfloat16)
LOCAL = {"deployments.policy.local": True}


@pytest.fixture(scope="module")
def choose(stage_keys, tmp_path_factory):
    """Gives the tokens of a micro-batch without checkpointing, or None if it is on."""
    folder = config_only(tmp_path_factory.mktemp("7b"), "qwen2", **QWEN_7B)
    own = {"model_name_or_path": str(folder), "cutoff_len": 4096, "torch_dtype": "auto"}
    own |= {"per_device_train_batch_size": 8, "max_tokens_per_pass": None}
    job = prepare_job(load_train_config(stage_keys["sft"], own))
    network = tuned_meta_model(job.model, job.config.tuning, None)

    def tokens(gib, stage="sft", longest=1000, share=1, **keys):
        config = load_train_config(stage_keys[stage], own | keys)
        device = Device(True, "bfloat16", 1, gib and gib * GIB, share)
        with (
            mock.patch("raytune_llm.memory.estimate.layer_bytes", return_value=LAYER_BYTES),
            mock.patch("raytune_llm.memory.worker.layer_bytes", return_value=LAYER_BYTES),
        ):
            choice = choose_checkpointing(config, job.models, network, device, longest)
        assert choice.is_on == (choice.tokens is None)
        return choice.tokens

    return tokens


def test_the_micro_batch_shrinks_to_4096_tokens_before_checkpointing_is_on(choose):
    assert [choose(gib) for gib in (192, 140, 80, 48, None)] == [16384, 8192, 4096, None, None]


def test_it_never_shrinks_below_the_longest_group_or_from_the_users_size(choose):
    assert choose(80, longest=5000, cutoff_len=8192) == 5000
    assert choose(80, longest=8192, cutoff_len=8192) is None
    assert choose(80, longest=8192, sequence_parallel_size=2) == 4096
    assert choose(80, max_tokens_per_pass=8192) is None
    assert choose(48, max_tokens_per_pass=1024) == 1024


def test_rows_that_are_not_yet_seen_count_at_their_limit(choose):
    streamed = {"streaming": True, "max_steps": 5}
    assert choose(80, cutoff_len=8192) == choose(80, **streamed) == 4096
    assert choose(80, cutoff_len=8192, **streamed) is choose(80, "dpo", **streamed) is None
    sampled = {"max_completion_length": 900, "beta": 0}
    assert choose(80, "grpo", **sampled) == 4096
    assert choose(80, "ppo", max_completion_length=900, **streamed) == 4996


def test_a_long_prompt_counts_with_the_completions_that_are_not_split_from_it(choose):
    (part,) = Group([1] * 4096, [Completion.trained([2] * 300)] * 3).split_completions(4096)
    keys = {"max_completion_length": 300, "beta": 0, "cutoff_len": 8192}
    assert choose(80, "grpo", longest=part.length, **keys) == part.size


def test_a_sampler_on_the_same_gpu_counts(choose):
    assert choose(80, "grpo", beta=0) == 4096
    assert choose(80, "grpo", beta=0, share=0.5) is None
    assert choose(80, "grpo", beta=0, sleep_level=0, **LOCAL) is None
    assert choose(80, "grpo", beta=0, **LOCAL) == 4096  # it gives its KV cache back


def test_what_the_estimate_leaves_out_keeps_it_on(choose):
    assert choose(192, flash_attn="disabled") is choose(192, use_unsloth=True) is None


@pytest.mark.parametrize(("architecture", "has"), [("qwen3_5_text", False), ("bloom", True)])
def test_only_eager_attention_is_left_out(architecture, has):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=1)
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert ModelShape.of(model).has_own_attention == has


@pytest.fixture
def on_gpu(monkeypatch):
    """Workers choose as on a GPU of 80 GiB, and compute on the CPU."""
    properties = SimpleNamespace(total_memory=80 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(
        worker,
        "settle_checkpointing",
        lambda job, plan, own, *rest: settle_checkpointing(
            job, plan, replace(GPU, dtype=own.dtype), *rest
        ),
    )


@pytest.mark.parametrize(("stage", "is_tight"), [("sft", False), ("dpo", True), ("grpo", False)])
def test_train_takes_the_decision_that_check_shows(
    on_gpu, stage_keys, tmp_path, caplog, stage, is_tight
):
    keys = stage_keys[stage] | {"device_memory": 80, "resources_per_worker": {"GPU": 1}}
    keys |= {"max_tokens_per_pass": 200, "max_completion_length": 4}
    if is_tight:  # just what it needs with checkpointing
        config = tiny.config_of(
            keys | {"gradient_checkpointing": True, "output_dir": str(tmp_path)}
        )
        keys["device_memory"] = check_data(config, None, False)["memory"]["gpus"][0]["worker"]
        caplog.clear()
    with caplog.at_level("INFO", "raytune_llm"):
        found = check_data(tiny.config_of(keys | {"output_dir": str(tmp_path)}), None, False)
        learner, *_ = first_update(keys, tmp_path)
    shown, taken = (line for line in caplog.text.splitlines() if "checkpointing is" in line)
    assert taken.endswith(shown)
    is_on = any(getattr(each, "gradient_checkpointing", False) for each in learner.model.modules())
    assert is_on == found["memory"]["gradient_checkpointing"] == is_tight


def test_the_smallest_gpu_decides_for_all(on_gpu, stage_keys):
    job, plan = prepare_job(tiny.config_of(stage_keys["sft"])), SimpleNamespace(longest_group=99)
    comm = mock.Mock(size=2, is_rank0=True, all_gather=lambda own: [own, 2**20])
    comm.broadcast = lambda choice: choice
    assert settle_checkpointing(job, plan, GPU, comm, 1).forward.gradient_checkpointing
    assert not settle_checkpointing(
        job, plan, GPU, Communicator(), 1
    ).forward.gradient_checkpointing


@pytest.mark.parametrize("place", ["backward", "step"])
def test_lack_of_memory_asks_for_checkpointing_only_if_we_left_it_off(on_gpu, train, place):
    failure = {"side_effect": torch.OutOfMemoryError("CUDA out of memory.")}
    with mock.patch.object(PlainEngine, place, **failure):
        with pytest.raises(NeedsCheckpointing):
            train("sft")
        with pytest.raises(Exception, match="ut of memory"):
            train("sft", gradient_checkpointing=False)
