"""Only files that we recorded writing are deleted or replaced, and no link is followed."""

import errno
import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import transformers

import raytune_llm
from raytune_llm import UserError
from raytune_llm.config.load import load_train_config
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import locked
from raytune_llm.storage.manifest import Manifest
from raytune_llm.training.run_folder import is_complete
from raytune_llm.worker import train_locally
from tests.support.folders import lost, plant, snapshot
from tests.support.runs import EPOCHS, STORED, assert_same, curve, stop_after

LOOKALIKES = [
    *("README.md", "training_notes.png", "training_loss.png", "model_backup.safetensors"),
    *("completions.jsonl", "config.json", ".notes.partial", "merged_adapters/notes.txt"),
    *("checkpoint-2/notes.txt", "checkpoint-6/notes.txt", "checkpoint-9/model.safetensors"),
]


def steps_taken(train, **keys):
    seen = []
    train("sft", adjust=lambda context: replace(context, on_record=seen.append), **keys)
    return [record["current_steps"] for record in seen]


@pytest.mark.usefixtures("curves")
def test_the_users_files_outlive_a_resume_pruning_and_an_overwrite(train, stopped):
    plant(stopped, LOOKALIKES)
    train("sft", save_steps=2, save_total_limit=1, **EPOCHS)
    assert not lost(stopped, LOOKALIKES)
    assert "raytune-llm" in (stopped / "README.raytune-llm.md").read_text()
    assert [path.parent.name for path in stopped.glob("*/state.json")] == ["checkpoint-6"]

    train("sft", overwrite_output_dir=True, max_steps=1)
    assert not lost(stopped, LOOKALIKES)
    assert sorted(path.name for path in stopped.glob("checkpoint-[246]/*")) == ["notes.txt"] * 2


def test_they_outlive_those_in_an_object_store_too(stage_keys, bucket):
    keys = stage_keys["sft"] | {"output_dir": bucket.name, "save_steps": 1}
    with pytest.raises(KeyboardInterrupt):
        train_locally(load_train_config(keys), stop_after(3))
    plant(bucket, LOOKALIKES)
    train_locally(load_train_config(keys, {"save_total_limit": 1}))
    train_locally(load_train_config(keys, {"overwrite_output_dir": True, "max_steps": 1}))
    assert not lost(bucket, LOOKALIKES)
    assert (bucket / "checkpoint-2").names() == ["notes.txt"]
    assert "checkpoint-3" not in bucket.names()


def test_a_file_of_ours_that_the_user_has_replaced_is_theirs(train):
    folder = train("sft", save_steps=2)
    card, weights = folder / "README.md", folder / "checkpoint-2/adapter_model.safetensors"
    card.write_text(card.read_text().upper())  # only their contents tell
    weights.write_bytes(weights.read_bytes()[::-1])
    theirs = {path: path.read_bytes() for path in (card, weights)}
    train("sft", overwrite_output_dir=True)
    assert theirs.items() <= snapshot(folder).items()

    plant(folder, ["chat_template.jinja"])
    before = snapshot(folder)
    with pytest.raises(UserError, match=r"chat_template.jinja is not one that raytune-llm wrote"):
        train("sft", overwrite_output_dir=True)
    assert snapshot(folder) == before


def test_a_checkpoint_whose_configs_were_edited_is_resumed_from(train, stopped, unbroken):
    checkpoint = stopped / "checkpoint-4"
    config = json.loads((checkpoint / "adapter_config.json").read_text())
    theirs = {
        checkpoint / "adapter_config.json": json.dumps(config | {"base_model_name_or_path": "a/b"}),
        checkpoint / "chat_template.jinja": "mine",
    }
    for file, text in theirs.items():
        file.write_text(text)
    keys = {"overwrite_output_dir": True, "save_steps": 2, "save_total_limit": 1}
    assert steps_taken(train, **keys, **EPOCHS) == [5, 6]
    assert_same(stopped, unbroken)
    assert {file: file.read_text() for file in checkpoint.iterdir()} == theirs


