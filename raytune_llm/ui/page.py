"""What the tabs share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import gradio as gr

from raytune_llm.config.ui import UiSettings
from raytune_llm.errors import UserError
from raytune_llm.ui import markup
from raytune_llm.ui.jobs import Jobs
from raytune_llm.ui.places import Places
from raytune_llm.ui.words import Labels

Updates = dict[Any, Any]  # by component


@dataclass(frozen=True)
class Page:
    settings: UiSettings
    places: Places
    jobs: Jobs
    app: gr.Blocks
    labels: Labels
    lang: gr.Radio
    tabs: gr.Tabs
    watched: gr.State  # the folder of the run that was last started from this page
    held: list[gr.State]  # what each form holds

    def require_writable(self) -> None:
        """A button that is switched off does not stop a request."""
        if self.settings.demo_mode:
            raise UserError("This is a read-only demo.")

    def button(self, english: str, *, writes: bool = False, **more: Any) -> gr.Button:
        is_on = not (writes and self.settings.demo_mode)
        return self.labels.of(gr.Button, english, interactive=is_on, **more)


def errors_in(message: gr.HTML) -> Callable[[Callable[..., Updates]], Callable[..., Updates]]:
    """A handler's error shows there, and nothing else on the page changes."""

    def decorate(handler: Callable[..., Updates]) -> Callable[..., Updates]:
        @wraps(handler)
        def guarded(*arguments: Any) -> Updates:
            try:
                return {message: ""} | handler(*arguments)
            except UserError as error:
                return {message: markup.error(error)}

        return guarded

    return decorate
