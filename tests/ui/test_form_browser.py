"""The forms in Chromium, with a stand-in for Ray's jobs."""

import shutil
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from playwright.sync_api import expect

from raytune_llm.errors import UserError
from raytune_llm.ui import form
from raytune_llm.ui.submission import Submission
from tests.support.browser import launched
from tests.support.runs import STORED

pytestmark = pytest.mark.xdist_group("forms")

SFT_RUN = STORED / "format-4/sft"

# WCAG's ratio, against the nearest ancestor that has a background.
CONTRAST = """(element, pseudo) => {
    const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
    const luminance = (colour) => channels(colour).slice(0, 3)
        .map((c) => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
        .reduce((sum, c, i) => sum + c * [0.2126, 0.7152, 0.0722][i], 0.05);
    let behind = element;
    while (channels(getComputedStyle(behind).backgroundColor)[3] < 1) behind = behind.parentElement;
    const text = getComputedStyle(element, pseudo).color;
    const [a, b] = [text, getComputedStyle(behind).backgroundColor].map(luminance);
    return Math.max(a / b, b / a);
}"""


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    (folder / "data").mkdir()
    jobs = mock.Mock(listed=list, submit=mock.Mock(return_value="train-1"))
    with (
        mock.patch.object(Submission, "check_data", lambda self: "the rows"),
        mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub")),
        launched(jobs, saves_dir=folder / "saves", data_dir=folder / "data") as screen,
    ):
        screen.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        yield SimpleNamespace(screen=screen, jobs=jobs, folder=folder)


def paste(screen, text):
    screen.box("key-other_keys").click()
    screen.page.evaluate("(text) => navigator.clipboard.writeText(text)", text)
    screen.page.keyboard.press("Control+V")


def test_a_pasted_config_fills_the_form_and_what_is_shown_runs(ui):
    screen = ui.screen
    paste(screen, "stage: pt\nlearning_rate: 1.0e-5\nmodel: a/b\ndataset: c/d\nlogging_steps: 7")
    expect(screen.box("key-stage")).to_have_value("pt")
    expect(screen.box("key-learning_rate")).to_have_value("1.0e-5")
    expect(screen.box("key-model_name_or_path")).to_have_value("a/b")
    expect(screen.box("key-logging_steps")).to_have_value("7")
    expect(screen.box("key-other_keys")).to_have_value("")

    screen.fill(learning_rate="7e-4")
    screen.button("Start").click()
    expect(screen["run"]).to_be_visible()
    keys = ui.jobs.submit.call_args.args[0].keys
    assert (keys["stage"], keys["learning_rate"], keys["logging_steps"]) == ("pt", "7e-4", "7")
    screen.tab("Train")


def test_what_is_typed_while_the_form_is_redrawn_is_kept(ui):
    screen, render = ui.screen, form._RenderedForm
    began, may_end = threading.Event(), threading.Event()

    def held(*arguments):
        began.set()
        may_end.wait(60)
        return render(*arguments)

    with mock.patch.object(form, "_RenderedForm", held):
        screen.other_keys("stage: dpo\nseed: 5\nlearning_rate: 1.0e-5")  # this moves the fields
        screen.box("key-learning_rate").click()
        deadline = time.monotonic() + 60
        while not began.is_set():
            assert time.monotonic() < deadline
            screen.page.wait_for_timeout(50)
        screen.fill(learning_rate="3e-4")
        screen.box("key-output_dir").click()
        may_end.set()
        screen.page.keyboard.type(name := "a-long-name-typed-before-during-and-after", delay=40)
    expect(screen.box("key-seed")).to_have_value("5")
    expect(screen.box("key-output_dir")).to_have_value(name)
    expect(screen.box("key-learning_rate")).to_have_value("3e-4")
    screen.button("Start").click()
    expect(screen["run"]).to_be_visible()
    keys = ui.jobs.submit.call_args.args[0].keys
    assert (keys["seed"], keys["learning_rate"]) == ("5", "3e-4")
    assert keys["output_dir"] == str(ui.folder / "saves" / name)
    screen.tab("Train")
    screen.box("key-output_dir").clear()
    screen.choose("key-stage", "sft")
    expect(screen["key-pref_beta"]).to_be_hidden()


def test_a_preview_goes_with_an_edit_or_an_error(ui):
    screen = ui.screen
    screen.fill(model_name_or_path="a/b", lora_rank=4)
    screen.other_keys("dataset: c/d")  # typed, and left by the click
    screen.button("Preview").click()
    expect(screen["command"]).to_contain_text("--lora_rank 4")
    expect(screen.box("key-other_keys")).to_have_value("")
    screen.fill(lora_rank=5)
    expect(screen["command"]).to_be_hidden()
    expect(screen["data"]).to_be_hidden()

    screen.button("Preview").click()
    expect(screen["command"]).to_contain_text("--lora_rank 5")
    assert not screen.access_faults()
    for mode in screen.in_each_theme():  # axe judges neither placeholders nor gradients
        flag = screen["command"].get_by_text("--lora_rank")
        for each in (flag, screen.button("Start"), screen.page.get_by_role("tab", name="Train")):
            assert each.evaluate(CONTRAST) >= 4.5, (mode, each)
        assert screen.box("key-cutoff_len").evaluate(CONTRAST, "::placeholder") >= 4.5, mode

    with mock.patch.object(Submission, "check_data", side_effect=UserError("The file is gone.")):
        screen.button("Preview").click()
        expect(screen["message"]).to_contain_text("The file is gone.")
    expect(screen["command"]).to_be_hidden()


