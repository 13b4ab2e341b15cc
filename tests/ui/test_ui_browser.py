"""The UI as a user drives it: a real browser, and real Ray jobs."""

import os
import re

import httpx
import pytest
import torch
from peft import PeftModel
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

import raytune_llm
from tests.support import tiny
from tests.support.browser import JOB, opened, served
from tests.support.on_ray import without_cluster
from tests.support.vision import image_of, picture

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui")]

MARKUP = "<img src=x onerror=alert(1)> ${7*7} {{7}} **bold** $(touch ran)"
QUESTIONS = [{"question": "Which?", "choices": ["a", "b"], "answer": each} for each in "AB"]


@pytest.fixture
def folder(tmp_path, train):
    """It has data, and a finished run."""
    (tmp_path / "data").mkdir()
    rows = [{"instruction": "Say it.", "output": MARKUP}, *tiny.sft_rows(11)]
    tiny.write_rows(tmp_path / "data" / "rows.jsonl", rows)
    tiny.write_rows(tmp_path / "data" / "questions.jsonl", QUESTIONS)
    train("sft", "saves/first", finetuning_type="full", logging_steps=1)
    return tmp_path


@pytest.mark.parametrize("more_jobs", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_user_trains_stops_and_chats(folder, more_jobs):
    """With `more_jobs`, also Resume, Evaluate and Export, which test_ui.py tests without Ray."""
    first, run = folder / "saves/first", folder / "saves/second"
    with served(folder, without_cluster(os.environ)) as url, opened(url) as screen:
        fill_in_the_form(screen, first)
        preview(screen)
        train_until_the_curve_grows(screen)
        screen.page.reload()
        expect(screen["summary"]).to_contain_text("running")
        last = stop(screen, run)
        if more_jobs:
            resume(screen, last)
            last = stop(screen, run)
        assert [each["current_steps"] for each in tiny.read_log(run)] == list(range(1, last + 1))

        screen.button("Restore its form").click()
        expect(screen.box("key-learning_rate")).to_have_value("1e-3")

        checkpoint = run / f"checkpoint-{last}"
        tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(first), checkpoint)
        chat(screen, [checkpoint, first], tuned)
        if more_jobs:
            evaluate(screen, checkpoint)
            export(screen, checkpoint, tuned, folder / "saves/merged")

        for path in (folder / "ui.log", run / "run.json"):
            assert httpx.get(f"{url}/gradio_api/file={path}").status_code == 403
        assert httpx.get(url, headers={"Host": "rebound.invalid"}).status_code == 400
    assert not (folder / "ran").exists()


def fill_in_the_form(screen, model):
    screen.choose("picker", "first")
    expect(screen.box("key-model_name_or_path")).to_have_value(str(model))
    screen.choose("key-dataset", "rows.jsonl")
    screen.fill(max_steps=100_000, learning_rate="1e-3", output_dir="second", lora_rank="many")
    screen.other_keys(f"logging_steps: 1\ntorch_dtype: float32\ndefault_system: '{MARKUP}'")
    screen.box("key-other_keys").blur()
    expect(screen.box("key-default_system")).to_have_value(MARKUP)

    screen.choose("key-stage", "dpo")
    expect(screen["key-pref_beta"]).to_be_visible()
    screen.choose("key-stage", "sft")
    expect(screen["key-pref_beta"]).to_be_hidden()

    screen.page.get_by_label("中文").check()
    expect(screen.page.get_by_role("tab", name="训练")).to_be_visible()
    expect(screen["key-cutoff_len"]).to_contain_text(re.compile("[\u4e00-\u9fff]"))
    screen.page.get_by_label("English").check()
    expect(screen["key-cutoff_len"]).to_contain_text("tokens")

    screen.button("Start").click()
    expect(screen["message"]).to_contain_text("`lora_rank` cannot be 'many'")
    expect(screen.box("key-max_steps")).to_have_value("100000")
    screen.fill(lora_rank=4)


def preview(screen):
    screen.button("Preview").click()
    expect(screen["data"].locator("mark").first).to_contain_text(MARKUP)
    expect(screen["data"]).to_contain_text("Memory for each")
    expect(screen["command"]).to_contain_text("--lora_rank 4")
    expect(screen["yaml"]).to_contain_text("lora_rank: 4")


def train_until_the_curve_grows(screen):
    screen.button("Start").click()
    expect(screen["summary"]).to_contain_text(re.compile(r"running .* step \d+ of"), **JOB)
    curve = screen["curve-0"].locator("svg .mark-line path").first
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"))
    expect(screen["log"]).to_contain_text(MARKUP)


