"""Rows in the layouts in which datasets are published. tests/cases has the smallest of each."""

import json
from pathlib import Path

import pytest
import torch

from raytune_llm.errors import BadRow, UserError
from tests.support import tiny
from tests.support.chats import call, encode, encode_row, marked, text_of, trained_text, turns

CASES = Path(__file__).parents[1] / "cases"
ALTERNATING = (
    "{% for m in messages %}"
    "{{ raise_exception('Roles must alternate.') if m.role != loop.cycle('user', 'assistant') }}"
    "{% endfor %}"
) + tiny.CHATML


def case(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_text().splitlines()]


def said(*pairs):
    return [{"role": role, "content": text} for role, text in map(str.split, pairs)]


def short(template, example):
    (text,) = marked(template, example)
    return text.replace("<|start|>", "").replace("<|end|>", ".").replace("\n", "|")


@pytest.fixture
def bare(template_of):
    return template_of(template=tiny.BARE)


@pytest.fixture
def shown(check, template):
    """The prompt and the trained text of each sequence that `check` finds in a case."""

    def read(name, **keys):
        found = []
        for group in check(str(CASES / f"{name}.jsonl"), **keys)["groups"]:
            tokens = (zip(c["ids"], c["trained"], strict=True) for c in group["completions"])
            trained = [text_of(template, [id for id, on in each if on]) for each in tokens]
            found.append((text_of(template, group["prompt"]), *trained))
        return found

    return read


def asking(*messages):
    return tiny.make_tokenizer().apply_chat_template(
        list(messages), tokenize=False, add_generation_prompt=True
    )


def test_masked_turns_are_context(shown):
    prompt = asking(*turns("Capital of Peru?", "Cusco.", "Check again."))
    assert shown("masked_turns") == [(prompt, "Lima.<|end|>")] * 3


@pytest.mark.parametrize(
    "mask",
    [
        {"train": False},
        {"training": False},
        {"loss_weight": 0.0},
        {"step_loss_mask": 0},
        {"loss_mask": "0"},
        {"trainable": "False"},
        {"masked": True},
        {"weight": 1, "loss": False},
        {"content": [{"type": "text", "text": "d", "train": False}]},
    ],
)
def test_each_spelling_of_a_mask(bare, mask):
    messages = turns(*"abcdef")
    messages[3] |= mask
    messages[0] |= {"loss_weight": 0}
    messages[1] |= {"masked": False, "loss_mask": None}
    assert marked(bare, encode(bare, {"messages": messages})) == ["a:[b</s>]c:d</s>e:[f</s>]"]


@pytest.mark.parametrize("masks", [[0, 0, 0, 1], [False, True]])
def test_a_column_of_masks(bare, masks):
    row = {"messages": turns(*"abcd"), "loss_mask": masks, "weight": [3, 2, 1]}
    assert marked(bare, encode(bare, row)) == ["a:b</s>c:[d</s>]"]


def test_a_weight_scales_its_turn_in_the_loss(train, tmp_path):
    messages = turns("a", "bb", "c", "ddd")
    messages[1]["loss_scale"] = 0.25
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    log = tiny.read_log(train("sft", dataset=rows, global_batch_size=1, max_steps=1))

    tokenizer = tiny.make_tokenizer()
    ids = torch.tensor(tokenizer.apply_chat_template(messages).input_ids)
    weights = torch.zeros(len(ids))
    for index, weight in ((1, 0.25), (3, 1.0)):
        start = len(tokenizer.encode(asking(*messages[:index])))
        weights[start : start + len(messages[index]["content"]) + 1] = weight
    logits = tiny.make_model()(ids[None]).logits[0, :-1]
    losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    assert log[0]["loss"] == pytest.approx((losses @ weights[1:] / weights.sum()).item(), abs=1e-4)


def answered(text="a", **keys):
    question, answer = turns("q", text)
    return [question, answer | keys]


