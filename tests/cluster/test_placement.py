import pytest

from raytune_llm.cluster.placement import can_start_while_encoding, place
from raytune_llm.config.load import load_train_config
from raytune_llm.errors import UserError
from raytune_llm.nodes import Capacity

PPO = {"stage": "ppo", "reward_model": "r"}


def placed(nodes, keys, addable=()):
    config = load_train_config({"model_name_or_path": "m", "dataset": __file__}, keys)
    return place(config, Capacity(nodes, None if addable is None else [*nodes, *addable]))


@pytest.mark.parametrize(
    ("nodes", "keys", "workers", "per_worker", "role_gpus"),
    [
        ([{"CPU": 8}], {}, 1, {"CPU": 1}, set()),
        ([{"CPU": 1}], PPO, 1, {"CPU": 1}, {0}),
        ([{"CPU": 2}, {"CPU": 8, "GPU": 4}, {"GPU": 4}], {}, 8, {"GPU": 1}, set()),
        ([{"CPU": 8, "GPU": 4}], PPO, 3, {"GPU": 1}, {0.33}),
        ([{"CPU": 8, "GPU": 1}], PPO, 1, {"GPU": 0.25}, {0.25}),
        (
            [{"CPU": 8, "GPU": 4}],
            {**PPO, "deployments.policy.num_gpus": 1},
            2,
            {"GPU": 1},
            {1, 0.5},
        ),
        ([{"GPU": 2}], {**PPO, "deployments.policy.num_gpus": 0.5}, 1, {"GPU": 1}, {0.5, 0.25}),
        ([{"CPU": 8, "GPU": 4}], {"resources_per_worker.GPU": 0}, 1, {"CPU": 1}, set()),
    ],
)
def test_the_defaults_fill_the_cluster(nodes, keys, workers, per_worker, role_gpus):
    placement = placed(nodes, keys)
    assert (placement.workers, placement.per_worker) == (workers, per_worker)
    assert {role.num_gpus for role in placement.roles.values()} == role_gpus


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_workers": 5}, "needs 5 CPU.*\nThe cluster has 4 CPU on 2 node"),
        ({"resources_per_worker.CPU": 3}, "needs 3 CPU.*\nThe cluster has 4 CPU on 2 node"),
        ({"resources_per_worker.GPU": 1}, "needs 1 GPU.*\nThe cluster has 0 GPU"),
        ({**PPO, "deployments.reward.num_gpus": 1}, "needs 1 CPU, 1 GPU.*reward .1 GPU"),
    ],
)
def test_a_job_that_can_never_fit_says_what_it_needs_and_what_there_is(keys, message):
    with pytest.raises(UserError, match=message):
        placed([{"CPU": 2}, {"CPU": 2}], keys)


def test_shares_of_a_gpu_must_fit_on_one_device_and_workers_cannot_share():
    shares = {f"deployments.{role}.num_gpus": 0.6 for role in ("policy", "reward", "reference")}
    with pytest.raises(UserError, match="needs 2 GPU"):
        placed([{"GPU": 2}], PPO | shares | {"resources_per_worker.GPU": 0.2})
    with pytest.raises(UserError, match="a whole GPU each"):
        placed([{"GPU": 1}], {"num_workers": 2, "resources_per_worker.GPU": 0.5})


FOUR_NODES = [{"CPU": 8, "GPU": 4}] * 4


@pytest.mark.parametrize(
    ("addable", "keys", "described"),
    [
        (FOUR_NODES, {}, "4 x worker (1 GPU)"),
        (FOUR_NODES, {"num_workers": 6}, "6 x worker (1 GPU)"),
        (FOUR_NODES, {"num_workers": "2-64"}, "2 to 64 x worker (1 GPU)"),
        (FOUR_NODES, {**PPO, "num_workers": 4}, "4 x worker (1 GPU), 1 x policy (0.33 GPU)"),
        (FOUR_NODES, {**PPO, "sequence_parallel_size": 2}, "2 x worker (1 GPU), 1 x policy (0.33"),
        ([{"GPU": 1}] * 2, PPO, "1 x worker (0.25 GPU), 1 x policy (0.25 GPU)"),
        (None, {}, "1 x worker (1 CPU)"),
        (None, {"num_workers": 9, "resources_per_worker.GPU": 1}, "9 x worker (1 GPU)"),
    ],
)
def test_a_cluster_with_no_gpu_up_is_asked_for_what_it_can_add(addable, keys, described):
    assert placed([{"CPU": 4}], keys, addable).describe().startswith(described)


def test_a_job_beyond_the_autoscalers_limit_is_refused():
    with pytest.raises(UserError, match=r"needs 17 GPU.*\nThe cluster can grow to 16 GPU"):
        placed([{"CPU": 4}], {"num_workers": 17}, FOUR_NODES)


@pytest.mark.parametrize(
    ("keys", "node", "free", "is_shared", "starts"),
    [
        ({}, {"CPU": 2}, {"CPU": 2}, False, True),
        ({}, {"CPU": 1}, {"CPU": 1}, False, False),
        ({"resources_per_worker": {"CPU": 0.5}}, {"CPU": 1}, {"CPU": 1}, False, False),
        ({"num_workers": 2}, {"CPU": 2}, {"CPU": 2}, False, False),
        ({"num_workers": [1, 3]}, {"CPU": 4}, {"CPU": 4}, False, False),
        (PPO | {"deployments.policy.num_cpus": 2}, {"CPU": 4}, {"CPU": 4}, False, False),
        ({}, {"CPU": 64}, {"CPU": 64}, True, False),
        (PPO, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 4}, True, True),
        (PPO, {"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 3}, True, False),
        (PPO, {"CPU": 8, "GPU": 4}, {"GPU": 4}, True, False),
    ],
)
def test_nothing_starts_before_the_data_is_read_unless_that_leaves_it_room(
    keys, node, free, is_shared, starts
):
    assert can_start_while_encoding(placed([node], keys), [free], is_shared) == starts
