"""The reward of the grpo workload, for both sides."""


def length(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [-abs(len(completion[0]["content"]) - 200) for completion in completions]