HALF_MASKED = [{"type": "text", "text": "a", "weight": 0}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize(
    ("row", "kind", "reason"),
    [
        ({"messages": answered(loss_mask=[1, 0])}, "supervised", "wrong type"),
        ({"messages": answered(loss_weight=-1)}, "supervised", "wrong type"),
        ({"messages": answered(mask=1)}, "supervised", "ambiguous mask"),
        ({"messages": answered(HALF_MASKED)}, "supervised", "partly trained turn"),
        ({"messages": answered(train_detail=[{"train": 0}])}, "supervised", "partly trained turn"),
        ({"messages": answered(train=False), "label": True}, "labelled", "nothing to train"),
        ({"chosen": answered(loss_mask=0), "rejected": answered("b")}, "pair", "nothing to train"),
        ({"chosen": answered(loss_scale=2), "rejected": answered("b")}, "pair", "weighted answer"),
    ],
)
def test_a_mask_that_cannot_be_followed_drops_its_row(template, row, kind, reason):
    with pytest.raises(BadRow) as caught:
        encode(template, row, kind)
    assert caught.value.reason == reason


def test_a_weight_on_a_users_turn_trains_nothing_and_is_counted(template):
    messages = [turn | {"weight": 1} for turn in turns("q", "a")]
    (example,), notes = encode_row(template, {"messages": messages})
    assert trained_text(template, example) == "a<|end|>" and "weight outside the answers" in notes


def test_masks_in_a_pairs_prompt_change_nothing(template):
    chosen, rejected = turns(*"abcd"), turns(*"abce")
    expected = encode(template, {"chosen": chosen, "rejected": rejected}, "pair")
    chosen[1]["loss_weight"] = 0.0
    row = {"chosen_messages": chosen, "rejected_messages": rejected}
    assert encode(template, row, "pair") == expected
    assert encode(template, row, "prompt").messages == turns(*"abc")


def test_every_answer_of_a_completion_is_trained(bare):
    messages = turns(*"abcdef")
    row = {"prompt": messages[:3], "completion": messages[3:]}
    assert marked(bare, encode(bare, row)) == ["a:b</s>c:[d</s>]e:[f</s>]"]


def test_turns_stay_in_their_order_where_the_template_takes_it(shown):
    twice = [*turns("Hi."), *turns("Are you there?")]
    assert shown("turn_order") == [
        (asking(*twice), "Yes.<|end|>"),
        (asking(*turns(system="You run a bakery.")), "Welcome in!<|end|>Here.<|end|>"),
        (asking(*turns("Hi.")), "Hello.<|end|>"),
    ]


@pytest.mark.parametrize(
    ("messages", "as_given", "alternating"),
    [
        (
            said("user a", "user b", "bot c"),
            "user|a.|user|b.|assistant|[c.]",
            "user|a||b.|assistant|[c.]",
        ),
        (
            said("user a", "ai b", "ai c"),
            "user|a.|assistant|[b.]|assistant|[c.]",
            "user|a.|assistant|[b||c.]",
        ),
        (
            said("system S", "gpt a", "user b", "gpt c"),
            "system|S.|assistant|[a.]|user|b.|assistant|[c.]",
            "user|S||.|assistant|[a.]|user|b.|assistant|[c.]",
        ),
        (
            said("gpt a", "user b", "gpt c"),
            "assistant|[a.]|user|b.|assistant|[c.]",
            "user|.|assistant|[a.]|user|b.|assistant|[c.]",
        ),
        (
            said("user a", "gpt b", "system S", "user c", "gpt d"),
            "user|a.|assistant|[b.]|system|S.|user|c.|assistant|[d.]",
            "user|a.|assistant|[b.]|user|S||c.|assistant|[d.]",
        ),
    ],
)
def test_turns_are_fitted_to_a_template_that_alternates(
    template, template_of, messages, as_given, alternating
):
    (example,), notes = encode_row(template, {"messages": messages})
    assert (short(template, example), notes) == (as_given, {})
    strict = template_of(template=ALTERNATING)
    (example,), notes = encode_row(strict, {"messages": messages})
    assert short(strict, example) == alternating and notes


def test_no_system_text_is_lost_where_the_template_writes_only_the_last(template_of):
    last = "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}"
    template = template_of(template=last + tiny.CHATML.replace(" %}", " if m.role[0] != 's' %}", 1))
    example = encode(template, {"messages": said("system S", "system T", "user a", "gpt b")})
    assert short(template, example) == "S||Tuser|a.|assistant|[b.]"


def test_an_opening_answer_is_context_if_the_template_cannot_ask_for_it(template_of):
    template = template_of(template="{{ '' if messages[0].role }}" + tiny.CHATML)
    (example,), notes = encode_row(template, {"messages": said("gpt a", "user b", "gpt c")})
    assert short(template, example) == "assistant|a.|user|b.|assistant|[c.]"
    assert list(notes) == ["opening answer not trained"]


def test_typed_parts_are_reasoning_and_calls(template_of):
    template, (row,) = template_of(template=tiny.WITH_TOOLS), case("typed_calls")
    function = {"name": "tide", "arguments": {"port": "Brest"}}
    asks = {"role": "assistant", "content": "", "reasoning_content": "Look it up."}
    asks["tool_calls"] = [{"type": "function", "function": function}]
    messages = [*turns("Tide at Brest?"), asks, *said("tool low", "assistant Low.")]
    found = encode(template, row)
    assert found == encode(template, row | {"messages": messages})
    assert "Look it up." in trained_text(template, found)


def test_anthropics_parts_are_calls_and_results(template_of):
    template = template_of(template=tiny.WITH_TOOLS)
    use = {"type": "tool_use", "id": "call00001", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "call00001", "content": "cold"}
    plain = [*turns("q"), call({"city": "Oslo"}), *said("tool cold", "assistant a")]
    found = encode(template, {"messages": turns("q", [use], [result], "a")})
    assert found == encode(template, {"messages": plain})


def test_text_parts_are_joined_with_a_newline(shown):
    assert shown("mixed_parts")[1] == (asking(*turns("Add 12\n34 is the other.")), "46.<|end|>")


def test_ultrafeedback_gives_each_stage_its_columns(shown):
    prompt, cat = asking(*turns("Name a pet.")), "A cat.<|end|>"
    assert shown("pair_and_messages", stage="dpo") == [(prompt, cat, "A rock.<|end|>")]
    assert shown("pair_and_messages", stage="sft") == [(prompt, cat)]


def test_dollys_passage_is_in_the_prompt(shown):
    question = "When did the mill open?"
    ((prompt, _),) = shown("context")
    assert prompt == asking(*turns(f"{question}\nThe mill opened in 1871."))
    assert shown("context", columns={"context": ""})[0][0] == asking(*turns(question))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "q", "passage": "p"}, "q\np"),
        ({"question": "q", "contexts": ["p", "r"]}, "q\np\nr"),
        ({"instruction": "q", "context": "p", "input": "i"}, "q\np\ni"),
        ({"instruction": "Add.", "question": "1, 2"}, "Add.\n1, 2"),
        ({"instruction": "q", "context": ""}, "q"),
        ({"prompt": "Read p. Why?", "context": "p"}, "Read p. Why?"),
        ({"prompt": "q", "context": {"source": "web"}}, "q"),
    ],
)
def test_other_columns_of_a_prompt(template, row, prompt):
    example = encode(template, row | {"answer": "a"}, "prompt")
    assert example.messages == turns(prompt)
    assert example.columns.get("context") == row.get("context")  # a reward may read it too


