"""Writes jobs/configs/pets/: the made-up databases and questions of sqlite.yaml."""

import json
import random
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("configs") / "pets"
NAMES = {
    "train": "Max Bella Luna Charlie Daisy Rocky Molly Oscar Ruby Leo Lucy Toby Rosie Jack Sam Bo",
    "eval": "Milo Coco Felix Penny",
}
VALUES = {
    "color": ("black", "white", "brown", "gray", "orange"),
    "city": ("Paris", "Rome", "Lima", "Cairo", "Tokyo", "Berlin"),
    "owner": ("Anna", "David", "Maria", "Peter", "Sarah", "Omar"),
}
QUESTIONS = {
    "color": "What color is {}?",
    "city": "Which city is {} in?",
    "owner": "Who is the owner of {}?",
}


def worked_example(name: str, column: str, value: str) -> list[dict[str, Any]]:
    """So small a model calls no tool unless it has seen a call."""
    sql = f"SELECT {column} FROM pets WHERE name = '{name}'"
    call = {"type": "function", "function": {"name": "query", "arguments": {"sql": sql}}}
    return [
        {"role": "user", "content": QUESTIONS[column].format(name)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": value},
        {"role": "assistant", "content": value},
    ]


def script(pets: dict[str, dict[str, str]]) -> str:
    rows = ", ".join(str((name, *pets[name].values())) for name in sorted(pets))
    return f"CREATE TABLE pets (name, {', '.join(VALUES)}); INSERT INTO pets VALUES {rows};"


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rng = random.Random(0)
    pets = {
        name: {column: rng.choice(values) for column, values in VALUES.items()}
        for name in ("Rex", "Kitty", *" ".join(NAMES.values()).split())
    }
    shown = worked_example("Rex", "city", pets["Rex"]["city"])
    shown += worked_example("Kitty", "color", pets["Kitty"]["color"])
    for split, names in NAMES.items():
        rows = [
            {
                "messages": [*shown, {"role": "user", "content": question.format(name)}],
                "database": script({each: pets[each] for each in (name, "Rex", "Kitty")}),
                "solution": pets[name][column],
            }
            for name in names.split()
            for column, question in QUESTIONS.items()
        ]
        (FOLDER / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
