"""Images through the chat template. The oracle is the processor's own `apply_chat_template`."""

import functools
import pickle
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from raytune_llm.config.data import TemplateSettings
from raytune_llm.data.chat.capabilities import fit_order
from raytune_llm.data.chat.images import images_of
from raytune_llm.data.chat.load import load_template
from raytune_llm.data.chat.turns import TurnEncoder, between_turns
from raytune_llm.data.images import processor
from raytune_llm.data.images.tokens import images_in, vocabulary_ids
from raytune_llm.errors import BadRow, UserError
from raytune_llm.models.find import find_model
from tests.support import tiny
from tests.support.chats import WEATHER, call, result
from tests.support.vision import SIZES, VISION_FAMILIES, image_of, own_inputs, smolvlm

A, B, C = (image_of(seed, size) for seed, size in enumerate(SIZES))
ANSWER = {"role": "assistant", "content": "A lamp."}


def shows(text, *images, role="user"):
    return {"role": role, "content": text, "images": list(images)}


PROMPTS = [
    [shows("<image>What is it?", A)],
    [shows("<image>", B)],
    [shows("What is it?\n<image>", B)],
    [shows("This\n<image>\nor <image><image> that?", C, A, C)],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello."},
        ANSWER,
        shows("<image>\nAnd this?", A),
        ANSWER,
        shows("Or this?<image>", B),
    ],
]


@functools.cache
def template_in(folder, **settings):
    return load_template(find_model(tiny.named(folder)).tokenizer, TemplateSettings(**settings))


def own_ids(folder, messages, **kwargs):
    return own_inputs(folder, messages, **kwargs)["input_ids"][0].tolist()


def shown(ids):
    return [placed.token.image for placed in images_in(ids)]


def require_the_processors_ids(folder, prompts):
    template = template_in(folder)
    placeholder = template.processor.placeholder_id
    encoder = TurnEncoder(template, (), {})  # one for all, as it keeps what it last tokenised
    for messages in prompts:
        ids = template.prompt_ids(messages)
        assert vocabulary_ids(ids) == own_ids(folder, messages)
        assert shown(ids) == [image for each in messages for image in each.get("images", ())]
        assert placeholder not in ids
        assert {p.token.ids[end] for p in images_in(ids) for end in (0, -1)} == {placeholder}
        turn = encoder.turn(messages, ANSWER)
        assert turn.prompt == ids
        assert template.decode(turn.answer).endswith("A lamp.")
        finished = [*messages, ANSWER]
        whole = template.encode(template.render(finished), images=images_of(finished))
        assert vocabulary_ids(whole) == own_ids(folder, finished)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_ids_are_the_processors(vision_family, name):
    require_the_processors_ids(vision_family(name), PROMPTS)


@pytest.mark.exhaustive
def test_ids_are_smolvlms():
    require_the_processors_ids(smolvlm(), [PROMPTS[0], PROMPTS[4]])


def test_newlines_merge_with_those_of_an_expansion(vision_family):
    template = template_in(vision_family("gemma3"))
    assert template.tokenizer.token_to_id("\n\n\n") in template.prompt_ids(PROMPTS[0])


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_reply_brings_its_image(vision_family, name):
    folder, reply = vision_family(name), shows("<image>And this?", B)
    template = template_in(folder)
    ids = between_turns(template, [*PROMPTS[0], ANSWER], [reply], ()).ids
    own = own_ids(folder, [*PROMPTS[0], ANSWER, reply])
    assert shown(ids) == [B]
    assert own[-len(ids) - 1 :] == [template.stop_ids[0], *vocabulary_ids(ids)]


@pytest.mark.parametrize("name", [name for name in VISION_FAMILIES if name != "llama4"])
def test_a_tools_result_shows_images(vision_family, name):
    """Gemma 3 and Idefics3 get the default format for tools."""
    folder = vision_family(name)
    template = template_in(folder)
    asked = [shows("<image>Where?", A), call({"city": "Oslo"})]
    replies = [result("Here: <image> and <image>") | {"images": [B, C]}]
    ids = template.prompt_ids(asked + replies, [WEATHER])
    own = own_ids(folder, asked + replies, tools=[WEATHER], chat_template=template.complete_jinja)
    assert (shown(ids), vocabulary_ids(ids)) == ([A, B, C], own)
    assert shown(between_turns(template, asked, replies, [WEATHER]).ids) == [B, C]


def test_results_in_the_default_format_are_one_turn(vision_family):
    template = template_in(vision_family("idefics3"))
    replies = [result("One"), result("Two<image>") | {"images": [B]}, result("Three")]
    ids = template.prompt_ids([shows("<image>", A), call({}), *replies, shows("<image>So?", C)])
    texts = ("One", "Two\n\n", "Three")  # the newlines are those between an image's tiles
    results = "".join(f"<tool_response>\n{text}\n</tool_response>\n" for text in texts)
    assert shown(ids) == [A, B, C]
    assert f"User: {results}So?".replace("\n\n\n", "\n") in template.decode(ids)


