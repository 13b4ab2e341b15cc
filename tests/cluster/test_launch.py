"""Jobs on real Ray, Train, Data and Serve, started as a user starts them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import ray
import yaml

import raytune_llm
import raytune_llm.cluster.launch  # now, so that Ray's loggers do not keep one test's stderr
from raytune_llm import UserError, ray_compat
from raytune_llm.cluster.data import EncodedRows
from raytune_llm.cluster.events import EventQueue
from raytune_llm.config.load import load_train_config
from raytune_llm.data.cache import TokenCache
from raytune_llm.data.tables import encode_here
from raytune_llm.training.job import prepare_job
from raytune_llm.training.run import Run
from tests.support import tiny
from tests.support.forked_workers import without_forks
from tests.support.on_ray import (
    BIN,
    applications,
    assert_same_log,
    exposed_ports,
    flags,
    free_port,
    is_alive,
    ray_processes,
    replicas,
    started,
    wait_for,
    without_cluster,
    write_config,
)
from tests.support.online import column, own_code

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


def has_steps(folder, count):
    return lambda: (folder / "trainer_log.jsonl").exists() and len(tiny.read_log(folder)) >= count


def test_the_dashboard_has_no_reason_to_probe_cloud_metadata(cluster):
    """Ray probes unless this file is in that process's home."""
    (dashboard,) = ray._private.worker._global_node.all_processes["dashboard"]
    home = Path(psutil.Process(dashboard.process.pid).environ()["HOME"])
    assert home != Path.home()
    assert (home / "ray_bootstrap_config.yaml").exists()


def test_what_is_read_of_rays_private_state_is_still_there(cluster):
    assert ray_compat.is_embedded() and not ray_compat.is_ray_worker()
    assert ray.get(ray.remote(ray_compat.is_ray_worker).remote())
    assert not ray.get(ray.remote(ray_compat.is_embedded).remote())
    assert ray_compat.dashboard_url().startswith("http://127.0.0.1:")
    wait_for(lambda: [n.get("CPU") for n in ray_compat.free_resources_by_node()] == [3], seconds=60)
    (job,) = (each for each in ray_compat.list_jobs() if each["DriverPid"] == os.getpid())
    assert job.keys() >= {"Entrypoint", "StartTime", "IsDead", "DriverIPAddress"}
    status = ray_compat.autoscaler_status()
    assert not (status.pending_nodes or status.pending_launches or status.failed_launches)


def test_a_killed_event_queue_comes_back_with_what_was_published(cluster):
    with closing(EventQueue()) as queue:
        queue.publish("data", "rows")
        assert queue.wait_for("data") == "rows"
        for actor in wait_for(lambda: ray_processes("ray::_EventQueueActor"), seconds=60):
            actor.kill()
        assert queue.wait_for("data") == "rows"
        assert queue.get("pause", timeout=0) == []
        assert queue.put("event") == "pause" and queue.get("pause", timeout=0) == ["event"]


def test_a_killed_event_queue_still_delivers_a_start_that_the_driver_had_not_read(cluster):
    """The driver reads no events while it reads the data."""
    with closing(EventQueue()) as queue:
        queue.put_async("started")
        queue.publish("data")
        queue.wait_for("data")
        for actor in wait_for(lambda: ray_processes("ray::_EventQueueActor"), seconds=60):
            actor.kill()
        assert queue.get("continue", timeout=10) == ["started"]


def test_a_thousand_waiting_processes_do_not_shut_the_driver_out(cluster):
    with closing(EventQueue()) as queue:
        waiting = [queue._actor.wait_for.remote("data") for _ in range(1001)]
        queue.publish("data")
        ray.get(waiting, timeout=30)


