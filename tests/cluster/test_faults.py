"""Runs on real Ray that lose their parts, against unbroken runs in one process."""

import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import ray
import torch
from ray import serve
from safetensors.torch import load

import raytune_llm
from raytune_llm.cluster.data import EncodedRows
from raytune_llm.config.load import load_train_config
from raytune_llm.data.tables import encode_here
from raytune_llm.storage.location import STAGING_SUFFIX, Location
from raytune_llm.training.job import prepare_job
from raytune_llm.training.run_folder import RunFolder
from tests.support import tiny
from tests.support.chats import turns
from tests.support.on_ray import (
    BIN,
    applications,
    assert_same_log,
    embedded_cluster,
    flags,
    free_port,
    is_alive,
    ray_processes,
    replicas,
    started,
    wait_for,
    write_config,
)
from tests.support.online import column, own_code
from tests.support.runs import weights_of
from tests.support.s3_server import s3_bucket
from tests.support.serving import serving
from tests.support.watched import Watched

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("faults")]

# The test steers the run through files that its loss looks at.
STEERED = """
import os, pathlib, time, torch
from beside import CONTROLS

def loss(pairs):
    controls = pathlib.Path(CONTROLS)
    if "RAY_RAYLET_PID" in os.environ:
        if len(pairs.margin) > 1 and (controls / "little memory").exists():
            raise torch.OutOfMemoryError("out of memory")
        time.sleep(0.3 * (controls / "slow").exists())
    return -torch.nn.functional.logsigmoid(pairs.margin)
"""


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        with embedded_cluster() as environment:
            yield environment


