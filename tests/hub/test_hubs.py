"""The real hub clients against a local stand-in. They read its address as they are imported."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from raytune_llm.config.model import HubSettings
from raytune_llm.data.chat.named import named_formats
from raytune_llm.errors import UserError
from raytune_llm.hub.repo import catalogue, find_repo
from tests.support import tiny
from tests.support.hub_server import TOKEN, Hub
from tests.support.models import logits, reloaded

TRAIN = (
    "import json, sys; from raytune_llm.config.load import load_train_config as load;"
    "from raytune_llm.worker import train_locally;"
    "train_locally(load(json.loads(sys.argv[1])))"
)


@pytest.fixture
def hub(tmp_path):
    with Hub() as server:
        server.env = {
            k: v for k, v in os.environ.items() if not k.startswith(("HF_", "MODELSCOPE"))
        }
        server.env |= {
            "HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": server.url,
            "HF_HUB_DISABLE_XET": "1",
            "MODELSCOPE_ENDPOINT": server.url,
            "NO_PROXY": "127.0.0.1",
        }
        yield server
        server.shutdown()


def command(hub, name, **keys):
    flags = [f"--{key}={value}" for key, value in keys.items()]
    line = [sys.executable, "-m", "raytune_llm", name, *flags]
    return subprocess.run(line, env=hub.env, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf", pytest.param("ms", marks=pytest.mark.exhaustive)])
def test_two_workers_download_a_gated_revision_once(hub, stage_keys, tmp_path, name):
    """By its catalogue name. The tokenizer has no template, so it gets the family's."""
    id = {"hf": "01-ai/Yi-34B-Chat", "ms": "01ai/Yi-34B-Chat"}[name]
    hub.publish(id, "v2", Path(tiny.save_model(tmp_path / "m", None, tiny.make_tokenizer(None))))
    hub.repos[id, "v2"]["pytorch_model.bin"] = b"a copy that is not needed"
    hub.gated.add(id)
    hub.env["USE_MODELSCOPE_HUB"] = str(int(name == "ms"))
    access = {"cache_dir": str(tmp_path / "cache"), f"{name}_hub_token": TOKEN}
    keys = (
        stage_keys["sft"] | access | {"model_name_or_path": "yi-34b-chat", "model_revision": "v2"}
    )
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", TRAIN, json.dumps(keys | {"output_dir": str(tmp_path / run)})],
            env=hub.env,
        )
        for run in "ab"
    ]
    assert [worker.wait(300) for worker in workers] == [0, 0]
    assert (hub.downloads["model.safetensors"], hub.downloads["pytorch_model.bin"]) == (1, 0)
    assert list((tmp_path / "cache").rglob("model.safetensors"))
    assert "<|im_start|>" in (tmp_path / "a/chat_template.jinja").read_text()
    assert not any(TOKEN.encode() in file.read_bytes() for file in (tmp_path / "a").iterdir())
    assert not any("internalAcceleration" in path for path in hub.paths)

    del hub.env["USE_MODELSCOPE_HUB"]  # the run folder knows its base's hub and revision
    done = command(
        hub, "export", model_name_or_path=tmp_path / "a", export_dir=tmp_path / "out", **access
    )
    assert done.returncode == 0, done.stderr
    assert hub.downloads["model.safetensors"] == 1


def test_a_gated_model_is_downloaded_to_a_folder_with_its_token(hub, model_folder, tmp_path):
    hub.publish("some/gated", "v2", Path(model_folder))
    hub.repos["some/gated", "v2"] |= {"original/model.safetensors": b"1", "pytorch_model.bin": b"2"}
    hub.gated.add("some/gated")
    repo = f"Repo('some/gated', 'hf', 'v2', '{tmp_path}/cache', '{TOKEN}')"
    program = f"from raytune_llm.hub.repo import Repo; print({repo}.folder())"
    folder = subprocess.check_output([sys.executable, "-c", program], env=hub.env, text=True)
    assert sorted(os.listdir(folder.strip())) == sorted(os.listdir(model_folder))  # noqa: PTH208


@pytest.mark.slow
def test_a_gated_or_missing_model_is_named(hub, stage_keys, model_folder):
    hub.publish("some/gated", "main", Path(model_folder))
    hub.gated.add("some/gated")
    for name, modelscope, message in [
        ("some/gated", "0", "It is gated: accept its terms"),
        ("some/absent", "0", "Cannot open the model some/absent"),
        ("some/absent", "1", "ModelScope cannot give a model of that name"),
    ]:
        hub.env["USE_MODELSCOPE_HUB"] = modelscope
        done = command(hub, "check", **stage_keys["sft"] | {"model_name_or_path": name})
        assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert not hub.downloads


@pytest.mark.slow
def test_a_hub_adapter_is_exported_with_its_base_and_pushed_over_old_shards(hub, train, tmp_path):
    hub.publish("me/adapter", "main", folder := train("sft"))
    theirs = {"notes.txt": b"x", "model_backup.safetensors": b"y"}
    hub.repos["me/tuned", "main"] = {"model-00009-of-00009.safetensors": b"old"} | theirs
    keys = {"model_name_or_path": "me/adapter", "export_dir": tmp_path / "out"}
    keys |= {"push_to_hub": True, "hub_model_id": "me/tuned"}
    refused = command(hub, "export", hf_hub_token="hf_wrong", **keys)
    assert refused.returncode == 2 and "a token that may write" in refused.stderr
    assert "hf_wrong" not in refused.stderr and not (tmp_path / "out").exists()

    done = command(hub, "export", hf_hub_token=TOKEN, **keys)
    assert done.returncode == 0, done.stderr
    written = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert hub.repos["me/tuned", "main"] == written | theirs
    assert hub.private == {"me/tuned"}
    torch.testing.assert_close(
        logits(reloaded(tmp_path / "out")), logits(reloaded(folder)), atol=1e-4, rtol=0
    )


