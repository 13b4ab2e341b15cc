"""Placing the models of `serve`, `eval` and `infer`."""

import pytest
import yaml
from ray.serve._private.build_app import build_app as serve_build_app

from raytune_llm.config.load import load_serve_config
from raytune_llm.config.sampling import SamplerSettings
from raytune_llm.config.serve import ReplicaSettings
from raytune_llm.errors import UserError
from raytune_llm.models.find import find_model
from raytune_llm.placement.capacity import read_capacity
from raytune_llm.placement.replicas import MODEL, place_batch_job
from raytune_llm.serving.app import build_app, roles_of
from raytune_llm.serving.registry import ModelSources
from tests.support import tiny
from tests.support.on_ray import ROOT


@pytest.fixture
def served(folders):
    def shares(cluster, model, reward=None, **keys):
        keys |= {"model_name_or_path": folders[model], "reward_model": folders.get(reward)}
        roles = roles_of(ModelSources.find(load_serve_config(keys)), read_capacity(cluster))
        return {name: role.num_gpus for name, role in roles.items()}

    return shares


def test_a_7b_is_served_beside_a_small_reward_model_on_24_gb(served):
    shares = served("1xL4", "7B", "0.5B reward")
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["reward"] * 22.4 > 0.92 + 1  # its weights and its process
    assert shares["policy"] * 22.4 > 14.2 + 1 + 3  # and here a cache of 50,000 tokens


def test_models_that_cannot_share_a_gpu_get_one_each_or_the_change_that_fits(served):
    assert served("2xL4", "7B", "7B reward")["policy"] == 1
    with pytest.raises(UserError, match="Or on 2 such GPUs") as refusal:
        served("1xL4", "7B", "7B reward")
    assert "with: --reward_model_quantization_bit 4 --quantization_bit 4\n" in str(refusal.value)
    assert served("1xL4", "7B", "7B reward", reward_model_quantization_bit=4, quantization_bit=4)


def test_a_share_too_small_for_its_model_is_refused(served):
    with pytest.raises(UserError, match=r"fit with: --deployments\.policy\.num_gpus 0\.87\n"):
        served("1xL4", "7B", "0.5B reward", **{"deployments.policy.num_gpus": 0.5})
    assert served("1xL4", "7B", device_memory=48, **{"deployments.policy.num_gpus": 0.5})


def test_smaller_batches_are_suggested_before_quantising(served):
    lean = {"max_num_seqs": 16, "prefill_chunk_size": 1024, "kv_cache_tokens": 4096}
    with pytest.raises(UserError, match="with: --max_num_seqs 16 --prefill_chunk_size 1024 --kv"):
        served("1x16", "7B")
    assert served("1x16", "7B", **lean) == {"policy": 1}


def test_a_70b_is_spread_over_as_many_gpus_as_it_needs(served):
    assert [served(gpus, "70B")["policy"] for gpus in ("8xH100", "8xL4", "8xB200")] == [2, 8, 1]
    with pytest.raises(UserError, match="on 8 such GPUs, with 8 on one node"):
        served("2x4xL4", "70B")


@pytest.mark.usefixtures("has_vllm")
def test_vllm_is_spread_only_over_gpus_that_divide_the_heads(served):
    """The 7B has 28 heads, and 4 of keys. The 70B has 64 and 8, and needs three of these GPUs."""
    assert served("3x70", "70B") == {"policy": 3}
    assert served("6x70", "70B", infer_backend="vllm") == {"policy": 4}
    with pytest.raises(UserError, match=r"(?s)can have 1 or 2 GPUs\..*with 4 on one node"):
        served("3x70", "70B", infer_backend="vllm")
    for gpus in (7, 8):
        keys = {"infer_backend": "vllm", "deployments.policy.num_gpus": gpus}
        with pytest.raises(UserError, match=r"1, 2 or 4 GPUs\.\n.*policy\.num_gpus 1\.0\n"):
            served("8xH100", "7B", **keys)
    own = {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}
    assert served("8xH100", "7B", vllm_config=own, **keys) == {"policy": 8}


def test_serve_is_given_the_largest_share_first(folders):
    """It asks Ray for the replicas in the order of this list."""
    keys = {"model_name_or_path": folders["0.5B"], "reward_model": folders["7B reward"]}
    sources = ModelSources.find(load_serve_config(keys))
    app = build_app(sources, roles_of(sources, read_capacity("1xL4")))
    built = serve_build_app(app, name="llm", make_deployment_handle=lambda *_: "a handle")
    assert [each.name for each in built.deployments] == ["reward", "policy", "api"]


def test_the_shipped_clusters_serve_the_7b_example(served):
    assert served(str(ROOT / "cluster.yaml"), "7B") == {"policy": 1}
    file = ROOT / "kuberay/service.yaml"
    config = yaml.safe_load(yaml.safe_load(file.read_text())["spec"]["serveConfigV2"])
    keys = config["applications"][0]["args"]
    assert served(str(file), "7B", device_memory=22.4, **keys) == {"policy": 1}


@pytest.mark.parametrize(
    ("size", "asked", "batches", "expected"),
    [
        ("7B", None, 1, (1, 1)),
        ("7B", None, 3, (3, 1)),
        ("7B", None, 99, (8, 1)),
        ("70B", None, 99, (4, 2)),
        ("7B", 5, 1, (5, 1)),
        ("7B", 16, 99, (16, 0.5)),
    ],
)
def test_a_batch_job_reserves_only_the_gpus_that_its_rows_keep_busy(
    folders, size, asked, batches, expected
):
    sources, replicas = [find_model(tiny.named(folders[size]))], ReplicaSettings(num_workers=asked)
    placement = place_batch_job(
        sources, SamplerSettings(), read_capacity("8xH100"), replicas, batches
    )
    assert (placement.roles[MODEL].fewest, placement.roles[MODEL].num_gpus) == expected
