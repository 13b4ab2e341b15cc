import json
from itertools import islice

import pytest
import transformers

from raytune_llm.data.counts import count_rows
from raytune_llm.data.encode import Encoder
from raytune_llm.data.rows import BadRow
from raytune_llm.data.stream import ExampleStream
from raytune_llm.data.tables import encode_table, read_tables
from raytune_llm.data.tokenizer import load_template, save_template
from raytune_llm.errors import UserError
from tests import tiny


def turns(*texts, system=None, keys=("role", "content"), roles=("user", "assistant")):
    pairs = [("system", system)] if system else []
    pairs += [(roles[index % 2], text) for index, text in enumerate(texts)]
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def sharegpt(*texts, system=None):
    return turns(*texts, system=system, keys=("from", "value"), roles=("human", "gpt"))


@pytest.fixture
def template_of(tmp_path):
    def make(default_system=None, **settings):
        tiny.make_tokenizer(**settings).save_pretrained(tmp_path / "tokenizer")
        return load_template(str(tmp_path / "tokenizer"), default_system)

    return make


@pytest.fixture(scope="module")
def template(model_folder):
    return load_template(model_folder)


def encode(template, row, kind="supervised", limit=500):
    return Encoder(template, kind, limit)(json.dumps(row))


def text_of(template, ids):
    return template.tokenizer.decode(ids, skip_special_tokens=False)


def trained_text(template, example):
    completions = [c for group in example.groups for c in group.completions]
    ids = [id for c in completions for id, weight in zip(c.ids, c.weights, strict=True) if weight]
    return text_of(template, ids)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"},
        {"conversations": sharegpt("a", "b", "c\nd", "e", system="S")},
        {"conversations": sharegpt("a", "b", "c\nd", "e"), "system": "S", "tools": "[]"},
        {"messages": turns("a", "b", "c\nd", "e", system="S")},
        {"prompt": turns("a", "b", "c\nd", system="S"), "completion": "e"},
    ],
)
def test_every_format_gives_the_templates_ids_with_only_the_answers_trained(template, row):
    example = encode(template, row)
    (group,) = example.groups
    expected = tiny.make_tokenizer().apply_chat_template(turns("a", "b", "c\nd", "e", system="S"))
    assert group.prompt + group.completions[0].ids == expected.input_ids[:-1]  # less the newline
    assert trained_text(template, example) == "b<|end|>e<|end|>"


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "q", "chosen": "yes", "rejected": "no"},
        {"instruction": "q", "output": ["yes", "no"]},
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"chosen": turns("q", "yes"), "rejected": turns("q", "no")},
        {"prompt": "q", "chosen": turns("q", "yes"), "rejected": turns("q", "no")},
        {
            "conversations": sharegpt("q"),
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
    ],
)
def test_a_pair_is_one_prompt_and_two_completions(template, row):
    (group,) = encode(template, row, "pair").groups
    assert text_of(template, group.prompt) == "<|start|>user\nq<|end|>\n<|start|>assistant\n"
    assert [text_of(template, c.ids) for c in group.completions] == ["yes<|end|>\n", "no<|end|>\n"]
    assert encode(template, row, "prompt").groups[0].prompt == group.prompt


@pytest.mark.parametrize(
    "jinja",
    [
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}",
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}",
    ],
    ids=["pad is eos", "the template has no eos"],
)
def test_each_answer_ends_in_one_trained_stop_token(template_of, jinja):
    template = template_of(template=jinja + "{{ 'assistant:' if add_generation_prompt }}")
    example = encode(template, {"messages": turns("a", "b", "c", "d")})
    assert trained_text(template, example) == "b</s>d</s>"


def test_the_token_that_ends_a_turn_is_a_stop_token_beside_eos(template):
    assert template.stop_ids == (tiny.END, tiny.EOS)