def test_ray_data_streams_the_rows_in_order(cluster, stage_keys, tmp_path):
    many = tiny.write_rows(tmp_path / "many.jsonl", tiny.sft_rows(3000))
    job = prepare_job(load_train_config(stage_keys["sft"], {"dataset": many, "streaming": True}))
    found, expected = (
        [each for table in tables for each in table["fingerprint"].to_pylist()]
        for tables in (
            EncodedRows(job).tables("train", 0),
            encode_here(job.sources["train"][0], job.encoder),
        )
    )
    assert found == expected


def test_two_workers_on_ray_data_equal_one_plain_process(
    cluster, train, stage_keys, tmp_path, capfd
):
    """Over two files, several blocks of rows and an evaluation set of three."""
    many = tiny.write_rows(tmp_path / "many.jsonl", [*tiny.sft_rows(1100, 1), {"x": 1}])
    keys = {"dataset": [many, stage_keys["sft"]["dataset"]], "val_size": 3}
    sharding = {"num_workers": 2, "deepspeed": "zero3", "output_dir": tmp_path / "ray"}
    results = raytune_llm.train(**stage_keys["sft"] | keys | sharding)

    out, err = capfd.readouterr()
    assert "sft 3/3: loss" in out and "tokens/s" in out and "left" in out
    assert "1,111 of 1,112 rows kept" in err and "many.jsonl, line 1101: unknown columns" in err
    assert "TrainController" not in out + err
    assert "TrainController" in (tmp_path / "ray/ray.log").read_text()

    local = train("sft", **keys)
    assert_same_log(tmp_path / "ray", local, ["loss", "grad_norm"])
    assert results["eval_loss"] == pytest.approx(tiny.read_log(local)[-1]["eval_loss"], abs=1e-4)


@pytest.mark.exhaustive
def test_streamed_and_mixed_rows_give_the_steps_of_one_plain_process(
    cluster, train, stage_keys, tmp_path
):
    """The short dataset is restarted, and the long one is never read to its end."""
    many = tiny.write_rows(tmp_path / "many.jsonl", [{"x": 1}, *tiny.sft_rows(30_000, 1)])
    keys = {"dataset": [many, stage_keys["sft"]["dataset"]], "mix_strategy": "interleave_over"}
    keys |= {"streaming": True, "buffer_size": 30, "val_size": 3, "eval_steps": 2}
    raytune_llm.train(**stage_keys["sft"] | keys, num_workers=2, output_dir=tmp_path / "ray")
    assert_same_log(tmp_path / "ray", train("sft", **keys), ["loss", "grad_norm"])
    counts = json.loads((tmp_path / "ray/run.json").read_text())["data"]["train"]
    assert counts["dropped"] == {"unknown columns": 1} and 30 < counts["kept"] < 30_000


@pytest.mark.exhaustive
def test_ray_data_fills_the_cache_that_check_reads(cluster, check, stage_keys, tmp_path, caplog):
    """From two shards, of which the last has no row."""
    tiny.write_rows(tmp_path / "1.jsonl", tiny.sft_rows(30_000))
    tiny.write_rows(tmp_path / "2.jsonl", [])
    many = str(tmp_path / "?.jsonl")
    job = prepare_job(load_train_config(stage_keys["sft"], {"dataset": many}))
    cached = TokenCache(EncodedRows(job).encode, str(tmp_path / "cache"), overwrites=False)
    assert len(list(cached(job.sources["train"][0], job.encoder))) > 1
    reused = check(many, tokenized_path=tmp_path / "cache")
    assert "Reusing the tokens" in caplog.text and reused == check(many)


