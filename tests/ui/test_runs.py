"""Which job a folder's run belongs to, and what is read of it."""

import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest

from raytune_llm.storage.location import Location
from raytune_llm.ui import runs_tab
from raytune_llm.ui.folders import AllowedFolders
from raytune_llm.ui.jobs import JobClient, RayJob
from raytune_llm.ui.page import translate
from raytune_llm.ui.run_views import stored_log
from raytune_llm.ui.runs import find_run, find_runs
from raytune_llm.ui.submission import FOLDER_KEYS, Submission
from raytune_llm.ui.suggestions import Suggestions

SECOND = 10**9


@pytest.mark.parametrize("command", FOLDER_KEYS)
@pytest.mark.parametrize(
    ("written", "is_the_jobs"),
    [(100, False), (150, True), (300, False)],
    ids=["before the job", "during it", "after it"],
)
def test_a_folder_has_the_state_of_the_job_that_wrote_it(command, written, is_the_jobs, tmp_path):
    (folder := tmp_path / "run").mkdir()
    for name in ("run.json", "all_results.json"):
        (folder / name).write_text("{}")
    os.utime(folder / "run.json", (written, written))
    submission = Submission(command, {FOLDER_KEYS[command]: str(folder)})
    job = RayJob("job-1", submission, "failed", found_stamp=100 * SECOND, ended_ns=200 * SECOND)

    found = {name: run.status for name, run in find_runs(Location(str(tmp_path)), [job]).items()}
    apart = {"job-1": "failed", str(folder): "succeeded"}
    assert found == ({str(folder): "failed"} if is_the_jobs else apart)


def test_stop_is_repeated_for_a_job_that_missed_it():
    jobs, repeated = JobClient(client := mock.Mock()), threading.Event()
    client.stop_job.side_effect = lambda id: client.stop_job.call_count > 1 and repeated.set()
    active = [RayJob(id, Submission("train", {}), "pending") for id in ("other", "chosen")]
    jobs._active = lambda: [] if repeated.is_set() else active
    jobs.stop("chosen")
    assert repeated.wait(60)
    assert client.stop_job.call_args_list == [mock.call("chosen")] * 2


def test_a_log_that_is_a_link_is_not_shown(tmp_path):
    (tmp_path / "private").write_text("private")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/ray.log").symlink_to(tmp_path / "private")
    assert stored_log(find_run(str(tmp_path / "run"), [])) == ""


def test_a_foreign_or_forbidden_folder_hides_no_other_model(tmp_path, monkeypatch):
    """A form cannot be drawn without these."""
    for name in ("good", "foreign"):
        shutil.copytree(Path(__file__).parents[1] / "stored/format-4/sft", tmp_path / name)
        (tmp_path / name / "all_results.json").write_text("{}")
    (tmp_path / "foreign/run.json").write_text('{"format_version": 1}')
    (tmp_path / "lost+found").mkdir()
    iterdir = Path.iterdir

    def forbidding(path):  # no mode forbids root
        if path.name == "lost+found":
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", forbidding)
    suggestions = Suggestions(AllowedFolders(Location(str(tmp_path)), tmp_path))
    assert ("good", str(tmp_path / "good")) in suggestions.models("en")
    assert str(tmp_path / "foreign") not in suggestions.of("adapter_name_or_path", "a/b")


def test_the_pickers_and_the_stopping_state_have_chinese():
    for text in (*runs_tab._DEFAULT_METRICS, "stopping"):
        assert not translate(text, "zh").isascii()
