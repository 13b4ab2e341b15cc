"""A checkpoint's own processor: loading it, its size settings and its saved files."""

import json
import pickle
import shutil
from importlib.util import find_spec

import pytest
import torch
import transformers

from raytune_llm.data.chat.load import load_template
from raytune_llm.data.images.sizes import limited
from raytune_llm.data.images.tokens import vocabulary_ids
from raytune_llm.errors import BadRow, UserError
from raytune_llm.models.find import find_model
from tests.support import tiny
from tests.support.families import load_family
from tests.support.vision import SIZES, VISION_FAMILIES, image_of, own_inputs, picture, smolvlm

LARGE = image_of(0, (400, 400))


def asking(*images, text="<image>What is it?"):
    return [{"role": "user", "content": text, "images": list(images)}]


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_tiny_checkpoint_sees_its_picture(vision_family, name):
    folder = vision_family(name)
    model = load_family(folder)
    with torch.no_grad():
        first, second = (
            model(**own_inputs(folder, asking(image_of(seed)))).logits[0, -1] for seed in (0, 1)
        )
    assert (first - second).abs().max() > 0.1
    rows = [own_inputs(folder, asking(image_of(0, size)))["input_ids"] for size in SIZES]
    counts = {int((ids == model.config.image_token_id).sum()) for ids in rows}
    assert (len(counts) == 1) == (name == "gemma3")


def processor_in(folder, **keys):
    return find_model(tiny.named(folder, **keys)).tokenizer.processor


def count_tokens(folder, size=LARGE.size, **keys):
    source = processor_in(folder, **keys)
    return int((source.model_inputs(picture(0, size))["input_ids"] == source.placeholder_id).sum())


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture
def copy_of(vision_family, tmp_path):
    return lambda name: shutil.copytree(vision_family(name), tmp_path / name)


@pytest.mark.parametrize("name", [name for name in VISION_FAMILIES if name != "llama4"])
def test_images_are_resized_by_pil(vision_family, name):
    assert processor_in(vision_family(name)).load().image_processor.backend == "pil"


@pytest.mark.parametrize(
    ("name", "keys", "size", "tokens"),
    [
        # Qwen's token is 32 x 32 pixels, and Pixtral's 28 x 28.
        ("qwen3_vl", {}, (400, 400), 36),
        ("qwen3_vl", {"image_max_pixels": 96 * 96}, (400, 400), 9),
        ("qwen3_5", {"image_max_pixels": 32 * 32}, (400, 400), 1),
        ("qwen3_5", {"image_min_pixels": 256 * 256}, (32, 32), 64),
        ("mistral3", {"image_max_pixels": 100 * 100}, (400, 400), 9),
        # A tile is 4 tokens, and several tiles come with one of the whole image.
        ("idefics3", {}, (400, 400), 20),
        ("idefics3", {"image_max_pixels": 50 * 50}, (400, 400), 4),
        ("idefics3", {"image_processor_kwargs": {"do_image_splitting": False}}, (400, 400), 4),
        ("llama4", {}, (400, 400), 20),
        ("llama4", {"image_max_pixels": 56 * 56}, (400, 400), 4),
        ("gemma4_e", {"image_processor_kwargs": {"max_soft_tokens": 140}}, (400, 400), 121),
    ],
)
def test_settings_size_an_image(vision_family, name, keys, size, tokens):
    assert count_tokens(vision_family(name), size, **keys) == tokens


@pytest.mark.parametrize(
    ("name", "most", "changes"),
    [
        ("Gemma4", 600 * 600, {"max_soft_tokens": 140}),  # of 48 x 48 pixels
        ("Gemma4", 9, {"max_soft_tokens": 70}),
        ("GotOcr2", 2 * 384 * 384, {"max_patches": 2}),
        ("Glm5Next", 280 * 280, {"min_image_tokens": 16, "max_image_tokens": 100}),
        ("Idefics2", 300 * 300, {"size": {"shortest_edge": 300, "longest_edge": 300}}),
        ("Pixtral", 2048 * 2048, {}),  # its tower has no positions for that
    ],
)
def test_a_limit_for_the_published_defaults(name, most, changes):
    own = json.loads(getattr(transformers, f"{name}ImageProcessorPil")().to_json_string())
    assert limited(own, most, None).changes == changes


@pytest.mark.exhaustive
def test_smolvlm_can_have_one_tile():
    assert count_tokens(smolvlm(), image_max_pixels=512 * 512) == 64


def test_qwens_older_keys_do_not_undo_a_limit(copy_of):
    folder = copy_of("qwen3_vl")
    edit(folder / "preprocessor_config.json", lambda own: own | {"max_pixels": 128 * 128})
    assert (count_tokens(folder), count_tokens(folder, image_max_pixels=96 * 96)) == (16, 9)


def test_sources_are_equal_if_their_pixels_are(copy_of):
    folder = copy_of("idefics3")
    usual, small = processor_in(folder), processor_in(folder, image_max_pixels=9)
    assert len({usual, processor_in(folder), small, pickle.loads(pickle.dumps(small))}) == 2
    edit(folder / "preprocessor_config.json", lambda own: own | {"do_image_splitting": False})
    assert processor_in(folder) != usual
    assert count_tokens(folder) == 4


