"""A resumed run has the data that it began with, or says that it has not."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from raytune_llm import UserError
from raytune_llm.config.load import load_train_config
from raytune_llm.training import job
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.online import own_code
from tests.support.runs import STORED, assert_same, curve, pause_after


def turns(first_is_trained):
    return [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": "d", "loss": first_is_trained},
        {"role": "user", "content": "e"},
        {"role": "assistant", "content": "f"},
    ]


@pytest.mark.parametrize(
    ("stage", "before", "after"),
    [
        ("grpo", {"prompt": "q", "solution": "1"}, {"prompt": "q", "solution": "2"}),
        ("ppo", {"prompt": "q", "info": {"level": 1}}, {"prompt": "q", "info": {"level": 2}}),
        ("sft", {"messages": turns(True)}, {"messages": turns(False)}),
    ],
)
def test_a_change_that_leaves_the_tokens_alone_is_refused(train, tmp_path, stage, before, after):
    keys = {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", [before] * 5)}
    if stage != "sft":
        source = "def size(completions, **_):\n    return [len(str(c)) for c in completions]"
        keys |= {"reward_model": [], "reward_funcs": f"{own_code(tmp_path, source)}:size"}
    train(stage, adjust=pause_after(1), **keys)
    tiny.write_rows(Path(keys["dataset"]), [before] * 4 + [after])
    with pytest.raises(UserError, match="The data has changed"):
        train(stage, **keys)
    tiny.write_rows(Path(keys["dataset"]), [dict(reversed(before.items()))] * 5)
    assert len(curve(train(stage, **keys))) == 3


def test_another_draw_in_the_registry_is_refused(train, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.sft_rows(11))

    def draw(count):
        entry = {"file_name": "rows.jsonl", "num_samples": count}
        (tmp_path / "dataset_info.json").write_text(json.dumps({"mine": entry}))
        return {"dataset": "mine", "dataset_dir": tmp_path}

    train("sft", adjust=pause_after(1), **draw(6))
    with pytest.raises(UserError, match="The data has changed"):
        train("sft", **draw(7))


def test_other_data_replaces_an_unfinished_run_only_where_overwriting_is_asked_for(train, tmp_path):
    keys = {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.sft_rows(11))}
    train("sft", adjust=pause_after(1), overwrite_output_dir=True, **keys)
    tiny.write_rows(Path(keys["dataset"]), tiny.sft_rows(7))
    assert_same(train("sft", overwrite_output_dir=True, **keys), train("sft", "fresh", **keys))


def test_a_template_prints_the_date_on_which_the_run_began(train, tmp_path, monkeypatch):
    dated = "{{ strftime_now('%d %b %Y') }}" + tiny.make_tokenizer().chat_template
    model = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(template=dated))

    def train_on(day, name, **keys):
        monkeypatch.setattr(job, "datetime", type("Clock", (), {"now": lambda: day}))
        return train("sft", name, model_name_or_path=model, **keys)

    first, second = datetime(2025, 3, 31), datetime(2025, 4, 1)
    train_on(first, "run", adjust=pause_after(1))
    train_on(second, "run", adjust=pause_after(1))
    assert_same(train_on(second, "run"), train_on(first, "unbroken"))
    assert curve(train_on(second, "later")) != curve(tmp_path / "unbroken")


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Resumes a stopped run of that format, and gives its run.json."""
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "copy"))

    def resume(name):
        (Path(name) / "all_results.json").unlink(missing_ok=True)
        keys = json.loads(Path(f"{name}.json").read_text())
        train_locally(load_train_config(keys, {"output_dir": name}))
        return json.loads((Path(name) / "run.json").read_text())

    return resume


def test_a_format_1_run_still_refuses_edited_rows(format_1):
    rows = Path("rows.jsonl")
    rows.write_text("\n".join(rows.read_text().splitlines()[1:]))
    with pytest.raises(UserError, match="The data has changed"):
        format_1("sft")


def test_a_format_1_run_with_misread_rows_still_refuses_more_rows(format_1):
    rows = Path("misread.jsonl")
    rows.write_text(rows.read_text() * 2)
    with pytest.raises(UserError, match="The data has changed"):
        format_1("misread")


def test_a_format_1_run_keeps_the_rows_that_it_held_out(format_1):
    """Its dataset has each row twice, and a split by tokens would differ."""
    expected = curve(Path("copies"), "eval_loss")
    assert format_1("copies")["format_version"] > 1
    assert curve(Path("copies"), "eval_loss") == pytest.approx(expected, abs=1e-4)
    format_1("copies")  # the record that it has now says so too
    assert curve(Path("copies"), "eval_loss") == pytest.approx(expected, abs=1e-4)


def test_a_format_1_run_goes_on_with_rows_that_it_had_misread(format_1, caplog):
    before = curve(Path("misread"), "lr")
    record = format_1("misread")
    assert "encoded some of these rows otherwise" in caplog.text
    assert record["data"]["train"]["kept"] == 5 and not record["data"]["train"]["cut"]
    assert curve(Path("misread"), "lr") == before
    tiny.write_rows(Path("misread.jsonl"), [{"prompt": "other"}] * 6)
    with pytest.raises(UserError, match="The data has changed"):
        format_1("misread")
