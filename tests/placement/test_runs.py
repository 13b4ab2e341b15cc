"""Runs of real models' shapes, on the meta device, placed on clusters that are only described."""

import re
import shlex
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import yaml

from raytune_llm.config.inputs import read_arguments, read_file
from raytune_llm.config.load import load_train_config
from raytune_llm.errors import UserError
from raytune_llm.memory.estimate import ModelSize
from raytune_llm.memory.need import GIB, PROCESS
from raytune_llm.memory.sizes import RunSizes, local_shares, worker_bytes
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import tuned_meta_model
from raytune_llm.placement.capacity import Capacity, of_gpus, read_capacity
from raytune_llm.placement.cards import Card
from raytune_llm.placement.describe import contents
from raytune_llm.placement.runs import DoesNotFit, held_to, place_run
from raytune_llm.training.job import prepare_job
from raytune_llm.training.local_shares import find_local_shares
from tests.placement.packing import can_get_stuck
from tests.support.on_ray import ROOT

# From the models' cards: billions of weights, and the bytes of one token's keys and values.
WEIGHTS = {"0.5B": 0.494, "7B": 7.62, "70B": 70.6}
KV_BYTES = {"0.5B": 2 * 24 * 2 * 64 * 2, "7B": 2 * 28 * 4 * 128 * 2, "70B": 2 * 80 * 8 * 128 * 2}
CLUSTERS = {"1xL4": (1, 22.4), "4xL4": (4, 22.4), "8xH100": (8, 79.6), "2x8xH100": (16, 79.6)}
ROWS = str(ROOT / "raytune_llm/examples/reviews.jsonl")


@pytest.fixture(scope="module")
def plan(folders):
    """Places a run. It builds each meta model once, since that takes far longer than planning."""
    networks, patch, size_of = {}, pytest.MonkeyPatch(), ModelSize.of
    sizes = {}

    def cached(source):
        key = source.name, source.quantization
        return sizes.get(key) or sizes.setdefault(key, size_of(source))

    patch.setattr(ModelSize, "of", cached)

    @cache
    def job_of(size, stage, **keys):
        own = {"model_name_or_path": folders[size], "dataset": ROWS, "stage": stage}
        if stage == "ppo":
            own["reward_model"] = folders["0.5B reward" if size == "0.5B" else "7B reward"]
        if stage == "grpo":
            own["reward_funcs"] = "accuracy"
        return prepare_job(load_train_config(own, keys))

    def placed(size, stage, cluster, longest=1536, **keys):
        job = job_of(size, stage, **keys)
        if (key := (size, job.config.tuning.finetuning_type)) not in networks:
            networks[key] = tuned_meta_model(job.model, job.config.tuning, None)
        capacity = read_capacity(cluster) if isinstance(cluster, str) else cluster
        return place_run(job.config, job.models, networks[key], capacity, longest)

    yield placed
    patch.undo()


def least_gib(role, size, keys, workers):
    """What a process must hold whatever its activations are, worked out apart from the estimate."""
    if role == "reward":
        narrow = keys.get("reward_model_quantization_bit")
        return (0.494 if size == "0.5B" else 7.07) * (0.5 if narrow else 2) * 1e9 / GIB
    billions, zero = WEIGHTS[size], keys.get("deepspeed", "zero1")
    weights = billions * (0.5 if keys.get("quantization_bit") else 2)
    if role != "worker":
        return (weights * 1e9 + 2560 * KV_BYTES[size] * (role == "policy")) / GIB
    # ZeRO divides 16 bytes of fp32 state, then the 2 of gradients, and then the weights.
    state = 16 / workers + 2 / (1 if zero == "zero1" else workers)
    state *= billions * (keys["finetuning_type"] == "full") * ("offload" not in zero)
    return ({"zero3": weights / workers, "zero3_offload": 0}.get(zero, weights) + state) * 1e9 / GIB


