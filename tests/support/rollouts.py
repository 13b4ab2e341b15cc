"""Writes completions.jsonl, for the tests of the browser of rollouts."""

import json


def rollout(row, completion, reward, **more):
    """An entry with only the keys that 9cd8042 wrote, unless `more` has others."""
    prompt = [{"role": "user", "content": f"Question {row}?"}]
    record = {"row": f"rows.jsonl, line {row}", "prompt": prompt, "completion": completion}
    return record | {"accuracy": reward, "total_reward": reward} | more


def ended(tokens, reason="stop"):
    return {"rollout/tokens": tokens, "rollout/finish_reason": reason}


def step_line(step, *records):
    keys = dict.fromkeys(key for record in records for key in record)
    lists = {key: [record.get(key) for record in records] for key in keys}
    return json.dumps({"step": [step] * len(records)} | lists) + "\n"


def append(folder, *lines):
    folder.mkdir(exist_ok=True)
    with (folder / "completions.jsonl").open("a") as file:
        file.writelines(lines)


_CALL = {"type": "function", "function": {"name": "query", "arguments": {"sql": "SELECT 北京"}}}
TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "query", "content": "Cairo"},
    {"role": "assistant", "content": "It is Cairo.", "reasoning_content": "The tool said so."},
]
THREE_STEPS = [
    step_line(
        2,
        rollout(1, "one", 0.0, advantages=-0.5, **ended(3)),
        rollout(1, TOOL_TURNS, 1.0, advantages=0.5, **ended(40)),
        rollout(2, 'Say "Hi"\nagain', 0.25, advantages=0.0, **ended(64, "length")),
        rollout(2, "four", 0.25, advantages=0.0, **ended(4)),
    ),
    step_line(
        4,
        rollout(3, "five", None, failure="It timed out.", **ended(5, "failure")),
        rollout(3, "six", -2.0, advantages=0.0, **ended(6)),
    ),
    step_line(
        6,
        rollout(1, "seven", 3.0, advantages=0.75, **ended(7)),
        rollout(1, "eight", 2.0, advantages=-0.75, **ended(8)),
    ),
]
