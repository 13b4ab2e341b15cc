"""Every stage on rows with images, and the options for a vision tower and its projector."""

import functools
import io
import json
import math
import shutil
from base64 import b64decode
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers

from raytune_llm.config.load import load_train_config
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Sample
from raytune_llm.models.classes import loader_of
from raytune_llm.models.decoder_check import DecoderCheck
from raytune_llm.models.find import find_reward_model
from raytune_llm.rewards.calls import RewardCall
from raytune_llm.rewards.pool import FunctionPool
from raytune_llm.rewards.scorer import Chat, load_scorer
from raytune_llm.storage.copies import DriverNode
from raytune_llm.user_code import UserFunction
from raytune_llm.worker import train_locally
from tests.support import tiny
from tests.support.image_runs import in_parts, own_loss, plain_model, write_image_rows
from tests.support.models import CPU, Watched
from tests.support.online import Scripted, own_code, read_completions, with_services
from tests.support.runs import assert_same, curve, stop_after, weights_of
from tests.support.vision import VISION_FAMILIES, image_of, own_inputs, save_vision_family

UNFROZEN = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
FULL = {"finetuning_type": "full"}
# Where each family has its projector. All else outside the language model is its tower.
PROJECTORS = ("merger", "multi_modal_projector", "embed_vision", "connector")
CHECKSUM = "tests.support.checksum:checksum"


