"""Datasets that are given as objects. Each must give what a file of the same rows gives."""

import io
import tempfile

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest

from raytune_llm.errors import UserError
from tests.support import tiny
from tests.support.runs import EPOCHS, assert_same, stop_after


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


ROWS = [
    {"instruction": "Add 2 and 2.", "output": 4},
    {"messages": chat("Hé?", "1.50")},
    {"instruction": "Add these.", "input": "3, 4", "output": 7, "system": "Be brief."},
    {"instruction": "Nothing follows."},
]
FORMS = {
    "list": list,
    "frame": pd.DataFrame,
    "nullable frame": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "frame with arrays": lambda rows: table_of(rows).to_pandas(),
    "table": lambda rows: table_of(rows),
    "dataset": lambda rows: datasets.Dataset(table_of(rows)),
    "selection": lambda rows: datasets.Dataset(table_of(rows[::-1])).select([3, 2, 1, 0]),
    "torch format": lambda rows: datasets.Dataset(table_of(rows)).with_format("torch"),
    "transform": lambda rows: datasets.Dataset.from_dict({"n": range(4)}).with_transform(
        lambda batch: pa.Table.from_struct_array(pa.array(rows)).take(batch["n"]).to_pydict()
    ),
    "splits": lambda rows: datasets.DatasetDict(
        test=datasets.Dataset(table_of(rows[:1])), train=datasets.Dataset(table_of(rows))
    ),
}


def table_of(rows):
    return pa.Table.from_struct_array(pa.array(rows))


@pytest.mark.parametrize("form", FORMS)
def test_an_object_gives_the_groups_of_a_file(check, tmp_path, form):
    expected = check(tiny.write_rows(tmp_path / "rows.jsonl", ROWS))["groups"]
    assert len(expected) == 3
    assert check(FORMS[form](ROWS))["groups"] == expected


def test_objects_and_paths_mix_and_no_copy_is_left(check, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "copies"))
    (tmp_path / "copies").mkdir()
    mixed = [
        {"instruction": "a", "output": "b"},
        {"instruction": np.str_("c"), "output": np.float32(0.1)},
    ]
    plain = [{"instruction": "a", "output": "b"}, {"instruction": "c", "output": 0.1}]
    files = [tiny.write_rows(tmp_path / f"{n}.jsonl", r) for n, r in enumerate([plain, ROWS])]
    found = check([mixed, files[1], pd.DataFrame(ROWS)], eval_dataset=mixed, max_samples=2)
    expected = check([*files, files[1]], eval_dataset=files[0], max_samples=2)
    assert found["groups"] == expected["groups"]
    assert not list((tmp_path / "copies").glob("raytune-llm-*"))


def test_images_are_read_in_any_form(check, vision_family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture = PIL.Image.fromarray(np.arange(64 * 96 * 3, dtype=np.uint8).reshape(64, 96, 3))
    picture.save("a.png")
    picture.save(content := io.BytesIO(), "PNG")

    def rows(image):
        return [{"instruction": "<image>What?", "output": "Stripes.", "images": [image]}]

    def groups(dataset):
        found = check(dataset, model_name_or_path=vision_family("qwen3_vl"))["groups"]
        return [(each["prompt"], each["completions"], len(each["images"])) for each in found]

    expected = groups(tiny.write_rows(tmp_path / "rows.jsonl", rows("a.png")))
    given = [rows(each) for each in (picture, content.getvalue(), "a.png")]
    given.append(datasets.Dataset.from_list(rows(picture)))
    assert groups(given) == expected * 4


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (lambda: FORMS["dataset"](ROWS).to_iterable_dataset(), "is a stream .IterableDataset"),
        (lambda: iter(ROWS), "is a stream"),
        (lambda: {"instruction": ["a"]}, "<dataset> is a dict. Give a `datasets.Dataset`"),
        (lambda: [*ROWS, "a.jsonl"], "<dataset>, row 5 is a str"),
        (lambda: [{"instruction": {1}}], "<dataset>, row 1, `instruction`: it holds a set"),
        (lambda: datasets.DatasetDict(a=FORMS["dataset"](ROWS)), "no split train.*own: a"),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named `a`"),
        (lambda: "<dataset>", "stands for a Python object"),
    ],
)
def test_what_is_no_dataset_is_refused(check, given, error):
    with pytest.raises(UserError, match=error):
        check(given())


def test_a_run_resumes_on_the_same_rows_in_any_form_and_notices_others(train):
    rows, keys = tiny.sft_rows(11), {"save_steps": 2, "val_size": 1, **EPOCHS}
    with pytest.raises(KeyboardInterrupt):
        train("sft", adjust=stop_after(3), dataset=rows, **keys)
    with pytest.raises(UserError, match="The data has changed"):
        train("sft", dataset=[*rows[:-1], rows[-1] | {"output": "other"}], **keys)
    resumed = train("sft", dataset=datasets.Dataset.from_list(rows), **keys)
    assert_same(resumed, train("sft", "from a file", **keys))


def test_cached_tokens_are_not_those_of_other_tools(check, tmp_path):
    def clock() -> str:
        """Tells the time."""

    def calendar() -> str:
        """Tells the date."""

    def prompt(tool, **keys):
        keys |= {"stage": "grpo", "reward_funcs": lambda completions: [0] * len(completions)}
        found = check([{"prompt": "When?"}] * 8, tools=[tool], max_completion_length=8, **keys)
        return found["groups"][0]["prompt"]

    keys = {
        "model_name_or_path": tiny.save_model(
            tmp_path / "model", tiny.make_model(max_position_embeddings=2048)
        )
    }
    cached = [prompt(tool, tokenized_path=tmp_path / "cache", **keys) for tool in (clock, calendar)]
    assert cached[0] != cached[1] == prompt(calendar, **keys)
