"""The manual's commands, configs, links and paths."""

import re
import shlex

import PIL.Image
import pytest

from raytune_llm import reward_function
from raytune_llm.api import read_sweep
from raytune_llm.config.commands import UiConfig
from raytune_llm.config.conformance import read_conformance
from raytune_llm.config.inputs import parse_yaml, read_arguments, read_file
from raytune_llm.config.load import (
    load_eval_configs,
    load_export_config,
    load_infer_config,
    load_serve_config,
    load_train_config,
)
from raytune_llm.config.parse import parse
from raytune_llm.config.stages import STAGES
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.shapes import read_conversation
from raytune_llm.placement.capacity import read_capacity
from tests.support.manual import ROOT, command_lines, fenced

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
LOADERS = {
    "train": load_train_config,
    "check": load_train_config,
    "sweep": read_sweep,
    "eval": load_eval_configs,
    "export": load_export_config,
    "infer": load_infer_config,
    "serve": load_serve_config,
    "chat": load_serve_config,
    "ui": lambda *layers: parse(UiConfig, layers[-1]),
}
# Stands for a config that the reader is expected to write.
USER_CONFIG = {"model_name_or_path": "saves/mine", "dataset": "rows.jsonl"}
# A YAML example is a fragment. For each page: the command it belongs to, and the keys it omits.
FRAGMENT_CONTEXT = {
    "agents.md": ("train", USER_CONFIG | {"stage": "grpo", "reward_funcs": "accuracy"}),
    "data.md": ("train", USER_CONFIG),
    "gpus.md": ("train", USER_CONFIG | {"stage": "grpo", "reward_funcs": "accuracy"}),
    "models.md": ("train", USER_CONFIG),
    "preferences.md": ("train", USER_CONFIG | {"stage": "dpo"}),
    "rewards.md": ("train", USER_CONFIG | {"stage": "grpo"}),
    "rl.md": ("train", USER_CONFIG | {"stage": "ppo", "reward_model": "saves/rm"}),
    "serving.md": ("serve", {}),
    "sweeps.md": ("sweep", USER_CONFIG),
    "training.md": ("train", USER_CONFIG),
}


def blocks(language):
    return [(page.name, text) for page in PAGES for kind, text in fenced(page) if kind == language]


def commands():
    lines = (line for _, text in blocks("sh") for line in command_lines(text))
    ours = re.compile(r"(?:^raytune-llm |python jobs/)(\w+)(?:\.py)?(.*)")
    return [found.groups() for line in lines if (found := ours.search(line))]


def test_the_manual_has_commands_and_configs_to_check():
    assert len(commands()) > 25
    assert {name for name, _ in blocks("yaml")} == FRAGMENT_CONTEXT.keys()


@pytest.mark.parametrize(("command", "rest"), [each for each in commands() if each[0] != "demo"])
def test_a_command_of_the_manual_is_accepted(command, rest, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = shlex.split(rest, comments=True)
    start = {}
    if command == "conformance":
        assert read_conformance(words)
        return
    if words and words[0].endswith(".yaml"):
        name = words.pop(0)
        own = {"model_name_or_path": "saves/mine"} if command == "serve" else USER_CONFIG
        start = read_file(name) if name.startswith("jobs/") else own
    elif command in STAGES:
        start = read_file(f"jobs/configs/{command}.yaml")
    keys = read_arguments(words)[1]
    if command == "check":
        keys.pop("dump", None)
        assert read_capacity(keys.pop("cluster", "1x24")).may_have_gpus
    if command in STAGES:
        assert load_train_config(start, keys).stage == command
    else:
        assert LOADERS[command](start, keys)


@pytest.mark.parametrize(("page", "text"), blocks("yaml"), ids=[n for n, _ in blocks("yaml")])
def test_a_config_of_the_manual_is_accepted(page, text):
    command, context = FRAGMENT_CONTEXT[page]
    fragment = parse_yaml(text)
    assert LOADERS[command](USER_CONFIG if "stage" in fragment else context, fragment)


def test_the_example_rows_can_be_read(tmp_path):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "cat.jpg")
    rows = [line for _, text in blocks("jsonl") for line in text.splitlines()]
    assert len(rows) > 10
    for row in rows:
        conversation = read_conversation(Row(row, Columns(), ImageAccess(str(tmp_path))))
        assert conversation.text or conversation.prompt, row


def test_the_accuracy_examples_have_the_scores_shown():
    page = (ROOT / "docs/rewards.md").read_text()
    completions, scores = zip(
        *re.findall(r"^\| `(.*)` \| ([01]) \|", page, re.MULTILINE), strict=True
    )
    found = reward_function("accuracy")(
        completions=list(completions), solution=["34"] * len(scores)
    )
    assert found == list(map(float, scores))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_paths_exist(page):
    text = page.read_text()
    prose = "".join(text.split("```")[::2])
    for name, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for name in re.findall(r"\b(?:raytune_llm|tests|jobs|docs|serve)/[\w/]+\.\w+", text):
        assert (ROOT / name).exists(), name