def test_a_format_1_checkpoint_whose_card_was_edited_is_whole(tmp_path):
    checkpoint = shutil.copytree(STORED / "format-1/copies/checkpoint-2", tmp_path / "checkpoint-2")
    plant(checkpoint, ["README.md"])
    assert is_complete(Location(str(checkpoint)))


def test_a_copy_of_a_checkpoint_under_another_number_is_left_alone(train, stopped):
    before = snapshot(shutil.copytree(stopped / "checkpoint-2", stopped / "checkpoint-100"))
    assert steps_taken(train, **EPOCHS) == [5, 6]
    assert snapshot(stopped / "checkpoint-100") == before


@pytest.mark.parametrize("name", [".lock", ".lock/notes.txt"])
def test_another_programs_lock_is_not_deleted(tmp_path, bucket, name):
    for folder in (Location(str(tmp_path)), bucket):
        (folder / name).write(b"pid 12\n")
        with pytest.raises(UserError, match=r"\.lock is not one that"), locked(folder):
            pass
        assert (folder / name).read() == b"pid 12\n"


def test_what_comes_in_the_way_during_a_run_is_kept(train, tmp_path):
    folder, outside = tmp_path / "run", tmp_path / "outside"
    plant(outside, ["a.json"])

    def meddle(record):
        if record["current_steps"] == 1:
            plant(folder, ["tokenizer.json"])
            (folder / "adapter_config.json").symlink_to(outside / "a.json")
            (folder / "checkpoint-2").symlink_to(outside)

    train("sft", adjust=lambda context: replace(context, on_record=meddle), save_steps=2)
    assert snapshot(outside) == {outside / "a.json": b"mine"}
    assert not lost(folder, ["tokenizer.json.bak", "checkpoint-2.bak/a.json"])
    assert json.loads((folder / "checkpoint-2/state.json").read_text())["step"] == 2


def test_a_run_never_destroys_its_inputs(train, stage_keys):
    folder = train("sft", val_size=2, do_predict=True)
    rows = shutil.copy(stage_keys["sft"]["dataset"], folder / "completions.jsonl")
    train("sft", overwrite_output_dir=True, dataset=rows, val_size=2, do_predict=True)
    assert rows.read_text() == Path(stage_keys["sft"]["dataset"]).read_text()

    link, before = folder.parent / "link.jsonl", snapshot(folder)
    link.symlink_to(folder / "generated_predictions.jsonl")
    for stage, keys in [
        ("grpo", {"dataset": rows, "log_completions": True}),
        ("pt", {"dataset": link, "columns": {"text": "row"}}),
        ("sft", {"template": folder / "chat_template.jinja"}),
    ]:
        with pytest.raises(UserError, match=r"which this run reads|completions.jsonl is not one"):
            train(stage, overwrite_output_dir=True, **keys)
    assert snapshot(folder) == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_evaluation_never_replaces_a_trained_run(train, stopped, overwrite):
    keys = {"do_train": False, "do_eval": True, "val_size": 2, "overwrite_output_dir": overwrite}
    for model in ("run/checkpoint-4", "run"):
        before = snapshot(stopped)
        with pytest.raises(UserError, match=rf"`model_name_or_path` to \S*{model}\.$") as error:
            train("sft", **EPOCHS | keys)
        assert "overwrite" not in str(error.value) and snapshot(stopped) == before
        if model != "run":
            train("sft", **EPOCHS)


def test_overwriting_resumes_an_unfinished_run_that_has_the_same_settings(
    train, stopped, unbroken, caplog
):
    caplog.set_level("INFO", "raytune_llm")
    keys = EPOCHS | {"overwrite_output_dir": True}
    shutil.copytree(stopped, stopped.with_name("copy"))
    assert steps_taken(train, **keys) == [5, 6]
    assert_same(stopped, unbroken)
    assert steps_taken(train, **keys) == [1, 2, 3, 4, 5, 6]  # it had finished
    assert steps_taken(train, name="copy", seed=1, **keys) == [1, 2, 3, 4, 5, 6]
    assert "another run: `seed` was 42 and is now 1. This one replaces it." in caplog.text
    assert not list(stopped.parent.glob("*/checkpoint-*"))


