"""Each shape of row, and what is wrong with others."""

import json

import pytest

from raytune_llm.errors import BadRow
from tests.support import tiny
from tests.support.chats import (
    WEATHER,
    call,
    encode,
    encode_row,
    marked,
    sharegpt,
    text_of,
    trained_text,
    turns,
)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"},
        {"conversations": sharegpt("a", "b", "c\nd", "e", system="S")},
        {"conversations": sharegpt("a", "b", "c\nd", "e"), "system": "S", "tools": "[]"},
        {"messages": turns("a", "b", "c\nd", "e", system="S")},
        {"system": "S", "history": [["a", "b"]], "prompt": "c\nd", "completion": "e"}
        | {"instruction": None, "output": None},
        {
            "conversation": [
                {"system": "S", "human": "a", "assistant": "b"},
                {"human": "c\nd", "assistant": "e"},
            ]
        },
        {"system": "S", "history": [["a", "b"]], "query": "c\nd", "response": "e"},
        {" System": "S", "History ": '[["a", "b"]]', "QUESTION": "c\nd", "answer": "e"},
        {
            "system": "S",
            "conversation": [{"human": "a", "assistant": "b"}, {"human": "c\nd", "assistant": "e"}],
        },
        {"messages": turns("a", parts("b"), parts("c", "d"), parts("e"), system=parts("S"))},
        {"messages": turns("a", "b", "c\nd", "e", system="S"), "label": True},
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
        {"messages": turns("q", "yes"), "rejected_response": "no"},
        {"messages": turns("q", "yes"), "rejected_messages": turns("q", "no")},
        {"query": "q", "response": "yes", "rejected_response": "no"},
        {"chosen": "q yes", "rejected": "q no"},
        {"chosen": "\n\nHuman: q\n\nAssistant: yes", "rejected": "\n\nHuman: q\n\nAssistant: no"},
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
    (group,) = encode(template, row, "scored pair").groups
    assert text_of(template, group.prompt) == "<|start|>user\nq<|end|>\n<|start|>assistant\n"
    assert [text_of(template, c.ids) for c in group.completions] == ["yes<|end|>\n", "no<|end|>\n"]
    assert marked(template, encode(template, row, "pair"))[0].endswith("\n[yes<|end|>]")
    assert encode(template, row, "prompt").groups[0].prompt == group.prompt