@pytest.mark.parametrize(
    ("name", "key"),
    [("gemma3", "image_max_pixels"), ("idefics3", "image_min_pixels"), (None, "image_max_pixels")],
)
def test_a_limit_without_effect_is_told_once(vision_family, model_folder, caplog, name, key):
    folder = vision_family(name) if name else model_folder
    assert (
        processor_in(folder, **{key: 9}) == processor_in(folder, **{key: 9}) == processor_in(folder)
    )
    assert caplog.text.count(f"`{key}` has no effect on {folder}") == 1


@pytest.mark.parametrize(
    ("name", "kwargs", "cause"),
    [
        ("idefics3", {"splits": False}, "has `splits`, .* It reads .*do_image_splitting"),
        ("gemma4_e", {"max_soft_tokens": 5}, "cannot be used: .*must be one of"),
        ("gemma3", {"do_pan_and_scan": True}, "sets `do_pan_and_scan` itself"),
    ],
)
def test_bad_kwargs_are_refused(vision_family, name, kwargs, cause):
    with pytest.raises(UserError, match=cause):
        processor_in(vision_family(name), image_processor_kwargs=kwargs)


def test_without_processor_files_a_model_takes_text(copy_of, caplog):
    folder = copy_of("qwen3_5")
    (folder / "processor_config.json").unlink()
    template = load_template(find_model(tiny.named(folder, image_max_pixels=9)).tokenizer)
    assert "`image_max_pixels` has no effect" in caplog.text
    assert "Hi" in template.decode(template.prompt_ids([{"role": "user", "content": "Hi"}]))
    with pytest.raises(UserError, match="has no processor files, so it takes only text"):
        template.prompt_ids(asking(LARGE))


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
def test_llama4_asks_for_torchvision(family, tmp_path):
    folder = shutil.copytree(family("llama4"), tmp_path / "llama4")
    edit(folder / "processor_config.json", lambda _: VISION_FAMILIES["llama4"].processor)
    with pytest.raises(UserError, match="Run `pip install torchvision`"):
        processor_in(folder).load()


def test_images_use_the_processors_template_if_the_tokenizers_has_none(copy_of):
    folder = copy_of("qwen3_vl")
    own = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    of_text = "{% for m in messages %}{{ m.role + ': ' + m.content }}<|im_end|>{% endfor %}"
    (folder / "chat_template.jinja").write_text(of_text)
    template = load_template(find_model(tiny.named(folder)).tokenizer)
    expected = own_inputs(folder, asking(LARGE))["input_ids"][0].tolist()
    assert vocabulary_ids(template.prompt_ids(asking(LARGE))) == expected
    assert template.render([{"role": "user", "content": "Hi"}]) == "user: Hi<|im_end|>"


@pytest.mark.parametrize(("name", "tuner"), [("qwen3_vl", "lora"), ("qwen3_5", "full")])
def test_a_saved_folder_keeps_the_size_and_the_template(copy_of, train, export, name, tuner):
    """The oracle reads only the folder's files, and the second checkpoint has them nested."""
    base = copy_of(name)
    own = (base / "chat_template.jinja").read_text()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    keys = {"image_max_pixels": 96 * 96, "default_system": "Be brief.", "finetuning_type": tuner}
    run = train("sft", model_name_or_path=base, max_steps=2, save_steps=1, **keys)
    for folder in (run, run / "checkpoint-1", export(run)[0]):
        source = find_model(tiny.named(folder)).tokenizer
        template, inputs = load_template(source), own_inputs(folder, asking(LARGE))
        ids = vocabulary_ids(template.prompt_ids(asking(LARGE)))
        assert ids == inputs["input_ids"][0].tolist()
        assert ids.count(source.processor.placeholder_id) == 9
        assert "Be brief." in template.decode(ids)
        pixels = source.processor.model_inputs(LARGE.open())["pixel_values"]
        assert torch.equal(pixels, inputs["pixel_values"])
    assert count_tokens(run, image_max_pixels=64 * 64) == 4


def test_cached_tokens_are_not_used_for_another_size(vision_family, check, tmp_path):
    picture(0, LARGE.size).save(tmp_path / "a.png")
    row = {"prompt": "<image>What is it?", "completion": "Red.", "images": ["a.png"]}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    keys = {"model_name_or_path": vision_family("qwen3_vl"), "tokenized_path": tmp_path / "cache"}
    usual, small = (check(rows, **keys, image_max_pixels=most) for most in (None, 96 * 96))
    assert len(usual["groups"][0]["prompt"]) - len(small["groups"][0]["prompt"]) == 36 - 9


def test_a_processor_that_sizes_images_by_their_number_takes_only_one(vision_family, tmp_path):
    """LLaVA-OneVision's tiles a lone image, and none of several."""
    folder = shutil.copytree(vision_family("idefics3"), tmp_path / "model")
    named = {"processor_class": "LlavaOnevisionProcessor"}
    images = {"image_processor_type": "LlavaOnevisionImageProcessor"}
    (folder / "processor_config.json").write_text(json.dumps(named | {"num_image_tokens": 729}))
    (folder / "preprocessor_config.json").write_text(json.dumps(named | images))
    template = load_template(find_model(tiny.named(folder)).tokenizer)
    own = own_inputs(folder, asking(LARGE))["input_ids"][0].tolist()
    assert vocabulary_ids(template.prompt_ids(asking(LARGE))) == own
    with pytest.raises(BadRow, match="several images"):
        template.prompt_ids(asking(LARGE, LARGE, text="<image><image>"))