@contextmanager
def second_node(cluster, hidden, cache):
    """Its disk lacks a folder. At the end it is killed, with all that runs on it."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    node = [
        sys.executable,
        "-m",
        "tests.support.extra_node",
        cluster["RAY_ADDRESS"],
        '{"CPU": 2, "far": 1}',
    ]
    script = f"mount -t tmpfs none {shlex.quote(str(hidden))} && exec {shlex.join(node)}"
    env = cluster | {"HF_ASSETS_CACHE": str(cache)}
    with started(["unshare", "-rm", "sh", "-c", script], env, output=subprocess.DEVNULL) as process:
        wait_for(lambda: ray.available_resources().get("far"), process)
        try:
            yield
        finally:
            for each in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    each.kill()


def workers():
    return ray_processes("ray::RayTrainWorker")


def kill_while_saving(run, folder):
    (worker,) = workers()
    while True:
        if list(folder.glob(f"{STAGING_SUFFIX}/*")):
            worker.suspend()
            if list(folder.glob(f"{STAGING_SUFFIX}/*")):
                break
            worker.resume()
        assert run.process.poll() is None
    run.process.kill()
    worker.kill()


THREE_STEPS = ["tokens/s"] * 3


@contextmanager
def offline_run(train, stage_keys, tmp_path, steps):
    """The config of a slow DPO run, which must end as an unbroken one.

    Its model, adapter, data and loss are in `private`, which a second node can be made to lack.
    """
    private, folder = tmp_path / "private", tmp_path / "ray"
    base = tiny.save_model(private / "base")
    (private / "beside.py").write_text(f"CONTROLS = {str(tmp_path)!r}")
    keys = {
        "model_name_or_path": train("sft", "private/sft", model_name_or_path=base),
        "dataset": tiny.write_rows(private / "pairs.jsonl", tiny.pair_rows(23)),
        "pref_loss": f"{own_code(private, STEERED)}:loss",
        "max_steps": steps,
        "learning_rate": 1e-4,
        "adam_epsilon": 1e-4,  # or Adam would blow up the rounding of another worker count
    }
    own = {"output_dir": folder, "num_workers": "1-2", "resources_per_worker": {"CPU": 2}}
    own |= {"save_steps": 2, "save_total_limit": 2, "stall_timeout": 25, "deepspeed": "zero2"}
    config = write_config(tmp_path, stage_keys["dpo"] | keys | own)
    (tmp_path / "slow").touch()
    yield config

    unbroken = train("dpo", **keys)
    assert column(folder, "current_steps") == list(range(1, steps + 1))
    assert_same_log(folder, unbroken, ["loss", "lr", "epoch"])
    torch.testing.assert_close(weights_of(folder), weights_of(unbroken), atol=1e-6, rtol=0)
    moved = weights_of(unbroken), weights_of(private / "sft")
    assert max((moved[0][name] - moved[1][name]).abs().max() for name in moved[0]) > 1e-3


def test_an_offline_run_outlives_a_worker_a_node_and_ray_trains_controller(
    cluster, train, stage_keys, tmp_path
):
    with offline_run(train, stage_keys, tmp_path, steps=50) as config, ExitStack() as stack:
        with second_node(cluster, tmp_path / "private", tmp_path / "cache"):
            run = Watched(stack, cluster, tmp_path, config)
            run.until("Starting on 2 worker(s)", *THREE_STEPS)
            workers()[0].kill()
            run.until("Restarting (fault 1)", "on 2 worker(s)", *THREE_STEPS)
        run.until("Restarting (fault 2)", "on 1 worker(s)", *THREE_STEPS)
        (controller,) = ray_processes("ray::TrainController")
        controller.kill()
        run.until("Restarting (fault 3)", "on 1 worker(s)")
        (tmp_path / "slow").unlink()
        run.ends_with(0)
    wait_for(lambda: ray.available_resources().get("CPU") == 3, seconds=60)


@pytest.mark.exhaustive
def test_an_offline_run_outlives_a_stall_its_driver_and_lack_of_memory_and_scales_up(
    cluster, train, stage_keys, tmp_path
):
    private, folder = tmp_path / "private", tmp_path / "ray"
    with offline_run(train, stage_keys, tmp_path, steps=150) as config, ExitStack() as stack:
        with second_node(cluster, private, tmp_path / "cache"):
            run = Watched(stack, cluster, tmp_path, config)
            run.until("Starting on 2 worker(s)", *THREE_STEPS)
            (frozen := workers()[1]).suspend()
            run.until(f"(pid {frozen.pid} on", "no heartbeat", "fault 1", *THREE_STEPS)
            assert not is_alive(frozen)
        run.until("Restarting (fault 2)", "on 1 worker(s)", *THREE_STEPS)
        kill_while_saving(run, folder)
        wait_for(lambda: ray.available_resources().get("CPU") == 3)

        (tmp_path / "little memory").touch()
        run = Watched(stack, cluster, tmp_path, config, "--max_tokens_per_pass=250")
        run.until("Resuming from", "Out of memory, so `max_tokens_per_pass` is now", *THREE_STEPS)
        (tmp_path / "little memory").unlink()
        with second_node(cluster, private, tmp_path / "cache"):
            run.until("on 2 worker(s)", "tokens/s")
            (tmp_path / "slow").unlink()
            assert "Restarting" not in run.ends_with(0)


def test_a_folder_that_a_node_does_not_share_is_refused_at_the_start(cluster, stage_keys, tmp_path):
    (private := tmp_path / "private").mkdir()
    keys = {"output_dir": private / "run", "resources_per_worker": {"far": 1}}
    with (
        second_node(cluster, private, tmp_path / "cache"),
        pytest.raises(raytune_llm.UserError, match=r"does not share .* must be a URI"),
    ):
        raytune_llm.train(**stage_keys["sft"] | keys)


@pytest.mark.exhaustive
def test_a_data_task_that_is_killed_loses_no_row(cluster, stage_keys, tmp_path):
    many = tiny.write_rows(tmp_path / "many.jsonl", tiny.sft_rows(30_000))
    job = prepare_job(load_train_config(stage_keys["sft"], {"dataset": many}))
    (source,), found = job.sources["train"], []

    def kill_a_task():
        """When the first table comes, every task may have ended."""
        task = wait_for(lambda: ray_processes("ray::MapBatches"), seconds=120)[0]
        task.kill()
        return task

    with ThreadPoolExecutor() as threads:
        killing = threads.submit(kill_a_task)
        for table in EncodedRows(job).encode(source, job.encoder):
            found += table["fingerprint"].to_pylist()
    killed = killing.result()
    expected = (table["fingerprint"].to_pylist() for table in encode_here(source, job.encoder))
    assert killed and found == [each for some in expected for each in some]


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Neighbour:
    def __call__(self):
        return "here"


@pytest.mark.parametrize("all_roles", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_an_online_run_outlives_every_replica_a_worker_and_its_driver(
    cluster, train, stage_keys, tmp_path, all_roles
):
    """Its samples would differ if any came from other weights than its step's."""
    source = (
        "import os, time\n"
        "def size(completions):\n"
        f"    time.sleep(0.5 * os.path.exists({str(tmp_path / 'slow')!r}))\n"
        "    return list(map(len, completions))"
    )
    keys = {"reward_funcs": f"{own_code(tmp_path, source)}:size", "finetuning_type": "full"}
    keys |= {"max_steps": 20, "learning_rate": 1e-3, "global_batch_size": 6}
    if all_roles:
        keys["teacher_model"] = stage_keys["gkd"]["teacher_model"]
        roles = ("policy", "reward", "reference", "teacher", "functions")
    else:
        keys |= {"reward_model": [], "beta": 0}
        roles = ("policy", "functions")
    own = {"output_dir": tmp_path / "ray", "save_steps": 2, "deployments.functions.num_cpus": 0.1}
    config = write_config(tmp_path, stage_keys["grpo"] | keys | own)
    serve.start(http_options={"port": free_port()})  # other tests need the usual one
    neighbour = serve.run(Neighbour.bind(), name="neighbour", route_prefix=None)
    (tmp_path / "slow").touch()

    with ExitStack() as stack:
        run = Watched(stack, cluster, tmp_path, config)
        run.until("grpo 3/")
        for role in roles:
            (replica,) = replicas(f"-{role}:{role}")
            replica.kill()
        (queue,) = ray_processes("ray::_EventQueueActor")
        queue.kill()
        run.until("grpo 7/")
        assert "Restarting" not in run.file.read_text()
        for process in (*workers(), *ray_processes("ray::WeightStore")):
            process.kill()
        run.until("Restarting (fault 1)", "grpo 11/")
        run.process.kill()
        wait_for(lambda: applications() == {"neighbour"}, seconds=120)
        wait_for(lambda: ray.available_resources().get("CPU") == 3, seconds=120)
        wait_for(lambda: not ray_processes("ray::_CleanupActor") + workers(), seconds=120)

        (tmp_path / "slow").unlink()
        if all_roles:
            local = {f"deployments.{role}.local": True for role in roles[:-1]}
            Watched(stack, cluster, tmp_path, config, *flags(local)).ends_with(0)
        else:  # it resumes in this process, which is quicker
            train("grpo", "ray", **keys)

    assert neighbour.remote().result() == "here"
    serve.shutdown()
    assert max(column(tmp_path / "ray", "sampler_gap")) < 1e-4
    assert_same_log(tmp_path / "ray", train("grpo", **keys), ["current_steps", "reward", "loss"])


