"""Patches to a chat template, written into its Jinja text.

The saved template then gives plain transformers the ids that were trained. A later patch goes in
front of an earlier one, and wins over it.
"""

import json
import re
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any

_DEFAULT_SYSTEM = re.compile(r'(?<=\[\{"role": "system", "content": )"(?:[^"\\]|\\.)*"(?=\}\] \+ )')
_AFTER_DEFAULT_SYSTEM = "}] + messages %}{% endif +%}"
_SAVED_KWARGS = "{% set null = none %}{% set saved_kwargs = "


def literal(value: Any) -> str:
    """A value as a Jinja expression. It is JSON, so a user's text cannot become template code."""
    return json.dumps(value, ensure_ascii=False)


def with_bos(jinja: str) -> str:
    return "{{ bos_token }}" + jinja


def with_default_system(jinja: str, text: str) -> str:
    return (
        '{% if messages[0]["role"] != "system" %}'
        f"{{% set messages = [{literal({'role': 'system', 'content': text})}] + messages %}}"
        "{% endif +%}" + jinja
    )


def edit_default_system(jinja: str, edit: Callable[[str], str]) -> str:
    """Changes the text that `with_default_system` wrote, also in a template that was saved."""
    return _DEFAULT_SYSTEM.sub(lambda text: literal(edit(json.loads(text[0], strict=False))), jinja)


def with_system_in_user_turn(jinja: str) -> str:
    """Either turn may have typed parts. The names are none that a template would read."""
    return (
        '{% if messages[0]["role"] == "system" %}'
        '{% set former, latter = messages[0]["content"], messages[1]["content"] %}'
        "{% if former is string and latter is string %}"
        '{% set joined = former + "\\n\\n" + latter %}{% else %}'
        '{% set joined = ([{"type": "text", "text": former + "\\n\\n"}] if former is string'
        ' else former + [{"type": "text", "text": "\\n\\n"}])'
        ' + ([{"type": "text", "text": latter}] if latter is string else latter) %}{% endif %}'
        '{% set messages = [{"role": "user", "content": joined}] + messages[2:] %}'
        "{% endif +%}" + jinja
    )


def with_typed_content(jinja: str) -> str:
    """For a template of a model with vision, which reads a turn's content only as a list."""
    return (
        "{% set typed = namespace(messages=[]) %}{% for message in messages %}"
        '{% set parts = [{"type": "text", "text": message["content"]}] %}'
        '{% set message = dict(message, content=parts) if message["content"] is string'
        " else message %}{% set typed.messages = typed.messages + [message] %}"
        "{% endfor %}{% set messages = typed.messages +%}" + jinja
    )


def with_default_tools(jinja: str, lists: bool, calls: bool) -> str:
    """Writes the tools' schemas into the system text, and calls and results into plain turns.

    This patch goes behind those of `with_default_system`, whose text it continues.
    """
    patch = resources.files(__package__).joinpath("default_tools.jinja").read_text(encoding="utf-8")
    patch = patch.strip().replace("LISTS", literal(lists)).replace("CALLS", literal(calls))
    ends = [text.end() + len(_AFTER_DEFAULT_SYSTEM) for text in _DEFAULT_SYSTEM.finditer(jinja)]
    at = max(ends, default=0)
    return jinja[:at] + patch + jinja[at:]


def with_kwargs(jinja: str, kwargs: Mapping[str, Any]) -> str:
    """Gives variables their values, unless the caller does. The keys must be identifiers."""
    defaults = (
        f"{{% if {key} is not defined or {key} is none %}}"
        f"{{% set {key} = saved_kwargs[{literal(key)}] %}}{{% endif +%}}"
        for key in kwargs
    )
    return f"{_SAVED_KWARGS}{literal(kwargs)} %}}{''.join(defaults)}{jinja}" if kwargs else jinja


def saved_kwargs(jinja: str) -> dict[str, Any]:
    """What `with_kwargs` wrote into a template."""
    found: dict[str, Any] = {}
    for start in re.finditer(re.escape(_SAVED_KWARGS) + r'(?=\{")', jinja):
        found = json.JSONDecoder().raw_decode(jinja, start.end())[0] | found
    return found


def with_optional_think_prefix(jinja: str, think_prefix: str) -> str:
    """Let `enable_thinking` remove the `<think>` that a template puts at the end of each prompt."""
    return (
        f"{{% set whole +%}}{_inner(jinja)}{{%+ endset %}}"
        f"{{{{ whole.removesuffix({literal(think_prefix)}) if enable_thinking is false "
        "else whole }}"
    )


def with_given_date(jinja: str) -> str:
    """Makes `strftime_now` read `printed_dates`, as transformers passes a template no functions.

    This patch is never saved.
    """
    return (
        "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
        "{% for directive, value in printed_dates.items() %}"
        "{% set date.text = date.text.replace(directive, value) %}"
        "{% endfor %}{{ date.text }}{% endmacro +%}" + jinja
    )


def either(for_tools: str | None, usual: str) -> str:
    """One template for a tokenizer that keeps a second one for conversations with tools."""
    if for_tools is None:
        return usual
    return f"{{% if tools +%}}{_inner(for_tools)}{{%+ else +%}}{_inner(usual)}{{%+ endif %}}"


def either_for_images(for_images: str, usual: str) -> str:
    """One template for a checkpoint in which only the processor's writes images.

    That one is not known to write tools, so a conversation with any goes to the usual one.
    """
    return (
        "{% set seen = namespace(images=false, tools=tools) %}{% for message in messages %}"
        '{% if message["role"] == "tool" or message["tool_calls"] %}{% set seen.tools = true %}'
        '{% elif message["content"] is not string'
        ' and message["content"] | selectattr("type", "eq", "image") | list %}'
        "{% set seen.images = true %}{% endif %}{% endfor %}"
        f"{{% if seen.images and not seen.tools +%}}{_inner(for_images)}"
        f"{{%+ else +%}}{_inner(usual)}{{%+ endif %}}"
    )


def _inner(jinja: str) -> str:
    return jinja.removesuffix("\n")  # as Jinja does at the end of a template
