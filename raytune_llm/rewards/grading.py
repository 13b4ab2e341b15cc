"""The `accuracy` reward: whether a completion states the gold answer.

1. Extract the answer from the completion, and from the gold text (`extraction.py`).
2. If the gold answer is text, such as `Paris`, `B` or `yes`, compare them as words (here).
3. Otherwise compare them as mathematics, so that `0.5` equals `1/2` (`math_grading.py`).
"""

import re
from typing import Any

import regex

from raytune_llm.rewards.extraction import final_text, stated_answer, strip_markup
from raytune_llm.rewards.math_grading import (
    FUNCTION,
    MAX_ANSWER_LENGTH,
    PHRASE,
    final_quantity,
    grade_math,
)

_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    *("nineteen", "twenty"),
)
_TEXT = regex.compile(  # words without digits or operators, or one of the commented forms
    rf"""(?!{FUNCTION})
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
_OPTION = re.compile(  # a multiple-choice letter, perhaps with its text, but no second letter
    r"""(?i:option[ ]|choice[ ])? \(? ([A-Za-d])
        (?: (?: \) | [.:](?!\S) | [ ]-[ ](?=\w\w) | 选项 )
            (?! \W* (?:(?:or|and)\W+)? [A-Z][).] | (?: .*? [ (][A-H][).] ){2} ) .* )?""",
    re.VERBOSE,
)
# "Yes, because..." gives its first word, but "yes, or no" does not.
_VERDICT = re.compile(
    r"(yes|no|true|false)[,.!;] (?!(?:or |and )?(?:yes|no|true|false)\W*\Z).*", re.IGNORECASE
)
_WORD = regex.compile(r"(?:(?<!\S)-)?[\w\p{S}#]+(?:-(?!\S))?")  # with its sign, as in AB-


def grade(completion: str, gold: Any) -> bool | None:
    """None if `gold` is a worked solution that does not say what its result is."""
    reply, answers = final_text(completion), _gold_strings(gold)
    stated = stated_answer(reply)
    given = _in_digits(reply if stated is None else stated)

    texts = [answer for answer in answers if _is_text(answer)]
    if len(given) <= MAX_ANSWER_LENGTH and any(_same_text(given, text) for text in texts):
        return True
    members = ", ".join(dict.fromkeys(answer for answer in answers if answer not in texts))
    if not members:
        return False
    return grade_math(given, members, is_list=len(answers) > 1, is_stated=stated is not None)


def _gold_strings(gold: Any) -> list[str]:
    """A list gives several: aliases of a text answer, or the members of a mathematical set."""
    if hasattr(gold, "tolist"):  # NumPy's
        gold = gold.tolist()
    if isinstance(gold, bool):
        return ["true", "yes"] if gold else ["false", "no"]
    if isinstance(gold, list | tuple):
        return [answer for each in gold for answer in _gold_strings(each)]
    text = final_text(str(gold))
    return [_in_digits(stated_answer(text) or text)]


def _in_digits(answer: str) -> str:
    """`Seven.` gives `7`. Anything but a lone number word is unchanged."""
    word = strip_markup(answer).rstrip(".").lower()
    return str(_NUMBER_WORDS.index(word)) if word in _NUMBER_WORDS else answer


def _is_text(answer: str) -> bool:
    """Whether to compare as words. math_verify reads `no` as n times o, and `Apollo 11` as 11."""
    if re.fullmatch(r"\$[a-z]{2}\$", answer) and answer != "$no$":  # a product, as in $xy$
        return False
    plain = strip_markup(answer)
    if PHRASE.fullmatch(answer) and not final_quantity(answer):  # several numbers, as in 3月5日
        return True
    return bool(_TEXT.fullmatch(plain) or _OPTION.fullmatch(plain))


def _same_text(given: str, answer: str) -> bool:
    """If either side is a bare option letter, compares the letters. Otherwise, the words."""
    given, answer = strip_markup(given), strip_markup(answer)
    option, chosen = _OPTION.fullmatch(answer), _OPTION.fullmatch(given)
    if option and chosen and 1 in (len(_words(answer)), len(_words(given))):
        return option[1].lower() == chosen[1].lower()
    verdict = _VERDICT.fullmatch(given)
    return _words(answer) in (_words(given), _words(verdict[1] if verdict else given))


def _words(text: str) -> list[str]:
    """The words in lower case, without punctuation or a leading article."""
    words = _WORD.findall(regex.sub(r"\.(?!\d)|['\u2019]", "", text.casefold()))
    return words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words
