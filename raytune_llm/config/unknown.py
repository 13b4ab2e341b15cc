"""Refusing a key that does not exist, with the one that was probably meant."""

import difflib
from collections.abc import Collection

from raytune_llm.config.syntax import shown_key
from raytune_llm.errors import UserError

_MOST_NAMED = 20


def refuse_unknown(given: Collection[str], valid: Collection[str], prefix: str = "") -> None:
    unknown = [shown_key(key) for key in given if key not in valid]
    lines = [
        f"Unknown option `{prefix}{key}`. Did you mean `{prefix}{_nearest(key, valid)}`?"
        for key in unknown[:_MOST_NAMED]
    ]
    if len(unknown) > _MOST_NAMED:
        lines.append(f"And {len(unknown) - _MOST_NAMED} more are unknown.")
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
