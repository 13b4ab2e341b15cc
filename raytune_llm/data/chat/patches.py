"""Patches to a chat template, written into its Jinja text.

The saved template then gives plain transformers the ids that were trained. A later patch goes in
front of an earlier one, and wins over it.
"""

import json
import re
from collections.abc import Callable
from typing import Any

_DEFAULT_SYSTEM = re.compile(r'(?<=\[\{"role": "system", "content": )"(?:[^"\\]|\\.)*"(?=\}\] \+ )')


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
    return (
        '{% if messages[0]["role"] == "system" %}'
        '{% set joined = messages[0]["content"] + "\\n\\n" + messages[1]["content"] %}'
        '{% set messages = [{"role": "user", "content": joined}] + messages[2:] %}'
        "{% endif +%}" + jinja
    )


def with_thinking(jinja: str, enabled: bool) -> str:
    return (
        "{% if enable_thinking is not defined %}"
        f"{{% set enable_thinking = {literal(enabled)} %}}"
        "{% endif +%}" + jinja
    )


def with_optional_think_prefix(jinja: str, think_prefix: str, by_default: bool = True) -> str:
    """Let `enable_thinking` remove the `<think>` that a template puts at the end of each prompt."""
    is_off = "enable_thinking is false" if by_default else "enable_thinking is not true"
    return (
        f"{{% set whole +%}}{_inner(jinja)}{{%+ endset %}}"
        f"{{{{ whole.removesuffix({literal(think_prefix)}) if {is_off} else whole }}}}"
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


def _inner(jinja: str) -> str:
    return jinja.removesuffix("\n")  # as Jinja does at the end of a template
