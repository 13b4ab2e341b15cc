"""The UI in Chromium."""

import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from raytune_llm.config.commands import UiSettings
from raytune_llm.ui.app import serving
from tests.support.on_ray import BIN, free_port, started, wait_for

expect.set_options(timeout=60_000)
JOB = {"timeout": 600_000}  # for what a Ray job must do first


@contextmanager
def served(folder, env, *arguments):
    """Gives the address. The UI's output is in ui.log."""
    port, log = free_port(), folder / "ui.log"
    command = [BIN / "raytune-llm", "ui", f"--port={port}", *arguments]
    with log.open("w") as output, started(command, env, folder, output) as process:
        wait_for(lambda: "The UI is at" in log.read_text(), process)
        yield f"http://127.0.0.1:{port}"
        process.send_signal(signal.SIGINT)
        process.wait(120)
    for path in [log, *map(Path, re.findall(r"output goes to (.*\.log)", log.read_text()))]:
        assert not re.search(r'File ".*/gradio/', path.read_text()), path.read_text()[-4000:]


@contextmanager
def opened(url):
    """The page may ask nothing of another host, and may open no dialog."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    unwanted = []

    def refuse(route):
        unwanted.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(60_000)
        page.route(lambda each: urlsplit(each).hostname != "127.0.0.1", refuse)
        page.on("dialog", lambda dialog: (unwanted.append(dialog.message), dialog.dismiss()))
        page.goto(url)
        yield Screen(page)
        browser.close()
    assert not unwanted


@contextmanager
def launched(jobs, **keys):
    """The screen of a UI that is served from this process, so that a test can patch it."""
    settings = UiSettings(port=free_port(), **{key: str(value) for key, value in keys.items()})
    with (
        serving(settings, jobs, password=None),
        opened(f"http://127.0.0.1:{settings.port}") as screen,
    ):
        expect(screen["key-model_name_or_path"]).to_be_visible()
        yield screen


class Screen:
    """What is visible of the page."""

    def __init__(self, page):
        self.page = page

    def __getitem__(self, id):
        return self.page.locator(f"[id='{id}']:visible")

    def box(self, id):
        return self[id].locator("input, textarea").first

    def tab(self, title):
        self.page.get_by_role("tab", name=title, exact=True).click()

    def button(self, title):
        return self.page.get_by_role("button", name=title, exact=True)

    def fill(self, **keys):
        for key, value in keys.items():
            self.box(f"key-{key}").fill(str(value))

    def choose(self, id, option):
        self.box(id).clear()
        self.box(id).press_sequentially(option)  # the list narrows only on keys
        self.page.get_by_role("option", name=option, exact=True).click()
        self.box(id).blur()

    def in_each_theme(self):
        for theme in ("dark", "light"):
            self.page.evaluate(
                "(on) => document.body.classList.toggle('dark', on)", theme == "dark"
            )
            self.page.wait_for_function(
                "document.getAnimations().every((a) => !a.transitionProperty)"
            )
            yield theme

    def access_faults(self):
        """What axe finds serious or critical, and finds again: it may catch a redraw halfway."""
        return self._access_faults() and self._access_faults()

    def _access_faults(self):
        return [
            (theme, fault["id"], node["html"], node["failureSummary"])
            for theme in self.in_each_theme()
            for fault in Axe().run(self.page).response["violations"]
            if fault["impact"] in ("serious", "critical")
            for node in fault["nodes"]
        ]

    def other_keys(self, text):
        self.page.get_by_label("Other keys").locator("visible=true").fill(text)