@pytest.mark.exhaustive
def test_a_run_on_s3_is_stopped_resumed_on_two_workers_exported_and_served(
    cluster, train, stage_keys, tmp_path, tmp_path_factory, monkeypatch
):
    """Pitfall 22: the first checkpoint is from one process, and the last from ZeRO-3's shards."""
    keys = {"max_steps": 60, "finetuning_type": "full", "learning_rate": 1e-4, "adam_epsilon": 1e-4}
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    env = cluster | {"HF_ASSETS_CACHE": str(tmp_path / "cache")}
    with s3_bucket(tmp_path_factory.mktemp("s3")) as uri, ExitStack() as stack:
        folder, merged = Location(uri) / "sft", Location(uri) / "merged"
        config = write_config(tmp_path, stage_keys["sft"] | keys | {"output_dir": folder})
        run = Watched(stack, env, tmp_path, config, "--max_tokens_per_pass=1")
        run.until("sft 1/")
        run.process.send_signal(signal.SIGTERM)
        assert "Saved s3://runs/sft/checkpoint-" in run.ends_with(143)
        step = RunFolder(folder).last_checkpoint().step

        more = {"num_workers": 2, "deepspeed": "zero3", "save_steps": 60}
        printed = Watched(stack, env, tmp_path, config, *flags(more)).ends_with(0)
        assert f"sft {step + 1}/" in printed and f"sft {step}/" not in printed
        assert [each["current_steps"] for each in RunFolder(folder).records()] == [*range(1, 61)]
        assert {"ray.log", "README.md"} <= {*folder.names()} and ".lock" not in folder.names()

        unbroken = train("sft", **keys)
        raytune_llm.export(model_name_or_path=str(folder / "checkpoint-60"), export_dir=merged.name)
        exported = load((merged / "model.safetensors").read())
        torch.testing.assert_close(exported, weights_of(unbroken), atol=1e-6, rtol=0)

        port, asked = free_port(), {"messages": turns("Hi"), "max_tokens": 8, "temperature": 0}
        command = [
            BIN / "raytune-llm",
            "serve",
            *flags({"model_name_or_path": merged, "port": port}),
        ]
        with serving(command, env, tmp_path, port) as client:
            answer = client.chat.completions.create(model="merged", logprobs=True, **asked)
    model = raytune_llm.ChatModel(model_name_or_path=unbroken, torch_dtype="float32")
    assert answer.choices[0].message.content == model.chat(**asked)[0].response_text
