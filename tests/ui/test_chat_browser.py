"""The Chat tab in Chromium, with tiny models and without Ray."""

import shutil
import threading
import time
import weakref
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import gradio as gr
import pytest
from playwright.sync_api import expect

from raytune_llm.chat import ChatModel
from raytune_llm.errors import UserError
from raytune_llm.ui.conversation import Slot
from raytune_llm.ui.jobs import JobClient
from tests.support import tiny
from tests.support.browser import launched

pytestmark = pytest.mark.xdist_group("ui-chat")


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    tiny.save_adapter(folder / "tuned", tiny.save_model(folder / "base"), seed=1)
    shutil.copytree(folder / "base", folder / "no-weights")
    (folder / "no-weights/model.safetensors").unlink()
    return folder


@pytest.fixture(scope="module")
def both_loaded(saves):
    with launched(JobClient(), saves_dir=saves, data_dir=saves) as screen:
        screen.tab("Chat")
        load(screen, 0, saves / "base")
        expect(screen["chat-0"]).to_be_visible()
        other_keys = screen["side-1"].get_by_label("Other keys")
        other_keys.fill(f"adapter_name_or_path: {saves / 'tuned'}")
        other_keys.blur()
        expect(other_keys).to_have_value("")  # it has moved into its field
        load(screen, 1, saves / "base")
        expect(screen["chat-1"]).to_be_visible()
        screen.box("max_new_tokens").fill("6")
        screen.box("temperature").fill("0")
        yield screen


@pytest.fixture
def screen(both_loaded):
    asked = both_loaded.page.get_by_test_id("user")
    if asked.count():  # or nothing would show that the Clear is done, and it could come late
        both_loaded.button("Clear").last.click()
    expect(asked).to_have_count(0)
    return both_loaded


@pytest.fixture
def script(monkeypatch):
    """Model A writes `first`, waits for `go_on`, writes `rest` and calls `end`. B writes a word."""
    script = SimpleNamespace(first=["One"], rest=[" more"] * 300, written=0, end=lambda: None)
    script.go_on, script.closed = threading.Event(), threading.Event()

    def replies(model, *_):
        if len(model.names) > 1:
            yield SimpleNamespace(content="Short")
            return
        try:
            yield from (SimpleNamespace(content=each) for each in script.first)
            script.go_on.wait()
            for each in script.rest:
                script.written += 1
                yield SimpleNamespace(content=each)
            script.end()
        finally:
            script.closed.set()

    monkeypatch.setattr(ChatModel, "_replies", replies)
    yield script
    script.go_on.set()


def load(screen, side, path):
    loader = screen[f"side-{side}"]
    loader.locator("#key-model_name_or_path input").fill(str(path))
    loader.locator("#key-model_name_or_path input").blur()
    loader.get_by_role("button", name="Load", exact=True).click()


def repeat_until(act, check):
    """The page ignores a message while the last answer has not quite ended."""
    for _ in range(60):
        act()
        with suppress(AssertionError):
            return check(timeout=1000)
    pytest.fail("The message was not sent.")


def send(screen, text):
    screen.box("question").fill(text)
    is_sent = partial(expect(screen.box("question")).to_have_value, "")
    repeat_until(screen.button("Send").click, is_sent)


def answers(screen, side):
    return screen[f"chat-{side}"].get_by_test_id("bot")


def test_a_base_and_its_adapter_have_their_own_labels(screen):
    expect(screen["chat-0"].get_by_test_id("block-label")).to_have_text("A: base")
    expect(screen["chat-1"].get_by_test_id("block-label")).to_have_text("B: base + tuned")


def test_clear_during_an_answer_ends_it_and_the_conversation(screen, script):
    send(screen, "First")
    expect(answers(screen, 0)).to_have_text("One")
    screen.button("Clear").last.click()
    expect(screen.page.get_by_test_id("user")).to_have_count(0)
    script.go_on.set()
    assert script.closed.wait(60)
    assert script.written == 1

    script.rest = []
    send(screen, "Second")
    expect(screen.page.get_by_test_id("user")).to_have_text(["Second", "Second"])
    expect(screen.page.get_by_test_id("bot")).to_have_text(["One", "Short"])


def test_stop_keeps_the_answer_so_far_with_its_indentation(screen, script):
    script.first = [code := "def f():\n    return 1"]
    send(screen, "First")
    expect(answers(screen, 0)).to_have_text(code)
    assert answers(screen, 0).inner_text().strip() == code
    assert not screen.access_faults()
    screen.button("Stop").click()

    script.first = ["Two"]
    send(screen, "Second")  # which only a stopped answer lets through
    expect(answers(screen, 0)).to_have_text([code, "Two"])


