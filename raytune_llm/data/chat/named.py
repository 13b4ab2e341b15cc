"""The named prompt formats. Each becomes an ordinary Jinja chat template for one tokenizer."""

import logging
from dataclasses import asdict, dataclass
from functools import cache
from importlib import resources
from typing import Any, Literal

import yaml

from raytune_llm.data.chat.patches import literal

log = logging.getLogger(__name__)

_FILES = resources.files(__package__)


@dataclass(frozen=True, kw_only=True)
class NamedFormat:
    """named.yaml describes the fields."""

    turn: str
    prefix: str = "{S}"
    system: str = ""
    separator: str = ""
    eos: Literal["each", "last"] = "each"
    stops: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    prefix_is_in_turn: bool = False  # it stands before the first user's text, if there is a system
    repeats_bos: bool = False
    keeps_history: bool = True

    def stop_ids(self, tokenizer: Any) -> list[int]:
        return [_id_of(stop, tokenizer) for stop in self.stops if _is_token(stop, tokenizer)]

    def jinja(self, tokenizer: Any) -> str:
        if unknown := [marker for marker in self.markers if not _is_token(marker, tokenizer)]:
            log.warning(
                "The tokenizer has no token for %s, so the template writes them as plain text. "
                "Is this `template` meant for another model?",
                ", ".join(unknown),
            )
        ends = [s for s in self.stops if s in self.separator and _is_token(s, tokenizer)]
        settings = asdict(self) | {
            "end": ends[0] if ends else tokenizer.eos_token,
            "later_bos": (tokenizer.bos_token or "") if self.repeats_bos else "",
            "space": " " if self._answer_has_space(tokenizer) else "",
        }
        body = _FILES.joinpath("named.jinja").read_text(encoding="utf-8")
        return f"{{%- set format = {literal(settings)} -%}}\n{body}"

    def _answer_has_space(self, tokenizer: Any) -> bool:
        """These formats were trained on answers tokenised alone, where SentencePiece adds one."""
        is_spaced = self.turn[-1].isspace()
        return not is_spaced and tokenizer.tokenize("a")[0].startswith("\N{LOWER ONE EIGHTH BLOCK}")


@cache
def named_formats() -> dict[str, NamedFormat]:
    entries = yaml.safe_load(_FILES.joinpath("named.yaml").read_text(encoding="utf-8"))
    return {name: NamedFormat(**entry) for name, entry in entries.items()}


def _is_token(text: str, tokenizer: Any) -> bool:
    return _id_of(text, tokenizer) in tokenizer.encode(text, add_special_tokens=False)


def _id_of(text: str, tokenizer: Any) -> int:
    return tokenizer.backend_tokenizer.token_to_id(text)
