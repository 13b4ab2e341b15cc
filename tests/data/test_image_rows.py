"""Rows with images, in the shapes that people have them, become the same messages."""

import base64
import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytune_llm.config.data import SourceSettings
from raytune_llm.config.model import HubSettings
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import Image
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.rows.row import Row
from raytune_llm.data.rows.shapes import read_conversation, read_text
from raytune_llm.data.rows.turns import TurnReader, joined_turns
from raytune_llm.data.sources import source as sources
from raytune_llm.data.sources.find import find_plain_sources
from raytune_llm.data.sources.hub import HubDataset
from raytune_llm.errors import BadRow, UserError
from tests.data.test_image_files import noise, saved
from tests.support import tiny
from tests.support.chats import call, sharegpt, turns

FILES = {name: saved(noise(seed)) for seed, name in enumerate(("a.png", "b.png"))}
A, B = map(Image.of, FILES.values())
A_URI, B_URI = (f"data:image/png;base64,{base64.b64encode(f).decode()}" for f in FILES.values())
PLACE = {"type": "image", "text": None}


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def text(words):
    return {"type": "text", "text": words}


def image(**keys):
    return {"type": "image", **keys}


def url(target):
    return {"type": "image_url", "image_url": {"url": target, "detail": "low"}}


def user(content, *images):
    return {"role": "user", "content": content} | ({"images": list(images)} if images else {})


def answer(content):
    return {"role": "assistant", "content": content}


def read(folder, row, reader=read_conversation):
    return reader(Row(json.dumps(row), Columns(), ImageAccess(str(folder))))


def rows_of(dataset, **keys):
    (source,) = find_plain_sources(SourceSettings(dataset=(str(dataset),), **keys), HubSettings())
    return list(map(source.reader, source.rows()))


def prompts_of(dataset, **keys):
    return [read_conversation(row).prompt for row in rows_of(dataset, **keys)]


MARKED = ("<image>q", "r", "s<image>t", "u")
NAMES = list(FILES)


def typed(first, second):
    return turns([first, text("q")], [text("r")], [text("s"), second, text("t")], [text("u")])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns(*MARKED), "images": NAMES},
        {"conversations": sharegpt(*MARKED), "image": NAMES, "video": None},
        {"history": [MARKED[:2]], "query": MARKED[2], "response": "u", "images": [A_URI, "b.png"]},
        {"prompt": turns(*MARKED[:3]), "completion": "u", "images": [{"path": n} for n in NAMES]},
        {"messages": turns(*MARKED), "images": [{"bytes": None, "path": "a.png"}, None, B_URI]},
        {"messages": typed(PLACE, PLACE), "images": NAMES},
        {"messages": typed(PLACE, image(image="b.png")), "image": "a.png", "images": []},
        {"messages": typed(image(path="a.png"), image(url=B_URI))},
        {"messages": typed(url(A_URI), url("b.png")), "images": NAMES},
        {"messages": typed({"type": "input_image", "image_url": A_URI}, {"image": "b.png"})},
        {"messages": typed(image(source={"type": "base64", "data": A_URI[22:]}), url(B_URI))},
        {
            "messages": [
                user("q") | {"image": "a.png"},
                answer("r") | {"image": None},
                user([text("s"), PLACE, text("t")], "b.png"),
                answer("u"),
            ]
        },
    ],
)
def test_every_shape_gives_the_same_messages(folder, row):
    found = read(folder, row)
    prompt = [{k: v for k, v in each.items() if k != "is_context"} for each in found.prompt]
    assert prompt == [user("<image>q", A), answer("r"), user("s<image>t", B)]
    assert found.answers == [answer("u")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"messages": turns("<image><image>q", "yes"), "rejected_response": "no"},
        {"messages": turns("q", "yes"), "rejected_response": "no", "rejected_images": NAMES},
        {
            "chosen": turns([PLACE, PLACE, text("q")], "yes"),
            "rejected": turns([PLACE, PLACE, text("q")], "no"),
        },
        {"prompt": "q", "completion": "yes", "label": False},
        {"problem": "q"},
    ],
)
def test_the_images_belong_to_the_prompt_and_start_it_if_nothing_marks_them(folder, row):
    found = read(folder, row | {"images": NAMES})
    assert found.prompt[0].items() >= user("<image><image>q", A, B).items()
    assert not any("images" in each for each in found.answers)


@pytest.mark.parametrize(
    ("result", "images"),
    [
        ({"role": "tool", "content": "see<image>"}, ["a.png"]),
        ({"role": "tool", "content": [text("see"), url(A_URI)]}, []),
        (user([{"type": "tool_result", "content": [text("see"), PLACE]}]), ["a.png"]),
    ],
)
def test_a_tools_result_may_show_an_image(folder, result, images):
    row = {"messages": [user("q"), call({}), result, answer("r")], "images": images}
    assert read(folder, row).prompt[2] == {"role": "tool", "content": "see<image>", "images": [A]}


