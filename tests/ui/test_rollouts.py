"""Reading, sorting, filtering and searching completions.jsonl, and its HTML."""

import pytest

from raytune_llm.errors import UserError
from raytune_llm.storage.location import Location
from raytune_llm.ui import rollouts
from raytune_llm.ui.page import translate
from raytune_llm.ui.rollouts import FILTERS, LENGTH, Query, RolloutLog
from raytune_llm.ui.rollouts_markup import render_curve, render_groups
from tests.support import tiny
from tests.support.rollouts import THREE_STEPS, TOOL_TURNS, append, rollout, step_line
from tests.ui.test_ui import AWKWARD, Parsed


def indexed(folder, *lines):
    append(folder, *lines)
    log = RolloutLog(Location(str(folder)))
    log.refresh()
    return log


def matching(log, **query):
    """The lengths of the matching rollouts, by group. In THREE_STEPS no two are the same."""
    return [
        [r["rollout/tokens"] for r, matches in zip(g.records, g.matches, strict=True) if matches]
        for g in log.find(Query(**query)).groups
    ]


def html_of(log, **query):
    return render_groups(log.find(Query(**query)), Query(**query), "en")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({}, [[7, 8], [5, 6], [3, 40], [64, 4]]),
        ({"step": 2}, [[3, 40], [64, 4]]),
        ({"step": 99}, [[7, 8]]),
        ({"row": "rows.jsonl, line 1", "is_descending": False}, [[3, 40], [7, 8]]),
        ({"sort": "total_reward"}, [[7, 8], [40, 3], [64, 4], [6, 5]]),
        ({"sort": "total_reward", "is_descending": False}, [[6, 5], [3, 40], [64, 4], [8, 7]]),
        ({"sort": LENGTH}, [[64, 4], [40, 3], [8, 7], [6, 5]]),
        ({"filter": "Truncated"}, [[64]]),
        ({"filter": "Failed"}, [[5]]),
        ({"filter": "With tool calls"}, [[40]]),
        ({"filter": "Groups with equal rewards"}, [[5, 6], [64, 4]]),
        ({"filter": "Groups with unequal rewards", "step": 2}, [[3, 40]]),
        ({"search": "cAIRO"}, [[40]]),
        ({"search": "select 北京"}, [[40]]),
        ({"search": '"hi"\nagain'}, [[64]]),
        ({"search": "timed out"}, [[5]]),
        ({"search": "question 2"}, [[64, 4]]),
        ({"search": "content"}, []),
    ],
)
def test_a_query_finds_its_rollouts_in_order(query, expected, tmp_path):
    assert matching(indexed(tmp_path, *THREE_STEPS), **query) == expected


def test_mean_rewards_leave_out_failures(tmp_path):
    log = indexed(tmp_path, *THREE_STEPS)
    assert log.mean_rewards() == {2: 0.375, 4: -2, 6: 2.5}
    assert log.mean_rewards("rows.jsonl, line 1") == {2: 0.5, 6: 2.5}


def test_pages_hold_each_group_once_though_a_row_is_drawn_twice(tmp_path):
    records = (rollout(1, str(n), 0.0, **{"rollout/group": n}) for n in range(12))
    log = indexed(tmp_path, step_line(1, *records))
    pages = [log.find(Query(), page) for page in (0, 1, 99)]
    assert [int(g.records[0]["completion"]) for p in pages for g in p.groups] == list(range(12))


def test_a_file_that_is_being_written_is_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "_CHUNK_BYTES", 300)
    first, second, third = THREE_STEPS
    log = indexed(tmp_path, first, second[:50])
    assert (log.steps(), matching(log, search="seven")) == ([2], [])
    append(tmp_path, second[50:], third)
    log.refresh()
    assert (log.steps(), matching(log, search="seven")) == ([2, 4, 6], [[7]])
    assert not log.unreadable_lines


def test_a_file_that_a_resume_replaced_is_read_again(tmp_path):
    log = indexed(tmp_path, *THREE_STEPS)
    changed = "".join(THREE_STEPS).replace("seven", "SEVEN").replace("3.0", "9.0")
    (tmp_path / "completions.jsonl").write_text(changed)
    with pytest.raises(UserError, match="was replaced"):
        log.find(Query())
    log.refresh()
    assert log.mean_rewards()[6] == 5.5
    (tmp_path / "completions.jsonl").write_text(THREE_STEPS[0])
    log.refresh()
    assert log.steps() == [2]


def test_lines_that_cannot_be_read_are_counted(tmp_path):
    bad = ["{oops\n", "[1]\n", '{"step": [1], "row": []}\n', step_line(1, rollout(1, [3], 0.0))]
    log = indexed(tmp_path, *bad, THREE_STEPS[0])
    assert (log.unreadable_lines, log.steps()) == (4, [2])


def test_a_released_versions_file_has_lengths_in_characters(tmp_path):
    log = indexed(tmp_path, step_line(1, rollout(1, "abc", 1.0), rollout(1, TOOL_TURNS, 0.0)))
    text = Parsed(html_of(log)).text
    assert "reward 1 characters 3 ended by not recorded accuracy 1" in text
    assert 'query\n{"sql": "SELECT 北京"}' in text and "The tool said so." in text


def test_all_of_a_record_is_shown_as_text(tmp_path):
    call = {"function": {"name": AWKWARD, "arguments": AWKWARD}}
    turns = [{"role": AWKWARD, AWKWARD: AWKWARD, "tool_calls": [call], "images": [AWKWARD]}]
    branch = {"prompt": turns, "completion": "half \ud83d"}
    more = {"failure": AWKWARD, AWKWARD: AWKWARD, "other_branches": [branch]}
    more["rollout/thumbnails"] = {AWKWARD: '"><img src="elsewhere.png">'}
    log = indexed(tmp_path, step_line(1, rollout(AWKWARD, turns, float("nan"), **more)))
    html = html_of(log, search="<script>") + render_curve({1: 0}, 1, AWKWARD, "en")
    assert not Parsed(html).tags & {"script", "img"}
    # 6 in each of two turns; the row in 3 places; the failure; a column and its value
    assert Parsed(html).text.count(AWKWARD) == 2 * 6 + 3 + 1 + 2
    assert b"half \\ud83d" in html.encode()


def test_a_long_curve_keeps_its_spike():
    html = render_curve({step: float(step == 4321) for step in range(10_000)}, None, "", "en")
    assert "step 4321: 1" in html and html.count("<g ") <= 300


def test_every_filter_has_chinese():
    assert not any(translate(name, "zh").isascii() for name in FILTERS)


def test_a_runs_rollouts_agree_with_its_metrics(train):
    folder = train("grpo", log_completions=True, logging_steps=1, max_steps=2)
    log = indexed(folder)
    for logged in tiny.read_log(folder):
        step = logged["current_steps"]
        groups = log.find(Query(step)).groups
        tokens = [record["rollout/tokens"] for group in groups for record in group.records]
        truncated = log.find(Query(step, filter="Truncated")).rollout_count
        assert [len(group.records) for group in groups] == [3] * 5
        assert sum(tokens) / 15 == pytest.approx(logged["completions/mean_length"])
        assert truncated / 15 == pytest.approx(logged["completions/clipped_ratio"])
        assert log.mean_rewards()[step] == pytest.approx(logged["reward"])
