"""Images on their way through the encoder, truncation, tables, the cache and `check`."""

import base64
import pickle
import random

import pytest

from raytune_llm.config.load import load_train_config
from raytune_llm.data import tables
from raytune_llm.data.images.tokens import images_in, vocabulary_ids
from raytune_llm.data.scan import DataScan
from raytune_llm.data.tables import encode_here, example_at
from raytune_llm.errors import BadRow
from raytune_llm.training.encoding_changes import encoding_changes
from raytune_llm.training.job import prepare_job
from raytune_llm.training.plan import make_plan
from tests.support import tiny
from tests.support.chats import encode, encode_row, trained_runs, trained_text, turns
from tests.support.vision import SIZES, image_of, own_inputs, picture

IMAGES = [image_of(seed, size) for seed, size in enumerate(SIZES)]
URIS = [f"data:image/png;base64,{base64.b64encode(each.read()).decode()}" for each in IMAGES]
TWO_TURNS = {"messages": turns("<image>q", "r", "s<image><image>", "t")}


@pytest.fixture
def job_of(tmp_path, vision_family):
    """Writes the rows beside 0.png, 1.png and 2.png."""
    for number, image in enumerate(IMAGES):
        (tmp_path / f"{number}.png").write_bytes(image.read())

    def make(rows=({"prompt": "q"},), family="qwen3_vl", **keys):
        dataset = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        keys = {"stage": "sft", "model_name_or_path": vision_family(family)} | keys
        keys |= {"dataset": dataset, "output_dir": str(tmp_path / "out")}
        return prepare_job(load_train_config(keys))

    return make


def table_of(job):
    (table,) = encode_here(job.sources["train"][0], job.encoder)
    return table


def sequences(example):
    return [g.prompt + c.ids for g in example.groups for c in g.completions]


def shown(ids):
    return [each.token.image for each in images_in(ids)]


def test_a_stored_row_has_the_processors_ids_and_its_images(job_of, tmp_path, vision_family):
    table = table_of(job_of([TWO_TURNS | {"images": ["0.png", URIS[1], "0.png"]}]))
    (ids,) = sequences(pickle.loads(pickle.dumps(example_at(table, 0))))
    messages = [dict(each) for each in TWO_TURNS["messages"]]
    messages[0]["images"], messages[2]["images"] = IMAGES[:1], IMAGES[1::-1]
    expected = own_inputs(vision_family("qwen3_vl"), messages)["input_ids"][0].tolist()
    assert vocabulary_ids(ids) == expected[:-1]  # less the newline
    path = str(tmp_path / "0.png")
    assert [each.source for each in shown(ids)] == [path, IMAGES[1].read(), path]
    assert table["image_bytes"][0].as_py() == [None, IMAGES[1].read()]


def test_a_stored_prompt_holds_inline_bytes_once(job_of, vision_family):
    row = {"prompt": "q<image>", "image": URIS[0], "teacher_prompt": "Hint.", "level": 3}
    table = table_of(job_of([row], stage="gkd", lmbda=1, teacher_model=vision_family("qwen3_vl")))
    example = example_at(table, 0)
    assert example.messages == [{"role": "user", "content": "q<image>", "images": IMAGES[:1]}]
    assert example.columns == {"teacher_prompt": "Hint.", "level": 3}
    (group,) = example.groups
    assert shown(group.prompt) == shown(group.columns["teacher_prompt"]) == IMAGES[:1]
    assert pickle.dumps(example).count(IMAGES[0].read()) == 1
    assert table.drop_columns("image_bytes").nbytes < len(IMAGES[0].read())


def test_hashes_follow_an_images_content_and_not_its_place(job_of, tmp_path):
    picture(7, SIZES[0]).save(tmp_path / "other.png")
    (tmp_path / "copy.png").write_bytes(IMAGES[0].read())
    names = ["0.png", "copy.png", URIS[0], "other.png"]
    rows = [{"prompt": "q", "image": name} for name in names]
    table = table_of(job_of(rows, stage="grpo", reward_funcs="format"))
    for column in ("fingerprint", "checksum"):
        *same, other = table[column].to_pylist()
        assert len(set(same)) == 1 and other not in same