@pytest.mark.parametrize(
    ("row", "kind", "reason"),
    [
        ({"ask": "q"}, "supervised", "unknown columns"),
        ([1], "supervised", "not an object"),
        ({"instruction": "q"}, "supervised", "no answer"),
        ({"instruction": "q", "output": " "}, "supervised", "empty answer"),
        ({"instruction": "", "output": "a"}, "supervised", "empty prompt"),
        ({"instruction": {"a": 1}, "output": "a"}, "supervised", "wrong type"),
        ({"instruction": "\ud83d", "output": "a"}, "supervised", "broken text"),
        ({"instruction": "q", "output": "a" * 5000}, "supervised", "too long"),
        ({"messages": turns("q", "a", roles=("user", "narrator"))}, "supervised", "unknown role"),
        ({"messages": turns(*"qr", roles=("user", "tool"))}, "prompt", "wrong turn order"),
        ({"messages": turns("", "a", system="S")[::2]}, "supervised", "empty prompt"),
        ({"messages": []}, "prompt", "empty prompt"),
        ({"messages": turns("q", "a"), "images": ["x.png"]}, "supervised", "image not included"),
        (
            {"messages": turns([{"type": "image_url"}], "a")},
            "supervised",
            "images and marks differ",
        ),
        ({"messages": turns("q", "a"), "label": False}, "supervised", "labelled undesirable"),
        ({"messages": turns(*"qa" * 501)}, "supervised", "too many turns"),
        ({"messages": [*turns("q"), call("{oops")]}, "supervised", "not valid JSON"),
        ({"text": "a", "x": json.loads("[" * 70 + "]" * 70)}, "supervised", "nested too deeply"),
        ({"text": "a", "kto_tag": False}, "supervised", "labelled undesirable"),
        ({"messages": [turns("", "a")[1] | {"loss": False}]}, "supervised", "nothing to train"),
        ({"messages": [turns("q")[0] | {"images": ["x.png"]}]}, "prompt", "image not included"),
        ({"prompt": None, "chosen": "I think", "rejected": "I doubt"}, "pair", "empty prompt"),
        ({"prompt": "q", "completion": "a"}, "text", "not plain text"),
        ({"prompt": "q", "completion": "a"}, "labelled", "not a labelled answer"),
        ({"prompt": "q", "completion": "a", "label": "good"}, "labelled", "wrong type"),
        (
            {"prompt": "q", "chosen": "a", "rejected": "b", "margin": "1,5"},
            "scored pair",
            "wrong type",
        ),
        ({"text": " "}, "supervised", "empty text"),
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


@pytest.mark.parametrize(
    "row", [{"text": "ab"}, {"messages": turns("", "ab")[1:]}, {"text": "ab</s>"}]
)
def test_plain_text_is_trained_whole_between_one_bos_and_one_eos(template_of, row):
    template = template_of(adds_bos=True)
    assert marked(template, encode(template, row)) == ["<s>[ab</s>]"]


@pytest.mark.parametrize(
    "columns", [{"prompt": "Ask", "output": "say"}, {"ask": "query", "say": "response"}]
)
def test_columns_maps_other_names_either_way_round(template, columns):
    found = encode(template, {"ask": "q", "say": "a", "answer": "other"}, columns=columns)
    assert found == encode(template, {"messages": turns("q", "a")})


def test_other_columns_travel_with_a_prompt(template):
    example = encode(template, {"problem": "q", "solution": "007", "level": [3]}, "prompt")
    assert (example.messages, example.columns) == (turns("q"), {"solution": "007", "level": [3]})


@pytest.mark.parametrize(
    ("scale", "excluded", "expected"),
    [
        ("default", None, "a:[b</s>]c:[d</s>]e:[f</s>]"),
        ("default", 1, "a:b</s>c:[d</s>]e:[f</s>]"),
        ("default", 3, "a:[b</s>]c:d</s>e:[f</s>]"),
        ("default", 5, "a:[b</s>]c:[d</s>]"),
        ("last_round", None, "a:b</s>c:d</s>e:[f</s>]"),
        ("all", None, "a[:b</s>c:d</s>e:f</s>]"),
    ],
)
def test_which_turns_are_trained(template_of, scale, excluded, expected):
    template, messages = template_of(template=tiny.BARE), turns(*"abcdef")
    if excluded:
        messages[excluded]["loss"] = False
    assert marked(template, encode(template, {"messages": messages}, scale=scale)) == [expected]


ARGUMENTS = {"city": "Zürich", "days": [1, 2.5], "unit": None, "note": '{"a": 1}'}
CALL_TEXT = json.dumps({"name": "weather", "arguments": ARGUMENTS})


def with_call(turn, role):
    answer = {"role": "assistant", "content": "Sleet."}
    return [*turns("q"), turn, {"role": role, "content": "cold"}, answer]


@pytest.mark.parametrize("tools", [[WEATHER], json.dumps([WEATHER["function"]])])
@pytest.mark.parametrize(
    "messages",
    [
        with_call(call(ARGUMENTS), "tool"),
        with_call(call(json.dumps(ARGUMENTS)) | {"content": None}, "tool"),
        with_call({"role": "tool_call", "content": CALL_TEXT}, "tool_response"),
        with_call({"from": "function_call", "value": CALL_TEXT}, "observation"),
    ],
)
def test_tools_and_arguments_reach_the_template_as_written(template_of, messages, tools):
    template = template_of(template=tiny.WITH_TOOLS)
    written = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
    assert marked(template, encode(template, {"messages": messages, "tools": tools})) == [
        f"{json.dumps([WEATHER])}<|start|>user\nq<|end|>\n<|start|>assistant\n[{written}<|end|>]\n"
        "<|start|>tool\ncold<|end|>\n<|start|>assistant\n[Sleet.<|end|>]"
    ]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"messages": turns("q", "a", "more")}, "last turn unanswered"),
        ({"messages": turns("q", "a"), "tools": [WEATHER]}, "tools in the default format"),
    ],
)
def test_a_kept_row_says_what_is_odd_about_it(template, row, note):
    (example,), notes = encode_row(template, row)
    assert (list(notes), trained_text(template, example)) == ([note], "a<|end|>")


@pytest.mark.parametrize("completion", ["d", turns("", "d")[1:]])
def test_the_answers_inside_a_prompt_are_context(template_of, completion):
    template, row = (
        template_of(template=tiny.BARE),
        {"prompt": turns(*"abc"), "completion": completion},
    )
    assert marked(template, encode(template, row)) == ["a:b</s>c:[d</s>]"]
    assert marked(template, encode(template, row, scale="all")) == ["a[:b</s>c:d</s>]"]


def test_a_label_that_was_named_is_a_verdict(template):
    with pytest.raises(BadRow, match="labelled undesirable"):
        encode(template, {"prompt": "q", "output": "a", "label": 0}, columns={"kto_tag": "label"})


def test_a_prompt_that_is_guessed_or_a_history_that_is_rewritten_is_noted(template, template_of):
    _, notes = encode_row(template, {"chosen": "I think", "rejected": "I doubt"}, "pair")
    assert list(notes) == ["prompt taken from the sides"]
    forgetful = template_of({"template": "vanilla"})
    _, notes = encode_row(forgetful, {"messages": turns(*"abcd")}, scale="all")
    assert list(notes) == ["earlier turns rewritten"]


def test_no_part_of_a_call_or_its_result_is_lost(template_of):
    template = template_of(template=tiny.WITH_TOOLS)

    def row(given, result="cold", before=()):
        asking = {"role": "tool_call", "content": json.dumps({"name": "weather"} | given)}
        after = [{"role": "tool", "content": result}, *turns("", "a")[1:]]
        return {"messages": [*turns("q"), *before, asking, *after]}

    (text,) = marked(template, encode(template, row({"args": {"a": 1}}, [{"type": "profile"}])))
    assert '"arguments": {"a": 1}' in text and '[{"type": "profile"}]' in text
    with pytest.raises(BadRow, match="call it `arguments`"):
        encode(template, row({"kwargs": {"a": 1}}))
    with pytest.raises(BadRow, match="partly trained turn"):
        encode(template, row({}, before=[turns("", "hm")[1] | {"loss": False}]))