def test_changing_the_stage_by_keyboard_keeps_the_focus(ui):
    screen = ui.screen
    screen.box("key-stage").clear()
    screen.page.keyboard.type("dpo")
    screen.page.keyboard.press("ArrowDown")
    screen.page.keyboard.press("Enter")
    expect(screen["key-pref_beta"]).to_be_visible()
    expect(screen.box("key-stage")).to_be_focused()
    expect(screen.page.get_by_role("option")).to_have_count(0)


def test_pickers_offer_what_was_made_after_the_page_loaded(ui):
    screen = ui.screen
    (ui.folder / "data" / "late.jsonl").write_text("{}")
    screen.choose("key-dataset", "late.jsonl")
    expect(screen["key-dataset"]).to_contain_text("late.jsonl")

    screen.tab("Export")
    expect(screen["key-export_dir"]).to_be_visible()
    snapshot = ui.folder / "hub/models--me--late/snapshots/0"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").touch()
    screen.choose("picker", "me/late (downloaded)")
    expect(screen.box("key-model_name_or_path")).to_have_value("me/late")

    run = shutil.copytree(SFT_RUN, ui.folder / "saves/just-finished")
    for model in (run, min(run.glob("checkpoint-*"))):
        screen.choose("picker", str(model.relative_to(run.parent)))
        expect(screen.box("key-model_name_or_path")).to_have_value(str(model))
    screen.fill(model_name_or_path="a/b")
    expect(screen.box("picker")).to_have_value("")  # it would name a model that is not used
    screen.tab("Train")


def test_no_field_is_squeezed(ui):
    screen = ui.screen
    paste(screen, "eval_on_start: true\npacking: true\noverwrite_output_dir: true")
    expect(screen["key-eval_on_start"]).to_be_visible()
    screen.page.wait_for_function(
        """() => {
            const all = [...document.querySelectorAll("#form-train-0 .rt-fields .block")];
            return all.length && all.every((each) => each.offsetWidth >= 260);
        }"""
    )


def test_the_title_is_one_line_on_a_phone(ui):
    page = ui.screen.page
    page.set_viewport_size({"width": 375, "height": 700})
    title = page.get_by_role("heading", name="raytune-llm")
    page.wait_for_function(
        """(title) => innerWidth == 375 && document.documentElement.scrollWidth <= 375
            && title.offsetHeight < 2 * parseFloat(getComputedStyle(title).fontSize)""",
        arg=title.element_handle(),
    )
    page.set_viewport_size({"width": 1400, "height": 1000})


def test_a_reload_keeps_all_but_secrets(ui):
    screen = ui.screen
    screen.page.evaluate(
        """() => {
            const setItem = localStorage.setItem.bind(localStorage);
            window.written = [];
            Storage.prototype.setItem = (key, text) => (written.push(text), setItem(key, text));
        }"""
    )
    paste(screen, "hf_hub_token: s3cret\nmax_steps: 11")
    expect(screen.box("key-max_steps")).to_have_value("11")
    screen.fill(variables="NCCL_DEBUG=INFO MINE=s3cret", output_dir="s3://me:s3cret")
    screen.page.wait_for_function("written.some((text) => text.includes('NCCL_DEBUG'))")
    screen.fill(output_dir="s3://me:s3cret@bucket/run", cutoff_len=77)
    screen.page.wait_for_function("written.at(-1).includes('77')")
    assert "s3cret" not in str(screen.page.evaluate("written"))

    screen.page.reload()
    expect(screen.box("key-cutoff_len")).to_have_value("77")
    expect(screen.box("key-max_steps")).to_have_value("11")
    expect(screen.box("key-output_dir")).to_have_value("s3://bucket/run")
    expect(screen.box("key-variables")).to_have_value("NCCL_DEBUG=INFO")
    expect(screen.box("key-other_keys")).to_have_value("")

    screen.fill(max_steps=12)
    screen.page.get_by_label("中文").check()
    expect(screen["picker"]).to_contain_text("检查点")
    expect(screen.box("key-max_steps")).to_have_value("12")
    screen.fill(max_steps=1313)
    screen.page.wait_for_function("JSON.stringify(localStorage).includes('1313')")
    screen.page.get_by_label("English").check()
    expect(screen["picker"]).to_contain_text("checkpoint")
