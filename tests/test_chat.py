"""`ChatModel`, the terminal, and what `infer` makes of each row."""

import io
import sys

import pytest

import raytune_llm
from raytune_llm import UserError, cli
from raytune_llm.config.load import load_infer_config
from raytune_llm.serving.batch import prepare_infer
from raytune_llm.terminal import _printable
from tests.support import tiny
from tests.support.chats import turns
from tests.support.serving import CPU, expected, serve

KEYS = {"torch_dtype": "float32", "max_new_tokens": 12}


def test_chat_model_answers_streams_and_scores(model_folder, classifier_folder):
    model = raytune_llm.ChatModel(
        model_name_or_path=model_folder, reward_model=classifier_folder, **KEYS
    )
    text = expected(tiny.make_model(), turns("a lamp", system="Be brief."))
    (response,) = model.chat("a lamp", system="Be brief.")
    assert (response.response_text, response.finish_reason) == (text, "length")
    assert "".join(model.stream_chat(turns("a lamp", system="Be brief."))) == text
    assert len({each.response_text for each in model.chat("a", n=3, seed=0)}) == 3

    items = ["good", turns("How?", "Well.")]
    over_http = serve(classifier_folder).post("/v1/score/evaluation", json={"messages": items})
    assert model.get_scores(items) == pytest.approx(over_http.json()["scores"], abs=1e-5)
    for fields, cause in [({"top_p": 2}, "`top_p`"), ({"model": "x"}, "no model x")]:
        with pytest.raises(UserError, match=cause):
            model.chat("a", **fields)


def test_the_terminal_keeps_the_conversation_until_clear(model_folder, monkeypatch, capsys):
    lines = ["a lamp", "", "x" * 600, "on", "clear", "on", "exit", "never read"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    monkeypatch.setitem(sys.modules, "ray", None)
    cli.main(
        ["chat", f"--model_name_or_path={model_folder}", *(f"{k}={v}" for k, v in KEYS.items())]
    )
    out, err = capsys.readouterr()
    first = expected(tiny.make_model())
    answers = [
        first,
        "",
        *(expected(tiny.make_model(), turns(*each)) for each in [("a lamp", first, "on"), ("on",)]),
    ]
    shown = [part.partition("\n\nUser: ")[0] for part in out.split("Assistant: ")[1:]]
    assert shown == list(map(_printable, answers)) and "That message is left out" in err
    assert _printable("a\x1b[2Jb\n") == "a\\x1b[2Jb\n"


def test_each_row_gets_an_answer_or_an_error_of_its_own(model_folder, tmp_path):
    rows = [{"instruction": "a lamp", "output": "red", "id": 7}, {"prompt": "x" * 600}, {"x": 1}]
    rows += [{"text": "on"}, {"messages": turns("a lamp")}]
    keys = KEYS | {"model_name_or_path": model_folder, "output_file": tmp_path / "out.jsonl"}
    keys["dataset"] = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    job, _ = prepare_infer(load_infer_config(keys))
    found = job.start(CPU)(list(job.items()))
    assert [record["input"] for record in found] == rows and found[0]["label"] == "red"
    assert found[0]["predict"] == found[4]["predict"] == expected(tiny.make_model())
    assert "the model takes 512" in found[1]["error"] and "unknown columns" in found[2]["error"]
    tokenizer = tiny.make_tokenizer()
    continued = tiny.greedy(tiny.make_model(), tokenizer("on").input_ids, 12)
    assert found[3]["predict"] == tokenizer.decode(continued, skip_special_tokens=True)
    with pytest.raises(UserError, match="exists"):
        raytune_llm.infer(**keys | {"output_file": keys["dataset"]})


def test_infer_never_writes_over_its_own_dataset(model_folder, tmp_path):
    dataset = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a lamp"}])
    keys = {"model_name_or_path": model_folder, "dataset": dataset, "output_file": dataset}
    with pytest.raises(UserError, match="is the data that is read"):
        prepare_infer(load_infer_config(keys | {"overwrite_output_file": True}))
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match="exists"):
        prepare_infer(load_infer_config(keys | {"output_file": tmp_path / "link"}))
