"""Finding the answer that a completion states, and comparing it with the right one."""

import math
import re
import threading
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from raytune_llm.rewards.reasoning import without_reasoning

_SECONDS = 5  # for math_verify to parse or to compare
_DECIMALS = 6
_LONGEST = 1000  # characters in an answer
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}

# Where an answer is stated
_MARKER = re.compile(r"<\|\w+\|>")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]")
_CONJUNCTION = re.compile(r"[\s$]*+(?:(?:,|and|or)[\s$]*+)+")
_LABEL = re.compile(
    r"""(?: \banswer \** (?: \s+is\b \** \s*+ :? | \s*+: )
          | (?:答案|答え) (?: [是为為は] \s*+ :? | : )
          | \#{4} (?= [ \t]*+ (?:-?\$?\.?\d .{0,80} | [A-Z]) \Z )  # as GSM8K ends a solution
        ) (?:\*\*)? \s*""",
    re.IGNORECASE | re.VERBOSE,
)
_OWN_LINE = re.compile(r"[\s*#]*(?:(?:final )?answer\W*|(?:最终)?答案:)?\s*", re.IGNORECASE)
_LINE = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|[^\n]*", re.DOTALL)
_NEXT_SENTENCE = re.compile(r"\.\s+(?=[A-Z]\w* [a-z\d])|。")
_REMARK = re.compile(r"\s\([^()]*(?<![\\a-z])[a-z]{4}[^()]*\)\.?\Z")

# Answers that are text
_STYLE = re.compile(r"\\(?:boxed|text\w*|math(?:rm|bf|it)|[()\[\], ])|[{}$*`]")
_FUNCTION = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|sqrt|mod)(?![a-z])"
_TEXT = regex.compile(  # words without digits or operators, or a name that has some
    rf"""(?!{_FUNCTION})
        (?: (?= .* (?:\p{{L}}{{2}}|\p{{Lo}}) ) (?: [^\d\\^_=<>+/|-] | (?<=\w)[/-](?=\w\w) )+
          | \p{{L}}{{3,}} (?: ,?[ -]\w+ ){{1,2}}                # Apollo 11
          | [A-Z]+ (?: \d[A-Z\d]* | [+\#]+ )                    # H2O, C++
          | \d{{4}}-\d\d-\d\d | \d+ (?:[.]\d+){{2,}}            # a date, a version
          | \d\d?\w* [ ] (?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)\w* (?:,?[ ]\d+)?
        ) \.?""",
    regex.VERBOSE,
)
_OPTION = re.compile(  # a letter, and perhaps its text, but not a second letter
    r"""(?i:option[ ]|choice[ ])? \(? ([A-Za-d])
        (?: (?: \) | [.:](?!\S) ) (?! \W* (?:(?:or|and)\W+)? [A-Z][).] ) .* )?""",
    re.VERBOSE,
)
_VERDICT = re.compile(r"(yes|no|true|false)[,.!;] (?!(?:or )?(?:yes|no|true|false)\W*\Z).*", re.I)

# Answers that are mathematics
_SCIENTIFIC = re.compile(r"-?\d+(?:\.\d+)?[eE][+-]?\d{1,3}")
_PROSE = regex.compile(  # a word that is no command, function or product of variables
    rf"""(?<![^\s(*"']) (?! {_FUNCTION} | (?:or|and)\s )
        [a-zA-Z]{{2}} (?: [a-zA-Z]++(?![+^_=(]) | \s\w )
        | \p{{Lo}}""",
    regex.VERBOSE,
)
_LATEX = re.compile(r"\$|\\[(\[]|\\boxed")
_QUANTITY = re.compile(r"\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]|-?\d[\d,]*(?:[./]\d+)?", re.DOTALL)


def grade(completion: str, right: Any) -> bool | None:
    """None if the right answer is a worked solution that does not say what its result is."""
    reply, answers = _reply(completion), _answers(right)
    stated = _stated(reply)
    given = reply if stated is None else stated
    if all(map(_is_text, answers)):
        return len(given) <= _LONGEST and any(_same_text(given, answer) for answer in answers)
    listed = ", ".join(answers)
    if _unboxed(given) == _unboxed(listed):  # math_verify cannot read everything, such as 3:4
        return True
    if len(answers) > 1 and _unboxed(given).startswith("["):
        listed = f"[{listed}]"
    if not (answer := _result(listed)):
        return None
    if stated is None and (_is_prose(reply) or "\n" in reply):
        return _same_math(_parse_anchored(reply[-_LONGEST:]), _parse(answer))
    return len(given) <= _LONGEST and _same_math(_parse(given), _parse(answer))


def _answers(right: Any) -> list[str]:
    """A list holds other names for a text, or the members of a set."""
    if isinstance(right, bool):
        return ["true", "yes"] if right else ["false", "no"]
    if isinstance(right, list | tuple):
        return [answer for each in right for answer in _answers(each)]
    text = _reply(str(right))
    return [_stated(text) or text]