def test_images_follow_results_that_the_template_sorts(vision_family):
    glm = Path(find_spec("trl").origin).parent / "chat_templates" / "glm5_3_flash.jinja"
    template = template_in(vision_family("gemma4_e"), template=str(glm))  # with GLM's image token
    calls = call({}, "first")
    calls["tool_calls"] += call({}, "second")["tool_calls"]
    second = result("Second<image>", "second") | {"images": [B]}
    first = result("First<image>", "first") | {"images": [A]}
    ids = template.prompt_ids([{"role": "user", "content": "?"}, calls, second, first])
    assert template.decode(ids).index("First") < template.decode(ids).index("Second")
    assert shown(ids) == [A, B]


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_typed_image_token_stays_text(vision_family, name):
    template = template_in(vision_family(name))
    placeholder = template.processor.placeholder_id
    typed = f"{template.processor.image_token} and {template.id_to_token(placeholder)}"
    messages = [{"role": "user", "content": f"<image> {typed}"}, ANSWER, shows("<image>", A)]
    ids = template.prompt_ids(messages)
    assert shown(ids) == [A]
    assert f"<image> {typed}" in template.decode(ids)


def test_patches_keep_images(vision_family, tmp_path):
    """This template reads only typed parts, and has no system turn."""
    (tmp_path / "typed.jinja").write_text(
        "{% for m in messages if m.role != 'system' %}{% for part in m.content %}"
        "{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>"
        "{% endfor %}"
    )
    folder = vision_family("qwen3_vl")
    template = template_in(folder, template=str(tmp_path / "typed.jinja"), default_system="Be.")
    ids = template.prompt_ids(PROMPTS[0])
    assert (shown(ids), template.decode(ids)) == ([A], "Be.\n\nWhat is it?")
    assert vocabulary_ids(ids) == own_ids(folder, PROMPTS[0], chat_template=template.jinja)


def test_joined_turns_keep_their_images(vision_family):
    template = template_in(vision_family("gemma3"))
    turns = [shows("<image>One", A), {"role": "user", "content": "Two"}, shows("<image>", B)]
    joined = shows("<image>One\n\nTwo\n\n<image>", A, B)
    assert fit_order(turns, template.capabilities, {}) == [joined]
    with pytest.raises(BadRow, match="turns in a row` has 1 image for 2"):
        fit_order([turns[0], {"role": "user", "content": "<image>"}], template.capabilities, {})
    skipping = replace(template.capabilities, skips_stray_results=True)
    stray = [turns[1], ANSWER, shows("<image>", B, role="tool")]
    assert fit_order(stray, skipping, {})[-1] == turns[2]


@pytest.mark.parametrize(
    ("name", "settings", "messages", "cause"),
    [
        ("qwen3_vl", {}, [shows("<image>", A, role="system"), *PROMPTS[0]], "that system turn"),
        ("qwen3_5", {}, [shows("<image>", A, role="system"), *PROMPTS[0]], "that system turn"),
        ("qwen3_vl", {"template": "qwen"}, PROMPTS[0], "no place for images; leave `template` out"),
        ("qwen3_vl", {}, [shows("<image><image>", A)], "has 1 and 2 `<image>`"),
        ("qwen3_vl", {}, [shows("<image>", A, role="assistant")], "image in an answer"),
        ("qwen3_vl", {}, [shows("<image>", image_of(0, (900, 3)))], "900 x 3 pixels.*aspect ratio"),
        ("gemma3", {}, PROMPTS[0] * 2, "refused by the template.*alternate"),
        (None, {}, PROMPTS[0], "the model takes no images"),
    ],
)
def test_a_refusal_names_its_cause(vision_family, model_folder, name, settings, messages, cause):
    template = template_in(vision_family(name) if name else model_folder, **settings)
    with pytest.raises(BadRow, match=cause):
        template.prompt_ids(messages)


def test_an_image_is_never_lost_in_silence(vision_family):
    template = template_in(vision_family("qwen3_vl"))
    with pytest.raises(ValueError, match="an image that was not given"):
        template.encode(template.render(PROMPTS[0]))
    with pytest.raises(UserError, match="cannot be given a conversation's images"):
        template.render_for_server(PROMPTS[0])


def test_pixels_are_processed_once_for_a_size(vision_family):
    template = template_in(vision_family("qwen3_vl"))
    before = processor._expansion.cache_info().misses
    images = [replace(image_of(seed, (70, 71)), source="/nowhere") for seed in range(3)]
    prompts = {tuple(template.prompt_ids([shows("<image>", image)])) for image in images}
    assert (len(prompts), processor._expansion.cache_info().misses) == (3, before + 1)


def test_text_needs_neither_the_processor_nor_torch(vision_family):
    template = template_in(vision_family("qwen3_vl"))
    messages = [{"role": "user", "content": "What is <image>?"}]
    code = (
        "import pickle, sys; template, messages = pickle.load(sys.stdin.buffer); "
        "print(template.prompt_ids(messages), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", code], input=pickle.dumps((template, messages))
    )
    assert (
        printed.decode().strip()
        == f"{replace(template, processor=None).prompt_ids(messages)} False"
    )