def test_a_box_is_redrawn_for_many_pieces_at_once_and_only_if_it_changed(
    screen, script, monkeypatch
):
    send(screen, "First")
    expect(screen.page.get_by_test_id("bot")).to_have_text(["One", "Short"])
    redrawn, postprocess = [], gr.Chatbot.postprocess

    def counted(box, value):
        if value:  # Gradio also calls it without one, for a box that is skipped
            redrawn.append(box.elem_id)
        return postprocess(box, value)

    monkeypatch.setattr(gr.Chatbot, "postprocess", counted)
    script.end = (counted_all := threading.Event()).wait
    script.go_on.set()
    expect(answers(screen, 0)).to_have_text("One" + " more" * 300)
    assert set(redrawn) == {"chat-0"}
    assert len(redrawn) <= 3
    counted_all.set()


@pytest.mark.parametrize("fails", [False, True])
def test_a_busy_page_still_shows_how_an_answer_ended(screen, script, fails):
    """The page then gets the last redraws all at once."""

    def two_redraws():
        yield " more"
        time.sleep(0.7)
        if fails:
            raise UserError("No.")
        yield " still"

    script.rest = two_redraws()
    send(screen, "First")
    shown = screen.page.get_by_test_id("bot")
    expect(shown).to_have_text(["One", "Short"])
    threading.Timer(0.2, script.go_on.set).start()
    screen.page.evaluate("for (const end = Date.now() + 2000; Date.now() < end; );")
    expect(shown).to_have_text([] if fails else ["One more still", "Short"])
    expect(screen.box("question")).to_have_value("First" if fails else "")
    expect(screen["message"]).to_have_text(["error: No."] if fails else [])


def test_only_a_load_that_succeeds_ends_a_conversation_and_only_its_own(screen, saves):
    expected = ChatModel(model_name_or_path=saves / "base", max_new_tokens=6, temperature=0)
    turns = [{"role": "user", "content": "First"}]
    turns.append({"role": "assistant", "content": expected.chat(turns)[0].response_text})
    send(screen, "First")
    expect(answers(screen, 0)).to_have_text(turns[1]["content"])

    for name in ("mistyped", "no-weights"):
        load(screen, 0, saves / name)
        expect(screen["message"]).to_contain_text(name)
    send(screen, "Second")
    second = expected.chat([*turns, {"role": "user", "content": "Second"}])[0].response_text
    expect(answers(screen, 0)).to_have_text([turns[1]["content"], second])

    load(screen, 0, saves / "base")
    expect(answers(screen, 0)).to_have_count(0)
    expect(screen["chat-1"].get_by_test_id("user")).to_have_text(["First", "Second"])


def test_a_refused_message_is_given_back(screen):
    screen.box("top_p").fill("most")
    screen.box("question").fill("First")
    repeat_until(
        lambda: screen.box("question").press("Enter"),
        partial(expect(screen["message"]).to_contain_text, "top_p"),
    )
    expect(screen.box("question")).to_have_value("First")
    expect(screen.page.get_by_test_id("user")).to_have_count(0)
    screen.box("top_p").clear()


def test_the_send_button_is_named_in_chinese_too(screen):
    screen.page.get_by_label("中文").check()
    expect(screen.button("发送")).to_be_visible()
    screen.page.get_by_label("English").check()
    expect(screen.button("Send")).to_be_visible()


def test_a_reload_keeps_the_settings(screen):
    screen.page.get_by_label("System prompt", exact=True).fill("Be brief.")
    screen.page.wait_for_function("JSON.stringify(localStorage).includes('Be brief.')")
    screen.page.reload()
    expect(screen["key-model_name_or_path"]).to_be_visible()
    screen.tab("Chat")
    expect(screen.page.get_by_label("System prompt", exact=True)).to_have_value("Be brief.")
    expect(screen.box("max_new_tokens")).to_have_value("6")
    screen.page.get_by_label("System prompt", exact=True).clear()


def test_unloading_frees_the_weights_though_a_conversation_remains(saves):
    (slot := Slot()).load({"model_name_or_path": saves / "base"})
    model = slot.model
    weights = weakref.ref(model._sampler.engine)
    answer = model.answer([{"role": "user", "content": "First"}], "", {})
    slot.unload()
    assert answer.error is None
    assert weights() is None


def test_the_old_model_is_unloaded_only_for_weights_and_returns_if_they_fail(saves):
    (slot := Slot()).load({"model_name_or_path": saves / "base"})
    model, weights = slot.model, weakref.ref(slot.model._sampler.engine)
    before = model.chat("First", max_new_tokens=6, temperature=0)
    for name, stays_loaded in (("mistyped", True), ("no-weights", False)):
        with pytest.raises(UserError, match=name):
            slot.load({"model_name_or_path": saves / name})
        assert (weights() is not None) == stays_loaded
        assert slot.model is model
        assert model.chat("First", max_new_tokens=6, temperature=0) == before
