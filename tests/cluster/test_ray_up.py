"""The shipped cluster files, and the real `ray up` and autoscaler on a copy of one."""

import os
import shlex
import shutil
import subprocess
import uuid
from contextlib import suppress

import psutil
import pytest
import requests
import yaml
from ray._private import ray_constants
from ray.autoscaler._private.util import prepare_config, validate_config

from raytune_llm.config.inputs import read_arguments, read_file
from raytune_llm.config.load import load_serve_config, load_train_config
from raytune_llm.serving.deployments import GRACEFUL_SHUTDOWN_SECONDS
from tests.support import tiny
from tests.support.on_ray import (
    BIN,
    ROOT,
    exposed_ports,
    flags,
    free_port,
    wait_for,
    without_cluster,
)


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


def test_the_cluster_file_is_valid_starts_from_zero_and_opens_only_ssh():
    config = prepare_config(read("cluster.yaml"))
    validate_config(config)
    assert not any(kind["min_workers"] for kind in config["available_node_types"].values())
    assert "security_group" not in config["provider"]
    assert "0.0.0.0" not in str(config)


def test_the_kuberay_examples_hold_configs_that_load():
    job, service = read("kuberay/job.yaml")["spec"], read("kuberay/service.yaml")["spec"]
    file, keys = read_arguments(shlex.split(job["entrypoint"])[2:])
    config = load_train_config(read_file(ROOT / file), keys)
    (application,) = yaml.safe_load(service["serveConfigV2"])["applications"]
    served = load_serve_config(application["args"])
    assert served.model.model_name_or_path == config.run.output_dir
    for cluster in (job["rayClusterSpec"], service["rayClusterConfig"]):
        assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.parametrize(("file", "least"), [("job", 300), ("service", GRACEFUL_SHUTDOWN_SECONDS)])
def test_a_pod_that_is_deleted_has_time_for_a_checkpoint_or_its_requests(file, least):
    spec, name = read(f"kuberay/{file}.yaml")["spec"], "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
    assert hasattr(ray_constants, name)
    cluster = spec.get("rayClusterSpec") or spec["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        assert least < float(variables[name]) < pod["terminationGracePeriodSeconds"]


def on_this_machine(home, port, dashboard):
    """All but the cloud and the installation. `ray stop` would end other clusters too."""
    config = read("cluster.yaml")
    config["provider"] = {
        "type": "external",
        "module": "tests.support.local_provider.Provider",
        "gcs_address": f"127.0.0.1:{port}",
        **dict.fromkeys(
            ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True
        ),
    }
    kinds = config["available_node_types"]
    kinds["ray.head.default"] = kinds.pop("head") | {"resources": {"CPU": 1}}
    for name in kinds.keys() - {"ray.head.default"}:
        kinds[name]["resources"] |= {"CPU": 2, "object_store_memory": 200_000_000}
    start = config["head_start_ray_commands"][-1]
    start = start.replace("~/raytune-llm", shlex.quote(str(ROOT)))
    start = start.replace("s3://YOUR-BUCKET", str(home)).replace("6379", str(port))
    start += f" --dashboard-port={dashboard} --dashboard-agent-listen-port={free_port()}"
    start += f" --ray-client-server-port={free_port()} --min-worker-port=0 --max-worker-port=0"
    return config | {
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 0.2,
        "auth": {},
        "file_mounts": {},
        "setup_commands": [],
        "head_start_ray_commands": [start],
        "worker_start_ray_commands": [],
    }


def processes_with(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("CLUSTER_OF_A_TEST") == mark)
    return found


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_job_grows_the_cluster_from_zero_and_the_idle_nodes_leave(stage_keys, tmp_path):
    mark, port, dashboard = uuid.uuid4().hex, free_port(), free_port()
    env = (
        without_cluster(os.environ)
        | {
            "CLUSTER_OF_A_TEST": mark,
            "HOME": str(tmp_path),  # `ray up` leaves its config there, which also stops Ray's probe
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "RAY_FAKE_CLUSTER": "1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{dashboard}/unused",
            "RAY_TMPDIR": f"/tmp/up-{mark[:8]}",  # its sockets need a short path
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
    )
    (tmp_path / "cluster.yaml").write_text(
        yaml.safe_dump(on_this_machine(tmp_path, port, dashboard))
    )
    address = f"http://127.0.0.1:{dashboard}"

    def ray_command(*words):
        with (tmp_path / "output").open("w+") as output:
            subprocess.run(
                [BIN / "ray", *words], env=env, stdout=output, stderr=output, timeout=900
            )
        return (tmp_path / "output").read_text()

    def submit(**keys):
        job = ["python", "jobs/sft.py", *flags(stage_keys["sft"] | keys)]
        return ray_command("job", "submit", "--address", address, "--", *job)

    def workers():
        token = {"Authorization": f"Bearer {(tmp_path / '.ray/auth_token').read_text().strip()}"}
        answer = requests.get(f"{address}/api/v0/nodes", headers=token, timeout=60).json()
        return [n["state"] for n in answer["data"]["result"]["result"] if not n["is_head_node"]]

    try:
        assert "Ray runtime started" in (
            output := ray_command("up", "-y", "--no-config-cache", tmp_path / "cluster.yaml")
        ), output
        assert workers() == [] and exposed_ports(processes_with(mark)) == []
        assert "can grow to 24 GPU" in submit(num_workers=25)

        output = submit(num_workers=2, **{"resources_per_worker": "{CPU: 2, GPU: 0}"})
        assert "succeeded" in output and "2 x worker (2 CPU)" in output, output
        (folder,) = (path.parent for path in tmp_path.glob("saves/*/all_results.json"))
        assert len(tiny.read_log(folder)) == 3 and len(workers()) >= 2
        wait_for(lambda: "ALIVE" not in workers(), seconds=300)
    finally:
        while left := processes_with(mark):
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
        shutil.rmtree(env["RAY_TMPDIR"], ignore_errors=True)
