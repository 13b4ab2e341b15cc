"""A tool for the model, and a reward for using it well: see calculator.yaml.

The calls are written in the text, so any chat template will do. With one that has tool calls, list
the tools in the rows' `tools`, and read `episode.messages[-1]["tool_calls"]`.
"""

import re

from raytune_llm import Episode

_CALL = re.compile(r"calc\((\d{1,9}) ?\* ?(\d{1,9})\)")


def reply(episode: Episode) -> list[dict[str, str]] | None:
    if not (call := _CALL.search(episode.messages[-1]["content"])):
        return None
    episode.info["calls"] = episode.info.get("calls", 0) + 1
    return [{"role": "user", "content": f"Result: {int(call[1]) * int(call[2])}"}]


def called(rollout_infos: list[dict[str, int]]) -> list[float]:
    return [float(info.get("calls") == 1) for info in rollout_infos]
