"""The browser of rollouts in Chromium, without Ray."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from playwright.sync_api import expect

from raytune_llm.models.origin import FORMAT_VERSION
from raytune_llm.rewards.pictures import thumbnails, with_image_names
from raytune_llm.ui import runs_tab
from raytune_llm.ui.jobs import JobClient
from tests.support.browser import launched
from tests.support.rollouts import THREE_STEPS, append, rollout, step_line
from tests.support.vision import image_of

pytestmark = pytest.mark.xdist_group("ui-rollouts")

MARKUP = "<img src=x onerror=alert(1)> ${7*7} {{7}} @children **bold**"
RUNS = {"steps": True, "marked": True, "live": True, "silent": False}  # their `log_completions`


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    saves = tmp_path_factory.mktemp("saves")
    for name, logs in RUNS.items():
        (saves / name).mkdir()
        config = {"stage": "grpo", "do_train": True, "log_completions": logs}
        run = {"format_version": FORMAT_VERSION, "run_id": name, "config": config}
        (saves / name / "run.json").write_text(json.dumps(run))
    append(saves / "steps", *THREE_STEPS)
    with (
        mock.patch.object(runs_tab, "_POLL_SECONDS", 0.5),
        launched(JobClient(), saves_dir=saves, data_dir=saves) as screen,
    ):
        screen.tab("Runs")
        yield SimpleNamespace(screen=screen, saves=saves)


def pick(screen, id, option):
    screen.box(id).click()
    screen.page.get_by_role("option", name=option, exact=True).click()
    screen.box(id).blur()


def expect_cards(screen, *texts):
    cards = screen["rollouts-groups"].locator(".ro-card")
    expect(cards).to_contain_text(list(texts))
    expect(cards).to_have_count(len(texts))
    return cards


def test_a_point_of_the_curve_leads_to_its_step_and_a_prompt_through_the_run(ui):
    screen = ui.screen
    pick(screen, "run", "steps")
    cards = expect_cards(screen, "reward 3 advantage 0.75 tokens 7 ended by stop", "eight")
    # Both at one moment: the run's summary may still arrive above them.
    left, right = cards.evaluate_all("(all) => all.map((card) => card.getBoundingClientRect())")
    assert left["y"] == right["y"] and left["x"] < right["x"]

    screen["rollouts-curve"].locator("g").first.click()
    expect_cards(screen, "one", "SELECT 北京", "ended by length", "four")
    expect(screen.box("rollouts-step")).to_have_value("2")

    screen.button("Follow this prompt").first.click()
    expect_cards(screen, "seven", "eight", "one", "Cairo")
    expect(screen["rollouts-curve"].locator("g")).to_have_count(2)
    screen.button("All prompts").click()
    expect(cards).to_have_count(8)

    pick(screen, "rollouts-sort", "total_reward ↑")
    expect(cards.first).to_contain_text("six")
    pick(screen, "rollouts-filter", "Failed")
    expect_cards(screen, "six", "It timed out.")
    pick(screen, "rollouts-filter", "All")
    screen.box("rollouts-search").fill("is cairo")
    expect(screen["rollouts-groups"].locator(".ro-match mark")).to_have_text("is Cairo")
    assert not screen.access_faults()


def test_text_stays_text_and_only_a_recorded_image_is_drawn(ui):
    image = image_of(0)
    asked = [{"role": "user", "content": "<image>", "images": [image]}]
    more = {"prompt": with_image_names(asked), "rollout/thumbnails": thumbnails(asked, ())}
    append(ui.saves / "marked", step_line(1, rollout(1, MARKUP, 0.0, **more)))
    pick(ui.screen, "run", "marked")
    expect_cards(ui.screen, MARKUP)
    expect(ui.screen["rollouts"].locator("img")).to_have_js_property("naturalWidth", image.size[0])


def test_a_run_is_followed_from_before_its_first_step(ui):
    screen = ui.screen
    pick(screen, "run", "silent")
    expect(screen["rollouts"]).to_contain_text("Set `log_completions: true`")
    pick(screen, "run", "live")
    expect(screen["rollouts"]).to_contain_text("No rollouts have been written so far.")
    append(ui.saves / "live", THREE_STEPS[1])
    expect_cards(screen, "five", "six")
    append(ui.saves / "live", THREE_STEPS[2])
    expect(screen["rollouts-curve"].locator("g")).to_have_count(2)
    expect_cards(screen, "five", "six")  # what is being read stays
    expect(screen.button("Next step")).to_be_visible()

    screen.page.get_by_text("中文").click()
    screen.button("下一步").click()
    expect_cards(screen, "奖励 3 优势 0.75", "eight")
    expect(screen.box("rollouts-filter")).to_have_value("全部")

    (other := ui.saves / "live/other").write_text(THREE_STEPS[0])
    other.replace(ui.saves / "live/completions.jsonl")  # as another run in that folder would
    expect_cards(screen, "one", "Cairo", "Hi", "four")