def test_the_catalogue_names_each_model_once_with_a_template_that_exists():
    assert len({entry.name.lower() for entry in catalogue()}) == len(catalogue()) > 150
    assert {entry.template for entry in catalogue()} <= {"", *named_formats()}
    assert all(entry.hf.count("/") == 1 and entry.lora_target for entry in catalogue())


def test_a_name_or_an_id_is_turned_into_the_chosen_hubs_id(monkeypatch):
    assert find_repo("llama2-7b-chat", HubSettings()).name == "meta-llama/Llama-2-7b-chat-hf"
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    assert find_repo("google/gemma-2-2b", HubSettings()).name == "LLM-Research/gemma-2-2b"
    assert TOKEN not in repr(find_repo("some/other", HubSettings(ms_hub_token=TOKEN)))
    with pytest.raises(UserError, match="ModelScope does not have XuanYuan-70B"):
        find_repo("XuanYuan-70B", HubSettings())


@pytest.mark.slow
def test_importing_bitsandbytes_asks_no_hub_for_a_kernel(hub):
    script = "import raytune_llm.models.loading, bitsandbytes, kernels"
    subprocess.run([sys.executable, "-c", script], env=hub.env, check=True)
    assert hub.paths == []


READ = """
import json, os, pickle, sys
from raytune_llm.config.load import load_train_config
from raytune_llm.data.sources.find import find_sources
from raytune_llm.errors import UserError

def only_the_hub(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("looked up", arguments[0], file=sys.stderr)
        raise OSError

sys.addaudithook(only_the_hub)
found = []
for keys, variables in json.loads(sys.argv[1]):
    os.environ.update(variables)
    (source,) = find_sources(load_train_config({"model_name_or_path": "m"} | keys))["train"]
    for name in variables:  # the reader's process has neither the config nor the environment
        del os.environ[name]
    print(source, file=sys.stderr)
    try:
        found.append([json.loads(row.text) for row in pickle.loads(pickle.dumps(source)).rows()])
    except UserError as error:
        found.append(str(error))
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_private_dataset_needs_its_hubs_token_and_never_shows_it(hub, tmp_path):
    """Each case has a dataset of its own, so that none is read from a cache."""
    rows, wrong = [{"prompt": "q", "completion": "a"}], "hf_the_wrong_token"
    streaming = {"streaming": True, "max_steps": 1}
    cases = [
        ("hf::me/option", {"hf_hub_token": TOKEN}, {"HF_TOKEN": wrong}, rows),
        ("hf::me/variable", {}, {"HF_TOKEN": TOKEN}, rows),
        ("hf::me/stream", {"hf_hub_token": f"{TOKEN}\n"} | streaming, {}, rows),
        ("registered", {"hf_hub_token": TOKEN, "dataset_dir": str(tmp_path)}, {}, rows),
        ("hf::me/none", {"ms_hub_token": TOKEN}, {}, "without a token. If it is private or gated"),
        ("hf::me/gated", {}, {}, "or gated, set `hf_hub_token` or HF_TOKEN"),
        ("hf::me/wrong", {"hf_hub_token": wrong}, {}, "give the dataset me/wrong to this token"),
        ("hf::me/split", {"hf_hub_token": TOKEN, "split": "x"}, {}, "the subset and the split"),
        ("ms::ms/option", {"ms_hub_token": TOKEN}, {}, rows),
        ("ms::ms/variable", {}, {"MODELSCOPE_API_TOKEN": TOKEN}, rows),
        ("ms::ms/none", {"hf_hub_token": TOKEN}, {}, "set `ms_hub_token` or MODELSCOPE_API_TOKEN"),
        ("ms::ms/wrong", {"ms_hub_token": wrong}, {}, "give the dataset ms/wrong to this token"),
    ]
    (tmp_path / "dataset_info.json").write_text('{"registered": {"hf_hub_url": "me/entry"}}')
    for id in [name.partition("::")[2] or "me/entry" for name, *_ in cases]:
        branch = "master" if id.startswith("ms") else "main"
        hub.repos[id, branch] = {"train.jsonl": json.dumps(rows[0]).encode()}
        (hub.gated if "gated" in id else hub.private).add(id)

    asked = json.dumps([(keys | {"dataset": name}, env) for name, keys, env, _ in cases])
    line = [sys.executable, "-c", READ, asked]
    done = subprocess.run(line, env=hub.env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "looked up" not in done.stderr, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    for (name, *_, expected), found in zip(cases, results, strict=True):
        assert found == rows if expected == rows else expected in found, (name, found)
    cached = [file.read_bytes() for file in (tmp_path / "home").rglob("*") if file.is_file()]
    for text in [done.stdout.encode(), done.stderr.encode(), *cached]:
        assert TOKEN.encode() not in text and wrong.encode() not in text


def test_a_token_that_cannot_be_a_header_is_refused_without_being_shown():
    with pytest.raises(UserError, match="`hf_hub_token` or HF_TOKEN has a space") as refusal:
        find_repo("some/other", HubSettings(hf_hub_token=f"{TOKEN}\nmore"))
    assert TOKEN not in str(refusal.value)