def usually(*names, among):
    return [pytest.param(n, marks=[pytest.mark.exhaustive] * (n not in names)) for n in among]


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return functools.cache(lambda name: save_vision_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def twin(vision, tmp_path_factory):
    """The usual model in another folder, so that a run loads it as a model of its own."""
    return shutil.copytree(vision("qwen3_vl"), tmp_path_factory.mktemp("twin") / "model")


@pytest.fixture(scope="module")
def reward_model(vision, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rm")
    keys = {"stage": "rm", "model_name_or_path": vision("qwen3_vl"), "torch_dtype": "float32"}
    keys |= {"dataset": write_image_rows(folder / "rows", "rm")[0], "learning_rate": 1e-2}
    train_locally(load_train_config(keys, {"output_dir": folder / "run", "max_steps": 2}))
    return folder / "run"


@pytest.fixture
def run(vision, tmp_path):
    """Trains on four rows, three of them with an image, and returns the run folder."""

    def train(stage="sft", name="run", adjust=lambda c: c, family="qwen3_vl", rows=(), **keys):
        dataset, _ = write_image_rows(tmp_path / f"{name}-rows", stage, **dict(rows))
        usual = {"stage": stage, "model_name_or_path": vision(family), "dataset": dataset}
        usual |= {"torch_dtype": "float32", "global_batch_size": 4, "max_steps": 1}
        usual |= {"learning_rate": 1e-2, "output_dir": tmp_path / name}
        if stage in ("ppo", "grpo", "gkd"):
            usual["max_completion_length"] = 4
        if family == "qwen3_5":
            usual["enable_thinking"] = False
        if stage == "grpo":
            usual |= {"num_generations": 2, "global_batch_size": 8}
        train_locally(load_train_config(usual, keys), adjust)
        return tmp_path / name

    return train


@pytest.fixture
def rows(tmp_path):
    return write_image_rows(tmp_path / "expected")[1]


def part_of(name):
    if any(each in name for each in ("language_model", "text_model", "lm_head")):
        return "language"
    return "projector" if any(each in name for each in PROJECTORS) else "tower"


def largest_moves(watched):
    """By part, for those that have moved."""
    moves = {}
    for name, weight in watched.network.named_parameters():
        if move := float((weight.detach() - watched.before[name]).abs().max()):
            moves[part_of(name)] = max(move, moves.get(part_of(name), 0))
    return moves


def final_loss(folder):
    return json.loads((folder / "all_results.json").read_text())["eval_loss"]


def evaluating(tmp_path):
    return {"eval_dataset": write_image_rows(tmp_path / "expected")[0]}


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("family", usually("qwen3_vl", "gemma3", among=VISION_FAMILIES))
def test_an_unfrozen_tower_is_trained_and_saved_for_plain_libraries(
    run, vision, rows, tmp_path, family, tuning
):
    keys = UNFROZEN | evaluating(tmp_path) | {"finetuning_type": tuning}
    keys |= {"gradient_checkpointing": True, "vit_lr": 3e-3, "aligner_lr": 2e-2}
    folder, base = run(family=family, adjust=(watched := Watched()), **keys), vision(family)
    assert curve(folder)[0] == pytest.approx(own_loss(plain_model(base), base, rows), abs=1e-4)
    # Adam's first step moves a weight by its learning rate.
    rates = {"language": 1e-2, "tower": 3e-3, "projector": 2e-2}
    assert largest_moves(watched) == pytest.approx(rates, rel=0.01)
    saved = own_loss(plain_model(folder, base), base, rows)
    assert final_loss(folder) == pytest.approx(saved, abs=1e-4)
    assert not [name for name, _ in watched.network.named_parameters() if "audio" in name]


@pytest.mark.parametrize(
    ("keys", "moved"),
    [
        ({}, {"language"}),
        (FULL, {"language"}),
        (FULL | {"lisa_activated_layers": 1, "freeze_vit": False}, {"language", "tower"}),
        ({"finetuning_type": "freeze", "freeze_aligner": False}, {"language", "projector"}),
        ({"freeze_llm": True, "freeze_vision_tower": False}, {"tower"}),
        (FULL | {"freeze_language_model": True, "freeze_aligner": False}, {"projector"}),
    ],
)
def test_only_what_is_not_frozen_moves(run, vision, rows, tmp_path, keys, moved):
    folder, base = (
        run(adjust=(watched := Watched()), **keys | evaluating(tmp_path)),
        vision("qwen3_vl"),
    )
    assert set(largest_moves(watched)) == moved
    saved = own_loss(plain_model(folder, base), base, rows)
    assert final_loss(folder) == pytest.approx(saved, abs=1e-4)


OTHER_WAYS = {
    **{name: {"finetuning_type": name} for name in ("adalora", "vera", "oft", "ia3")},
    "miss": {"finetuning_type": "miss", "lora_rank": 8},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "int8": {"quantization_bit": 8},
    "muon": FULL | {"use_muon": True},
    "bfloat16": {"torch_dtype": "bfloat16", "upcast_layernorm": True},
    "float16": FULL | {"torch_dtype": "float16", "gradient_checkpointing": True},
}


@pytest.mark.parametrize("way", usually("float16", among=OTHER_WAYS))
def test_other_tuners_and_precisions_train_a_tower(run, way):
    folder = run(adjust=(watched := Watched()), **UNFROZEN | OTHER_WAYS[way])
    assert set(largest_moves(watched)) == {"language", "tower", "projector"}
    assert math.isfinite(curve(folder, "grad_norm")[0])


def test_check_shows_the_tower_that_train_would_tune(check, vision, tmp_path):
    dataset, keys = write_image_rows(tmp_path / "rows")[0], {"model_name_or_path": vision("gemma3")}
    tuned = check(dataset, **keys | UNFROZEN)["tuned"]
    assert tuned["adapted"]["mlp.fc1"] == 2 and tuned["whole"] == {"multi_modal_projector": 1}


def test_text_streams_through_a_checkpoint_whose_processor_cannot_load(train, family):
    keys = {"model_name_or_path": family("qwen3_vl"), "disable_shuffling": True, "max_steps": 2}
    expected = pytest.approx(curve(train("sft", "counted", **keys)), abs=1e-6)
    assert curve(train("sft", streaming=True, **keys)) == expected


def test_the_tower_follows_the_schedule_and_resumes(run):
    keys = UNFROZEN | {"max_steps": 3, "save_steps": 1, "vit_lr": 1e-3, "warmup_steps": 3}
    with pytest.raises(KeyboardInterrupt):
        run(adjust=stop_after(2), **keys)
    assert_same(folder := run(**keys), run(name="unbroken", **keys))
    # Adam's first step with a rate moves a weight by that rate. A LoRA's B starts at zero.
    first = next(step for step, rate in enumerate(curve(folder, "lr"), 1) if rate)
    rate, moves = curve(folder, "lr")[first - 1], {}
    for name, weight in weights_of(folder / f"checkpoint-{first}").items():
        if "lora_B" in name:
            moves[part_of(name)] = max(moves.get(part_of(name), 0), float(weight.abs().max()))
    assert rate < 1e-2
    expected = {"language": rate, "projector": rate, "tower": rate / 10}
    assert moves == pytest.approx(expected, rel=0.01)


def test_qlora_leaves_the_tower_unquantised(run, vision, rows, tmp_path):
    keys = UNFROZEN | evaluating(tmp_path) | {"quantization_bit": 4}
    folder, base = run(adjust=(watched := Watched()), **keys), vision("qwen3_vl")
    weights = watched.network.named_parameters()
    assert {part_of(name) for name, w in weights if hasattr(w, "quant_state")} == {"language"}
    assert set(largest_moves(watched)) == {"language", "tower", "projector"}
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["model.visual", "lm_head"],
    )
    model = plain_model(folder, base, quantization_config=settings, device_map="cpu")
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    assert final_loss(folder) == pytest.approx(own_loss(model, base, rows), abs=1e-4)


@pytest.mark.parametrize("family", usually("gemma3", among=VISION_FAMILIES))
def test_an_export_has_the_trained_tower(run, export, vision, rows, tmp_path, family):
    folder = run(family=family, **UNFROZEN | evaluating(tmp_path))
    merged, _ = export(folder, torch_dtype="float32")
    found = own_loss(plain_model(merged), vision(family), rows)
    assert found == pytest.approx(final_loss(folder), abs=1e-4)


def test_a_continued_adapter_follows_the_switches(run):
    first = run(name="first", freeze_vision_tower=False)
    second = run(name="second", model_name_or_path=first)
    before, after = weights_of(first), weights_of(second)
    assert before.keys() == after.keys()
    assert {part_of(n) for n in before if not torch.equal(before[n], after[n])} == {"language"}
    with pytest.raises(UserError, match=r"`freeze_multi_modal_projector` is false.*create_new"):
        run(name="third", model_name_or_path=first, **UNFROZEN)


def test_without_images_the_tower_is_released(run, caplog):
    text = {"shown": ()}
    folder = run(adjust=(watched := Watched()), rows=text, **UNFROZEN)
    assert "`freeze_vision_tower` has no effect, because the rows have no images" in caplog.text
    assert {part_of(name) for name in watched.before} == {"language"}
    assert_same(folder, run(name="usual", rows=text))
    with pytest.raises(UserError, match="nothing to train, because the rows have no images"):
        run(name="idle", rows=text, freeze_language_model=True, **UNFROZEN)


@pytest.mark.parametrize("stage", usually("rm", "kto", among=["rm", "kto", "orpo", "cpo", "simpo"]))
def test_a_step_depends_on_the_pixels(run, stage):
    one, same, other = (
        curve(run(stage, name, rows={"seed": seed}), "grad_norm")
        for name, seed in (("one", 0), ("same", 0), ("other", 1))
    )
    assert one == same != pytest.approx(other, rel=1e-3)


@pytest.mark.parametrize("is_separate", [False, True])
def test_the_reference_sees_what_the_policy_sees(run, twin, is_separate):
    keys = UNFROZEN | ({"ref_model": twin} if is_separate else {})
    folder = run("dpo", **keys | {"pref_beta": 1.0, "max_steps": 2})
    assert curve(folder, "rewards/chosen")[0] == pytest.approx(0, abs=1e-3)
    assert curve(folder)[0] == pytest.approx(math.log(2), abs=1e-3)
    assert curve(folder)[1] < math.log(2) - 0.05


def test_a_row_that_differs_only_in_its_image_has_its_own_reference(run, tmp_path):
    _, (first, *_) = write_image_rows(tmp_path / "a", "dpo")
    _, (second, *_) = write_image_rows(tmp_path / "b", "dpo", seed=1)
    dataset = tiny.write_rows(tmp_path / "both.jsonl", [first, second])
    folder = run("dpo", dataset=dataset, global_batch_size=2, pref_beta=1.0)
    assert curve(folder, "rewards/chosen") == pytest.approx([0], abs=1e-4)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_sampler_gets_a_trained_tower(run, tuning):
    keys = UNFROZEN | {"freeze_language_model": True, "finetuning_type": tuning, "max_steps": 3}
    folder = run("grpo", reward_funcs=CHECKSUM, beta=0.1, **keys)
    assert max(curve(folder, "sampler_gap")) < 1e-4
    first, *_, last = curve(folder, "kl")
    assert first == pytest.approx(0, abs=1e-6)
    assert last > 1e-4


def test_a_teacher_that_equals_its_student_has_nothing_to_teach(run, twin):
    keys = {"teacher_model": twin, "lmbda": 0, "seq_kd": True}
    assert curve(run("gkd", **keys)) == pytest.approx([0], abs=1e-6)


def test_ppo_scores_and_values_the_image(run, reward_model):
    keys = {"reward_model": reward_model, "critic": "reward_model", "max_steps": 2}
    folder = run("ppo", **keys)
    assert curve(folder, "kl")[0] == pytest.approx(0, abs=1e-4)
    assert max(curve(folder, "sampler_gap")) < 1e-4


SEEING = """
import json

def red(completions, images, prompts, messages, **kwargs):
    json.dumps([prompts, messages, [each[0]["content"] for each in completions]])
    assert type(images) is list
    return [sum(image.getpixel((0, 0))[0] for image in own) for own in images]

def count(completions, **kwargs):
    return [len(own) for own in kwargs["images"]]

def zoom(episode):
    json.dumps(episode.messages)
    from PIL import Image
    crop = episode.images[0].crop((0, 0, 64, 64)) if episode.images else Image.new("RGB", (64, 64))
    return {"role": "user", "content": [{"type": "image", "image": crop}]}

class Camera:
    def reset(self, **row):
        from PIL import Image
        return [{"type": "image", "image": Image.new("RGB", (64, 64))}]

def look() -> list:
    "Looks."
    return [*Camera().reset(), {"type": "text", "text": "Here."}]
"""


def test_reward_functions_get_each_completions_images(run, tmp_path):
    from PIL import Image

    code = own_code(tmp_path, SEEING)
    folder = run("grpo", reward_funcs=f"{code}:red,{code}:count", log_completions=True)
    (logged,) = read_completions(folder)
    assert sorted(logged["count"]) == [0, 0, 1, 1, 1, 1, 1, 1]
    for place, red, prompt in zip(logged["row"], logged["red"], logged["prompt"], strict=True):
        file = tmp_path / "run-rows" / f"{int(place.split()[-1].split(':')[-1]) - 1}.png"
        assert red == (Image.open(file).getpixel((0, 0))[0] if file.exists() else 0)
        assert len(str(prompt[0].get("images"))) < 30


def test_a_function_on_another_node_gets_an_image_from_the_drivers(tmp_path, monkeypatch):
    image, asked = image_of(0), []
    elsewhere = replace(image, source=str(tmp_path / "absent.png"))
    monkeypatch.setattr(DriverNode, "call", lambda _, path, __: asked.append(path) or image.read())
    arguments = {"completions": ["a"], "rollout_infos": [b""], "images": [[elsewhere]]}
    call = RewardCall("red", arguments, {}, False, frozenset(), True)
    code = own_code(
        tmp_path, "def red(completions, images): return images[0][0].getpixel((0, 0))[:1]"
    )
    with closing(FunctionPool({"red": UserFunction.find(f"{code}:red")}, 1, 30)) as pool:
        (result,) = pool.run([call])
    assert result.values == [image.open().getpixel((0, 0))[0]]
    assert asked == [elsewhere.source]


def test_a_scheduler_may_reply_with_an_image(run, tmp_path):
    code = own_code(tmp_path, SEEING)
    keys = {"reward_funcs": f"{code}:count,{CHECKSUM}", "multi_turn_scheduler": f"{code}:zoom"}
    keys |= {"max_turns": 2, "log_completions": True, "beta": 0.1}
    folder = run("grpo", adjust=first_turn_stops, rows={"shown": ()}, **keys)
    (logged,) = read_completions(folder)
    assert logged["count"] == [1] * 8
    assert curve(folder, "kl") == pytest.approx([0], abs=1e-6)


def test_an_environment_may_add_an_image_to_the_prompt(run, tmp_path):
    code = own_code(tmp_path, SEEING)
    keys = {"reward_funcs": f"{code}:count,{CHECKSUM}", "environment_factory": f"{code}:Camera"}
    folder = run("grpo", log_completions=True, **keys)
    (logged,) = read_completions(folder)
    assert sorted(logged["count"]) == [1, 1, 2, 2, 2, 2, 2, 2]
    assert max(curve(folder, "sampler_gap")) < 1e-4


def test_a_tool_may_return_an_image(run, vision, tmp_path):
    from PIL import Image

    tokenizer = transformers.AutoTokenizer.from_pretrained(vision("qwen3_vl"))
    call = tokenizer.encode('<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>')

    class Calling(Scripted):
        def sample(self, requests, version):
            ids = [*call, requests[0].stop_ids[0]]
            return [Sample(ids, [-5.0] * len(ids), finish="stop")]

    code = own_code(tmp_path, SEEING)
    keys = {"reward_funcs": f"{code}:count", "tools": f"{code}:look", "max_turns": 2}
    keys |= {"max_completion_length": 128, "log_completions": True}
    folder = run("grpo", adjust=with_services(policy=Calling()), **keys)
    (logged,) = read_completions(folder)
    assert sorted(logged["count"]) == [1, 1, 2, 2, 2, 2, 2, 2]
    assert curve(folder, "tools/failure_frequency") == [0]
    assert logged["rollout/finish_reason"] == ["tool_calls"] * 8
    messages = [each for turns in logged["prompt"] + logged["completion"] for each in turns]
    named = {name for each in messages for name in each.get("images", ())}
    kept = [pair for each in logged["rollout/thumbnails"] for pair in (each or {}).items()]
    assert sorted(name for name, _ in kept) == sorted(named) and len(named) > 1
    for name, jpeg in kept:
        assert name.startswith("{}x{} ".format(*Image.open(io.BytesIO(b64decode(jpeg))).size))


def first_turn_stops(context):
    """A random model would never end its turn, so its first ends at the first token."""
    sampler = context.services.policy
    sample = sampler.sample_async

    async def stopping(request, version, session):
        found = await sample(request, version, session)
        found.ids[-1:], found.finish = request.stop_ids[:1], "stop"
        return found

    sampler.sample_async = stopping
    return context


def test_what_cannot_see_is_refused_before_weights_load(
    run, vision, twin, classifier_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("raytune_llm.models.loading.load_base", None)
    blind = tiny.save_model(
        tmp_path / "blind",
        tiny.make_model(vocab_size=320, max_position_embeddings=8192),
        transformers.AutoTokenizer.from_pretrained(twin),
    )
    other = shutil.copytree(twin, tmp_path / "other")
    config = json.loads((file := other / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(config | {"image_mean": [0.1] * 3}))
    server, rewards = "http://127.0.0.1:9", {"reward_funcs": CHECKSUM}
    outside = {"use_vllm": True, "vllm_mode": "server"}
    for stage, keys, cause in [
        ("grpo", {"reward_model": classifier_folder}, "reward model .* cannot see"),
        ("dpo", {"ref_model": blind}, "reference .* cannot see"),
        ("gkd", {"teacher_model": blind}, "teacher .* cannot see"),
        ("gkd", {"teacher_model": other}, "teacher .* another `image_mean`"),
        ("grpo", {"reward_model": server}, "reward server"),
        ("gkd", {"teacher_model_server": server, "gkd_logits_topk": 4}, "teacher server"),
        (
            "grpo",
            rewards | {"vllm_server_base_url": server} | outside,
            "rollout server",
        ),
    ]:
        with pytest.raises(UserError, match=f"The rows have images. .*{cause}"):
            run(stage, **keys)


def test_a_model_that_fails_the_check_at_load_takes_no_step(run, monkeypatch):
    monkeypatch.setattr(DecoderCheck, "try_images", lambda *_: "it differs.")
    with pytest.raises(UserError, match="cannot take images here: it differs"):
        run(rows={"shown": (3,)}, global_batch_size=1, disable_shuffling=True)


def test_an_image_late_in_a_stream_is_seen_or_stops_the_run(run, classifier_folder, monkeypatch):
    monkeypatch.setattr("raytune_llm.training.run.ROWS_PER_TABLE", 2)
    late = {"rows": {"shown": (3,)}, "streaming": True}
    streamed, counted = run(**late), run(name="counted", rows=late["rows"])
    assert curve(streamed) == pytest.approx(curve(counted), abs=1e-5)
    blind = {"reward_model": classifier_folder}
    assert curve(run("grpo", "text", **late | blind | {"rows": {"shown": ()}}), "reward")
    with pytest.raises(UserError, match=r"An image has come .* cannot see"):
        run("grpo", "blind", **late | blind)


def chats_about(*seeds):
    answer = {"role": "assistant", "content": "A lamp."}
    asked = ({"role": "user", "content": "<image>What?", "images": [image_of(s)]} for s in seeds)
    return [Chat([question, answer]) for question in asked]


def seeing_scorer(folder):
    return load_scorer(replace(find_reward_model(tiny.named(folder)), uses_towers=True), CPU)


@pytest.mark.parametrize("family", usually("qwen3_vl", among=VISION_FAMILIES))
def test_a_saved_reward_model_scores_images_as_its_own_forward_does(run, vision, family):
    folder = run("rm", family=family, **FULL)
    scorer, chats = seeing_scorer(folder), chats_about(0, 1)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = loader_of(config, is_classifier=True).from_pretrained(folder).eval()
    with torch.no_grad():
        own = [
            model(**own_inputs(vision(family), in_parts(c.messages))).logits.item() for c in chats
        ]
    assert [each.value for each in scorer.score(chats)] == pytest.approx(own, abs=1e-4)
    assert abs(own[0] - own[1]) > 1e-3


def test_a_reward_model_never_reads_half_an_image_or_ignores_one(reward_model, vision):
    scorer, chats = seeing_scorer(reward_model), chats_about(0, 1)
    ids = own_inputs(vision("qwen3_vl"), chats[0].messages)["input_ids"][0].tolist()
    from_image = len(ids) - ids.index(max(ids, key=ids.count))
    whole, halved = (scorer.score(chats, limit) for limit in (from_image, from_image - 1))
    assert whole[0].value != pytest.approx(whole[1].value, abs=1e-4)
    assert halved[0].value == pytest.approx(halved[1].value) and halved[0].truncated
    with pytest.raises(UserError, match="cannot see images"):
        load_scorer(find_reward_model(tiny.named(reward_model)), CPU).score(chats)


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_from_elsewhere_sees_images(vision, tmp_path, labels):
    base = vision("gemma3")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=labels, dtype=torch.float32
    ).eval()
    model.save_pretrained(shutil.copytree(base, tmp_path / "classifier"))
    chats = chats_about(0, 1)
    with torch.no_grad():
        logits = torch.cat([model(**own_inputs(base, in_parts(c.messages))).logits for c in chats])
    own = logits[:, -1] - logits[:, 0] * (labels - 1)
    found = [each.value for each in seeing_scorer(tmp_path / "classifier").score(chats)]
    assert found == pytest.approx(own.tolist(), abs=1e-4)
    assert abs(own[0] - own[1]) > 1e-3