def test_ppo_as_a_ray_job_outlives_its_policy_replica(cluster, train, stage_keys, tmp_path):
    """The new replica starts from the first weights, and must catch up.

    The job is given another address than its cluster's, as Ray does where a machine has two.
    """
    keys = {
        "model_name_or_path": train("sft", "sft"),
        "reward_model": train("rm", "rm"),
        "max_steps": 25,
        "learning_rate": 1e-3,
    }
    folder = tmp_path / "ray"
    job = ["env", f"RAY_ADDRESS=127.0.0.1:{free_port()}"]
    job += ["python", "jobs/ppo.py", write_config(tmp_path, stage_keys["ppo"] | keys)]
    command = ["ray", "job", "submit", "--", *job, "--num_workers=2", f"--output_dir={folder}"]
    with started(command, cluster) as process:
        wait_for(has_steps(folder, 2), process)
        (policy,) = replicas("-policy:policy")
        policy.kill()
        killed_at = len(tiny.read_log(folder))
        assert exposed_ports() == []
        status = subprocess.run(["serve", "status"], env=cluster, capture_output=True, check=True)
        output = process.communicate(timeout=900)[0]

    assert process.returncode == 0, output
    shown = yaml.safe_load(status.stdout)["applications"].values()
    assert {name for app in shown for name in app["deployments"]} == {
        "policy",
        "reward",
        "reference",
    }
    assert applications() == set()
    assert killed_at < 23
    assert max(record["sampler_gap"] for record in tiny.read_log(folder)) < 1e-4
    assert_same_log(folder, train("ppo", **keys), ["reward", "kl", "loss"])


@pytest.mark.exhaustive
def test_overlapped_grpo_on_serve_equals_one_plain_process(cluster, train, stage_keys, tmp_path):
    """Full weights under ZeRO-3 go to two replicas."""
    source = "def size(completions):\n    return list(map(len, completions))"
    keys = {"reward_model": [], "reward_funcs": f"{own_code(tmp_path, source)}:size", "beta": 0}
    keys |= {
        "async_generate": True,
        "finetuning_type": "full",
        "learning_rate": 1e-3,
        "val_size": 2,
    }
    roles = {"policy": {"num_replicas": 2}, "functions": {"num_cpus": 0.1}}
    remote = {"deployments": roles, "num_workers": 2, "deepspeed": "zero3"}
    raytune_llm.train(**stage_keys["grpo"] | keys | remote, output_dir=tmp_path / "ray")
    assert_same_log(tmp_path / "ray", train("grpo", **keys), ["reward", "loss", "sampler_gap"])
    assert applications() == set()


@pytest.mark.exhaustive
def test_replicas_and_sharded_workers_take_turns(cluster, train, stage_keys, tmp_path):
    keys = {"finetuning_type": "full", "learning_rate": 1e-3, "val_size": 2, "eval_steps": 2}
    turns = {"sleep_level": 2, "offload_model": True, "offload_optimizer": True}
    roles = {"policy": {"num_replicas": 2}, "reference": {"local": True}, "reward": {"local": True}}
    remote = {"deployments": roles, "num_workers": 2, "deepspeed": "zero3"}
    raytune_llm.train(**stage_keys["grpo"] | keys | turns | remote, output_dir=tmp_path / "ray")
    assert_same_log(tmp_path / "ray", train("grpo", **keys), ["reward", "loss", "sampler_gap"])


@pytest.mark.exhaustive
def test_episodes_on_two_replicas_are_those_of_one_process(cluster, train, stage_keys, tmp_path):
    code = tmp_path / "env.py"
    code.write_text("import random\nclass Dice:\n    reset = lambda _: str(random.random())\n")
    keys = {"environment_factory": f"{code}:Dice", "learning_rate": 1e-3, "max_steps": 2}
    roles = {"policy": {"num_replicas": 2}, "reference": {"local": True}, "reward": {"local": True}}
    raytune_llm.train(**stage_keys["grpo"] | keys, deployments=roles, output_dir=tmp_path / "ray")
    assert_same_log(tmp_path / "ray", train("grpo", **keys), ["reward", "loss", "sampler_gap"])


