import functools
import gc
import json
import logging
import os
import sys
import uuid
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import raytune_llm
from raytune_llm.process import without_collection
from raytune_llm.storage.location import Location
from raytune_llm.training import reports
from raytune_llm.training.reports import _CURVES
from tests.support import tiny
from tests.support.chats import template_in
from tests.support.families import save_family
from tests.support.forked_workers import forked_ray_workers
from tests.support.runs import EPOCHS, stop_after
from tests.support.vision import save_vision_family

transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption(
        "--quick-starts",
        action="store_true",
        help="fork Ray's workers, and spare subprocesses garbage collections (Linux, no GPU)",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with without_collection():
        return (yield)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and transformers


def pytest_runtest_setup(item):
    is_rehearsed = os.environ.get("GPU_REHEARSAL") and item.get_closest_marker("rehearsed")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or is_rehearsed):
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request):
    can_fork = sys.platform == "linux" and not torch.cuda.is_available()
    is_on = request.config.getoption("--quick-starts") and can_fork
    with forked_ray_workers() if is_on else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _plain_logger():
    """The command line gives the package's logger a handler, which would hide it from caplog."""
    yield
    logger = logging.getLogger("raytune_llm")
    logger.handlers.clear()
    logger.propagate = True


@pytest.fixture(scope="session", autouse=True)
def _no_curves():
    """To draw them is two thirds of a tiny run. A test that looks at them asks for `curves`."""
    with mock.patch("raytune_llm.training.reports._CURVES", ()):
        yield


@pytest.fixture
def curves(monkeypatch):
    monkeypatch.setattr(reports, "_CURVES", _CURVES)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Takes a name of `FAMILIES`, and gives the folder of its checkpoint. Do not write to it."""
    return functools.cache(lambda name: save_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def vision_family(tmp_path_factory):
    """The same for a name of `VISION_FAMILIES`, whose checkpoint has a real processor."""
    return functools.cache(lambda name: save_vision_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def template(model_folder):
    return template_in(model_folder)


@pytest.fixture
def template_of(tmp_path):
    """Takes the template's settings, then the tokenizer's."""

    def make(settings=None, **tokenizer):
        tiny.make_tokenizer(**tokenizer).save_pretrained(tmp_path / "tokenizer")
        return template_in(tmp_path / "tokenizer", **(settings or {}))

    return make


@pytest.fixture
def check(tmp_path, model_folder):
    """Runs `check`, and gives its figures with the dump's lines under `groups`."""

    def run(dataset, **keys):
        dump, keys = tmp_path / "dump.out", {"model_name_or_path": model_folder} | keys
        found = raytune_llm.check(dataset=dataset, dump=dump, **keys)
        return found | {"groups": [json.loads(line) for line in dump.read_text().splitlines()]}

    logging.getLogger("raytune_llm").addHandler(logging.NullHandler())  # leaves messages to caplog
    logging.getLogger("raytune_llm").setLevel(logging.INFO)
    return run


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    tokenizer = tiny.make_tokenizer(template=None, adds_bos=True, model_max_length=64)
    return tiny.save_model(tmp_path_factory.mktemp("bert"), tiny.make_classifier(), tokenizer)


@pytest.fixture(scope="session")
def stage_keys(tmp_path_factory, model_folder, classifier_folder):
    """For each stage, the keys of a small fp32 run on rows of unequal length."""
    folder = tmp_path_factory.mktemp("data")
    common = {
        "model_name_or_path": model_folder,
        "torch_dtype": "float32",
        "global_batch_size": 5,
        "max_steps": 3,
        "learning_rate": 1e-2,
    }
    answers = tiny.write_rows(folder / "answers.jsonl", tiny.sft_rows(11))
    pairs = tiny.write_rows(folder / "pairs.jsonl", tiny.pair_rows(11))
    rollouts = {"reward_model": classifier_folder, "max_completion_length": 12, "ppo_epochs": 2}
    groups = {"reward_model": classifier_folder, "max_completion_length": 12}
    groups |= {"num_generations": 3, "global_batch_size": 15}
    teacher = tiny.save_model(tmp_path_factory.mktemp("teacher"), tiny.make_model(hidden_size=48))
    taught = {"teacher_model": teacher, "max_completion_length": 12}
    texts = tiny.write_rows(
        folder / "texts.jsonl", [{"text": r["output"]} for r in tiny.sft_rows(11)]
    )
    labelled = tiny.write_rows(folder / "labelled.jsonl", tiny.labelled_rows(11))
    return {
        "pt": {"stage": "pt", "dataset": texts, "packing": False, **common},
        "kto": {"stage": "kto", "dataset": labelled, **common},
        **{
            name: {"stage": name, "dataset": pairs, **common}
            for name in ("dpo", "orpo", "cpo", "simpo")
        },
        "sft": {"stage": "sft", "dataset": answers, **common},
        "rm": {"stage": "rm", "dataset": pairs, **common},
        "ppo": {"stage": "ppo", "dataset": answers, **common, **rollouts},
        "grpo": {"stage": "grpo", "dataset": answers, **common, **groups},
        "gkd": {"stage": "gkd", "dataset": answers, **common, **taught},
    }


@pytest.fixture
def train(tmp_path, stage_keys):
    """Runs a stage in this process, and returns its run folder."""
    from raytune_llm.config.load import load_train_config
    from raytune_llm.config.objects import objects_named
    from raytune_llm.worker import train_locally

    def run(stage, name="run", adjust=lambda context: context, **keys):
        folder = tmp_path / name
        with objects_named(keys) as keys:
            config = load_train_config(stage_keys[stage], keys, {"output_dir": folder})
            train_locally(config, adjust)
        return folder

    return run


@pytest.fixture(scope="module")
def cluster():
    from tests.support.on_ray import embedded_cluster  # most tests need no Ray

    with embedded_cluster() as environment:
        yield environment


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real datasets are not beside the checkout")
    return folder


@pytest.fixture
def stopped(train, tmp_path):
    """After step 5 of 6, with checkpoints at 2 and 4."""
    with pytest.raises(KeyboardInterrupt):
        train("sft", adjust=stop_after(5), save_steps=2, **EPOCHS)
    return tmp_path / "run"


@pytest.fixture
def unbroken(train):
    return train("sft", "unbroken", **EPOCHS)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return Location(f"mock:///{uuid.uuid4().hex}/my run")


@pytest.fixture
def export(tmp_path):
    def run(model, name="merged", **keys):
        gaps = raytune_llm.export(model_name_or_path=model, export_dir=tmp_path / name, **keys)
        return tmp_path / name, gaps

    return run
