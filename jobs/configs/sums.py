"""A reward function: see grpo.yaml."""

import re


def last_number(completions: list[str], solution: list[str], **columns: object) -> list[float]:
    """1 if the last number in the completion is the right one."""
    pairs = zip(completions, solution, strict=True)
    return [float(re.findall(r"\d+", text)[-1:] == [right]) for text, right in pairs]
