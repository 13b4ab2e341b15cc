"""Comparing the answer that a completion states with the right one, as text or as mathematics."""

import math
import re
import threading
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from raytune_llm.rewards.extraction import final_text, stated_answer

_SECONDS = 5  # for math_verify to parse or to compare
_DECIMALS = 6
_LONGEST = 1000  # characters in an answer
_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    *("nineteen", "twenty"),
)
_POWERS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8, "億": 8}

# Answers that are text
_STYLE = re.compile(r"\\(?:boxed|text\w*|math(?:rm|bf|it)|[()\[\], ])|[{}$*`]")
_FUNCTION = r"(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|sqrt|mod)(?![a-z])"
_TEXT = regex.compile(  # words without digits or operators, or a name that has some
    rf"""(?!{_FUNCTION})
        (?: (?= .* (?:\p{{L}}{{2}}|\p{{Lo}}) ) (?: [^\d\\^_=<>+/|-] | (?<=\w)[/-](?=\w\w) )+
          | \p{{L}}{{3,}} (?: ,?[ -]\w+ ){{1,2}}                # Apollo 11
          | \p{{L}}{{2,}} (?: _\p{{L}}{{2,}} )+                 # not_spam
          | (?=.*\d) (?:[A-Z][a-z]?\d*+)+ | [A-Z]+ [+\#]+       # Fe2O3, C++
          | \d+ (?: [-\u2013]\d+ | :\d\d )+                     # a range, a date, a time
          | \d+ (?: [./]\d+ ){{2,}}                             # a date, a version
          | \d\d?\w* [ ] (?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)\w* (?:,?[ ]\d+)?
        ) \.?""",
    regex.VERBOSE,
)
_OPTION = re.compile(  # a letter, and perhaps its text, but not a second letter
    r"""(?i:option[ ]|choice[ ])? \(? ([A-Za-d])
        (?: (?: \) | [.:](?!\S) | [ ]-[ ](?=\w\w) | 选项 )
            (?! \W* (?:(?:or|and)\W+)? [A-Z][).] | (?: .*? [ (][A-H][).] ){2} ) .* )?""",
    re.VERBOSE,
)
_VERDICT = re.compile(
    r"(yes|no|true|false)[,.!;] (?!(?:or |and )?(?:yes|no|true|false)\W*\Z).*", re.IGNORECASE
)
_WORD = regex.compile(r"(?:(?<!\S)-)?[\w\p{S}#]+(?:-(?!\S))?")  # with its sign, as in AB-
_PHRASE = re.compile(r"(?=.{1,40}\Z)(?:[^\s\\$=]+ ){0,5}[^\s\\$=]*[^\s\\$=.。]")  # no sentence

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
_HEDGE = re.compile(
    r"(?:\bnot|n't|\b(?:more|less|fewer|greater) than|不是)[ $]*-?\d", re.IGNORECASE
)
_SCALED = re.compile(rf"(\d+(?:\.\d+)?) ?({'|'.join(_POWERS)})")
_WITH_UNIT = re.compile(rf"(.*[\d}}])(?: (?!{'|'.join(_POWERS)})[a-z]{{3,}}){{1,2}}\.?")
_AFTER_NUMBER = r"(?<=(?:\A|\$|\\boxed\{)-?[\d. ]*\d) "  # the space after an opening number
_REWRITES = [  # from how people type mathematics to what math_verify reads
    (r"\\\$|[€£¥₹°]", ""),
    (_AFTER_NUMBER + r"(?=\d{3}(?!\d))", ""),  # 1 000
    (_AFTER_NUMBER + r"(\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 3 1/2
    (_AFTER_NUMBER + r"(?=\d)", ", "),  # it would add them
    (_AFTER_NUMBER + r"(?:[cmk]?m|ft|mi)(?:/\w+|[²³])\.?\Z", ""),  # a unit, as in 12 km/h
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    ("²", "^2"),
    ("³", "^3"),
    (r"√(\d+|\w)", r"\\sqrt{\1}"),
    (r"\p{Lo}[\p{Lo}\p{M}]*", " "),  # a unit or a verb, as in 34个
]


def grade(completion: str, right: Any) -> bool | None:
    """None if the right answer is a worked solution that does not say what its result is."""
    reply, answers = final_text(completion), _answers(right)
    stated = stated_answer(reply)
    given = _in_digits(reply if stated is None else stated)
    texts = [answer for answer in answers if _is_text(answer)]
    if len(given) <= _LONGEST and any(_same_text(given, text) for text in texts):
        return True
    listed = ", ".join(dict.fromkeys(answer for answer in answers if answer not in texts))
    if not listed:
        return False
    if _unboxed(given) == _unboxed(listed):  # math_verify cannot read everything, such as 3:4
        return True
    if len(answers) > 1 and _unboxed(given).startswith("["):
        listed = f"[{listed}]"
    if not (answer := _result(listed)):
        return None
    if stated is None and (_is_prose(given) or "\n" in given):
        return _same_math(_parse_anchored(given[-_LONGEST:]), _parse(answer))
    if len(given) > _LONGEST or not (result := _result(given)) or _HEDGE.search(result):
        return False
    return _same_unit(given, listed) and _same_math(_parse(result), _parse(answer))


def _answers(right: Any) -> list[str]:
    """A list holds other names for a text, or the members of a set."""
    if hasattr(right, "tolist"):  # NumPy's
        right = right.tolist()
    if isinstance(right, bool):
        return ["true", "yes"] if right else ["false", "no"]
    if isinstance(right, list | tuple):
        return [answer for each in right for answer in _answers(each)]
    text = final_text(str(right))
    return [_in_digits(stated_answer(text) or text)]


def _in_digits(answer: str) -> str:
    word = _unstyled(answer).rstrip(".").lower()
    return str(_NUMBER_WORDS.index(word)) if word in _NUMBER_WORDS else answer


def _unboxed(text: str) -> str:
    return re.sub(r"\A\\boxed\{(.*)\}\Z", r"\1", text).strip("$ ")


def _result(solution: str) -> str | None:
    """Of prose, its only quantity, or the only one that its last sentence arrives at."""
    if solution.startswith("\\boxed") or not _is_prose(solution) or _has_one_quantity(solution):
        return solution
    if (amount := _WITH_UNIT.fullmatch(solution)) and not _is_prose(amount[1]):
        return amount[1]
    last = re.split(r"\.\s+|。(?!\Z)|\n", solution)[-1]
    return last if _has_one_quantity(last) or _has_one_quantity(last.rpartition("=")[2]) else None


def _has_one_quantity(text: str) -> bool:
    return len({each.rstrip(",") for each in _QUANTITY.findall(text)}) == 1


def _same_unit(given: str, answer: str) -> bool:
    """A bare 5 is `5 hours`, but `5 minutes` is not."""
    if not (_PHRASE.fullmatch(answer) and _is_prose(answer)):
        return True
    said, wanted = (
        {word.removesuffix("s") for word in re.findall(r"(?<![\\a-z])[a-z]{2,}", text.lower())}
        - _POWERS.keys()
        for text in (_unstyled(given), answer)
    )
    return wanted <= said or said <= wanted


def _is_prose(text: str) -> bool:
    return bool(_PROSE.search(re.sub(r"\\(?:text|mbox)\w*\{[^{}]*\}", "", text)))


def _is_text(answer: str) -> bool:
    """math_verify would read `no` as n times o, and `Apollo 11` as 11."""
    if re.fullmatch(r"\$[a-z]{2}\$", answer) and answer != "$no$":
        return False
    plain = _unstyled(answer)
    if _PHRASE.fullmatch(answer) and not _result(answer):  # several numbers, as in 3月5日
        return True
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
    words = _WORD.findall(regex.sub(r"\.(?!\d)|['\u2019]", "", text.casefold()))
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    if _SCIENTIFIC.fullmatch(plain := _unstyled(text).rstrip(".")):  # LaTeX's e is Euler's
        text = format(Decimal(plain), "f")
    text = _SCALED.sub(lambda n: format(Decimal(n[1]).scaleb(_POWERS[n[2]]), "f"), text)
    for pattern, rewritten in _REWRITES:
        text = regex.sub(pattern, rewritten, text).strip()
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