def require_sound(placed, size, keys, cluster):
    (gpus, gib), placement = CLUSTERS[cluster], placed.placement
    shares = {"worker": placement.per_worker["GPU"]}
    shares |= {name: role.num_gpus for name, role in placement.roles.items()}
    held = contents(placement.layout, placed.worker)
    assert len(held) == gpus and all(held), "a GPU is idle"
    for training, sampling in zip(
        held, contents(placement.layout, placed.worker, is_sampling=True), strict=True
    ):
        assert sum(min(shares[role], 1) for role, _ in training) <= 1 + 1e-9
        assert sum(planned for _, planned in training) <= gib * GIB
        for (role, planned), (_, beside_sampler) in zip(training, sampling, strict=True):
            assert beside_sampler / GIB <= min(shares[role], 1) * gib + 1e-6
            least = least_gib(role, size, keys, placement.workers) / max(shares[role], 1)
            assert max(planned, beside_sampler) / GIB > least + 1
    replicas = sorted((shares[role] for role in placement.roles), reverse=True)
    assert not can_get_stuck([shares["worker"]] * placement.workers + replicas, gpus)


# For each cluster in turn, what the run needs: "-" is nothing, and "no" is more than that cluster.
NEEDS = {
    ("0.5B", "lora", "sft"): "- - - -",
    ("0.5B", "lora", "grpo"): "- - - -",
    ("0.5B", "lora", "ppo"): "- - - -",
    ("0.5B", "full", "sft"): "- - - -",
    ("0.5B", "full", "grpo"): "local - - -",
    ("0.5B", "full", "ppo"): "local - - -",
    ("7B", "lora", "sft"): "- - - -",
    ("7B", "lora", "grpo"): "offload_model - - -",
    ("7B", "lora", "ppo"): "reward_model_quantization_bit - - -",
    ("7B", "full", "sft"): "zero2_offload zero2_offload - -",
    ("7B", "full", "grpo"): "zero3_offload zero2_offload - -",
    ("7B", "full", "ppo"): "reward_model_quantization_bit zero2_offload - -",
    ("70B", "lora", "sft"): "zero3_offload zero3_offload zero3 zero3",
    ("70B", "lora", "grpo"): "no no zero3 zero3",
    ("70B", "lora", "ppo"): "no no zero3 zero3",
    ("70B", "full", "sft"): "zero3_offload zero3_offload zero3_offload zero3_offload",
    ("70B", "full", "grpo"): "no no zero3_offload zero3_offload",
    ("70B", "full", "ppo"): "no no zero3_offload zero3_offload",
}
SOME_CELL = "lora", "grpo", "4xL4"
CELLS = [
    # To find that nothing fits takes seconds, so only one such cell runs by default.
    pytest.param(
        *run,
        cluster,
        needed,
        marks=[pytest.mark.exhaustive] * (needed == "no" and (*run[1:], cluster) != SOME_CELL),
    )
    for run, row in NEEDS.items()
    for cluster, needed in zip(CLUSTERS, row.split(), strict=True)
]


@pytest.mark.parametrize(("size", "tuning", "stage", "cluster", "needed"), CELLS)
def test_no_gpu_is_over_its_memory_and_none_is_idle(plan, size, tuning, stage, cluster, needed):
    keys = {"finetuning_type": tuning}
    if needed != "-":
        with pytest.raises(DoesNotFit) as refusal:
            plan(size, stage, cluster, **keys)
        if needed == "no":
            assert refusal.value.suggestion is None and "It would fit on" in str(refusal.value)
            return
        advice = re.search("It would fit with: (.*)", str(refusal.value))
        assert advice and needed in re.split("[ .-]+", advice[1]), str(refusal.value)
        keys |= refusal.value.suggestion
    require_sound(plan(size, stage, cluster, **keys), size, keys, cluster)


