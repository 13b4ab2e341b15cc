"""`TrainingClient` on Ray and DeepSpeed."""

import sys

import pytest
import ray

from raytune_llm import TrainingClient, UserError, WorkersLost
from tests.client.test_client import IN_ORDER, ROWS, SHORT_AND_LONG, fails_on_long_completions, flat
from tests.support import tiny
from tests.support.client import assert_same_steps, run_steps
from tests.support.on_ray import is_alive, ray_processes, started, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]


def workers():
    return ray_processes("ray::RayTrainWorker")


@pytest.fixture
def keys(model_folder):
    return {"model_name_or_path": model_folder, "torch_dtype": "float32", "learning_rate": 1e-2}


@pytest.fixture
def expected(train, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return tiny.read_log(train("sft", dataset=rows, **IN_ORDER))


def assert_samples_are_current(client):
    groups = client.sample(["a", "red lamp", "tide"], n=2, max_new_tokens=5)
    sampled = flat([[each.log_probs for each in group.completions] for group in groups])
    assert (sampled - flat(client.forward(groups))).abs().max() < 1e-4
    assert (sampled - flat(client.forward(groups, reference=True))).abs().max() > 1e-2


@pytest.mark.parametrize(
    "zero", ["zero1", *(pytest.param(f"zero{n}", marks=pytest.mark.exhaustive) for n in (2, 3))]
)
def test_two_workers_have_the_losses_of_train(keys, expected, zero):
    with TrainingClient(**keys, num_workers=2, deepspeed=zero, max_tokens_per_pass=64) as client:
        found = run_steps(client, ROWS, [0], calls=(1, 4))
        client.forward_backward(tiny.random_groups(1))
        with pytest.raises(UserError, match="too long for me"):  # on one of the two
            client.forward_backward(SHORT_AND_LONG, fails_on_long_completions)
        assert_same_steps(found + run_steps(client, ROWS, [1, 2]), expected, 1e-4)
        assert_samples_are_current(client)
        processes = workers()
        assert len(processes) == 2
    wait_for(lambda: not any(map(is_alive, processes)), seconds=30)


@pytest.mark.exhaustive
def test_a_lost_worker_goes_back_to_a_save_which_any_worker_count_loads(keys, expected, tmp_path):
    with TrainingClient(**keys, num_workers=2) as client:
        run_steps(client, ROWS, [0])
        client.save(tmp_path / "own")
        run_steps(client, ROWS, [1])
        workers()[0].kill()
        with pytest.raises(WorkersLost, match=r"(?s)lost.*from step 2 to step 1: .*checkpoint-1"):
            run_steps(client, ROWS, [2])
        assert_same_steps(run_steps(client, ROWS, [1, 2]), expected[1:], 1e-4)
    with TrainingClient(**keys, num_workers=1, deployments={"policy": {"num_cpus": 0.5}}) as client:
        assert_same_steps(run_steps(client, ROWS, range(3)), expected, 1e-4)
        assert_samples_are_current(client)
        client.load(tmp_path / "own")
        assert_same_steps(run_steps(client, ROWS, [1, 2]), expected[1:], 1e-4)
        assert_samples_are_current(client)


@pytest.mark.exhaustive
def test_the_drivers_death_frees_the_workers(cluster, model_folder, tmp_path):
    free, ready = ray.cluster_resources()["CPU"], tmp_path / "ready"
    script = (
        "import raytune_llm, time\n"
        f"client = raytune_llm.TrainingClient(model_name_or_path={str(model_folder)!r})\n"
        f"open({str(ready)!r}, 'w')\n"
        "time.sleep(600)"
    )
    with started([sys.executable, "-c", script], cluster) as driver:
        wait_for(ready.exists, driver)
        processes = workers()
        assert processes
        driver.kill()
        wait_for(lambda: not any(map(is_alive, processes)), seconds=60)
        wait_for(lambda: ray.available_resources().get("CPU") == free, seconds=60)