def test_each_of_self_instructs_instances_is_trained(check, template, tmp_path):
    row = {"instruction": "q", "instances": [{"input": x, "output": x * 2} for x in "ab"]}
    found = check(tiny.write_rows(tmp_path / "rows.jsonl", [row]))["groups"]
    assert [text_of(template, g["prompt"] + g["completions"][0]["ids"]) for g in found] == [
        asking(*turns(f"q\n{x}")) + f"{x}{x}<|end|>" for x in "ab"
    ]


def test_0_and_1_are_labels(check):
    file = str(CASES / "numeric_labels.jsonl")
    assert check(file, stage="kto")["data"]["train"]["labels"] == {"undesirable": 1, "desirable": 1}
    assert check(file)["data"]["train"]["dropped"] == {"labelled undesirable": 1}
    assert check(file, columns={"kto_tag": ""})["data"]["train"]["kept"] == 2


@pytest.mark.parametrize(
    ("label", "expected"),
    [(0.0, False), (1.0, True), ("1", True), ("0.0", False), (-1, False), ("TRUE", True)],
)
def test_each_spelling_of_a_label(template, label, expected):
    row = {"prompt": "q", "completion": "a", "label": label}
    assert encode(template, row, "labelled").groups[0].columns == {"desirable": expected}


def test_a_class_beside_plain_text_is_no_label(template):
    assert encode(template, {"text": "ab", "label": 0}) == encode(template, {"text": "ab"})


