"""No result goes into the copy of `--working-dir` that Ray makes for a job, and later deletes."""

from pathlib import Path

import pytest

import raytune_llm
from raytune_llm import UserError
from raytune_llm.config.load import load_eval_configs, load_infer_config, load_train_config

MODEL = {"model_name_or_path": "owner/model"}
ROWS = MODEL | {"dataset": "rows.jsonl"}


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    copy = tmp_path / "ray/session_1/runtime_resources/working_dir_files/_ray_pkg_0123"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RAYTUNE_LLM_SAVES", raising=False)
    return copy


@pytest.mark.parametrize("name", ["saves/mine", "../beside", "{copy}/saves"])
@pytest.mark.parametrize(
    ("command", "key", "keys"),
    [
        ("train", "output_dir", ROWS),
        ("check", "output_dir", ROWS),
        ("check", "dump", ROWS),
        ("sweep", "output_dir", ROWS),
        ("export", "export_dir", MODEL),
        ("infer", "output_file", ROWS),
        ("evaluate", "save_dir", MODEL | {"task": "mmlu"}),
    ],
)
def test_a_path_in_the_copy_is_refused_before_any_work(command, key, keys, name, copy):
    with pytest.raises(UserError, match=rf"`{key}` .* temporary copy of --working-dir"):
        getattr(raytune_llm, command)(**keys | {key: name.format(copy=copy)})
    assert not list(copy.iterdir())


def test_the_default_folder_is_in_the_home_folder(tmp_path):
    (evaluation,) = load_eval_configs(MODEL | {"task": "mmlu"})
    for folder in (load_train_config(ROWS).run.output_dir, evaluation.output.save_dir):
        assert Path(folder).parent == tmp_path / "home/raytune-llm/saves"


def test_a_path_outside_the_copy_is_kept(tmp_path, monkeypatch):
    for name in (str(tmp_path / "run"), "s3://bucket/run"):
        assert load_train_config(ROWS, {"output_dir": name}).run.output_dir == name
    monkeypatch.chdir(tmp_path)
    assert Path(load_train_config(ROWS).run.output_dir).parent == tmp_path / "saves"


def test_an_output_file_is_not_a_uri(tmp_path, monkeypatch):
    """It would be taken for a relative path, in a folder named `s3:`."""
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="`output_file` cannot be a URI"):
        load_infer_config(ROWS, {"output_file": "s3://bucket/answers.jsonl"})
