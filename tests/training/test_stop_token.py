"""A base model learns to stop, though it never saw the token that ends its template's turns."""

import json

import pytest
import torch

from raytune_llm.training import stop_token
from tests.support import tiny
from tests.support.models import Watched, assert_same_logits, reloaded
from tests.support.runs import stop_after, weights_of
from tests.support.tiny import save_base

WARNING = "never to have been trained"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def trained_rows(folder):
    return json.loads((folder / "adapter_config.json").read_text()).get("trainable_token_indices")


@pytest.mark.parametrize(("scale", "tied"), [(1.0, False), (0.0, False), (1.0, True)])
def test_a_default_lora_learns_to_stop(train, export, tmp_path, caplog, scale, tied):
    base = save_base(tmp_path / "base", scale, tie_word_embeddings=tied)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"instruction": "q", "output": "a"}] * 4)
    keys = {"dataset": rows, "max_steps": 30, "learning_rate": 0.02}
    folder = train("sft", model_name_or_path=base, adjust=(watched := Watched()), **keys)
    assert WARNING not in caplog.text

    talk = tiny.make_tokenizer().encode("<|start|>user\nq<|end|>\n<|start|>assistant\na")
    for model in (reloaded(folder), reloaded(export(folder)[0])):
        assert model(torch.tensor([talk])).logits[0, -1].softmax(-1)[tiny.END] > 0.9
        assert_same_logits(model, watched.network)


def test_later_stages_go_on_from_such_an_adapter(train, base, caplog):
    first = train("dpo", "dpo", model_name_or_path=base)
    assert trained_rows(first)["lm_head"] == [tiny.START, tiny.END]
    reward = train("rm", "rm", model_name_or_path=first)
    for new in (False, True):
        keys = {"reward_model": reward, "create_new_adapter": new}
        log = tiny.read_log(train("ppo", f"ppo-{new}", model_name_or_path=first, **keys))
        assert abs(log[0]["kl"]) < 1e-3 and max(each["sampler_gap"] for each in log) < 1e-4
    assert WARNING not in caplog.text


def test_the_adapter_stays_plain_where_the_model_can_stop(train, tmp_path, caplog):
    model = tiny.make_model()  # a token that only opens turns is never a target
    model.lm_head.weight.data[tiny.START] = 0
    folder = train("sft", model_name_or_path=tiny.save_model(tmp_path / "base", model))
    assert trained_rows(folder) is None and WARNING not in caplog.text


@pytest.mark.parametrize("began_with_rows", [True, False], ids=["new", "as in format 1"])
def test_a_resumed_run_trains_what_it_began_with(train, base, monkeypatch, began_with_rows):
    keys = {"model_name_or_path": base, "max_steps": 4, "save_steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr(stop_token, "_may_train_tokens", lambda _: began_with_rows)
        unbroken = train("sft", "unbroken", **keys)
        with pytest.raises(KeyboardInterrupt):
            train("sft", adjust=stop_after(3), **keys)
    resumed = train("sft", **keys)
    assert bool(trained_rows(resumed)) == began_with_rows
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), atol=1e-6, rtol=0)


def test_tuning_that_leaves_the_row_frozen_is_told_so(train, base, caplog):
    keys = {"model_name_or_path": base, "max_steps": 1}
    train("sft", "full", finetuning_type="full", **keys)
    train("sft", "whole", additional_target="lm_head", **keys)
    assert WARNING not in caplog.text
    plain = {"peft_config": {"trainable_token_indices": "null"}}
    for name, own in [("vera", {"finetuning_type": "vera"}), ("plain", plain)]:
        caplog.clear()
        assert trained_rows(train("sft", name, **keys | own)) is None
        assert "set `add_tokens: '<|start|>,<|end|>'`" in caplog.text
