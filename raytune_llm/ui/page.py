"""What the tabs share: the page's context, its translated labels, and how errors are shown."""

from collections.abc import Callable
from dataclasses import Field, dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import gradio as gr

from raytune_llm.config.commands import UiSettings
from raytune_llm.config.syntax import parse_yaml
from raytune_llm.errors import UserError
from raytune_llm.ui import markup
from raytune_llm.ui.folders import AllowedFolders
from raytune_llm.ui.jobs import JobClient

if TYPE_CHECKING:
    from raytune_llm.ui.form import Form

_Block = TypeVar("_Block")
_CHINESE = parse_yaml(Path(__file__).with_name("zh.yaml").read_text(encoding="utf-8"))

# For a listener that shows no progress. "hidden" alone would still give each output a status, which
# Gradio then renews on every event of the page, by copying that component and all that it holds.
QUIET: dict[str, Any] = {"show_progress": "hidden", "show_progress_on": []}


def translate(english: str, lang: str) -> str:
    """One of the page's own texts in `lang`. zh.yaml is keyed by the English text."""
    return _CHINESE["page"][english] if lang == "zh" else english


def option_help(section: type, option: Field[Any], lang: str) -> str:
    """An option's help text. zh.yaml has it under Section.key if sections differ, else key."""
    known = _CHINESE["options"] if lang == "zh" else {}
    translated = known.get(f"{section.__name__}.{option.name}") or known.get(option.name)
    return translated or option.metadata["help"]


class Labels:
    """Tracks the components that are built once, to relabel them when the language changes."""

    def __init__(self, lang: str) -> None:
        self._lang = lang
        self.blocks: dict[Any, tuple[str, str] | None] = {}

    def create(self, kind: type[_Block], english: str, **more: Any) -> _Block:
        argument = "value" if kind is gr.Button else "label"
        block = kind(**{argument: translate(english, self._lang)}, **more)
        self.blocks[block] = argument, english
        return block

    def state(self) -> gr.State:
        """A copy of the current language, for one form.

        Forms cannot share one: a listener added in `gr.render` displaces others on the same event.
        """
        self.blocks[state := gr.State(self._lang)] = None
        return state

    def translated(self, lang: str) -> dict[Any, Any]:
        return {
            block: gr.update(**{text[0]: translate(text[1], lang)}) if text else lang
            for block, text in self.blocks.items()
        }


Updates = dict[Any, Any]  # by component


@dataclass(frozen=True)
class Page:
    settings: UiSettings
    folders: AllowedFolders
    jobs: JobClient
    app: gr.Blocks
    labels: Labels
    lang: gr.Radio
    tabs: gr.Tabs
    last_started: gr.State  # the folder and job id of the run last started from this page
    forms: list["Form"]

    def require_writable(self) -> None:
        """Checks on the server, since a disabled button does not stop a request."""
        if self.settings.demo_mode:
            raise UserError("This is a read-only demo.")

    def button(self, english: str, *, writes: bool = False, **more: Any) -> gr.Button:
        is_on = not (writes and self.settings.demo_mode)
        return self.labels.create(gr.Button, english, interactive=is_on, **more)


def show_errors_in(message: gr.HTML) -> Callable[[Callable[..., Updates]], Callable[..., Updates]]:
    """Decorates a handler: its UserError shows in `message`, and nothing else changes."""

    def decorate(handler: Callable[..., Updates]) -> Callable[..., Updates]:
        @wraps(handler)
        def guarded(*arguments: Any) -> Updates:
            try:
                return {message: ""} | handler(*arguments)
            except UserError as error:
                return {message: markup.error(error)}

        return guarded

    return decorate