@pytest.mark.parametrize("nothing", [None, [], "", "[]", [None], {"bytes": None, "path": None}])
def test_without_images_a_mark_is_text(folder, nothing):
    row = {"messages": turns("What is <image> in SVG?", "<image> embeds."), "images": nothing}
    assert read(folder, row).prompt == [user("What is <image> in SVG?")]
    assert read(folder, {"text": "<image>", "images": nothing}, read_text).text == "<image>"


def test_an_image_in_a_column_of_another_name_is_pointed_out(folder):
    (folder / (name := "Shot at 9\u202fAM.png")).write_bytes(FILES["a.png"])  # as macOS names it
    path = tiny.write_rows(folder / "rows.jsonl", [{"prompt": "Open a.png", "photo": name}])
    (row,) = rows_of(path)
    assert read_conversation(row).prompt == [user("Open a.png")]
    assert row.notes["image not shown"].endswith("--columns.images photo")
    assert prompts_of(path, columns={"images": "photo"}) == [[user("<image>Open a.png", A)]]


def test_a_part_without_a_type_is_what_it_holds(folder):
    parts = [{"image": "a.png", "text": None}, {"image": None, "text": "q"}]
    assert read(folder, {"messages": [user(parts)]}).prompt == [user("<image>q", A)]


def test_an_image_inside_a_text_part_is_not_passed_over(folder):
    with pytest.raises(BadRow, match="`image` in a text part"):
        read(folder, {"prompt": [user([text("q") | {"image": "a.png"}])]})
    parts = [{"image_url": {"url": "a.png"}}, text("q") | {"image": ""}]
    assert read(folder, {"prompt": [user(parts)]}).prompt == [user("<image>q", A)]


def test_a_mark_is_text_in_a_turn_that_no_image_is_left_for(folder):
    row = {"messages": turns([url(A_URI)], "An <image>.", "Why <image>?", "So.")}
    assert read(folder, row).prompt[::2] == [user("<image>", A), user("Why <image>?")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": turns("<image>q", "r"), "images": NAMES}, "images and marks differ"),
        ({"messages": turns(*MARKED), "image": "a.png"}, "images and marks differ"),
        ({"messages": typed(PLACE, PLACE), "image": "a.png"}, "images and marks differ"),
        ({"messages": typed(PLACE, PLACE)}, "images and marks differ"),
        ({"messages": turns([url(A_URI)], "r"), "image": "b.png"}, "images and marks differ"),
        ({"messages": turns([url(A_URI), text("<image>")], "r")}, "images and marks differ"),
        ({"messages": [user([url(A_URI)], "b.png")]}, "images and marks differ"),
        ({"messages": turns("q", "<image>"), "image": "a.png"}, "image in an answer"),
        ({"messages": turns("q", [url(A_URI)])}, "image in an answer"),
        ({"messages": [user("q"), answer("r") | {"images": NAMES}]}, "image in an answer"),
        ({"text": "A caption.", "image": "a.png"}, "image in plain text"),
        ({"prompt": "q", "image": "c.png"}, "missing image"),
        ({"prompt": "q", "image": "."}, "missing image"),
        ({"prompt": "q", "image": "a\0.png"}, "missing image"),
        ({"prompt": "q", "image": "a" * 300}, "missing image"),
        ({"prompt": "q", "image": "data:image/png;base64,é"}, "broken image"),
        ({"prompt": "q", "image": 3}, "wrong type"),
        ({"prompt": "q", "images": ["a.png"] * 1001}, "too many images"),
        ({"prompt": "q", "image": "a.png", "rejected_images": ["b.png"]}, "different prompts"),
        ({"prompt": "<video>q", "videos": ["a.mp4"]}, "video"),
        ({"messages": turns([{"type": "video_url"}], "r")}, "video"),
        ({"messages": turns([url("data:video/mp4;base64,AAAA")], "r")}, "video"),
        ({"messages": turns([{"type": "input_audio"}], "r")}, "audio"),
        ({"messages": [user("q") | {"audios": ["a.wav"]}]}, "audio"),
    ],
)
def test_a_bad_row_has_a_reason(folder, row, reason):
    with pytest.raises(BadRow) as caught:
        read(folder, row)
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    "row", [{"text": "a", "images": NAMES}, {"messages": turns([url(A_URI)], "r")}]
)
def test_pt_takes_no_images(folder, row):
    with pytest.raises(BadRow, match="image in plain text"):
        read(folder, row, read_text)


