"""The HTML of the browser of rollouts. All that comes from a record is escaped.

An element with `data-go` changes the query when it is clicked, as that attribute's JSON says.
"""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from html import escape
from itertools import pairwise
from typing import Any

from raytune_llm.training.run_folder import Record
from raytune_llm.ui import markup
from raytune_llm.ui.page import translate
from raytune_llm.ui.rollouts import (
    ADVANTAGE,
    FINISH_REASON,
    REWARD,
    TOKENS,
    Query,
    Results,
    ShownGroup,
    as_messages,
    count_characters,
    message_parts,
    own_columns,
)

CSS = """
.ro-bar { display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: center; margin: 6px 0; }
.ro-bar button { border: 1px solid var(--border-color-primary); border-radius: 6px;
  padding: 2px 10px; cursor: pointer; background: var(--background-fill-secondary);
  font-size: 13px; font-weight: 400; margin: 0; }
.ro-group { border-top: 2px solid var(--border-color-primary); margin-top: 14px; }
.ro-cards { display: grid; gap: 8px; margin-top: 8px;
  grid-template-columns: repeat(auto-fit, minmax(min(280px, 100%), 1fr)); }
.ro-card { border: 1px solid var(--border-color-primary); border-radius: 6px; padding: 6px 8px; }
.ro-match { outline: 2px solid var(--color-accent); }
.ro-facts { display: flex; flex-wrap: wrap; gap: 0 12px; font-size: 13px; overflow-wrap: anywhere; }
.ro-turns { max-height: 420px; overflow-y: auto; }
.ro-turn { border-left: 3px solid var(--border-color-primary); padding-left: 8px; margin-top: 6px; }
.ro-sampled { border-color: var(--color-accent); }
.ro-turn small { display: block; font-weight: 600; }
.ro-curve { width: 100%; height: 110px; overflow: visible; }
.ro-curve path { fill: none; stroke: var(--color-accent); stroke-width: 2; stroke-linecap: round;
  vector-effect: non-scaling-stroke; }
.ro-curve g { cursor: pointer; }
.ro-curve g path { stroke-width: 6; }
.ro-curve rect { fill: transparent; }
.ro-curve g:hover path, .ro-curve .ro-chosen path { stroke-width: 13; }
.ro-curve .ro-chosen path { stroke: var(--body-text-color); }
"""
_MAX_POINTS = 300
_WIDTH, _HEIGHT = 1000, 100


def render_curve(rewards: Mapping[int, float], chosen: int | None, row: str, lang: str) -> str:
    """The mean reward by step. A click on a point, or above or below it, goes to that step."""
    if not rewards:
        return ""
    steps, low, high = list(rewards), min(rewards.values()), max(rewards.values())

    def x(step: int) -> float:
        return _WIDTH * (step - steps[0] + 0.5) / (steps[-1] - steps[0] + 1)

    def point(step: int) -> str:
        share = (rewards[step] - low) / (high - low) if high > low else 0.5
        return f"{x(step):.1f} {_HEIGHT * (0.95 - 0.9 * share):.1f}"

    marked = _extremes(rewards) | ({chosen} & rewards.keys())
    ordered = [step for step in steps if step in marked]
    edges = [0, *((x(a) + x(b)) / 2 for a, b in pairwise(ordered)), _WIDTH]
    points = "".join(
        f'<g {_go(step=step)} class="{"ro-chosen" * (step == chosen)}">'
        f"<title>{translate('step {}', lang).format(step)}: {rewards[step]:.4g}</title>"
        f'<rect x="{left:.1f}" width="{right - left:.1f}" height="{_HEIGHT}"/>'
        f'<path d="M{point(step)}h0"/></g>'
        for step, (left, right) in zip(ordered, pairwise(edges), strict=True)
    )
    title = translate("Mean reward, {} to {}, in steps {} to {}. Click a point to read it.", lang)
    title = title.format(f"{low:.3g}", f"{high:.3g}", steps[0], steps[-1])
    title = _escaped(f"{row} · {title}" if row else title)
    line = f'<path class="ro-line" d="M{"L".join(map(point, ordered))}"/>'
    return (
        f'<div class="ro-bar">{title}</div><svg class="ro-curve" role="img" aria-label="{title}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none">{line}{points}</svg>'
    )


def _extremes(rewards: Mapping[int, float]) -> set[int]:
    """The lowest and the highest step of each stretch: a spike is what one wants to click."""
    steps, size = list(rewards), 2 * len(rewards) // _MAX_POINTS + 1
    stretches = (steps[at : at + size] for at in range(0, len(steps), size))
    ranked = (sorted(each, key=lambda step: rewards[step]) for each in stretches)
    return {step for each in ranked for step in (each[0], each[-1])}


def render_step_buttons(steps: Sequence[int], chosen: int | None, lang: str) -> str:
    if chosen is None:
        return ""
    earlier, later = [s for s in steps if s < chosen][-1:], [s for s in steps if s > chosen][:1]
    buttons = [_button(translate("Previous step", lang), step=step) for step in earlier]
    buttons += [_button(translate("Next step", lang), step=step) for step in later]
    buttons.append(_button(translate("All steps", lang), step=None))
    return f'<div class="ro-bar">{"".join(buttons)}</div>'


def render_groups(found: Results, query: Query, lang: str) -> str:
    counts = translate("Rollouts: {} · groups: {}", lang)
    bar = [f'<b role="status">{counts.format(found.rollout_count, found.group_count)}</b>']
    if query.row:
        bar.append(_button(translate("All prompts", lang), row=""))
    pages = _pages(found, lang)
    groups = "".join(_GroupMarkup(each, query, lang).html() for each in found.groups)
    return (
        f'<div class="ro-bar">{"".join(bar)}{pages}</div>{groups}<div class="ro-bar">{pages}</div>'
    )