@pytest.mark.parametrize("size", WEIGHTS)
def test_a_replicas_weights_and_cache_are_those_of_the_models_card(plan, size):
    needs = plan(size, "ppo", "2x8xH100", deepspeed="zero3").placement.layout.needs
    assert needs["reference"].weights == pytest.approx(2e9 * WEIGHTS[size], rel=0.01)
    assert needs["policy"].cache == 8192 * KV_BYTES[size]
    assert needs["policy"].full_cache == 15 * 8 * 1536 * KV_BYTES[size]


def test_the_gpus_that_a_refusal_names_are_the_fewest_that_hold_the_run(plan):
    with pytest.raises(DoesNotFit, match="Or on 4 such GPUs as it is"):
        plan("7B", "ppo", "1xL4")
    with pytest.raises(DoesNotFit):
        plan("7B", "ppo", "3xL4")
    assert plan("7B", "ppo", "4xL4").placement.workers == 1


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"num_workers": 3}, "GPU 3-7  idle: `num_workers` is at most 3"),
        ({"sequence_parallel_size": 7}, "GPU 7    idle: workers come in groups of 7"),
    ],
)
def test_an_idle_gpu_has_a_reason(plan, keys, reason):
    assert f"  {reason}" in plan("7B", "sft", "8xH100", **keys).describe()


def test_the_micro_batch_shrinks_to_fit_but_not_below_the_longest_row(plan):
    assert plan("7B", "sft", "1xL4").config.batch.max_tokens_per_pass == 4096
    assert plan("7B", "sft", "1xL4", longest=100).config.batch.max_tokens_per_pass is None
    with pytest.raises(DoesNotFit):
        plan("7B", "sft", "1xL4", longest=16_384, cutoff_len=16_384)


@pytest.mark.parametrize("is_local", [False, True])
def test_two_copies_of_a_7b_share_24_gb_only_if_each_leaves_for_the_other(plan, is_local):
    keys = {"deployments.policy.local": is_local, "beta": 0}
    assert plan("7B", "grpo", "1xL4", sleep_level=1, offload_model=True, **keys)
    both = {"sleep_level": 1, "offload_model": True}
    for more in ({"sleep_level": 1}, {"offload_model": True}, both | {"async_generate": True}):
        with pytest.raises(DoesNotFit):
            plan("7B", "grpo", "1xL4", **keys | more)


def test_a_separate_critic_counts_with_its_training_state(plan):
    keys = {"finetuning_type": "full", "num_workers": 1, "gradient_checkpointing": True}
    head, own = (plan("0.5B", "ppo", "8xH100", critic=c, **keys) for c in ("head", "reward_model"))
    assert (own.worker - head.worker) / 1e9 > 20 * WEIGHTS["0.5B"]


@pytest.mark.parametrize(
    ("keys", "changed"),
    [
        ({"deployments.reward.num_gpus": 0.5}, {"deployments.reward.num_gpus": 0.78}),
        ({"deployments.policy.num_replicas": 2}, {"deployments.reference.local": True}),
        ({"kv_cache_tokens": 200_000}, {"kv_cache_tokens": 8192}),
        ({"resources_per_worker.GPU": 0.5}, {"resources_per_worker.GPU": 1}),
    ],
)
def test_what_the_user_set_holds_or_is_refused(plan, keys, changed):
    with pytest.raises(DoesNotFit) as refusal:
        plan("7B", "ppo", "4xL4", **keys)
    assert refusal.value.suggestion == changed
    assert plan("7B", "ppo", "4xL4", **keys | changed).placement.workers == 1


def test_offloading_that_the_user_chose_must_fit_in_the_nodes_ram(plan):
    """The 7B's masters, moments and gradients alone have 16 bytes a weight, or 114 GiB."""
    keys = {"finetuning_type": "full", "deepspeed": "zero2_offload"}
    small, large = (of_gpus(1, 4, Card.named("H100"), gib * GIB) for gib in (100, 200))
    assert plan("7B", "sft", large, **keys).placement.workers == 4
    with pytest.raises(DoesNotFit, match=r"about 1[1-4]\d GiB of RAM.* have 100\.") as refusal:
        plan("7B", "sft", small, **keys)
    assert refusal.value.suggestion == {"deepspeed": "zero2"}