def _reply(text: str) -> str:
    return _MARKER.sub("\n", without_reasoning(text)).translate(_FULL_WIDTH).strip()


def _stated(text: str) -> str | None:
    """What the last `<answer>` tags hold; else the last box, or what follows the last label."""
    if tagged := _TAGGED.findall(text):
        return _stated(tagged[-1].strip()) or tagged[-1].strip()
    labels = list(_LABEL.finditer(text))
    if boxes := _last_boxes(text):
        # After a box, a line "Answer: 12" corrects it, and "the answer is unique" is a remark.
        labels = [each for each in labels[-1:] if each.start() > boxes[-1].stop]
        if not (
            labels
            and _OWN_LINE.fullmatch(
                text, text.rfind("\n", 0, labels[0].start()) + 1, labels[0].end()
            )
        ):
            return rf"\boxed{{{', '.join(text[box].strip() for box in boxes)}}}"
    if not (labels and (line := _LINE.match(text, labels[-1].end()))):
        return None
    return _REMARK.sub("", _NEXT_SENTENCE.split(line[0].replace("**", ""))[0].strip())


def _last_boxes(text: str) -> list[slice]:
    """The inside of the last box, and of those that "and" or "or" joins to it."""
    opened: list[re.Match[str]] = []
    boxes: list[slice] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{" or len(brace[0]) > 2:
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())[0] != "{":
            if not (boxes and _CONJUNCTION.fullmatch(text, boxes[-1].stop + 1, start.start())):
                boxes = []
            boxes.append(slice(start.end(), brace.start()))
    return boxes


def _unboxed(text: str) -> str:
    return re.sub(r"\A\\boxed\{(.*)\}\Z", r"\1", text).strip("$ ")


def _result(solution: str) -> str | None:
    """Of prose, its only quantity, or the only one that its last sentence arrives at."""
    if (
        solution.startswith("\\boxed")
        or not _is_prose(solution)
        or len(_QUANTITY.findall(solution)) == 1
    ):
        return solution
    last = re.split(r"\.\s+|。(?!\Z)|\n", solution)[-1]
    counts = (len(_QUANTITY.findall(part)) for part in (last, last.rpartition("=")[2]))
    return last if 1 in counts else None


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(re.sub(r"\\(?:text|mbox)\w*\{[^{}]*\}", "", text)))


def _is_text(answer: str) -> bool:
    """math_verify would read `no` as n times o, and `Apollo 11` as 11."""
    if re.fullmatch(r"\$[a-z]{2}\$", answer) and answer != "$no$":
        return False
    plain = _unstyled(answer)
    return bool(_TEXT.fullmatch(plain) or _OPTION.fullmatch(plain))


def _same_text(given: str, answer: str) -> bool:
    given, answer = _unstyled(given), _unstyled(answer)
    option, chosen = _OPTION.fullmatch(answer), _OPTION.fullmatch(given)
    if option and chosen and 1 in (len(_words(answer)), len(_words(given))):
        return option[1].lower() == chosen[1].lower()
    verdict = _VERDICT.fullmatch(given)
    return _words(answer) in (_words(given), _words(verdict[1] if verdict else given))


def _unstyled(text: str) -> str:
    return " ".join(_STYLE.sub(" ", unicodedata.normalize("NFC", text)).split())


def _words(text: str) -> list[str]:
    """Without case, punctuation and an opening article."""
    words = regex.findall(r"[\w\p{S}#]+", regex.sub(r"\.(?!\d)|['\u2019]", "", text.casefold()))
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    if _SCIENTIFIC.fullmatch(plain := _unstyled(text).rstrip(".")):  # LaTeX's e is Euler's
        text = format(Decimal(plain), "f")
    text = regex.sub(r"\p{Lo}[\p{Lo}\p{M}]*", " ", text).strip()  # a unit or a verb, as in 34个
    if not (_is_prose(text) or _LATEX.search(text)):
        text = f"${text.rstrip('.')}$"  # of bare LaTeX, it would read only the first number
    return parse(text, extraction_mode="first_match", parsing_timeout=_timeout())


def _parse_anchored(text: str) -> list[Any]:
    """Only LaTeX that follows words such as "the answer"."""
    from math_verify import LatexExtractionConfig, parse

    latex = LatexExtractionConfig(try_extract_without_anchor=False)
    return parse(text, [latex], extraction_mode="first_match", parsing_timeout=_timeout())


def _same_math(stated: list[Any], answer: list[Any]) -> bool:
    """math_verify rounds to a number of decimals, which would make all small numbers equal."""
    from math_verify import verify

    zeros = 0
    for value in (*stated[:1], *answer[:1]):
        if getattr(value, "is_Number", False):
            with suppress(ValueError, OverflowError):  # 0, or infinite
                zeros = max(zeros, -math.floor(math.log10(abs(value))) - 2)
    return verify(answer, stated, float_rounding=_DECIMALS + zeros, timeout_seconds=_timeout())


def _timeout() -> int | None:
    """math_verify's needs a signal, which only the main thread can have."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None