@pytest.mark.parametrize(
    "keys", [{"save_total_limit": 1}, {"overwrite_output_dir": True, "seed": 1}]
)
def test_nothing_is_deleted_or_written_through_a_linked_checkpoint(train, stopped, tmp_path, keys):
    moved = (stopped / "checkpoint-4").rename(tmp_path / "moved")
    (stopped / "checkpoint-4").symlink_to(moved)
    (tmp_path / "link").symlink_to(stopped)
    before = snapshot(moved)
    assert len(curve(train("sft", "link", save_steps=2, **EPOCHS | keys))) == 6
    assert snapshot(moved) == before and not (stopped / "checkpoint-2").is_symlink()


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "trainer_log.jsonl", "run.json", "runs", ".rollout_adapters"]
)
def test_a_link_where_a_run_writes_is_refused(train, stopped, tmp_path, name):
    (outside := tmp_path / "outside").mkdir()
    if (stopped / name).exists():
        (stopped / name).rename(outside / name)
    (stopped / name).symlink_to(outside / name if ".json" in name else outside)
    before = snapshot(outside)
    with pytest.raises(UserError, match=f"{name} is .* Move it away"):
        train("sft", report_to="tensorboard", **EPOCHS)
    assert snapshot(outside) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_lock_log_or_partial_file_is_written_through_a_link(tmp_path, link):
    plant(tmp_path, ["theirs", "run/other"])
    folder = Location(str(tmp_path / "run"))
    for name in (
        ".lock",
        "ray.log",
        ".run.json.partial",
        (folder / "run.json").staging_path.last_part,
    ):
        link(tmp_path / "theirs", tmp_path / "run" / name)
    with pytest.raises(UserError, match=r"\.lock is a .*link"), locked(folder):
        pass
    with suppress(UserError), (folder / "ray.log").as_log() as log, log.open("a") as file:
        file.write("a line")
    (folder / "run.json").write(b"{}")
    assert not lost(tmp_path, ["theirs"])


def test_a_record_cannot_name_a_file_outside_its_folder(train, stopped, tmp_path):
    record = json.loads((stopped / ".written.json").read_text())
    copy = shutil.copy(stopped / "checkpoint-2/origin.json", tmp_path)
    (stopped / "up").symlink_to(tmp_path)
    for name in ("../origin.json", copy, "checkpoint-2/../../origin.json", "up/origin.json"):
        record["files"][name] = record["files"]["checkpoint-2/origin.json"]
    (stopped / ".written.json").write_text(json.dumps(record))
    train("sft", overwrite_output_dir=True)
    assert Path(copy).exists() and (stopped / "up").is_symlink()


def test_a_crash_at_any_write_leaves_a_folder_that_resumes(train, tmp_path, monkeypatch):
    """A file that had got its name without being recorded would be set aside, or refused."""
    keys = {"max_steps": 2, "save_steps": 1, "save_total_limit": 1, "overwrite_output_dir": True}
    whole, save = train("sft", "whole", **keys), Location.write
    for crash in count(1):
        writes = count(1)

        def write(file, content, crash=crash, writes=writes):
            save(file, content)
            if next(writes) == crash:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Location, "write", write)
            train("sft", f"{crash}", **keys)
            break
        folder = train("sft", f"{crash}", **keys)
        assert Location(str(folder)).files().keys() == Location(str(whole)).files().keys()
    assert crash > 8


