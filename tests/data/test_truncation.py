"""Rows over `cutoff_len`. Here a character is a token, and so is each of <s> and </s>."""

import random

import pytest

from raytune_llm.errors import BadRow
from tests.support import tiny
from tests.support.chats import encode, encode_row, marked, trained_runs, turns


@pytest.fixture
def bare(template_of):
    return template_of(template=tiny.BARE, adds_bos=True)


@pytest.mark.parametrize(
    ("texts", "strategy", "reserved", "expected"),
    [
        (("abc", "1234"), "delete", 1, ["<s>abc:[1234</s>]"]),
        (("abc", "123456789"), "right", 1, ["<s>abc:[12345]"]),
        (("abcdefghijkl", "1234"), "right", 1, ["<s>abcdefg:[1]"]),
        (("abcdefghijkl", "1234"), "right", 3, ["<s>abcde:[123]"]),
        (("abcdefghijkl", "1"), "right", 6, ["<s>abcdef:[1</s>]"]),
        (("a", "12", "bcdefg", "34"), "right", 1, ["<s>a:[12</s>]"]),
        (("abcdefghijkl", "1234"), "left", 1, ["<s>jkl:[1234</s>]"]),
        (("abcdefghijkl", "123456789"), "left", 1, ["<s>jkl:[12345]"]),
        (("abcdefghijkl", "123456789"), "left", 7, ["<s>l:[1234567]"]),
        (("a", "123456789"), "left", 1, ["<s>a:[1234567]"]),
        (("abcd", "12", "e", "34"), "left", 1, ["<s>:[12</s>]e:[34</s>]"]),
        (("abc", "123456789"), "split", 1, ["<s>abc:[12345]", "5[6789</s>]"]),
        (("abcdefghijkl", "12"), "split", 1, ["ijkl:[12</s>]"]),
    ],
)
def test_a_truncated_conversation(bare, texts, strategy, reserved, expected):
    limits = {"cutoff_len": 10, "truncation_strategy": strategy, "reserved_label_len": reserved}
    examples, _ = encode_row(bare, {"messages": turns(*texts)}, **limits)
    assert [text for example in examples for text in marked(bare, example)] == expected


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (None, ["<s>[abc]", "c[def]", "f[g</s>]"]),
        ("right", ["<s>[abc]"]),
        ("left", ["<s>[fg</s>]"]),
    ],
)
def test_a_truncated_text(bare, strategy, expected):
    examples, _ = encode_row(bare, {"text": "abcdefg"}, cutoff_len=4, truncation_strategy=strategy)
    assert [text for example in examples for text in marked(bare, example)] == expected


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("right", ["<s>abcd:[1234]", "<s>abcd:[xyzw]"]),
        ("left", ["<s>cd:[12345</s>]", "<s>cd:[xyzwxy]"]),
    ],
)
def test_a_truncated_pair_keeps_one_prompt(bare, strategy, expected):
    row = {"prompt": "abcd", "chosen": "12345", "rejected": "xyzw" * 9}
    found = encode(bare, row, "pair", cutoff_len=10, truncation_strategy=strategy)
    assert marked(bare, found) == expected


def test_sides_that_truncation_makes_equal_are_dropped(bare):
    row = {"prompt": "q", "chosen": "same start, yes", "rejected": "same start, no"}
    with pytest.raises(BadRow, match="equal sides after the cut"):
        encode(bare, row, "pair", cutoff_len=10, truncation_strategy="right")


@pytest.mark.parametrize(("strategy", "kept"), [("right", "<s>abc:"), ("left", "<s>efg:")])
def test_a_truncated_prompt_still_asks_for_the_answer(bare, strategy, kept):
    found = encode(
        bare, {"prompt": "abcdefg"}, "prompt", cutoff_len=5, truncation_strategy=strategy
    )
    assert bare.tokenizer.decode(found.groups[0].prompt, skip_special_tokens=False) == kept


@pytest.mark.parametrize("strategy", ["left", "right", "split"])
def test_any_truncation_fits_trains_something_and_stops_only_at_an_answers_end(template, strategy):
    rng, (full_stop,) = random.Random(0), template.encode(".")
    for _ in range(300):
        limit = rng.randint(2, 90)
        limits = {"cutoff_len": limit, "reserved_label_len": rng.randint(1, limit - 1)}
        row = {"messages": turns(*(tiny.words(rng, 9) + "." for _ in range(2 * rng.randint(1, 3))))}
        examples, _ = encode_row(template, row, truncation_strategy=strategy, **limits)
        trained = []
        for example in examples:
            assert all(group.prompt and group.length <= limit for group in example.groups)
            runs = list(trained_runs(example))
            assert runs
            for context, ids in runs:
                assert ids[-1] != tiny.END or (context + ids)[-2] == full_stop
                trained += ids
        if strategy == "split":
            assert trained == [id for _, ids in trained_runs(encode(template, row)) for id in ids]


@pytest.mark.parametrize("strategy", ["left", "right"])
def test_a_longer_side_never_shortens_the_other(template, strategy):
    rng = random.Random(0)
    for _ in range(300):
        limit = rng.randint(2, 90)
        limits = {"cutoff_len": limit, "reserved_label_len": rng.randint(1, limit - 1)}
        row = {"prompt": tiny.words(rng, 9), "chosen": "Y" + tiny.words(rng, 15)}
        (short,), (long,) = (
            encode(
                template, row | {"rejected": side}, "pair", truncation_strategy=strategy, **limits
            ).groups
            for side in ("N", "N" * rng.randint(1, 150))
        )
        assert len(long.completions[0].ids) >= len(short.completions[0].ids)
        assert long.length <= limit


@pytest.mark.parametrize("stage", ["grpo", "ppo", "gkd"])
def test_a_prompt_over_the_limit_is_dropped_and_counted(check, stage_keys, tmp_path, stage):
    rows = [{"prompt": "Why? " + "Well. " * count, "output": "So."} for count in (0, 20)]
    keys = stage_keys[stage] | {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows * 5)}
    counts = check(cutoff_len=64, **keys)["data"]["train"]
    assert (counts["kept"], counts["dropped"], counts["cut"]) == (5, {"too long": 5}, {})
