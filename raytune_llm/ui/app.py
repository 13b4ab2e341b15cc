"""Builds the Gradio app from its tabs, and serves it."""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from raytune_llm.config.commands import UiSettings
from raytune_llm.serving.network import as_in_url, require_free_port, require_secret
from raytune_llm.ui import markup, theme
from raytune_llm.ui.chat_tab import ChatTab
from raytune_llm.ui.folders import AllowedFolders
from raytune_llm.ui.form import SCRIPT, Form, command_tab
from raytune_llm.ui.form_state import FormState
from raytune_llm.ui.jobs import JobClient, connect_jobs
from raytune_llm.ui.page import QUIET, Labels, Page, Updates
from raytune_llm.ui.runs_tab import RunsTab

log = logging.getLogger(__name__)

_TABS = {
    "train": "Train",
    "sweep": "Sweep",
    "eval": "Evaluate",
    "chat": "Chat",
    "export": "Export",
    "runs": "Runs",
}


def build_app(settings: UiSettings, jobs: JobClient) -> gr.Blocks:
    with gr.Blocks(title="raytune-llm", analytics_enabled=False, fill_width=True) as app:
        with gr.Row():
            gr.Markdown("# raytune-llm", elem_id="title")
            languages = [("English", "en"), ("中文", "zh")]
            narrow: dict[str, Any] = {"container": False, "scale": 0, "min_width": 220}
            lang = gr.Radio(languages, value=settings.lang, **narrow)
        labels, tabs = Labels(settings.lang), gr.Tabs()
        forms: dict[str, Form] = {}
        page = Page(
            settings, AllowedFolders.of(settings), jobs, app, labels, lang, tabs, gr.State(), []
        )
        for name, title in _TABS.items():
            if name == "export" and settings.demo_mode:
                continue
            with tabs, labels.create(gr.Tab, title, id=name, elem_id=f"tab-{name}") as tab:
                if name == "chat":
                    ChatTab(page)
                elif name == "runs":
                    RunsTab(page, tab, forms)
                else:
                    forms[name] = command_tab(page, name)
        _remember_page(page)
    return app


def _remember_page(page: Page) -> None:
    """Recalls the language and the forms from localStorage. Forms first render once it is read."""

    def on_load(lang: str, *stored: str) -> Updates:
        forms = zip(page.forms, stored, strict=True)
        states = {form.state: FormState.recalled(form.command, text) for form, text in forms}
        return page.labels.translated(lang) | {page.lang: lang} | states

    texts = list(page.labels.blocks)
    recall = f"""(lang) => {{
        {SCRIPT}
        const forms = {json.dumps([form.name for form in page.forms])}.map(rtForms.recall);
        return [localStorage.getItem('raytune-llm-lang') ?? lang, ...forms];
    }}"""
    store = "(lang) => (localStorage.setItem('raytune-llm-lang', lang), lang)"
    page.app.load(
        on_load,
        [page.lang, *(form.stored for form in page.forms)],
        [page.lang, *texts, *(form.state for form in page.forms)],
        js=recall,
        **QUIET,
    )
    page.lang.input(page.labels.translated, page.lang, texts, js=store, **QUIET)


def run_ui(settings: UiSettings) -> None:
    password = settings.password or os.environ.get("RAYTUNE_LLM_UI_PASSWORD")
    needed = "the UI, which can run code here, needs a password. Set RAYTUNE_LLM_UI_PASSWORD."
    require_secret(settings.host, password, needed)
    require_free_port(settings.host, settings.port)
    with connect_jobs(settings) as jobs, serving(settings, jobs, password):
        log.info(
            "The UI is at http://%s:%d. Ctrl-C stops it.", as_in_url(settings.host), settings.port
        )
        threading.Event().wait()


@contextmanager
def serving(settings: UiSettings, jobs: JobClient, password: str | None) -> Iterator[None]:
    # Without a password, check the Host header: any web page could get in by DNS rebinding.
    names = ["*"] if password else [as_in_url(settings.host), "localhost", "127.0.0.1"]
    with closing(build_app(settings, jobs)) as app:
        app.queue(default_concurrency_limit=None).launch(
            server_name=as_in_url(settings.host),
            server_port=settings.port,
            auth=(settings.username, password) if password else None,
            app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=names)]},
            css=markup.CSS + theme.CSS,
            theme=theme.THEME,
            footer_links=[],
            max_file_size=1,  # nothing is uploaded
            share=False,
            ssr_mode=False,
            run_history=False,
            mcp_server=False,
            enable_monitoring=False,
            prevent_thread_lock=True,
            show_error=not settings.demo_mode,
            quiet=True,
        )
        yield
