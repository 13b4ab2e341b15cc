"""An Ollama Modelfile. Ollama's templates are in Go, so ours is rebuilt from what it renders."""

import re
from typing import Any, NamedTuple

from raytune_llm.data.chat.escaping import unescape
from raytune_llm.data.chat.patches import literal
from raytune_llm.data.chat.template import ChatTemplate
from raytune_llm.models.gguf.vocabulary import adds_bos

_SYSTEM, _USER, _ASSISTANT = "Skink", "Quokka", "Axolotl"  # no template has these in its own text
_ROLES = {_SYSTEM: "system", _USER: "user", _ASSISTANT: "assistant"}
_LAST = "eq (len (slice $.Messages $i)) 1"


class _Joints(NamedTuple):
    """What a template writes around the messages' own texts."""

    start: str  # before the first question, where there is no system text
    before_system: str
    after_system: str  # up to the first question
    before_answer: str  # of an earlier turn
    after_answer: str  # up to the next question
    end: str  # after the last question


def modelfile(template: ChatTemplate, file: str, generation_config: Any) -> str | None:
    """None if the template does more than put fixed texts between the messages."""
    if not (joints := _find_joints(template)):
        return None
    text = _Joints(*(f"{{{{ {_go_string(each)} }}}}" for each in joints))
    go = [
        f"{{{{ if .System }}}}{text.before_system}{{{{ .System }}}}{text.after_system}",
        f"{{{{- else }}}}{text.start}{{{{ end }}}}",
        "{{- range $i, $_ := .Messages }}",
        '{{- if eq .Role "assistant" }}{{ .Content }}',
        f"{{{{- if not ({_LAST}) }}}}{text.after_answer}{{{{ end }}}}",
        '{{- else if ne .Role "system" }}{{ .Content }}',
        f"{{{{- if {_LAST} }}}}{text.end}{{{{ else }}}}{text.before_answer}{{{{ end }}}}",
        "{{- end }}{{ end }}",
    ]
    parameters = [("stop", f'"{text}"') for text in _stop_strings(template)]
    parameters += _sampling(generation_config).items()
    lines = [f"FROM ./{file}", 'TEMPLATE """' + "\n".join(go) + '"""']
    return "\n".join([*lines, *(f"PARAMETER {key} {value}" for key, value in parameters), ""])


def _go_string(text: str) -> str:
    """A JSON string is a Go string too, so no text can end the template or become its code.

    Ollama drops a Modelfile's unprintable characters, such as a no-break space, unless escaped.
    """
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in literal(text))


def _stop_strings(template: ChatTemplate) -> list[str]:
    """A parameter has no escapes, so some tokens cannot be written. The GGUF has all their ids."""
    added = template.tokenizer.get_added_tokens_decoder()
    texts = [added[id].content for id in template.stop_ids if id in added]
    return [text for text in texts if text.isprintable() and '"' not in text]


def _sampling(config: Any) -> dict[str, Any]:
    """As `serve` samples by default. What is left out would get Ollama's own defaults."""
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    found = {k: v if getattr(config, k) is None else getattr(config, k) for k, v in neutral.items()}
    found |= {} if config.do_sample else {"temperature": 0}
    return found | {"repeat_penalty": config.repetition_penalty or 1}


def _find_joints(template: ChatTemplate) -> _Joints | None:
    bos = template.special_tokens["bos_token"] if adds_bos(template) else ""  # Ollama adds it

    def around(*texts: str) -> list[str]:
        messages = [{"role": _ROLES[text], "content": text} for text in texts]
        prompt = unescape(template.render(messages, add_generation_prompt=True)).removeprefix(bos)
        parts = re.split(f"({'|'.join(_ROLES)})", prompt)
        return parts[::2] if tuple(parts[1::2]) == texts else []

    turn = (_USER, _ASSISTANT)
    plain, instructed = around(*turn, _USER), around(_SYSTEM, _USER)
    if not (plain and instructed):
        return None
    start, *between, end = plain
    opening = instructed[:2]
    is_regular = (
        around(_USER) == [start, end]
        and instructed == [*opening, end]
        and around(_SYSTEM, *turn, *turn, _USER) == [*opening, *between, *between, end]
    )
    return _Joints._make([start, *opening, *between, end]) if is_regular else None