def test_a_format_1_run_gives_up_its_own_files_and_no_others(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "copy"))
    folder, theirs = Path("sft").absolute(), [*LOOKALIKES[1:], "checkpoint-2/README.md"]
    theirs.remove("training_loss.png")  # in format 1, nothing but its name tells of that one
    plant(folder, [*theirs, ".run.json.partial", ".checkpoint-3.partial/weight.safetensors"])
    state = json.loads((folder / "checkpoint-2/state.json").read_text())
    state["files"]["../../rows.jsonl"] = Path("rows.jsonl").stat().st_size
    (folder / "checkpoint-2/state.json").write_text(json.dumps(state))

    keys = {"output_dir": folder, "overwrite_output_dir": True, "seed": 1}
    with pytest.raises(KeyboardInterrupt):
        train_locally(
            load_train_config(json.loads(Path("sft.json").read_text()), keys), stop_after(1)
        )
    new = {"run.json", "trainer_log.jsonl", ".written.json"}
    assert Location(str(folder)).files().keys() == {*theirs, *new}
    assert not lost(folder, theirs) and Path("rows.jsonl").exists()


def test_a_full_disk_is_one_line_in_each_library_and_blocks_no_rerun(train, tmp_path, monkeypatch):
    def in_python(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def in_rust(tokenizer, *_, **__):
        tokenizer.backend_tokenizer.save("/dev/full")

    for owner, name, fill in [
        (os, "fsync", in_python),
        (transformers.PreTrainedTokenizerBase, "save_pretrained", in_rust),
    ]:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space.* Free"):
            patch.setattr(owner, name, fill)
            train("sft", name)
        assert not list(tmp_path.rglob("*.partial"))
        assert len(curve(train("sft", name))) == 3


def test_a_killed_runs_staging_folder_blocks_no_rerun(train, tmp_path):
    plant(tmp_path / "run", [".run.json.partial"])
    assert not list(train("sft").glob(".*.partial"))


def test_credentials_are_not_stored_and_may_be_rotated(train, tmp_path):
    """`dataset_dir` stands in for `dataset`, whose URI would need a server."""
    old, new = (f"s3://KEY:SECRET{n}@bucket/rows.jsonl?token=SECRET{n}" for n in (1, 2))
    keys, folder = {"save_steps": 1, "val_size": 2}, tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        train("sft", adjust=stop_after(3), dataset_dir=old, **keys)
    assert b"SECRET" not in b"".join(snapshot(folder).values())

    (folder / ".written.json").unlink()  # as format 1 left it
    for file in (folder / "run.json", *folder.glob("*/state.json")):
        file.write_text(file.read_text().replace("s3://bucket/rows.jsonl", old))
        assert "SECRET" in file.read_text()
    assert steps_taken(train, dataset_dir=new, **keys) == [3]
    assert b"SECRET" not in b"".join(snapshot(folder).values())
    assert len(list(folder.glob("*/state.json"))) == 3


def test_a_dump_replaces_only_an_earlier_dump(stage_keys, tmp_path):
    config, dump = tmp_path / "train.json", tmp_path / "dump.jsonl"
    config.write_text(text := json.dumps(stage_keys["sft"], default=str))
    with pytest.raises(UserError, match="is not an earlier dump"):
        raytune_llm.check(config, dump=config)
    assert config.read_text() == text
    for rows in (3, 2):
        raytune_llm.check(config, dump=dump, max_samples=rows)
        assert len(dump.read_text().splitlines()) == rows


def test_several_files_are_recorded_in_one_update_before_any_is_written(tmp_path, monkeypatch):
    plant(tmp_path, ["table.csv"])
    manifest, order, write = Manifest(Location(str(tmp_path)), ".ours.json"), [], Location.write

    def recording(location, content):
        order.append(location.last_part)
        write(location, content)

    monkeypatch.setattr(Location, "write", recording)
    table, report = manifest.write_all({"table.csv": b"1", "report.html": b"2"})
    assert order == [".ours.json", "table.raytune-llm.csv", "report.html"]
    assert (table.read(), report.read()) == (b"1", b"2")
    assert manifest.ours(["table.csv", *order[1:]]) == order[1:]
    assert not lost(tmp_path, ["table.csv"])
