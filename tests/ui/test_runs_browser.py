"""The Runs tab in Chromium. A stand-in takes the place of Ray's job server."""

import json
import re
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from playwright.sync_api import expect
from ray.job_submission import JobStatus

from raytune_llm.ui import runs_tab
from raytune_llm.ui.jobs import JobClient
from raytune_llm.ui.submission import Submission
from tests.support.browser import launched
from tests.support.runs import STORED

pytestmark = pytest.mark.xdist_group("ui-runs")

SFT_RUN = STORED / "format-4/sft"


class JobServer:
    """Jobs that do nothing by themselves. Each runs until `end` is called."""

    def __init__(self):
        self.jobs, self.logs = {}, {}

    def submit_job(self, submission_id, metadata, **_):
        self.last = submission_id
        self.jobs[submission_id] = SimpleNamespace(
            submission_id=submission_id,
            metadata=metadata,
            status=JobStatus.RUNNING,
            start_time=time.time() * 1000,
            end_time=None,
            message="",
        )

    def end(self, status, log=""):
        job, self.logs[self.last] = self.jobs[self.last], log
        job.status, job.end_time = status, int(time.time() * 1000)

    def list_jobs(self):
        return list(self.jobs.values())

    def get_job_info(self, id):
        return self.jobs[id]

    def get_job_logs(self, id):
        return self.logs.get(id, "")

    def stop_job(self, id):
        assert id in self.jobs


