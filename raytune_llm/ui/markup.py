"""All of the UI's own HTML and CSS. Every function escapes its input."""

import base64
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from raytune_llm.data.scan import COLOUR
from raytune_llm.ui.text import as_line

CSS = """
#results h2, #log h2 { font-size: var(--text-md); margin: 8px 0; }
[id^="chat-"] .md { white-space: pre-wrap; }
.rt-text, .rt-error { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0; font-size: 13px;
  font-family: var(--font-mono); }
.rt-error { border-left: 4px solid #dc2626; background: #dc262614; padding: 8px 12px; }
.rt-text mark { background: #22c55e44; color: inherit; }
.rt-table { border-collapse: collapse; width: 100%; font-size: 13px; }
.rt-table td, .rt-table th { border: 1px solid var(--border-color-primary) !important;
  padding: 4px 8px; white-space: pre-wrap; text-align: left; vertical-align: top; }
.rt-figures { columns: 300px; column-gap: 32px; font-size: 13px; }
.rt-figures div { display: flex; justify-content: space-between; gap: 8px; break-inside: avoid;
  border-bottom: 1px solid var(--border-color-primary); overflow-wrap: anywhere; }
.rt-figures dt, .rt-figures dd { margin: 0; padding: 2px 0; }
/* A reversed column starts at its end, and stays there as it grows. */
.rt-log { display: flex; flex-direction: column-reverse; max-height: 320px; overflow-y: auto;
  border: 1px solid var(--border-color-primary); border-radius: 6px; padding: 8px 12px; }
.rt-thumbnail { display: inline-block; margin: 0 8px 0 0 !important; vertical-align: bottom; }
.rt-progress { width: 100%; accent-color: var(--color-accent); }
.rt-page { width: 100%; height: 80vh; border: 0; background: white; }
"""
_TRAINED = re.compile("{}(.*?){}".format(*map(re.escape, COLOUR)), re.DOTALL)
_MAX_CELL_CHARS = 1500


def text(content: str) -> str:
    return f'<pre class="rt-text">{escape(content)}</pre>' if content else ""


def error(message: object) -> str:
    return f'<pre class="rt-error" role="alert">error: {escape(str(message))}</pre>'


def coloured(output: str) -> str:
    """Highlights trained tokens. `check` escapes control characters, so rows cannot fake that."""
    return _TRAINED.sub(r"<mark>\1</mark>", text(output))


def progress(done: int, total: int, label: str) -> str:
    attributes = f'aria-label="{escape(label)}" value="{done:d}" max="{total:d}"'
    return f'<progress class="rt-progress" {attributes}></progress>'


def thumbnail(jpeg: bytes, name: str) -> str:
    uri = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return f'<img class="rt-thumbnail" alt="{escape(name)}" src="{uri}">'


def figures(title: str, values: Mapping[str, Any]) -> str:
    pairs = "".join(
        f"<div><dt>{escape(k)}</dt><dd>{_cell(v)}</dd></div>" for k, v in values.items()
    )
    return f'<h2>{escape(title)}</h2><dl class="rt-figures">{pairs}</dl>' if values else ""


def log(title: str, content: str) -> str:
    box = f'<div class="rt-log" tabindex="0">{text(content)}</div>'
    return f"<h2>{escape(title)}</h2>{box}" if content else ""


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    head = "".join(f"<th>{escape(name)}</th>" for name in names)
    lines = ("".join(f"<td>{_cell(row.get(name))}</td>" for name in names) for row in rows)
    body = "".join(f"<tr>{line}</tr>" for line in (head, *lines))
    return f'<table class="rt-table">{body}</table>' if rows else ""


def page(title: str, html: str) -> str:
    """Embeds a page in a sandboxed iframe: no scripts, and no access to this one."""
    attributes = f'title="{escape(title)}" sandbox srcdoc="{escape(html)}"'
    return f'<iframe class="rt-page" {attributes}></iframe>' if html else ""


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{escape(name)}: {_cell(each)}" for name, each in value.items())
    shown = "" if value is None else f"{value:.4g}" if isinstance(value, float) else as_line(value)
    return escape(shown[:_MAX_CELL_CHARS] + "…" * (len(shown) > _MAX_CELL_CHARS))