def test_a_misnamed_column_is_named_with_its_flag(shown):
    with pytest.raises(UserError, match=r"`antwort`.*--columns\.response antwort"):
        shown("misnamed")
    with pytest.raises(UserError, match=r"`antwrt`, but there is no such column.*`antwort`"):
        shown("misnamed", columns={"response": "antwrt"})
    assert shown("misnamed", columns={"response": "antwort"})[0][1] == "Hallo.<|end|>"


@pytest.mark.parametrize(
    ("row", "kind", "flags"),
    [
        ({"id": 1, "ask": "Why?", "say": "So."}, "supervised", "prompt ask --columns.response say"),
        ({"ask me": "Why?", "output": "So."}, "supervised", "prompt 'ask me'"),
        ({"query": "q", "history": [["a", "b"]], "say": "So."}, "supervised", "response say"),
        ({"id": 1, "talk": turns("q", "a")}, "supervised", "messages talk"),
        ({"article": "Long.", "gist": "S"}, "supervised", "prompt article --columns.response gist"),
        ({"body": "Once."}, "text", "text body"),
        ({"prompt": "q", "win": "a", "lose": "b"}, "pair", "chosen win --columns.rejected lose"),
        ({"prompt": "q", "chosen": "a", "lose": "b"}, "pair", "rejected lose"),
        ({"prompt": "q", "output": "a", "good": True}, "labelled", "kto_tag good"),
    ],
)
def test_a_missing_field_suggests_the_rows_other_columns(template, row, kind, flags):
    with pytest.raises(BadRow) as caught:
        encode(template, row, kind)
    assert caught.value.detail.endswith(f"as in --columns.{flags}")


@pytest.mark.parametrize("spelled", [lambda value: value, json.dumps])
def test_a_dotted_name_reaches_into_a_column(template, spelled):
    row = {"Item": spelled({"Ask": "q"}), "answers": {"text": ["a", "b"]}}
    columns = {"prompt": "item.ask", "response": "answers.text.0"}
    assert encode(template, row, columns=columns) == encode(template, {"messages": turns("q", "a")})


@pytest.mark.parametrize("columns", [{}, {"solution": "reward_model.ground_truth"}])
def test_verls_rows_give_accuracy_its_answer(check, template, columns):
    keys = {"stage": "grpo", "reward_funcs": "accuracy", "global_batch_size": 2}
    keys |= {"num_generations": 2, "max_completion_length": 8}
    file = str(CASES / "verl_rows.jsonl")
    assert check(file, columns=columns, **keys)["data"]["train"]["kept"] == 1
    found = encode(template, case("verl_rows")[0], "prompt", columns=columns).columns
    assert found["reward_model"]["ground_truth"] == "34"
    assert found.get("solution") == ("34" if columns else None)