@pytest.mark.parametrize(("by_template", "by_tokenizer"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_bos_appears_once_on_every_path(template_of, tmp_path, by_template, by_tokenizer):
    jinja = "{{ bos_token }}" * by_template + tiny.CHATML
    template = template_of(template=jinja, adds_bos=bool(by_tokenizer))
    save_template(template, tmp_path / "saved")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")

    served = template.prompt_ids(turns("q"))
    assert served.count(tiny.BOS) == (by_template or by_tokenizer)
    assert exported.apply_chat_template(turns("q"), add_generation_prompt=True).input_ids == served
    assert load_template(str(tmp_path / "saved")).prompt_ids(turns("q")) == served
    pair = {"prompt": "q", "chosen": "a", "rejected": "b"}
    for kind, row in [
        ("supervised", {"messages": turns("q", "a")}),
        ("pair", pair),
        ("prompt", pair),
    ]:
        (group,) = encode(template, row, kind).groups
        assert group.prompt == served
        assert all(tiny.BOS not in c.ids and c.ids.count(tiny.END) == 1 for c in group.completions)


def test_the_default_system_prompt_is_text_and_travels_with_the_saved_template(
    template_of, tmp_path
):
    system = 'Say "{{ 7*7 }}" %} \\n\n你好 🙂'
    save_template(template_of(default_system=system), tmp_path / "saved")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for given, expected in [(None, system), ("Own", "Own")]:
        text = exported.apply_chat_template(turns("q", system=given), tokenize=False)
        assert text == f"<|start|>system\n{expected}<|end|>\n<|start|>user\nq<|end|>\n"


def test_a_template_that_rewrites_history_gives_a_group_for_each_turn(template_of):
    rewriting = tiny.CHATML.replace("m.content", "m.content if loop.last else m.content[-1]")
    template = template_of(template=rewriting)
    example = encode(template, {"messages": turns("a", "think b", "c", "think d")})
    served = [template.prompt_ids(turns("a")), template.prompt_ids(turns("a", "think b", "c"))]
    assert [group.prompt for group in example.groups] == served
    assert trained_text(template, example) == "think b<|end|>think d<|end|>"


def test_a_model_without_a_template_gets_the_default_and_is_told(template_of, caplog):
    template = template_of(template=None)
    example = encode(template, {"instruction": "q", "output": "a"})
    assert text_of(template, example.groups[0].prompt) == "Human: q\nAssistant:"
    assert trained_text(template, example) == " a</s>"
    assert "has no chat template" in caplog.text


@pytest.mark.parametrize("layout", ["%s", "[%s]"])
def test_numbers_are_trained_as_written(template, tmp_path, layout):
    (tmp_path / "rows.json").write_text(layout % '{"instruction": 7, "output": 1.50}')
    ((example,),) = ExampleStream(tables_of(template, tmp_path / "rows.json").copy).once(1)
    assert trained_text(template, example) == "1.50<|end|>"


@pytest.mark.parametrize(
    ("row", "kind", "reason"),
    [
        ({"question": "q"}, "supervised", "unknown columns"),
        ([1], "supervised", "not an object"),
        ({"instruction": "q"}, "supervised", "no answer"),
        ({"instruction": "q", "output": " "}, "supervised", "empty answer"),
        ({"instruction": "", "output": "a"}, "supervised", "empty prompt"),
        ({"instruction": {"a": 1}, "output": "a"}, "supervised", "wrong type"),
        ({"instruction": "\ud83d", "output": "a"}, "supervised", "broken text"),
        ({"instruction": "q", "output": "a" * 500}, "supervised", "too long"),
        ({"messages": turns("q", "a", roles=("user", "bot"))}, "supervised", "unknown role"),
        ({"messages": turns("q", "a")[::-1]}, "supervised", "wrong turn order"),
        ({"messages": []}, "prompt", "wrong turn order"),
        ({"messages": turns("q", "a"), "images": ["x.png"]}, "supervised", "unsupported field"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "supervised", "preference pair"),
        ({"instruction": "q", "output": "a"}, "pair", "not a preference pair"),
        ({"prompt": "q", "chosen": "a"}, "pair", "missing text"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "pair", "equal sides"),
        ({"chosen": turns("q", "a"), "rejected": turns("r", "b")}, "pair", "different prompts"),
    ],
)
def test_a_bad_row_has_a_reason(template, row, kind, reason):
    with pytest.raises(BadRow) as caught:
        encode(template, row, kind)
    assert caught.value.reason == reason


def tables_of(template, path, limit=None):
    encoder = Encoder(template, "supervised", 500)
    return [encode_table(table, encoder) for table in read_tables(str(path), limit)]


@pytest.mark.parametrize("suffix", [".json", ".JSONL"])
@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda rows: "\ufeff\r\n" + json.dumps(rows, indent=2, ensure_ascii=False),
        lambda rows: "\ufeff" + "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in rows),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(template, tmp_path, write, suffix):
    rows = [
        {"instruction": "é\u2028", "output": "a", "id": 1},
        {"messages": turns("q", "b"), "id": []},
    ]
    (tmp_path / f"rows{suffix}").write_bytes(write(rows).encode())
    (found,) = ExampleStream(tables_of(template, tmp_path / f"rows{suffix}").copy).once(9)
    assert found == [encode(template, row) for row in rows]


def test_dropped_rows_are_counted_and_the_first_are_named(template, tmp_path):
    good = json.dumps({"instruction": "q", "output": "a"})
    (tmp_path / "rows.jsonl").write_text("\n".join([good, "", "{oops", *['{"x": 1}'] * 3, good]))
    counts = count_rows(tables_of(template, tmp_path / "rows.jsonl"))
    assert (counts.kept, counts.dropped) == (2, {"not valid JSON": 1, "unknown columns": 3})
    assert "rows.jsonl, line 3: not valid JSON" in counts.describe()
    assert "line 4: unknown columns: found `x`" in counts.describe()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.json", b'[{"a": 1},\n{', "not valid JSON.*line 2"),
        ("rows.json", '[{"a": "é"}]'.encode("latin-1"), "not UTF-8"),
        ("rows.xlsx", b"", ".json or .jsonl"),
    ],
)
def test_an_unreadable_file_is_named(template, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        tables_of(template, tmp_path / name)


def test_each_epoch_holds_every_row_once_in_its_own_seeded_order(template, tmp_path):
    path = tiny.write_rows(
        tmp_path / "r.jsonl", [{"prompt": "q", "completion": n} for n in range(10)]
    )
    tables = tables_of(template, path)

    def order(tables, seed, skip=0):
        steps = islice(ExampleStream(tables.copy).steps(4, seed, skip), 6 - skip)
        return ["".join(trained_text(template, example)[0] for example in step) for step in steps]

    assert order(tables, None) == ["0123", "4567", "89"] * 2
    shuffled = order(tables, 1)
    first, second = "".join(shuffled[:3]), "".join(shuffled[3:])
    assert sorted(first) == sorted(second) == list("0123456789")
    assert first != second and shuffled != order(tables, 2)
    assert order([tables[0][:3], tables[0][3:]], 1) == shuffled
    assert order(tables, 1, skip=4) == shuffled[4:]


@pytest.mark.parametrize(
    ("name", "kind", "rows"),
    [("alpaca_en_demo.json", "supervised", 999), ("dpo_en_demo.json", "pair", 300)],
)
def test_every_row_of_the_real_datasets_is_usable(template, real_data, name, kind, rows):
    encoder = Encoder(template, kind, 10**6)
    counts = count_rows(
        encode_table(table, encoder) for table in read_tables(str(real_data / name), None)
    )
    assert (counts.kept, counts.dropped) == (rows, {})
