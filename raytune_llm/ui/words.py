"""The page's texts in each language. An option's English help is with its setting."""

from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

import gradio as gr

from raytune_llm.config.syntax import parse_yaml

_Block = TypeVar("_Block")
_CHINESE = parse_yaml(Path(__file__).with_name("zh.yaml").read_text(encoding="utf-8"))


def say(english: str, lang: str) -> str:
    return _CHINESE["page"][english] if lang == "zh" else english


def help_of(section: type, option: Field[Any], lang: str) -> str:
    """Where sections differ about a key, the Chinese file has it as Section.key."""
    if lang != "zh":
        return option.metadata["help"]
    known = _CHINESE["options"]
    return known.get(f"{section.__name__}.{option.name}") or known[option.name]


class Labels:
    """The texts of the parts that are built once. They change with the language."""

    def __init__(self, lang: str) -> None:
        self._lang = lang
        self.blocks: dict[Any, tuple[str, str] | None] = {}

    def of(self, kind: type[_Block], english: str, **more: Any) -> _Block:
        argument = "value" if kind is gr.Button else "label"
        block = kind(**{argument: say(english, self._lang)}, **more)
        self.blocks[block] = argument, english
        return block

    def state(self) -> gr.State:
        """The language, for one form alone: a drawing's listener displaces others on its event."""
        self.blocks[state := gr.State(self._lang)] = None
        return state

    def translated(self, lang: str) -> dict[Any, Any]:
        return {
            block: gr.update(**{text[0]: say(text[1], lang)}) if text else lang
            for block, text in self.blocks.items()
        }