def _pages(found: Results, lang: str) -> str:
    if found.page_count < 2:
        return ""
    place = translate("page {} of {}", lang).format(found.page + 1, found.page_count)
    earlier = _button(translate("Previous page", lang), page=found.page - 1)
    later = _button(translate("Next page", lang), page=found.page + 1)
    is_last = found.page + 1 == found.page_count
    return f"<span>{place}</span>{earlier * bool(found.page)}{later * (not is_last)}"


class _GroupMarkup:
    def __init__(self, group: ShownGroup, query: Query, lang: str) -> None:
        self._group, self._query, self._lang = group, query, lang
        # An environment or an agent may give each rollout a prompt of its own.
        self._shares_prompt = all(r["prompt"] == group.records[0]["prompt"] for r in group.records)

    def html(self) -> str:
        group, lang = self._group, self._lang
        head = f"<b>{translate('step {}', lang).format(group.step)} · {_escaped(group.row)}</b>"
        if not self._query.row:
            head += _button(translate("Follow this prompt", lang), row=group.row, step=None)
        prompt = self._prompt(group.records[0]) if self._shares_prompt else ""
        cards = "".join(map(self._card, group.records, group.matches))
        return (
            f'<div class="ro-group"><div class="ro-bar">{head}</div>{_scrolling(prompt)}'
            f'<div class="ro-cards">{cards}</div></div>'
        )

    def _card(self, record: Record, matches: bool) -> str:
        turns = ("" if self._shares_prompt else self._prompt(record)) + self._completion(record)
        for number, branch in enumerate(record.get("other_branches") or (), 2):
            title = translate("Branch {}", self._lang).format(number)
            turns += f"<b>{title}</b>{self._prompt(branch)}{self._completion(branch)}"
        failure = markup.error(_encodable(record["failure"])) if record.get("failure") else ""
        is_marked = matches and not all(self._group.matches)
        return (
            f'<div class="ro-card{" ro-match" * is_marked}">'
            f'<div class="ro-facts">{self._facts(record)}</div>{failure}{_scrolling(turns)}</div>'
        )

    def _facts(self, record: Record) -> str:
        lang, columns = self._lang, own_columns(record)
        names = {REWARD: translate("reward", lang), ADVANTAGE: translate("advantage", lang)}
        facts = [(name, columns.pop(key)) for key, name in names.items() if key in columns]
        if TOKENS in record:
            facts.append((translate("tokens", lang), record[TOKENS]))
        else:
            facts.append((translate("characters", lang), count_characters(record)))
        reason = record.get(FINISH_REASON) or translate("not recorded", lang)
        facts += [(translate("ended by", lang), reason), *columns.items()]
        return " ".join(
            f"<span>{_escaped(name)} <b>{self._marked(_value(value))}</b></span>"
            for name, value in facts
        )

    def _prompt(self, branch: Record) -> str:
        """Its earlier messages are folded, unless they have an image or what was searched for."""
        turns = [self._turn(each) for each in as_messages(branch["prompt"], "user")]
        if not (earlier := "".join(turns[:-1])):
            return "".join(turns)
        title = translate("Earlier messages: {}", self._lang).format(len(turns) - 1)
        state = " open" * ("<mark>" in earlier or "<img" in earlier)
        return f"<details{state}><summary>{title}</summary>{earlier}</details>{turns[-1]}"

    def _completion(self, branch: Record) -> str:
        turns = as_messages(branch["completion"], "assistant")
        return "".join(self._turn(each, each.get("role") == "assistant") for each in turns)

    def _turn(self, message: Record, is_sampled: bool = False) -> str:
        speaker = " · ".join(str(message[key]) for key in ("role", "name") if message.get(key))
        html = f"<small>{_escaped(speaker)}</small>"
        html += "".join(self._image(str(name)) for name in message.get("images") or ())
        for kind, text in message_parts(message):
            label = translate("tool call", self._lang) if kind == "tool call" else _escaped(kind)
            html += f"<small>{label}</small>" * (kind != "content")
            html += f'<div class="rt-text">{self._marked(text)}</div>'
        return f'<div class="ro-turn{" ro-sampled" * is_sampled}">{html}</div>'

    def _image(self, name: str) -> str:
        """From the record's own thumbnail. No path or URL is ever opened."""
        caption = f'<div class="rt-text">{_escaped(name)}</div>'
        with suppress(KeyError, TypeError, ValueError):
            jpeg = base64.b64decode(self._group.thumbnails[name], validate=True)
            return markup.thumbnail(jpeg, _encodable(name)) + caption
        return caption

    def _marked(self, text: str) -> str:
        if not (search := self._query.search):
            return _escaped(text)
        pieces = map(_escaped, re.split(f"({re.escape(search)})", text, flags=re.IGNORECASE))
        return "".join(f"<mark>{each}</mark>" if at % 2 else each for at, each in enumerate(pieces))


def _value(value: Any) -> str:
    return "—" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _scrolling(html: str) -> str:
    return f'<div class="ro-turns" tabindex="0">{html}</div>' if html else ""


def _button(title: str, **changes: Any) -> str:
    return f"<button {_go(**changes)}>{title}</button>"


def _go(**changes: Any) -> str:
    return f'data-go="{escape(json.dumps(changes))}"'


def _escaped(text: str) -> str:
    return escape(_encodable(text))


def _encodable(text: Any) -> str:
    """JSON can hold half of a surrogate pair, which could not be sent to the page."""
    return str(text).encode(errors="backslashreplace").decode()
