"""What the searcher answers when Tune calls it. No cluster is started."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.tune.search import Searcher

from raytune_llm.cluster.sweep import SweepSearcher
from raytune_llm.config.sweep import SweepSettings
from raytune_llm.search.space import read_space
from raytune_llm.search.sweep import Sweep

FINISHED = {"step": 3, "progress": 1.0, "score": 0.5, "is_saved": True}
NO_ROOM = {"reason": "It needs 2 CPU.", "no_room": True}


@pytest.fixture
def make_searcher(stage_keys, tmp_path):
    """A searcher of four points, whose spec for a trial is the trial's number."""

    def make(max_concurrent, **settings):
        keys = stage_keys["sft"] | {"output_dir": tmp_path}
        space = read_space({"lora_rank": {"grid": [1, 2, 3, 4]}})
        sweep = Sweep.prepare(keys, SweepSettings(**settings), space)
        planner = SimpleNamespace(put_spec=lambda trial: trial.number)
        return SweepSearcher(sweep, planner, mock.Mock(), max_concurrent)

    return make


def stored(folder, key):
    return [trial[key] for trial in json.loads((folder / "sweep.json").read_text())["trials"]]


def test_a_trial_without_room_is_requeued_and_one_fewer_runs_at_once(make_searcher, tmp_path):
    searcher = make_searcher(2)
    tune = searcher.limiter
    assert [tune.suggest(id) for id in "abc"] == [{"spec": 1}, {"spec": 2}, None]
    tune.on_trial_complete("b", NO_ROOM)
    assert tune.suggest("d") is None
    tune.on_trial_complete("a", FINISHED)
    assert [tune.suggest(id) for id in "ef"] == [{"spec": 2}, None]

    tune.on_trial_complete("e", NO_ROOM)
    assert tune.suggest("g") == Searcher.FINISHED
    assert not searcher.is_done and searcher.no_room == NO_ROOM["reason"]
    assert stored(tmp_path, "status") == ["finished", "running"]


def test_after_the_time_budget_no_trial_starts_and_a_running_one_finishes(make_searcher, tmp_path):
    searcher = make_searcher(2, time_budget_s=1e-9)
    tune = searcher.limiter
    assert [tune.suggest(id) for id in "ab"] == [{"spec": 1}, None]
    tune.on_trial_complete("a", FINISHED)
    assert tune.suggest("c") == Searcher.FINISHED and searcher.is_done
    assert stored(tmp_path, "status") == ["finished"]


def test_a_trial_that_has_used_up_its_retries_fails_and_the_next_starts(make_searcher, tmp_path):
    searcher = make_searcher(1)
    tune = searcher.limiter
    tune.suggest("a")
    searcher.on_trial_retry("a")
    tune.on_trial_complete("a", error=True)
    assert tune.suggest("b") == {"spec": 2}
    assert stored(tmp_path, "status") == ["failed", "running"]
    assert stored(tmp_path, "losses") == [2, 0]
    assert "lost too often" in stored(tmp_path, "reason")[0]