def write_run(folder, steps, total=None):
    """As a run leaves its folder after `steps`, with no checkpoint. Its loss is 1/step."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copy(SFT_RUN / "run.json", folder)
    fixed = {"total_steps": total or steps, "remaining_time": "0:00:09", "grad_norm": 2.0}
    records = ({"current_steps": n, "loss": 1 / n, **fixed} for n in range(1, steps + 1))
    (folder / "trainer_log.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in records))
    if not total:
        (folder / "all_results.json").write_text('{"train_loss": 0.6111}')


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    saves, server = tmp_path_factory.mktemp("saves"), JobServer()
    jobs = JobClient(server)
    with (
        mock.patch.object(runs_tab, "_POLL_SECONDS", 0.7),
        launched(jobs, saves_dir=saves, data_dir=saves) as screen,
    ):
        screen.tab("Runs")
        yield SimpleNamespace(screen=screen, saves=saves, server=server, jobs=jobs)


def choose(screen, title, id="run"):
    screen.box(id).click()
    screen.page.get_by_role("option", name=title, exact=True).click()
    screen.box(id).blur()


def start(ui, name, command="train", **keys):
    keys["export_dir" if command == "export" else "output_dir"] = str(ui.saves / name)
    return ui.jobs.submit(Submission(command, {"stage": "sft", **keys}))


def expect_lines(screen, **points):
    """Each plot has a coloured line with that many points for each run, and names those runs."""
    drawn = """([id, wanted]) => {
        const lines = [...document.querySelectorAll(`#${id} .mark-line path[stroke]`)];
        const colours = new Set(lines.map((line) => line.getAttribute("stroke")));
        const points = lines.map((line) => line.getAttribute("d").split("L").length);
        return colours.size == wanted.length && `${points.sort()}` == `${wanted.sort()}`;
    }"""
    for id in ("curve-0", "curve-1"):
        screen.page.wait_for_function(drawn, arg=[id, list(points.values())])
        expect(screen[id].locator(".role-legend-label text")).to_have_text(list(points))


def test_runs_made_after_the_page_loaded_are_listed_and_drawn(ui):
    screen = ui.screen
    for name, steps in {"a": 3, "b": 5}.items():
        write_run(ui.saves / name, steps)
        choose(screen, name)
        expect_lines(screen, **{name: steps})
    choose(screen, "a", "others")
    expect_lines(screen, b=5, a=3)
    screen["others"].get_by_title("Clear").click()
    screen.box("others").blur()
    expect_lines(screen, b=5)


def test_a_finished_run_has_its_figures_and_its_log_without_a_job(ui):
    screen = ui.screen
    write_run(ui.saves / "done", 4)
    (ui.saves / "done/ray.log").write_text(
        "\x1b[36mReading\x1b[0m s3://KEY:s3cret@bucket/rows.jsonl\n"
    )
    choose(screen, "done")
    expect(screen["summary"].locator("pre")).to_have_text(["succeeded · step 4 of 4"])
    expect(screen["results"].locator("dt, dd")).to_have_text(["train_loss", "0.6111"])
    expect(screen["log"]).to_contain_text(re.compile("\nReading s3.*4/4: loss 0.25", re.DOTALL))
    assert "s3cret" not in screen["log"].inner_text()
    for button in ("Stop", "Resume"):
        expect(screen.button(button)).to_be_disabled()
    expect(screen.page.get_by_role("progressbar", name="Training progress")).to_be_visible()
    for plot, metric in {"first": "loss", "second": "grad_norm"}.items():
        picker = screen.page.get_by_role("combobox", name=f"Metric of the {plot} plot")
        expect(picker).to_have_value(metric)
    assert not screen.access_faults()


def test_nothing_stays_of_the_run_before_a_damaged_one_or_none(ui):
    screen, summary = ui.screen, ui.screen["summary"]
    for name in ("torn", "foreign"):
        write_run(ui.saves / name, 6)
    with (ui.saves / "torn/trainer_log.jsonl").open("a") as log:
        log.write('{"current_st\0\0\n{"loss": 1}\n')
    (ui.saves / "foreign/run.json").write_text('{"format_version": 1}')
    choose(screen, "torn")
    expect_lines(screen, torn=6)

    picker = screen.page.get_by_role("combobox", name="Metric of the first plot")
    for _ in range(2):
        picker.fill("unlogged")
        picker.blur()
        expect(picker).to_have_value("loss")  # which the plot shows

    choose(screen, "foreign")
    expect(summary).to_contain_text("damaged, or is another tool's")
    expect(screen["curve-0"]).to_be_hidden()
    screen.box("run").clear()
    screen.box("run").blur()
    expect(summary).to_be_hidden()


def test_another_run_has_its_own_default_metrics_and_keeps_a_chosen_one(ui):
    screen = ui.screen
    for name, more in {"offline": {"kl": 0.1}, "online": {"kl": 0.1, "reward": 1.0}}.items():
        write_run(ui.saves / name, 2)
        log = ui.saves / name / "trainer_log.jsonl"
        records = [json.loads(line) | more for line in log.read_text().splitlines()]
        log.write_text("".join(f"{json.dumps(each)}\n" for each in records))
    pickers = screen.page.get_by_role("combobox", name="Metric of the")
    first, second = pickers.first, pickers.last
    choose(screen, "offline")
    expect_lines(screen, offline=2)
    expect(second).to_have_value("grad_norm")
    first.click()
    screen.page.get_by_role("option", name="kl", exact=True).click()
    choose(screen, "online")
    expect(second).to_have_value("reward")
    expect(first).to_have_value("kl")


def test_a_long_log_shows_its_end(ui):
    start(ui, "wordy")
    choose(ui.screen, "wordy")
    for last in (200, 400):
        ui.server.logs[ui.server.last] = "\n".join(f"line {n}" for n in range(last + 1))
        expect(ui.screen["log"]).to_contain_text(f"line {last}")
        parts = ui.screen["log"].locator(".rt-log, pre")
        box, text = parts.evaluate_all("(all) => all.map((each) => each.getBoundingClientRect())")
        assert text["top"] < box["top"] and text["bottom"] <= box["bottom"]
    ui.server.end(JobStatus.SUCCEEDED)


def test_a_job_that_leaves_a_finished_run_alone_has_a_state_of_its_own(ui):
    screen, summary = ui.screen, ui.screen["summary"]
    good = start(ui, "kept", learning_rate="3e-4")
    write_run(ui.saves / "kept", 3)
    ui.server.end(JobStatus.SUCCEEDED)

    stopped = start(ui, "kept", overwrite_output_dir="true")
    choose(screen, f"kept · {stopped}")
    expect(summary).to_contain_text(f"running · {stopped}")
    expect(summary).not_to_contain_text("step")
    expect(screen["curve-0"]).to_be_hidden()
    screen.button("Stop").click()
    expect(summary).to_contain_text("stopping")
    ui.server.end(JobStatus.STOPPED)
    expect(summary).to_contain_text(f"stopped · {stopped}")
    expect(summary).to_contain_text("this job has not changed")

    refused = start(ui, "kept", learning_rate="9e-1")
    ui.server.end(JobStatus.FAILED, "error: It holds a finished run.")
    choose(screen, f"kept · {refused}")
    expect(summary.get_by_role("alert")).to_have_text("error: It holds a finished run.")
    choose(screen, "kept")
    expect(summary.locator("pre")).to_have_text([f"succeeded · {good} · step 3 of 3"])
    expect_lines(screen, kept=3)
    screen.button("Restore its form").click()
    expect(screen.box("key-learning_rate")).to_have_value("3e-4")
    screen.tab("Runs")


def test_stop_says_what_was_saved_and_resume_follows_the_new_job(ui):
    screen, summary = ui.screen, ui.screen["summary"]
    for command, said in {"export": "It did not finish", "train": "saved no checkpoint"}.items():
        id = start(ui, f"early-{command}", command)
        choose(screen, f"early-{command}")
        expect(summary.locator("pre")).to_have_text([f"running · {id}"])
        screen.button("Stop").click()
        expect(summary.locator("pre")).to_have_text([f"stopping · {id}"])
        ui.server.end(JobStatus.STOPPED)
        expect(summary).to_contain_text(said)
        expect(screen.button("Stop")).to_be_disabled()
        expect(screen.button("Resume")).to_be_enabled(enabled=command == "train")

    start(ui, "long")
    write_run(ui.saves / "long", 2, total=9)
    choose(screen, "long")
    expect(summary).to_contain_text("step 2 of 9")
    screen.button("Stop").click()
    expect(summary).to_contain_text("It saves a checkpoint")
    saved = min(SFT_RUN.glob("checkpoint-*"))
    shutil.copytree(saved, ui.saves / "long" / saved.name)
    ui.server.end(JobStatus.STOPPED)
    expect(summary).to_contain_text(f"Resume continues from {saved.name}.")
    expect(screen.page.get_by_text("It saves a checkpoint")).to_have_count(0)

    screen.button("Resume").click()
    expect(summary).to_contain_text("running")
    write_run(ui.saves / "long", 4, total=9)
    expect(summary).to_contain_text(f"running · {ui.server.last} · step 4 of 9")
    expect(screen.box("run")).to_have_value("long")
    expect_lines(screen, long=4)


def test_a_run_is_followed_when_start_or_a_reload_opens_the_tab(ui):
    screen, summary = ui.screen, ui.screen["summary"]
    screen.tab("Train")
    screen.fill(model_name_or_path="a/b", output_dir="new")
    screen.other_keys("dataset: c/d")
    for begin, first in ((screen.button("Start").click, 1), (screen.page.reload, 3)):
        begin()
        expect(screen.box("run")).to_have_value("new")
        for step in (first, first + 1):  # only the timer can bring the second
            write_run(ui.saves / "new", step, total=9)
            expect(summary).to_contain_text(f"running · {ui.server.last} · step {step} of 9")