@pytest.mark.usefixtures("has_vllm")
def test_a_run_on_vllm_is_told_which_gpus_divide_the_heads(plan):
    keys = {"infer_backend": "vllm", "deployments.policy.num_gpus": 3}
    with pytest.raises(DoesNotFit, match="policy can have 1, 2 or 4 GPUs") as refusal:
        plan("7B", "grpo", "8xH100", **keys)
    assert list(refusal.value.suggestion) == ["deployments.policy.num_gpus"]


def test_workers_on_every_gpu_are_told_to_leave_one_to_the_deployments(plan):
    with pytest.raises(DoesNotFit, match=r"8 x worker .*\nIt would fit with: --num_workers 7\n"):
        plan("7B", "grpo", "8xH100", num_workers=8)


def test_a_reference_that_the_workers_cannot_hold_is_suggested_as_a_deployment(plan, folders):
    with pytest.raises(DoesNotFit) as refusal:
        plan("7B", "dpo", "4xL4", ref_model=folders["7B"])
    placed = plan("7B", "dpo", "4xL4", ref_model=folders["7B"], **refusal.value.suggestion)
    assert (placed.placement.workers, list(placed.placement.roles)) == (3, ["reference"])


def test_a_gpu_without_bfloat16_is_planned_in_float32(plan):
    needs = plan("0.5B", "grpo", "2xT4").placement.layout.needs
    assert needs["reference"].weights == pytest.approx(4e9 * WEIGHTS["0.5B"], rel=0.01)


def test_a_cluster_that_hides_its_node_types_is_told_how_many_workers_to_ask_for(folders):
    keys = {"model_name_or_path": folders["7B"], "dataset": ROWS, "finetuning_type": "full"}
    keys |= {"deepspeed": "zero3", "resources_per_worker.GPU": 1, "device_memory": 40}

    def placed(**more):
        return prepare_job(load_train_config(keys, more)).placed_on(Capacity([], None), 1536)

    with pytest.raises(DoesNotFit, match="on 6 such GPUs, with: --num_workers 6"):
        placed()
    assert placed(num_workers=6).placement.workers_for_memory == 6


def test_a_trial_is_held_to_the_gpus_of_its_sweep(plan):
    base = plan("0.5B", "ppo", "1xL4", num_workers=1)
    held = held_to(base.placement, base.config)
    assert held.cluster.resources_per_worker == base.placement.per_worker
    assert held.deployed == base.placement.roles


def shipped(folders, file, **flags):
    names = {"Qwen/Qwen2.5-7B-Instruct": "7B", "Skywork/Skywork-Reward-V2-Qwen3-8B": "8B reward"}
    keys = read_file(ROOT / file)
    keys |= {
        key: folders[names[keys[key]]]
        for key in keys.keys() & {"model_name_or_path", "reward_model"}
    }
    return keys | {"dataset": ROOT / keys["dataset"]} | flags


@pytest.mark.parametrize(
    ("file", "cluster", "flags", "workers"),
    [
        ("sft_7b", "cluster.yaml", {}, 4),
        ("ppo_7b", "cluster.yaml", {}, 2),
        ("ppo_7b", "cluster.yaml", {"num_workers": "2-6"}, 2),
        ("ppo_7b", "3xL4", {}, 1),
        ("ppo_7b", "1xH100", {}, 1),
    ],
)
def test_the_7b_examples_fit_their_clusters(check, folders, file, cluster, flags, workers):
    cluster = ROOT / cluster if cluster.endswith(".yaml") else cluster
    gpus = check(cluster=cluster, **shipped(folders, f"jobs/configs/{file}.yaml", **flags))
    assert sum("worker" in gpu for gpu in gpus["memory"]["gpus"]) == workers


