"""The tutorial's own files and commands, taken from its page and run in an empty folder."""

import json
import os
import re
import runpy
import shlex
import statistics
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest

from raytune_llm import cli
from raytune_llm.evaluation.comparison import Comparison
from raytune_llm.worker import train_locally
from tests.support import serving
from tests.support.manual import ROOT, command_lines, fenced

PAGE = ROOT / "docs/tutorial.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Step:
    command: str
    quoted: list[str] = field(default_factory=list)  # the lines of its output that the page shows


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Saves each Python block under the name in its first line, in the working folder."""
    monkeypatch.chdir(tmp_path)
    found = []
    for language, text in fenced(PAGE):
        if language == "python":
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
        elif language == "sh":
            found += map(Step, command_lines(text))
        elif language == "text":
            found[-1].quoted += [line for line in text.splitlines() if line.strip(" .")]
    return found


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_the_data_is_as_shown_and_the_test_rows_are_held_out(steps):
    runpy.run_path("make_data.py")
    train, prompts, test = (rows_of(f"{name}.jsonl") for name in ("train", "prompts", "test"))
    assert [len(train), len(prompts), len(test)] == [40, 160, 100]
    assert json.loads(dict(fenced(PAGE))["jsonl"]) == train[0]
    assert not any("completion" in row for row in prompts)
    assert not {row["prompt"] for row in test} & {row["prompt"] for row in train + prompts}


def test_the_reward_is_full_for_each_label_and_falls_with_each_wrong_field(steps):
    runpy.run_path("make_data.py")
    reward, rows = runpy.run_path("reward.py")["valid_fields"], rows_of("test.jsonl")
    labels = [row["completion"] for row in rows]
    assert reward(prompts=[row["prompt"] for row in rows], completions=labels) == [1] * 100

    right = {"name": "Tom", "count": 4, "item": "mugs", "city": "Oslo"}
    scores = {
        json.dumps(right | {"name": "Please"}): 1,  # the flaw that the page points out
        json.dumps(right | {"name": "John"}): 0.75,
        json.dumps(right | {"city": "oslo", "count": 5}): 0.5,
        **dict.fromkeys(["{}", "[]", "4", "Here is the order:"], 0),
    }
    prompts = ["this is tom. please send 4 mugs to oslo."] * len(scores)
    assert reward(prompts=prompts, completions=list(scores)) == list(scores.values())


def test_every_command_runs_on_a_tiny_model_without_ray(steps, model_folder, monkeypatch):
    def here(work):
        return work.start(serving.CPU)(list(work.items()))

    servers = []
    monkeypatch.setattr(cli, "run_config", train_locally)
    monkeypatch.setattr(cli, "evaluate_configs", lambda each: Comparison.prepare(each).run(here))
    monkeypatch.setattr(cli, "serve_config", servers.append)
    for step in steps:
        program, *words = shlex.split(step.command.replace(MODEL, model_folder), comments=True)
        if program == "python":
            runpy.run_path(*words)
            for path in Path().glob("*.jsonl"):  # a step's worth is enough
                path.write_text("".join(path.read_text().splitlines(keepends=True)[:8]))
        elif program == "curl":
            (config,), url = servers, urlsplit(next(w for w in words if w.startswith("http")))
            assert (url.hostname, url.port) == (config.api.host, config.api.port)
            body = json.loads(words[words.index("-d") + 1]) | {"max_tokens": 4}
            reply = serving.client_of(config).post(url.path, json=body)
            assert reply.status_code == 200, reply.text
        else:
            assert program == "raytune-llm"
            cli.main(words)
    assert Path("exports/orders/model.safetensors").exists()


def follow(steps, folder):
    """Runs the commands as a user would. Gives each one's output.

    `transcript.txt` gets the outputs and times too, for whoever updates the page.
    """
    from tests.support.on_ray import BIN, free_port, wait_for, without_cluster  # it imports Ray

    port, outputs = free_port(), []
    env = without_cluster(os.environ) | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as server, (folder / "transcript.txt").open("w", buffering=1) as transcript:
        for step in steps:
            if not step.command.startswith("curl"):
                server.close()
            command, start = step.command.replace("8000", str(port)), time.monotonic()
            if command.startswith("raytune-llm serve"):
                server.enter_context(serving.serving(shlex.split(command), env, folder, port))
                wait_for(lambda: "Serving" in (folder / "output").read_text(), seconds=60)
                output = (folder / "output").read_text()
            else:
                done = subprocess.run(command, shell=True, env=env, **pipes)
                assert done.returncode == 0, done.stdout
                output = done.stdout
            transcript.write(f"$ {command}\n{output}[{time.monotonic() - start:.0f} s]\n\n")
            outputs.append(output)
    return outputs


def wording(text):
    """Without the figures and the dtype, which depend on the CPU."""
    return re.sub(r"[-+]?\d[\d.,:]*(e-\d+,?)?|b?float\d+", "#", " ".join(text.split()))


def exact_share(path, is_lower_case):
    pairs = zip(rows_of("test.jsonl"), rows_of(f"{path}/generated_predictions.jsonl"), strict=True)
    return statistics.mean(
        found["predict"] == row["completion"]
        for row, found in pairs
        if row["prompt"].islower() == is_lower_case
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_real_model_prints_and_improves_as_the_page_says(steps, tmp_path):
    try:
        huggingface_hub.hf_hub_download(MODEL, "config.json")
    except OSError:
        pytest.skip(f"needs {MODEL}")
    outputs = follow(steps, tmp_path)

    base, sft = json.loads(Path("evals/sft/scores.json").read_text()).values()
    assert base["exact_match"]["mean"] == 0
    assert sft["exact_match"]["low"] > 0.3
    assert exact_share("evals/sft/2-sft", is_lower_case=False) > 0.75
    assert exact_share("evals/sft/2-sft", is_lower_case=True) < 0.5

    grpo = json.loads(Path("evals/grpo/scores.json").read_text())["saves/grpo"]
    assert grpo["exact_match"]["low"] > 0.1
    assert grpo["rewards/valid_fields"]["low"] > 0
    assert exact_share("evals/grpo/2-grpo", is_lower_case=False) > 0.75
    assert exact_share("evals/grpo/2-grpo", is_lower_case=True) > 0.75

    for step, output in zip(steps, outputs, strict=True):
        assert [line for line in step.quoted if wording(line) not in wording(output)] == [], output