def test_the_cache_is_reused_only_for_the_same_images(job_of, tmp_path, monkeypatch):
    rows = [{"prompt": "q", "output": "a", "image": name} for name in ("0.png", "new.png", URIS[1])]
    calls, encode_table = [], tables.encode_table
    monkeypatch.setattr(tables, "encode_table", lambda *a: calls.append(1) or encode_table(*a))

    def scanned(**keys):
        calls.clear()
        job = job_of(rows, tokenized_path=str(tmp_path / "cache"), **keys)
        scan = DataScan(job.config, job.sources).take(job.encoder, encode_here, lambda *_: None)
        images = [shown(each.groups[0].prompt)[0] for each in scan.samples.values()]
        return bool(calls), [each.read() for each in images]

    first, second, third = (each.read() for each in IMAGES)
    assert scanned() == (True, [first, second])
    assert scanned() == (False, [first, second])
    (tmp_path / "new.png").write_bytes(third)
    assert scanned() == (True, [first, third, second])
    (tmp_path / "0.png").write_bytes(other := image_of(7, SIZES[0]).read())
    assert scanned() == (True, [other, third, second])
    assert scanned(media_dir=str(tmp_path / "cache")) == (True, [second])


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("scale", ["default", "all"])
@pytest.mark.parametrize("strategy", ["left", "right", "split"])
def test_truncation_trains_no_token_without_the_images_before_it(job_of, family, scale, strategy):
    template, rng = job_of(family=family).template, random.Random(0)
    texts = ("Well now, " * 4 + "<image>" + "look. " * 6, "ONE", "And <image>" + "so " * 9, "TWO")
    row = {"messages": turns(*texts), "images": URIS[:2]}
    (whole,) = sequences(encode(template, row))
    around = {each.token: whole[each.start - 2 : each.stop + 2] for each in images_in(whole)}
    outcomes = set()
    for limit in {*rng.sample(range(2, len(whole)), 40), len(whole) - 1, len(whole) - 45}:
        try:
            keys = {"cutoff_len": limit, "truncation_strategy": strategy}
            examples, _ = encode_row(template, row, scale=scale, **keys)
        except BadRow as error:
            assert "`image_max_pixels`" in error.detail
            outcomes.add(error.reason)
            continue
        outcomes.add("kept")
        for example in examples:
            (ids,), trained = sequences(example), trained_text(template, example)
            assert len(ids) <= limit and all(min(run) >= 0 for _, run in trained_runs(example))
            needed = 2 if "TWO" in trained else 1 if "O" in trained else 0
            assert shown(ids)[:needed] == IMAGES[:needed]
            if scale == "default":
                assert all(ids[p.start - 2 : p.stop + 2] == around[p.token] for p in images_in(ids))
    assert outcomes == {"image past the limit"} | ({"kept"} if strategy != "split" else set())


@pytest.mark.parametrize("kind", ["prompt", "pair"])
def test_a_prompt_loses_text_and_never_an_image(job_of, kind):
    template = job_of().template
    row = {"prompt": "<image>" + "q" * 99, "chosen": "a", "rejected": "b", "image": URIS[0]}
    found = encode(template, row, kind, cutoff_len=60, truncation_strategy="right")
    assert shown(found.groups[0].prompt) == IMAGES[:1] and found.groups[0].length == 60
    with pytest.raises(BadRow, match="image past the limit"):
        encode(template, row, kind, cutoff_len=60, truncation_strategy="left")


def test_an_images_tokens_are_never_trained(job_of):
    example = encode(job_of().template, TWO_TURNS | {"images": URIS}, scale="all")
    ((completion,),) = (group.completions for group in example.groups)
    assert shown(completion.ids) == IMAGES
    assert completion.weights == [float(id >= 0) for id in completion.ids]


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])  # <image> is the second's own token
def test_a_mark_in_a_row_without_images_is_trained_as_text(job_of, family):
    template = job_of(family=family).template
    example = encode(template, {"messages": turns("What is <image>?", "<image> is a tag.")})
    (ids,) = sequences(example)
    assert min(ids) >= 0 and template.processor.placeholder_id not in ids
    assert "<image> is a tag." in trained_text(template, example)


def test_check_counts_shows_and_dumps_images(job_of, check, tmp_path, vision_family, caplog):
    (tmp_path / "cut.png").write_bytes(IMAGES[0].read()[:99])
    rows = [
        {"prompt": prompt, "output": "a", "images": images}
        for prompt, images in [
            ("<image>q", ["1.png"]),
            ("q", []),
            ("q", ["none.png"]),
            ("q", ["cut.png"]),
            ("<image>q", ["0.png", "1.png"]),
            ("q", URIS[:1]),
        ]
    ]
    folder = vision_family("qwen3_vl")
    found = check(tiny.write_rows(tmp_path / "rows.jsonl", rows), model_name_or_path=folder)
    counts = found["data"]["train"]
    # A token is 32 x 32 pixels.
    assert (counts["kept"], counts["images"], counts["image_tokens"]) == (3, 2, 5 * 2 + 3 * 3)
    assert counts["dropped"] == {
        "missing image": 1,
        "broken image": 1,
        "images and marks differ": 1,
    }
    for part in (
        "<|vision_start|><image: 160x64, 10 tokens><|vision_end|>q",
        "images: 2 (19 of the tokens)",
        f"rows.jsonl, line 3: missing image: `images`: there is no file {tmp_path}/none.png",
        f"rows.jsonl, line 4: broken image: `images`: {tmp_path}/cut.png",
        "rows.jsonl, line 5: images and marks differ: `images` has 2 images for 1 <image> mark",
    ):
        assert part in caplog.text
    first, plain, inline = found["groups"]
    expected = own_inputs(folder, [{"role": "user", "content": "<image>q", "images": IMAGES[1:2]}])
    assert first["prompt"] == expected["input_ids"][0].tolist()
    start = expected["mm_token_type_ids"][0].tolist().index(1)
    file = str(tmp_path / "1.png")
    assert first["images"] == [{"start": start, "tokens": 10, "size": [160, 64], "file": file}]
    assert "images" not in plain and inline["images"][0]["file"] is None


def test_a_run_that_dropped_its_images_resumes_with_a_warning(job_of):
    job = job_of([{"prompt": "q", "output": "a", "image": name} for name in ("0.png", None)])
    plan = make_plan(
        DataScan(job.config, job.sources).take(job.encoder, encode_here, lambda *_: None), 1
    )
    for reason, expected in (("image, audio or video", 1), ("missing image", 0)):
        stored = {"format_version": 4, "data": {"train": {"kept": 1, "dropped": {reason: 1}}}}
        assert len(encoding_changes(stored, job, plan)) == expected