@pytest.mark.exhaustive
def test_gkd_with_a_local_policy_and_a_teacher_on_serve(cluster, train, stage_keys, tmp_path):
    keys = {"seq_kd": True, "max_steps": 4, "learning_rate": 1e-3}
    local = {"deployments.policy.local": True, "output_dir": tmp_path / "ray"}
    raytune_llm.train(**stage_keys["gkd"] | keys | local)
    assert_same_log(tmp_path / "ray", train("gkd", **keys), ["loss", "on_policy"])
    assert set(column(tmp_path / "ray", "on_policy")) == {0, 1}


@pytest.mark.exhaustive
def test_dpo_with_a_loss_of_the_users_and_a_reference_on_serve(
    cluster, train, stage_keys, tmp_path, capfd
):
    keys = {"pref_loss": "jobs/configs/own_loss.py:dpo_positive", "max_steps": 5, "val_size": 3}
    keys["ref_model"] = tiny.save_model(tmp_path / "reference", tiny.nudged())
    remote = {"deployments": {"reference": {"num_cpus": 0.5}}, "output_dir": tmp_path / "ray"}
    raytune_llm.train(**stage_keys["dpo"] | keys | remote)
    assert "1 x reference (0.5 CPU)" in capfd.readouterr().out and applications() == set()
    assert_same_log(tmp_path / "ray", train("dpo", **keys), ["loss", "rewards/margins"])


@pytest.mark.exhaustive
def test_workers_and_replicas_start_while_the_data_is_read_and_load_only_after_it(
    cluster, stage_keys, model_folder, tmp_path, monkeypatch
):
    """The weights are away meanwhile, and the reading takes longer than a stall may."""
    model, plan = shutil.copytree(model_folder, tmp_path / "model"), Run.plan

    def plan_slowly(*arguments):
        away = (model / "model.safetensors").rename(tmp_path / "away")
        wait_for(lambda: replicas(":policy") and ray_processes("ray::RayTrainWorker"), seconds=300)
        waiting = replicas(":policy") + ray_processes("ray::RayTrainWorker")
        wait_for(lambda: all(each.cpu_percent(1) < 15 for each in waiting))
        time.sleep(25)
        assert all(map(is_alive, waiting))
        away.rename(model / "model.safetensors")
        return plan(*arguments)

    monkeypatch.setattr(Run, "plan", plan_slowly)
    keys = {"model_name_or_path": model, "stall_timeout": 20, "max_failures": 0}
    keys |= {"deployments": {"reference": {"local": True}}, "output_dir": tmp_path / "ray"}
    wait_for(lambda: ray.available_resources().get("CPU") == 3)
    raytune_llm.train(**stage_keys["ppo"] | keys)
    assert column(tmp_path / "ray", "current_steps") == [1, 2, 3]


def test_resources_that_others_hold_are_waited_for_and_then_named(cluster, stage_keys, tmp_path):
    held = ray.util.placement_group([{"CPU": 2}])
    assert held.wait(60)
    try:
        with pytest.raises(
            UserError, match="needs 2 CPU, and after 4 s the cluster has 1 CPU free"
        ):
            raytune_llm.train(
                **stage_keys["sft"], num_workers=2, resource_timeout=4, output_dir=tmp_path
            )
    finally:
        ray.util.remove_placement_group(held)


@pytest.mark.parametrize("stage", ["sft", pytest.param("ppo", marks=pytest.mark.exhaustive)])
def test_a_mistake_that_a_task_a_worker_or_a_replica_finds_is_shown_as_itself(
    cluster, stage_keys, tmp_path, stage
):
    (tmp_path / "cut.json").write_text('[{"instruction": ')
    tiny.make_model(num_hidden_layers=1).save_pretrained(tmp_path / "short")
    tiny.make_model().config.save_pretrained(tmp_path / "short")
    tiny.make_tokenizer().save_pretrained(tmp_path / "short")
    short = {"model_name_or_path": tmp_path / "short"}
    for keys, message in [
        ({"dataset": tmp_path / "cut.json"}, r"^cut.json is not valid JSON"),
        (short, r"^\S+ lacks weights that its config needs"),
    ]:
        wait_for(lambda: ray.available_resources().get("CPU") == 3, seconds=60)  # so they overlap
        with pytest.raises(UserError, match=message):
            raytune_llm.train(**stage_keys[stage] | keys, output_dir=tmp_path / "run")
    assert applications() == set()
    wait_for(lambda: ray.available_resources().get("CPU") == 3, seconds=60)
    wait_for(lambda: not ray_processes(("ray::RayTrainWorker", "ray::TrainCont")), seconds=60)


