"""`--help`: one screen, and the other keys by section or by search."""

import ast
import re
import sys

import pytest

from raytune_llm import cli
from tests.support.on_ray import ROOT


@pytest.fixture
def shown(capsys):
    def run(*arguments):
        cli.main(arguments)
        return capsys.readouterr().out

    return run


def keys_in(text):
    return re.findall(r"^  --([\w.]+)", text, re.MULTILINE)


def test_every_command_has_one_screen_with_an_example(shown):
    commands = re.findall(r"^  (\w+) ", shown("--help"), re.MULTILINE)
    assert commands == list(cli._COMMANDS)
    for command in commands:
        lines = (text := shown(command, "-h")).splitlines()
        assert len(lines) <= 35 and max(map(len, lines)) <= 100
        assert f"\n  raytune-llm {command} " in text and keys_in(text)


def test_each_section_that_it_names_can_be_shown_and_together_they_hold_every_key(shown):
    named = " ".join(shown("train", "--help").split("one of:")[1].split()).removesuffix(".")
    found = [key for each in named.split(", ") for key in keys_in(shown("train", "-h", each))]
    assert sorted(found) == sorted(keys_in(shown("train", "--help", "all")))


def test_a_search_finds_names_texts_and_choices(shown):
    assert "lora_rank" in keys_in(shown("train", "--help", "LoRA", "rank"))
    assert "lr_scheduler_type" in keys_in(shown("train", "--help=cosine"))
    assert "--pref_beta [dpo]" in shown("train", "--help", "beta")


def test_a_stage_leaves_out_the_keys_of_the_others(shown, monkeypatch, capsys):
    text = shown("train", "--help", "beta", "--stage", "GRPO")
    assert "beta" in keys_in(text) and "pref_beta" not in keys_in(text)
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--help", "beta"])
    cli.run_job("grpo")
    assert capsys.readouterr().out == text


def test_a_stage_shows_its_own_default(shown):
    for stage, default in {"pt": "true", "sft": "false"}.items():
        text = shown("train", "--stage", stage, "--help", "packing")
        assert f"--packing (default: {default})" in text


def test_a_search_that_finds_nothing_says_so(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["serve", "--help", "warmup"])
    assert "No key of `serve` matches `warmup`" in capsys.readouterr().err


def test_no_message_names_a_page_that_pip_does_not_install():
    for file in (ROOT / "raytune_llm").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {each.value for each in nodes if isinstance(each, ast.Expr)}
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        assert not [text for text in texts if re.search(r"docs/\w+\.md", str(text))], file