def test_the_kuberay_job_fits_its_pods_before_any_is_up(check, folders):
    entrypoint = yaml.safe_load((ROOT / "kuberay/job.yaml").read_text())["spec"]["entrypoint"]
    file, flags = read_arguments(shlex.split(entrypoint)[2:])
    keys = shipped(folders, file, **flags)
    del keys["output_dir"]
    gpus = check(cluster=ROOT / "kuberay/job.yaml", **keys)["memory"]["gpus"]
    assert sorted(role for gpu in gpus for role in gpu) == ["policy", "reward", "worker", "worker"]
    # The job itself sees only the head. At the longest prompts it still takes one pod.
    placed = prepare_job(load_train_config(keys)).placed_on(Capacity([{"CPU": 4}], None), 2304)
    assert len(placed.placement.layout.gpus) == 4
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "kuberay/Dockerfile").read_text()


def test_check_prints_the_plan_and_counts_its_workers_in_the_batch(check, folders, caplog):
    found = check(ROWS, model_name_or_path=folders["0.5B"], cluster="2x4x24GB")
    assert found["global_batch_size"] == 64
    assert re.search(
        r"8 GPUs of 24.0 GiB.*\n  GPU 0-7  worker .*\n  Total .* of 192.0", caplog.text
    )


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("8", "as in 4x24"),
        ("0x80", "as in 4x24"),
        ("8xTPU", "size of a TPU is not known"),
        (str(ROOT / "jobs/configs/sft.yaml"), "not a file for `ray up`"),
        (str(ROOT / "README.md"), "not a file for `ray up`"),
    ],
)
def test_a_cluster_that_cannot_be_read_is_refused(cluster, message):
    with pytest.raises(UserError, match=message):
        read_capacity(cluster)


def share_of_local_policy(placed):
    """In GiB, as a worker finds it, and that worker's estimate."""
    sizes = placed.sizes.estimate
    config = placed.choice.applied_to(placed.config) if placed.choice else placed.config
    worker = RunSizes(replace(sizes, config=config, device=placed.device)).on(1)
    return local_shares(worker)["policy"] * placed.device.capacity / GIB, worker


def test_a_large_local_sampler_has_room_for_the_cache_that_was_planned(folders, monkeypatch):
    card = SimpleNamespace(total_memory=36 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    keys = {"model_name_or_path": folders["7B"], "dataset": ROWS, "stage": "grpo"}
    keys |= {"reward_funcs": "accuracy", "gradient_checkpointing": True}
    job = prepare_job(load_train_config(keys, {"deployments.policy.local": True}))
    gpu, run = Hardware(torch.device("cuda"), torch.bfloat16), SimpleNamespace(longest_group=1536)
    share = 36 * find_local_shares(job, run, gpu, workers=1, gpu_share=1)["policy"]
    weights = WEIGHTS["7B"] * 2e9 / GIB
    assert weights + (PROCESS + 8192 * KV_BYTES["7B"]) / GIB < share < 36 - weights


def test_a_local_sampler_that_stays_awake_takes_only_what_training_leaves(plan):
    keys = {"deployments.policy.local": True, "sleep_level": 0, "finetuning_type": "full"}
    share, worker = share_of_local_policy(plan("0.5B", "grpo", "1xL4", **keys))
    counted = worker.roles["policy"].on_each() / GIB
    assert counted <= share < 0.4 * 22.4
    assert worker_bytes(worker) / GIB - counted + share <= 22.4 + 1e-6


def test_a_distilling_worker_holds_the_head_of_a_deployed_teacher(plan, folders):
    placed = plan("0.5B", "gkd", "4xL4", teacher_model=folders["7B"])
    student, head = WEIGHTS["0.5B"] * 2e9, 152_064 * 3584 * 2
    assert placed.sizes.on(1).footprint().weights == pytest.approx(student + head, rel=0.02)
