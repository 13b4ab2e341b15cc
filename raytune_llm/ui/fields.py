"""The control for one setting, chosen by its type."""

from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, is_dataclass
from typing import Any, get_origin

import gradio as gr

from raytune_llm.config.option import choices_of
from raytune_llm.config.parse import as_list, as_mapping
from raytune_llm.config.peers.untyped import plain
from raytune_llm.ui.text import as_line, as_text, as_yaml
from raytune_llm.ui.words import help_of

_PROSE = ("default_system", "sweep.space")  # these get several lines


@dataclass(frozen=True)
class Entry:
    key: str
    section: type
    option: Field[Any]
    default: Any

    def control(self, value: Any, suggested: Sequence[str] | None, lang: str) -> Any:
        """An empty control leaves the key out. `suggested` are some of the values it may have."""
        kind, choices = self.option.type, list(suggested or choices_of(self.option))
        shown: dict[str, Any] = {
            "label": self.key,
            "info": help_of(self.section, self.option, lang),
            "elem_id": f"key-{self.key}",
            "min_width": 260,
            "interactive": True,
        }
        if kind is bool:
            return gr.Checkbox(plain(self.default if value is None else value) == "1", **shown)
        if kind == bool | None:
            choices = ["true", "false"]
        if choices or suggested is not None:
            if get_origin(kind) is tuple:
                shown |= {"multiselect": True, "value": list(as_list(value))}
            else:
                choices = [""] * (self.default is None) + choices
                shown["value"] = as_line(value or self._usual)
            return gr.Dropdown(choices, allow_custom_value=True, **shown)
        if self.key in _PROSE:
            text = as_yaml(value) if isinstance(value, dict) else value
            return gr.Textbox(text, lines=2, **shown)
        return gr.Textbox(as_line(value or ""), placeholder=self._usual, max_lines=1, **shown)

    def typed(self, value: Any) -> Any:
        """What a control holds, as text; None if that is nothing, or the default."""
        if isinstance(value, str) and self.key not in _PROSE:
            value = value.strip()
        is_usual = as_line(value) == self._usual
        return None if is_usual or value in (None, "", []) else as_text(value)

    def parsed(self, typed: Any) -> Any:
        kind = self.option.type
        is_mapping = get_origin(kind) is dict or is_dataclass(kind)
        return dict(as_mapping(typed, self.key)) if is_mapping else typed

    @property
    def _usual(self) -> str:
        is_unset = self.default in (MISSING, None) or is_dataclass(self.default)
        return "" if is_unset else as_line(self.default)
