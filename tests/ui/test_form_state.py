"""What a form holds, without a browser."""

import logging
from dataclasses import replace

import pytest

from raytune_llm.api import read_sweep
from raytune_llm.config.commands import UiSettings
from raytune_llm.config.load import load_export_config, load_train_config
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError
from raytune_llm.ui.folders import AllowedFolders
from raytune_llm.ui.form_state import FormState
from raytune_llm.ui.submission import Submission
from raytune_llm.ui.suggestions import Suggestions

BASE = "dataset: c/d\noutput_dir: out\n"


def pasted(text, command="train", **values):
    return FormState.initial(command).edited(values | {"other_keys": text})


@pytest.mark.parametrize(
    "text",
    [
        "model_name_or_path: a/b\nstage: PT\nlearning_rate: 1.0e-5\nresources_per_worker.CPU: 2",
        "model: a/b\nrlhf_type: dpo\ntuner_type: full\nmax_length: 512\nbeta: 0.2",
        "model_name_or_path: a/b\nstage: dpo\npref_loss: simpo\nbf16: true\nplot_loss: true",
        "model_name_or_path: a/b\nfinetuning_type: lora\ncutoff_len: 2048\nlora_target: [q, v]",
    ],
)
def test_a_pasted_config_is_all_in_fields_and_runs_as_its_file_would(text):
    state = pasted(BASE + text).filled()
    assert state.other_keys == ""
    untouched = {key: entry.shown(state.values.get(key)) for key, entry in state.fields.items()}
    keys = state.edited(untouched).submission().keys
    assert load_train_config(keys) == load_train_config(parse_yaml(BASE + text))


def test_a_pasted_sweep_or_export_fills_its_form():
    text = BASE + "model: a/b\nsweep: {num_samples: 3, space: {lora_rank: {grid: [4, 8]}}}"
    state = pasted(text, "sweep").filled()
    assert (state.other_keys, state.values["sweep.num_samples"]) == ("", "3")
    assert read_sweep(state.submission().keys) == read_sweep({"stage": "sft"}, parse_yaml(text))

    text = "model: a/b\noutput_dir: out"
    state = pasted(text, "export").filled()
    assert state.values == {"model_name_or_path": "a/b", "export_dir": "out"}
    assert load_export_config(state.submission().keys) == load_export_config(parse_yaml(text))


def test_the_form_says_how_a_config_was_translated(caplog):
    caplog.set_level(logging.INFO, "raytune_llm")
    assert "model -> model_name_or_path" in pasted("model: a/b").filled().note


def test_other_keys_never_replace_a_shown_value_unseen():
    with pytest.raises(UserError, match="replace learning_rate, stage"):
        pasted("stage: pt\nlearning_rate: 1e-5", learning_rate="7e-4").submission()
    assert pasted("dataset: c/d", dataset=["c/d"]).submission().keys["dataset"] == "c/d"


def test_a_key_without_a_field_stays_in_the_box_and_is_submitted():
    state = pasted("hf_hub_token: s3cret\nmax_steps: 3").filled()
    assert state.other_keys == "hf_hub_token: s3cret\n" and state.filled() is state
    assert state.submission().keys["hf_hub_token"] == "s3cret"


def test_a_submission_gives_its_form_back():
    keys = {"stage": "dpo", "finetuning_type": "full", "pref_beta": "0.2", "hf_hub_token": "x"}
    submission = Submission("train", keys, {"A": "b c"})
    assert FormState.of(submission).submission() == submission


@pytest.mark.parametrize(
    "controls",
    [
        {"other_keys": "hf_hub_tokn: s3cret  # s3cret"},
        {"other_keys": "dataset: https://host/a.jsonl?token=s3cret"},
        {"other_keys": "peft_config: {hf_token: s3cret, headers: {Authorization: s3cret}}"},
        {"peft_config": "{api_key: s3cret"},
        {"dataset": ["a.jsonl", "https://s3cret@host/b.jsonl"]},
        {"output_dir": "s3://me:s3cret"},
        {"variables": "MINE=s3cret NCCL_TOKEN=s3cret HF_ENDPOINT=https://me:s3cret@host"},
        {"variables": "HF_TOKEN='s3cret"},
    ],
)
def test_no_secret_is_stored(controls):
    state = FormState.initial("train").edited(controls | {"max_steps": "3"})
    assert "s3cret" in repr(state)
    for each in (state, state.filled()):
        assert "s3cret" not in each.for_storage()
        assert FormState.recalled("train", each.for_storage()).values["max_steps"] == "3"


def test_a_uri_is_stored_only_once_its_field_is_left():
    state = replace(FormState.initial("eval"), values={"save_dir": "https://host:80/a"})
    assert "host" in state.for_storage() and "host" not in state.for_storage("save_dir")


@pytest.mark.parametrize("stored", ["", "[", "3", '{"old": 1}', '{"values": {"stage": "gone"}}'])
def test_what_cannot_be_recalled_gives_an_empty_form(stored):
    assert FormState.recalled("train", stored) == FormState.initial("train")


def test_the_checkpoints_of_an_unfinished_run_are_offered(train, tmp_path):
    folder = train("sft", "saves/run", max_steps=2, save_steps=1)
    folders = AllowedFolders.of(UiSettings(saves_dir=str(tmp_path / "saves")))

    def offered():
        return [label for label, _ in Suggestions(folders).models("en") if label.startswith("run")]

    assert offered() == ["run", "run/checkpoint-2", "run/checkpoint-1"]
    (folder / "all_results.json").unlink()
    (folder / "checkpoint-3").mkdir()  # still being written
    assert offered() == ["run/checkpoint-2", "run/checkpoint-1"]