def test_data_with_no_usable_row_ends_with_status_2_and_a_few_lines(cluster, stage_keys, tmp_path):
    keys = stage_keys["rm"] | {"dataset": stage_keys["sft"]["dataset"], "output_dir": tmp_path}
    keys["cutoff_len"] = 512
    command = [sys.executable, "jobs/rm.py", *flags(keys)]
    done = subprocess.run(command, env=cluster, capture_output=True, text=True, timeout=900)
    assert done.returncode == 2
    assert done.stderr.startswith(f"error: {keys['dataset']} has no usable row")
    assert '"chosen"' in done.stderr and len(done.stderr.splitlines()) == 5


@pytest.mark.exhaustive  # tests/test_cli.py has the same without Ray
def test_a_run_outlives_its_terminal_and_the_reader_of_its_output(cluster, stage_keys, tmp_path):
    keys = stage_keys["sft"] | {"val_size": 2, "eval_steps": 1, "output_dir": tmp_path}
    with started([BIN / "raytune-llm", "train", *flags(keys)], without_cluster(cluster)) as process:
        next(line for line in process.stdout if line.startswith("Running sft"))
        process.stdout.close()
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(300) == 0
    assert column(tmp_path, "current_steps")[-1] == 3


@pytest.mark.parametrize(
    ("stage", "joins"),
    [
        pytest.param("sft", False, id="sft on its own cluster"),
        pytest.param("ppo", False, id="ppo on its own cluster", marks=pytest.mark.exhaustive),
        pytest.param("ppo", True, id="ppo on a shared cluster", marks=pytest.mark.exhaustive),
    ],
)
def test_ctrl_c_leaves_no_process_or_deployment(cluster, stage_keys, tmp_path, stage, joins):
    env = cluster if joins else without_forks(without_cluster(cluster))
    keys = stage_keys[stage] | {"max_steps": 100_000, "output_dir": tmp_path}
    with started([BIN / "raytune-llm", "train", *flags(keys)], env) as process:
        wait_for(has_steps(tmp_path, 1), process)
        assert exposed_ports() == []
        its_own = psutil.Process(process.pid).children(recursive=True) + [
            child
            for child in psutil.Process().children(recursive=True)
            if child.name().startswith(("ray::ServeRepl", "ray::RayTrainW", "ray::TrainCont"))
        ]
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        output = process.communicate(timeout=120)[0]
        assert len(its_own) >= 5
        wait_for(lambda: not any(map(is_alive, its_own)), seconds=30)
    assert process.returncode == 130, output
    assert output.endswith("Stopped.\n") and "Traceback" not in output
    assert applications() == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_while_the_workers_start_is_a_clean_stop(cluster, stage_keys, tmp_path, times):
    """After the first, the driver waits for workers that it can kill. The second ends that."""
    command = [BIN / "raytune-llm", "train", *flags(stage_keys["sft"] | {"output_dir": tmp_path})]
    kinds = "ray::RayTrainWorker", "ray::TrainCont"
    with started(command, cluster) as process:
        wait_for(lambda: ray_processes("ray::TrainCont"), process)
        for _ in range(times):
            process.send_signal(signal.SIGINT)
            time.sleep(1)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 130, output
    assert output.endswith("Stopped.\n") and "Traceback" not in output
    wait_for(lambda: ray.available_resources().get("CPU") == 3, seconds=60)
    wait_for(lambda: not ray_processes(kinds), seconds=60)
