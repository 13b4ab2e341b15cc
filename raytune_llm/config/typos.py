"""Telling a mistyped key from one that is merely spelt like another."""

import re
from collections.abc import Iterable

_SHORT_FOR = {"lr": "learning_rate", "epochs": "num_train_epochs"}


def intended(key: str, names: Iterable[str]) -> str | None:
    """The name that `key` is a typo of, if any.

    That is the same letters with other separators, or one slip within one word. Another word
    makes another key: `max_prompt_length` is no typo of `max_completion_length`.
    """
    words = re.findall(r"[a-z0-9]+", key.lower())
    names = sorted(names)
    for name in names:
        if "".join(words) == re.sub(r"[_.]", "", name.lower()) or name == _SHORT_FOR.get(key):
            return name
    for name in names:
        if len(others := re.split(r"[_.]", name.lower())) == len(words):
            differing = [pair for pair in zip(words, others, strict=True) if pair[0] != pair[1]]
            if len(differing) == 1 and _is_slip(*differing[0]):
                return name
    return None


def _is_slip(typed: str, word: str) -> bool:
    """One letter is left out, added, swapped with the next or, in a longer word, wrong."""
    short, long = sorted((typed, word), key=len)
    if len(long) < 3 or re.findall(r"\d+", typed) != re.findall(r"\d+", word):
        return False
    if len(short) < len(long):
        return any(long[:at] + long[at + 1 :] == short for at in range(len(long)))
    wrong = [at for at in range(len(word)) if typed[at] != word[at]]
    if len(wrong) == 1:
        return len(word) > 3
    start, end = wrong[0], wrong[-1] + 1
    return end - start == 2 and typed[start:end] == word[start:end][::-1]
