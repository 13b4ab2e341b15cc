"""Images through Ray Serve's replicas and Tune's trials, against runs in one process."""

import csv

import pytest

import raytune_llm
from tests.support.families import without
from tests.support.image_runs import write_image_rows
from tests.support.online import column
from tests.support.vision import save_vision_family

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.xdist_group("ray")]


@pytest.fixture
def keys(train, stage_keys, tmp_path):
    """GRPO with a reward model, a reference and a trained tower."""
    model = {"model_name_or_path": save_vision_family(tmp_path / "model", "qwen3_vl")}
    pairs, prompts = (write_image_rows(tmp_path / stage, stage)[0] for stage in ("rm", "grpo"))
    own = {"reward_model": train("rm", "scorer", dataset=pairs, max_steps=1, **model)}
    own |= {"dataset": prompts, "eval_dataset": prompts, "max_completion_length": 4}
    own |= {"num_generations": 2, "global_batch_size": 8, "max_steps": 2, "beta": 0.1}
    return without(stage_keys["grpo"], "stage") | model | own | {"freeze_vision_tower": False}


def test_replicas_see_the_images(cluster, train, keys, tmp_path, capfd):
    raytune_llm.train(**keys, stage="grpo", output_dir=tmp_path / "job", num_workers=1)
    assert "1 x policy" in capfd.readouterr().out
    local = train("grpo", **keys)
    for key in ("reward", "kl", "eval_reward"):
        assert column(tmp_path / "job", key) == pytest.approx(column(local, key), abs=1e-4)
    assert max(column(tmp_path / "job", "sampler_gap")) < 1e-4


def test_trials_and_their_shared_models_see_the_images(cluster, train, keys, tmp_path):
    sweep = {"space": {"vit_lr": {"grid": [1e-2, 1e-4]}}}
    raytune_llm.sweep(**keys, stage="grpo", sweep=sweep, output_dir=tmp_path / "sweep")
    with (tmp_path / "sweep" / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    for row in rows:
        fresh = train("grpo", row["trial"], **keys | {"vit_lr": row["vit_lr"]})
        assert float(row["eval_reward"]) == pytest.approx(
            column(fresh, "eval_reward")[-1], abs=1e-4
        )
