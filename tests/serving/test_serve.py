"""The API on real Ray Serve, started as a user starts it and driven by the official client."""

import json
import os
import random
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import openai
import psutil
import pytest
import ray
import requests
from ray import serve
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

import raytune_llm
from raytune_llm.models.hardware import Hardware
from tests.support import tiny
from tests.support.chats import turns
from tests.support.forked_workers import without_forks
from tests.support.mmlu import prepared, write_mmlu
from tests.support.models import reloaded
from tests.support.on_ray import (
    BIN,
    ROOT,
    applications,
    free_port,
    is_alive,
    replicas,
    started,
    wait_for,
    without_cluster,
    write_config,
)
from tests.support.seeing import about, answer_of, asking
from tests.support.serving import ASK, expected, serving
from tests.support.vision import image_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

ENDLESS = {"max_tokens": 90_000, "logit_bias": {str(id): -100 for id in range(5)}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    base = tiny.save_model(root / "base", tiny.make_model(max_position_embeddings=100_000))
    for seed, name in enumerate(("one", "two")):
        tiny.save_adapter(root / name, base, seed)
    return root


def said(client, model, **fields):
    return client.chat.completions.create(model=model, **ASK | fields).choices[0].message.content


def assert_scores(client):
    scored = client.post("/score/evaluation", cast_to=object, body={"messages": ["good"]})
    inputs = tiny.make_tokenizer(adds_bos=True)("good", return_tensors="pt")
    first, second = tiny.make_classifier()(**inputs).logits[0].tolist()
    assert scored["scores"] == [pytest.approx(second - first, abs=1e-5)]


def one_machine_recipe():
    recipe = (ROOT / "docs/clusters.md").read_text().split("```")[1].partition("ray start")[0]
    exported = dict(re.findall(r"(RAY_\w+)=(\S*)", recipe))
    assert exported["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"  # before anything listens
    assert exported["RAY_USAGE_STATS_ENABLED"] == "0" and "touch ~/ray_bootstrap_config" in recipe
    return exported


@contextmanager
def serve_run(folder, **variables):
    """With no cluster. The rest of the environment is what the manual's recipe exports."""
    shutil.copytree(ROOT / "serve", folder / "serve")
    (folder / "ray_bootstrap_config.yaml").touch()
    env = without_cluster(os.environ) | one_machine_recipe() | {"HOME": str(folder)} | variables
    with serving([BIN / "serve", "run", "serve/app.py"], env, folder) as client:
        yield client


@pytest.mark.exhaustive
def test_serve_run_with_no_config_serves_the_last_demo(models, classifier_folder, tmp_path):
    (demo := tmp_path / "saves/demo-1").mkdir(parents=True)
    keys = {"model_name_or_path": str(models / "one"), "reward_model": classifier_folder}
    (demo / "serve.yaml").write_text(json.dumps(keys | {"torch_dtype": "float32"}))
    with serve_run(tmp_path) as client:
        assert said(client, "one") == expected(reloaded(models / "one"))
        assert_scores(client)


def test_serve_run_with_a_config_scores_keeps_its_limits_and_aborts_a_leaving_clients_request(
    models, classifier_folder, tmp_path
):
    keys = {"model_name_or_path": models / "base", "torch_dtype": "float32", "api_key": "key"}
    keys |= {"max_num_seqs": 1, "max_queued_requests": 2, "max_body_bytes": 2000}
    keys["reward_model"] = classifier_folder
    with serve_run(tmp_path, RAYTUNE_LLM_CONFIG=write_config(tmp_path, keys)) as client:
        assert_scores(client)
        create, fields = client.chat.completions.create, ASK | ENDLESS | {"model": "base"}
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        with pytest.raises(openai.APIStatusError, match="2,000 bytes"):
            said(client, "base", messages=turns("a" * 2000))

        with ThreadPoolExecutor(2) as pool, create(stream=True, **fields) as stream:
            next(stream)
            both = [pool.submit(said, client, "base") for _ in range(2)]
            (refused,), (waiting,) = wait(both, 60, FIRST_COMPLETED)
        assert isinstance(refused.exception(), openai.RateLimitError)
        assert waiting.result() == expected(tiny.make_model())
        with pytest.raises(openai.APITimeoutError):
            create(timeout=2, **fields)
        assert said(client, "base") == expected(tiny.make_model())


def test_sigterm_lets_a_stream_finish_and_then_stops_the_server(models, tmp_path):
    port = free_port()
    keys = {"model_name_or_path": models / "base", "torch_dtype": "float32", "port": port}
    command = [
        BIN / "raytune-llm",
        "serve",
        write_config(tmp_path, keys | {"shutdown_timeout": 15}),
    ]
    with started(command, without_forks(without_cluster(os.environ))) as process:
        next(line for line in process.stdout if line.startswith("Serving"))
        its_own = psutil.Process(process.pid).children(recursive=True)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
        ask = partial(client.chat.completions.create, stream=True, **ASK | ENDLESS, model="base")
        with ask() as endless, ask(max_tokens=200) as short:
            next(endless), next(short)
            os.killpg(process.pid, signal.SIGTERM)  # as `timeout` does
            long_after = time.monotonic() + 10  # Ray's own handler ends the cluster within 3 s
            assert list(short)[-1].choices[0].finish_reason == "length"
            while time.monotonic() < long_after:
                assert next(endless).choices[0].finish_reason is None
            assert requests.get(f"http://127.0.0.1:{port}/health").status_code == 503
            with pytest.raises(openai.APIError, match="shutting down"):
                list(endless)
        assert process.communicate(timeout=120)[0] == "Stopped.\n" and process.returncode == 143
        wait_for(lambda: not any(map(is_alive, its_own)), seconds=30)


@pytest.mark.exhaustive
def test_serve_run_on_a_running_cluster_gets_the_config_that_its_shell_names(
    cluster, vision_family, tmp_path
):
    """The cluster has neither the variable nor that working folder."""
    shutil.copytree(vision_family("gemma3"), base := tmp_path / "base")
    tiny.save_adapter(tmp_path / "mine", base, 0, target_modules=".*language_model.*_proj")
    keys = {"model_name_or_path": "base", "api_key": "key", "torch_dtype": "float32"}
    write_config(tmp_path, keys | {"adapters": {"mine": "mine"}})
    env = cluster | {"RAYTUNE_LLM_CONFIG": "config.yaml"}
    with serving([BIN / "serve", "run", ROOT / "serve/app.py"], env, tmp_path) as client:
        assert [each.id for each in client.models.list()] == ["base", "mine"]
        own = answer_of(base, [asking("<image>What is it?", image_of(0))], tmp_path / "mine")
        assert said(client, "mine", messages=about(image_of(0)), max_tokens=6, temperature=0) == own
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


def test_infer_writes_a_line_for_each_row_in_order(cluster, models, tmp_path):
    rows = [{"prompt": tiny.words(random.Random(n), 9), "id": n} for n in range(40)]
    rows[17] = {"prompt": "x" * 300}
    keys = {"model_name_or_path": models / "one", "torch_dtype": "float32", "max_new_tokens": 12}
    keys |= {"max_num_seqs": 2, "kv_cache_tokens": 200, "num_workers": 2}
    dataset, output = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "new/out.jsonl"
    output.parent.mkdir()
    (link := tmp_path / "new/out.jsonl.partial").symlink_to(dataset)
    assert raytune_llm.infer(dataset=dataset, output_file=output, **keys) == {
        "rows": 40,
        "failed": 1,
    }
    found, model = list(map(json.loads, output.read_bytes().splitlines())), reloaded(models / "one")
    assert link.is_symlink() and list(map(json.loads, link.read_bytes().splitlines())) == rows
    assert [record["input"] for record in found] == rows and "takes 200" in found[17]["error"]
    assert all(
        each["predict"] == expected(model, turns(each["input"]["prompt"])) for each in found[::5]
    )


@pytest.mark.exhaustive
def test_eval_on_two_replicas_equals_one_process(cluster, model_folder, tmp_path):
    keys = {"model_name_or_path": model_folder, "torch_dtype": "float32", "max_num_seqs": 2}
    keys |= {"task": "mmlu", "task_dir": write_mmlu(tmp_path), "n_shot": 2}
    found = raytune_llm.evaluate(**keys, num_workers=2, save_dir=tmp_path / "out")
    exam = prepared(**keys)
    chosen = json.loads((tmp_path / "out/results.json").read_text())
    assert [letter for subject in chosen.values() for letter in subject.values()] == [
        record["choice"]
        for record in exam.start(Hardware.detect("float32", gpu=False))(list(exam.items()))
    ]
    assert found[model_folder]["Average"]["count"] == 24


@pytest.mark.exhaustive
def test_a_run_predicts_its_held_out_rows_with_the_model_that_it_saved(
    cluster, stage_keys, tmp_path
):
    keys = {"val_size": 3, "predict_with_generate": True, "max_new_tokens": 12, "do_sample": False}
    found = raytune_llm.train(**stage_keys["sft"], **keys, output_dir=tmp_path / "run")
    lines = (tmp_path / "run/generated_predictions.jsonl").read_bytes().splitlines()
    lines, model = list(map(json.loads, lines)), reloaded(tmp_path / "run")
    assert len(lines) == 3
    for line in lines:
        assert line["predict"] == expected(model, turns(line["input"]["instruction"]))
    assert found["predict_bleu-4"] == pytest.approx(sum(x["scores"]["bleu-4"] for x in lines) / 3)


class TestReplicas:
    """One app, which starts with one replica and may have two."""

    @pytest.fixture(scope="class")
    @staticmethod
    def client(cluster, models, tmp_path_factory):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        keys = {"model_name_or_path": models / "base", "torch_dtype": "float32", "port": port}
        keys |= {"adapters": {"one": models / "one"}, "adapter_dir": models}
        keys["deployments"] = {"policy": {"num_replicas": "1-2", "target_requests": 2}}
        folder = tmp_path_factory.mktemp("server")
        command = [BIN / "raytune-llm", "serve", write_config(folder, keys)]
        with serving(command, cluster, folder, port) as client:
            client.post("/load_lora_adapter", cast_to=object, body={"lora_name": "two"})
            yield client
        assert applications() == set()
        assert (folder / "output").read_text().endswith("Stopped.\n")

    @pytest.fixture(scope="class")
    @staticmethod
    def answers(models):
        loaded = {name: reloaded(models / name) for name in ("base", "one", "two")}
        cases = [(list(loaded)[n % 3], "a red lamp " * (1 + n)) for n in range(16)]
        return {case: expected(loaded[case[0]], turns(case[1]), 24) for case in cases}

    @staticmethod
    def ask(client, case):
        return said(client, case[0], messages=turns(case[1]), max_tokens=24)

    def test_16_requests_at_once_equal_generate_alone_beside_one_that_is_too_long(
        self, client, answers
    ):
        with ThreadPoolExecutor(17) as pool:
            too_long = pool.submit(said, client, "base", messages=turns("x" * 100_000))
            assert list(pool.map(lambda case: self.ask(client, case), answers)) == [
                *answers.values()
            ]
        assert too_long.exception().code == "context_length_exceeded"

    def test_a_run_samples_from_it_and_is_taught_by_it(self, client, train, models):
        """The server has the student's base, so it teaches as the reference would."""
        url = str(client.base_url)
        keys = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
        keys |= {
            "teacher_model_server": url,
            "temperature": 1,
            "model_name_or_path": models / "base",
        }
        first, *_, last = tiny.read_log(train("grpo", models / "run", **keys))
        assert max(first["sampler_gap"], last["sampler_gap"]) < 1e-4
        assert first["teacher_kl"] < 1e-8 and last["teacher_kl"] == pytest.approx(
            last["kl"], abs=1e-4
        )
        assert last["kl"] > 1e-3 and [each.id for each in client.models.list()] == [
            "base",
            "one",
            "two",
        ]

    def test_ray_exports_the_samplers_metrics(self, client):
        said(client, "base")

        def exported(name):
            address = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}"
            lines = requests.get(
                address, headers=get_auth_headers_if_auth_enabled({}), timeout=60
            ).text
            return re.findall(rf'^ray_raytune_llm_{name}{{.*"policy".*}} (.+)', lines, re.MULTILINE)

        for name in ("generated_tokens_total", "time_to_first_token_seconds_count"):
            assert float(wait_for(lambda name=name: exported(name), seconds=300)[0]) >= 1
        assert exported("queue_length") and exported("tokens_per_second")

    @pytest.mark.exhaustive
    def test_load_adds_a_replica_and_to_lose_one_breaks_only_its_streams(self, client, answers):
        done, has_broken, answered = threading.Event(), threading.Event(), []

        def keep_asking(cases):
            while not done.is_set():
                answered.extend(self.ask(client, case) == answers[case] for case in cases)

        def listen(stream):
            with stream:
                for _ in stream:
                    if has_broken.is_set():
                        return

        def running():
            policy = serve.status().applications["llm"].deployments["policy"]
            return policy.replica_states.get("RUNNING") == 2 and len(replicas(":policy")) == 2

        with ThreadPoolExecutor(16) as pool:
            try:
                askers = [pool.submit(keep_asking, [*answers][n::4]) for n in range(4)]
                wait_for(running)
                create, fields = client.chat.completions.create, ASK | ENDLESS
                streams = [create(model="two", stream=True, **fields) for _ in range(10)]
                listeners = [pool.submit(listen, stream) for stream in streams]
                (lost := replicas(":policy")[0]).kill()
                wait_for(lambda: any(each.done() for each in listeners), seconds=60)
                has_broken.set()
                wait_for(lambda: lost not in replicas(":policy") and running())
                before = len(answered)
                wait_for(lambda: len(answered) > before + 32 or any(each.done() for each in askers))
            finally:
                done.set()
                has_broken.set()
        assert [each.exception() for each in askers] == [None] * 4 and all(answered)
        assert any("was lost" in str(each.exception()) for each in listeners)
