"""Extracting the final answer from a completion or a worked solution.

`final_text` removes the reasoning, and `stated_answer` finds the answer in what is left.
"""

import re
import unicodedata

_TAGS = ("think", "thinking", "thought", "reasoning", "seed:think")
DELIMITERS = {f"<{tag}>": f"</{tag}>" for tag in _TAGS} | {
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought": "<channel|>",  # Gemma
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "<|inner_prefix|>": "<|inner_suffix|>",  # Apertus
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThoughts
}

_BLOCK = re.compile(
    "|".join(rf"{re.escape(start)}.*?(?:{re.escape(end)}|\Z)" for start, end in DELIMITERS.items()),
    re.DOTALL | re.IGNORECASE,
)
_END = re.compile("|".join(map(re.escape, DELIMITERS.values())), re.IGNORECASE)
_OPEN_AT_END = re.compile(rf"(?:{'|'.join(map(re.escape, DELIMITERS))})\s*\Z")


def without_reasoning(text: str) -> str:
    """Removes each reasoning block.

    A block that is never closed takes the rest of the text. A closing tag alone means that the
    prompt opened the block, so all before it goes.
    """
    return _END.split(_BLOCK.sub("\n", text))[-1].strip()


def opened_by(prompt: str) -> str:
    """The opening tag of a reasoning block, if the prompt ends with one. Otherwise ""."""
    found = _OPEN_AT_END.search(prompt)
    return found[0] if found else ""


_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_IN_JSON = re.compile(r'[{,]\s*+"(?:final_)?answer"\s*:\s*(?:"([^"]*)"|([-\w.]+))')
_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_CONJUNCTION = re.compile(r"[\s$]*+(?:(?:,|and|or)[\s$]*+)+")
_LABEL = re.compile(
    r"""(?: \b (?: answer | correct [ ] (?:option|choice) ) \**
                (?: \s+is\b \** \s*+ :? | \s*+: | [ ]*+= )
          | ^ [\#*]{1,6} [ *]{0,3} (?:final[ ])? answer \** $           # a heading
          | (?:答案|答え) (?: [是为為は] \s*+ :? | : ) | 故选 :?
          | \#{4} (?= [ \t]*+ (?:-?\$?\.?\d .{0,80} | [A-Z]) \Z )  # GSM8K's `#### 72`
        ) (?:\*\*)? \s*""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_NOT_AN_ANSWER = re.compile(  # as in "this answer is correct"
    r"(?<=is )(?:correct|right|valid|unique|helpful|consistent|reasonable|found|[a-z]{3,}ed)\b"
)
_OWN_LINE = re.compile(r"[\s*#]*(?:(?:final )?answer\W*|(?:最终)?答案:)?\s*", re.IGNORECASE)
_LINE = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|[^\n]*", re.DOTALL)
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])")  # and not the power in 2**3
_AFTER_ANSWER = re.compile(
    r"""\.\s+ (?= [A-Z]\w* [ ] [a-z\d] ) | 。                        # the next sentence
      | ,? [ ] (?:because|since) [ ] | , [ ] (?:not|which) [ ]
      | \s \( (?= [^()]* (?<![\\a-z]) [a-z]{4} ) [^()]*+ \) \.? \Z   # a remark in brackets""",
    re.VERBOSE,
)
_MARKUP = re.compile(r"\\(?:boxed|text\w*|math(?:rm|bf|it)|[()\[\], ])|[{}$*`]")


def final_text(text: str) -> str:
    """The text without reasoning and special tokens, and with full-width characters as ASCII."""
    return _SPECIAL_TOKEN.sub("\n", without_reasoning(text)).translate(_FULL_WIDTH).strip()


def stated_answer(text: str) -> str | None:
    """The answer that the text marks as such, or None.

    In order of preference: the last `<answer>` tags, a JSON field `answer`, the last LaTeX box, and
    the rest of the line after the last label, such as "Answer:" or "####".
    """
    if tagged := _TAGGED.findall(text):
        return stated_answer(tagged[-1].strip()) or tagged[-1].strip()
    if fields := _IN_JSON.findall(text):
        return "".join(fields[-1])
    labels = list(_LABEL.finditer(text))
    labels = [each for each in labels if not _NOT_AN_ANSWER.match(text, each.end())] or labels
    boxes = _last_boxes(text)
    if boxes and not (labels and _overrides_box(labels[-1], boxes[-1])):
        return rf"\boxed{{{', '.join(text[box].strip() for box in boxes)}}}"
    if not (labels and (line := _LINE.match(text, labels[-1].end()))):
        return None
    return _AFTER_ANSWER.split(_BOLD.sub("", line[0]).strip(), maxsplit=1)[0].strip()


def strip_markup(text: str) -> str:
    """Drops LaTeX's and Markdown's styling: `$**B**$` gives `B`."""
    return " ".join(_MARKUP.sub(" ", unicodedata.normalize("NFC", text)).split())


def _overrides_box(label: re.Match[str], box: slice) -> bool:
    """A label after a box replaces its answer only if the label starts a line."""
    line_start = label.string.rfind("\n", 0, label.start()) + 1
    is_own_line = _OWN_LINE.fullmatch(label.string, line_start, label.end())
    return label.start() > box.stop and bool(is_own_line)


def _last_boxes(text: str) -> list[slice]:
    """The contents of the last non-empty box, and of the boxes that "and" or "or" joins to it."""
    opened: list[re.Match[str]] = []
    boxes: list[slice] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{" or len(brace[0]) > 2:
            opened.append(brace)
        elif brace[0] == "}" and opened:
            start = opened.pop()
            if start[0] == "{" or start.end() == brace.start():
                continue
            if not (boxes and _CONJUNCTION.fullmatch(text, boxes[-1].stop + 1, start.start())):
                boxes = []
            boxes.append(slice(start.end(), brace.start()))
    return boxes
