"""Comparing two answers as mathematics.

math_verify decides whether two expressions are equal. This module finds the expression in prose,
rewrites informal notation into what math_verify parses, and rejects hedges and wrong units.
"""

import math
import re
import threading
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from raytune_llm.rewards.extraction import strip_markup

MAX_ANSWER_LENGTH = 1000  # characters
FUNCTION = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|sqrt|mod)(?![a-z])"
# At most six words and 40 characters, with no LaTeX and no full stop.
PHRASE = re.compile(r"(?=.{1,40}\Z)(?:[^\s\\$=]+ ){0,5}[^\s\\$=]*[^\s\\$=.。]")

_TIMEOUT_SECONDS = 5  # for math_verify to parse or to compare
_DECIMALS = 6
_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}
_SCIENTIFIC = re.compile(r"-?\d+(?:\.\d+)?[eE][+-]?\d{1,3}")
_PROSE = regex.compile(  # a word that is not a command, a function or a product of variables
    rf"""(?<![^\s(*"']) (?! {FUNCTION} | (?:or|and)\s )
        [a-zA-Z]{{2}} (?: [a-zA-Z]++(?![+^_=(]) | \s\w )
        | \p{{Lo}}""",
    regex.VERBOSE,
)
_LATEX = re.compile(r"\$|\\[(\[]|\\boxed")
# A span of LaTeX, or a number.
_QUANTITY = re.compile(r"\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]|-?\d[\d,]*(?:[./]\d+)?", re.DOTALL)
# "not 5" and "more than 5" do not state 5.
_HEDGE = re.compile(
    r"(?:\bnot|n't|\b(?:more|less|fewer|greater) than|不是)[ $]*-?\d", re.IGNORECASE
)
_SCALED = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_POWERS)})")  # 3 million
# "12 square metres"
_WITH_UNIT = re.compile(rf"(.*[\d}}])(?: (?!{'|'.join(_POWERS)})[a-z]{{3,}}){{1,2}}\.?")
_AFTER_NUMBER = r"(?<=(?:\A|\$|\\boxed\{)-?[\d. ]*\d) "  # the space after an opening number
_REWRITES = [  # from how people type mathematics to what math_verify reads
    (r"\\\$|[€£¥₹°]", ""),
    (_AFTER_NUMBER + r"(?=\d{3}(?!\d))", ""),  # 1 000
    (_AFTER_NUMBER + r"(\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 3 1/2
    (_AFTER_NUMBER + r"(?=\d)", ", "),  # math_verify would add `1 2` up
    (_AFTER_NUMBER + r"(?:[cmk]?m|ft|mi)(?:/\w+|[²³])\.?\Z", ""),  # a unit, as in 12 km/h
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    ("²", "^2"),
    ("³", "^3"),
    (r"√(\d+|\w)", r"\\sqrt{\1}"),
    (r"\p{Lo}[\p{Lo}\p{M}]*", " "),  # a unit or a verb, as in 34个
]


def grade_math(given: str, gold: str, is_list: bool, is_stated: bool) -> bool | None:
    """None if `gold` is prose that arrives at no single quantity.

    With `is_list`, `gold` holds several values, joined by commas. Without `is_stated`, the
    completion marks nothing as its answer, and `given` is all of it.
    """
    if _unboxed(given) == _unboxed(gold):  # math_verify cannot read everything, such as 3:4
        return True
    if is_list and _unboxed(given).startswith("["):
        gold = f"[{gold}]"
    if not (expected := final_quantity(gold)):
        return None
    if not is_stated and (_is_prose(given) or "\n" in given):
        return _same_math(_parse_anchored(given[-MAX_ANSWER_LENGTH:]), _parse(expected))
    if len(given) > MAX_ANSWER_LENGTH:
        return False
    if not (found := final_quantity(given)) or _HEDGE.search(found):
        return False
    return _same_unit(given, gold) and _same_math(_parse(found), _parse(expected))


def final_quantity(solution: str) -> str | None:
    """The part of an answer that holds its result, or None if that is ambiguous.

    An expression is returned as it is. Prose must have a single quantity, or else its last sentence
    must have one, in all or after its last `=`.
    """
    if solution.startswith("\\boxed") or not _is_prose(solution) or _has_one_quantity(solution):
        return solution
    if (amount := _WITH_UNIT.fullmatch(solution)) and not _is_prose(amount[1]):
        return amount[1]
    last = re.split(r"\.\s+|。(?!\Z)|\n", solution)[-1]
    return last if _has_one_quantity(last) or _has_one_quantity(last.rpartition("=")[2]) else None


def _has_one_quantity(text: str) -> bool:
    return len({each.rstrip(",") for each in _QUANTITY.findall(text)}) == 1


def _is_prose(text: str) -> bool:
    """Whether it has ordinary words outside LaTeX's text commands."""
    return bool(_PROSE.search(re.sub(r"\\(?:text|mbox)\w*\{[^{}]*\}", "", text)))


def _unboxed(text: str) -> str:
    return re.sub(r"\A\\boxed\{(.*)\}\Z", r"\1", text).strip("$ ")


def _same_unit(given: str, answer: str) -> bool:
    """A bare `5` matches `5 hours`, but `5 minutes` does not."""
    if not (PHRASE.fullmatch(answer) and _is_prose(answer)):
        return True
    given_words, gold_words = (
        {word.removesuffix("s") for word in re.findall(r"(?<![\\a-z])[a-z]{2,}", text.lower())}
        - _POWERS.keys()
        for text in (strip_markup(given), answer)
    )
    return gold_words <= given_words or given_words <= gold_words


def _parse(text: str) -> list[Any]:
    """Rewrites informal notation, and returns math_verify's readings of the result."""
    from math_verify import parse

    if _SCIENTIFIC.fullmatch(plain := strip_markup(text).rstrip(".")):  # LaTeX's e is Euler's
        text = format(Decimal(plain), "f")
    text = _SCALED.sub(lambda n: format(Decimal(n[1]).scaleb(_POWERS[n[2]]), "f"), text)
    for pattern, rewritten in _REWRITES:
        text = regex.sub(pattern, rewritten, text).strip()
    if not (_is_prose(text) or _LATEX.search(text)):
        text = f"${text.rstrip('.')}$"  # without `$`, it reads only the first number
    return parse(text, extraction_mode="first_match", parsing_timeout=_timeout())


def _parse_anchored(text: str) -> list[Any]:
    """Parses only LaTeX that follows words such as "the answer"."""
    from math_verify import LatexExtractionConfig, parse

    latex = LatexExtractionConfig(try_extract_without_anchor=False)
    return parse(text, [latex], extraction_mode="first_match", parsing_timeout=_timeout())


def _same_math(stated: list[Any], answer: list[Any]) -> bool:
    """Compares with more decimals for small numbers, which rounding would all make equal."""
    from math_verify import verify

    leading_zeros = 0
    for value in (*stated[:1], *answer[:1]):
        if getattr(value, "is_Number", False):
            with suppress(ValueError, OverflowError):  # 0, or infinite
                leading_zeros = max(leading_zeros, -math.floor(math.log10(abs(value))) - 2)
    return verify(
        answer, stated, float_rounding=_DECIMALS + leading_zeros, timeout_seconds=_timeout()
    )


def _timeout() -> int | None:
    """math_verify's timeout uses a signal, which only the main thread can receive."""
    return _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
