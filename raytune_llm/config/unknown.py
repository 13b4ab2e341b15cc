"""Refusing a key that does not exist, with the one that was probably meant."""

import difflib
from collections.abc import Collection

from raytune_llm.errors import UserError


def refuse_unknown(given: Collection[str], valid: Collection[str], prefix: str = "") -> None:
    lines = [
        f"Unknown option `{prefix}{key}`. Did you mean `{prefix}{_nearest(key, valid)}`?"
        for key in given
        if key not in valid
    ]
    if lines:
        raise UserError("\n".join(lines))


def _nearest(key: str, valid: Collection[str]) -> str:
    # A likely typo first, then initials (`lr`), then a part of a name (`epochs`).
    initials = [
        name for name in sorted(valid) if key == "".join(word[0] for word in name.split("_"))
    ]
    return (
        difflib.get_close_matches(key, valid, n=1, cutoff=0.8)
        or initials
        or [name for name in valid if key in name]
        or difflib.get_close_matches(key, valid, n=1, cutoff=0)
    )[0]