def test_a_caller_in_python_may_give_bytes_and_pil_images():
    given = [user([image(image=FILES["a.png"]), text("q")]), user("r", noise(1))]
    first, second = TurnReader({}).read(given, "messages", "user")
    assert first == user("<image>q", A)
    assert second["images"][0].open().tobytes() == noise(1).tobytes()
    assert joined_turns(first, second) == user("<image>q\n\n<image>r", A, *second["images"])
    with pytest.raises(BadRow, match="images and marks differ"):
        joined_turns(first, user("<image> is a tag"))
    with pytest.raises(BadRow, match="images and marks differ"):
        TurnReader({}).read([user([PLACE])], "messages", "user")


def test_paths_start_at_each_files_folder_or_at_media_dir(folder, monkeypatch):
    for part, content in zip("xy", FILES.values(), strict=True):
        (folder / "rows" / part).mkdir(parents=True)
        (folder / "rows" / part / "a.png").write_bytes(content)
        tiny.write_rows(folder / "rows" / part / "it.jsonl", [{"prompt": "q", "image": "a.png"}])
    monkeypatch.chdir(folder)
    for name in ("rows", (folder / "rows").as_uri()):
        assert prompts_of(name) == [[user("<image>q", A)], [user("<image>q", B)]]
    found = prompts_of("rows", media_dir=".")
    assert [prompt[0]["images"][0].source for prompt in found] == [str(folder / "a.png")] * 2


def test_a_csv_cell_holds_a_path_or_a_list(folder):
    with (folder / "rows.csv").open("w", newline="") as file:
        cells = ["image", " a.png", json.dumps(NAMES), B_URI, ""]
        csv.writer(file).writerows(zip(["prompt", *"qqqq"], cells, strict=True))
    found = [prompt[0].get("images") for prompt in prompts_of(folder / "rows.csv")]
    assert found == [[A], [A, B], [B], None]


@pytest.mark.parametrize("form", ["parquet", "arrow", "hub", "streamed hub"])
def test_image_columns_of_datasets_are_read_as_their_files(folder, monkeypatch, form):
    import datasets

    images = [[{"bytes": FILES["a.png"], "path": "old.png"}, {"path": str(folder / "b.png")}], []]
    table = datasets.Dataset.from_dict({"prompt": ["q", "r"], "images": images})
    table = table.cast_column("images", datasets.List(datasets.Image()))
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *_, **__: pytest.fail("decoded"))
    table.to_parquet(name := folder / "rows.parquet")
    if form == "arrow":
        table.save_to_disk(name := folder / "saved")
    elif "hub" in form:
        name, opened = "owner/name", table if form == "hub" else table.to_iterable_dataset()
        monkeypatch.setattr(HubDataset, "_open", lambda self: opened)
    assert prompts_of(name) == [[user("<image><image>q", A, B)], [user("r")]]


def test_verls_bytes_stay_out_of_the_other_columns(folder):
    row = {
        "prompt": [user("<image>q")],
        "images": [{"bytes": FILES["a.png"]}],
        "reward_model": {"ground_truth": "7"},
        "thumbnail": FILES["b.png"],
    }
    pq.write_table(pa.Table.from_pylist([row]), folder / "rows.parquet")
    (found,) = rows_of(folder / "rows.parquet")
    assert read_conversation(found).prompt == [user("<image>q", A)]
    thumbnail = {"bytes": len(FILES["b.png"])}
    assert found.extras == {"reward_model": row["reward_model"], "thumbnail": thumbnail}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.parquet"])
def test_inline_images_do_not_count_as_a_rows_text(folder, monkeypatch, name):
    content = FILES["a.png"] + bytes(sources.MAX_ROW_CHARACTERS)
    row = {"prompt": "q", "image": f"data:image/png;base64,{base64.b64encode(content).decode()}"}
    if name == "rows.parquet":
        pq.write_table(pa.Table.from_pylist([row | {"image": content}] * 2), folder / name)
    elif name == "rows.json":
        (folder / name).write_text(json.dumps([row] * 2))
    else:
        tiny.write_rows(folder / name, [row] * 2)
    assert prompts_of(folder / name) == [[user("<image>q", Image.of(content))]] * 2
    monkeypatch.setattr(sources, "MAX_WITH_IMAGES", sources.MAX_ROW_CHARACTERS)
    with pytest.raises(UserError, match="the limit for a row"):
        rows_of(folder / name)


@pytest.mark.parametrize("host", ["https://example.com", "example.com/a", "*"])
def test_image_hosts_takes_only_names(host):
    with pytest.raises(UserError, match="whole names"):
        SourceSettings(image_hosts=(host,))