def stop(screen, run):
    screen.button("Stop").click()
    expect(screen["summary"]).to_contain_text("stopped", **JOB)
    step = tiny.read_log(run)[-1]["current_steps"]
    assert (run / f"checkpoint-{step}").is_dir()
    return step


def resume(screen, stopped_at):
    screen.button("Resume").click()
    later = re.compile(rf"running .* step (?!{stopped_at} )\d+ of")
    expect(screen["summary"]).to_contain_text(later, **JOB)


def evaluate(screen, model):
    """The same question with each answer: one of the two is right."""
    screen.tab("Evaluate")
    screen.fill(model_name_or_path=model)
    screen.choose("key-task", "questions.jsonl")
    screen.button("Start").click()
    expect(screen["summary"]).to_contain_text(re.compile("(succeeded|failed) · eval"), **JOB)
    expect(screen["results"]).to_contain_text("50.0")


def chat(screen, folders, tuned):
    screen.tab("Chat")
    for side, each in enumerate(folders):
        loader = screen[f"side-{side}"]
        loader.locator("#key-model_name_or_path input").fill(str(each))
        loader.get_by_role("button", name="Load", exact=True).click()
        expect(screen[f"chat-{side}"]).to_be_visible()
    screen.page.get_by_label("System prompt", exact=True).fill("Be brief.")
    screen.box("max_new_tokens").fill("6")
    screen.box("temperature").fill("0")
    screen.box("question").fill(MARKUP)
    screen.box("question").press("Enter")

    tokenizer = AutoTokenizer.from_pretrained(folders[1])
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": MARKUP}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    for side, model in enumerate([tuned, AutoModelForCausalLM.from_pretrained(folders[1])]):
        ids = tiny.greedy(model, prompt, 6, eos_token_id=tokenizer.eos_token_id)
        answer = tokenizer.decode(ids, skip_special_tokens=True)
        expect(screen[f"chat-{side}"].get_by_test_id("user")).to_have_text(MARKUP)
        expect(screen[f"chat-{side}"].get_by_test_id("bot")).to_have_text(answer)


def export(screen, checkpoint, tuned, folder):
    screen.tab("Export")
    screen.fill(model_name_or_path=checkpoint, export_dir=folder.name)
    screen.button("Start").click()
    expect(screen["summary"]).to_contain_text(re.compile("(succeeded|failed) · export"), **JOB)
    ids = torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(merged(ids).logits, tuned(ids).logits, atol=1e-3, rtol=1e-3)


def test_a_demo_with_a_password_shows_runs_chats_and_changes_nothing(folder, vision_family):
    model = vision_family("qwen3_vl")
    env = without_cluster(os.environ) | {"RAYTUNE_LLM_UI_PASSWORD": "s3cret"}
    with served(folder, env, "--demo_mode", f"--demo_model={model}") as url, opened(url) as screen:
        assert httpx.get(f"{url}/config").status_code == 401
        screen.page.get_by_label("username").fill("admin")
        screen.page.get_by_label("password").fill("s3cret")
        screen.button("Login").click()

        expect(screen.button("Start")).to_be_disabled()
        expect(screen.page.get_by_role("tab", name="Export")).to_be_hidden()
        screen.tab("Runs")
        screen.choose("run", "first")
        expect(screen["summary"]).to_contain_text("succeeded · step 3 of 3")
        expect(screen.button("Resume")).to_be_disabled()
        chat_about_an_image(screen, model)


def chat_about_an_image(screen, model):
    def attach(content):
        with screen.page.expect_file_chooser() as chooser:
            screen.button("Attach an image").click()
        chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": content})

    screen.tab("Chat")
    attach(MARKUP.encode())
    expect(screen["message"]).to_contain_text("broken image")
    attach(image_of(0).read())
    expect(screen["attached"].locator("img")).to_have_js_property("naturalWidth", 96)
    screen.box("max_new_tokens").fill("6")
    screen.box("question").fill("What is it?")
    screen.box("question").press("Enter")

    own = raytune_llm.ChatModel(model_name_or_path=model, max_new_tokens=6)
    seen, blind = (own.chat("What is it?", images=i)[0].response_text for i in (picture(0), None))
    assert seen != blind
    expect(screen["chat-0"].get_by_test_id("bot")).to_have_text(seen)
    asked = screen["chat-0"].get_by_test_id("user")
    expect(asked.locator("img")).to_have_js_property("naturalWidth", 96)
    expect(screen["attached"].locator("img")).to_have_count(0)
