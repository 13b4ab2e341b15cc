"""The checks pass a sound model, and catch faults that are planted in the product."""

import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from raytune_llm.conformance import checks, tiny
from raytune_llm.conformance.outcome import Layout, Status
from raytune_llm.errors import UserError
from raytune_llm.generation.model_runner import ModelRunner
from raytune_llm.models import decoder
from raytune_llm.models.model import LanguageModel
from raytune_llm.models.saving import Saver
from raytune_llm.models.source import ModelSource
from tests.support.tiny import named


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(name):
        tiny.build_architecture(name, folder := tmp_path_factory.mktemp(name) / "model")
        return folder

    return build


@pytest.fixture
def check(built, tmp_path):
    return lambda name: checks.check_checkpoint(named(built(name)), tmp_path)


@pytest.fixture
def after(monkeypatch):
    """Plants a fault: `change` takes a function's result and arguments, and gives a new result."""

    def plant(owner, name, change):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: change(real(*a, **k), *a))

    return plant


def rewrite(file, change):
    save_file(change({name: each.clone() for name, each in load_file(file).items()}), file)


@pytest.mark.exhaustive
def test_the_layout_and_the_batching_are_those_that_ran(check, monkeypatch):
    monkeypatch.setattr(decoder, "known_obstacle", lambda *_: "a test says so")
    assert check("mistral")[:4] == (Status.WORKS, "", Layout.PADDED, False)


def test_a_window_that_is_one_token_too_wide_is_caught(check, after):
    after(ModelSource, "load_config", lambda c, _: c.update({"sliding_window": 17}) or c)
    outcome = check("mistral")
    assert outcome.status == Status.WRONG and "lora: log-probs" in outcome.detail


def test_a_gradient_that_is_a_hundredth_too_large_is_caught(check, after):
    def scale(outputs, *_):
        log_probs = outputs.log_probs
        return outputs._replace(log_probs=log_probs + 0.01 * (log_probs - log_probs.detach()))

    after(LanguageModel, "forward", scale)
    outcome = check("mistral")
    assert outcome.status == Status.WRONG and "lora: the gradient of" in outcome.detail


@pytest.mark.filterwarnings("ignore:.*adapter keys")
def test_an_adapter_that_peft_loads_in_part_is_caught(check, after):
    def rename(_, saver, weights, folder):
        file = folder / "adapter_model.safetensors"
        rewrite(file, lambda old: {n.replace("layers.1", "blocks.1"): w for n, w in old.items()})

    after(Saver, "save", rename)
    outcome = check("mistral")
    assert outcome.status == Status.WRONG and "in plain PEFT, the adapter" in outcome.detail


def test_faults_in_sampling_export_and_a_saved_model_are_all_reported(check, after, tmp_path):
    def change_tower(*_):
        rewrite(
            tmp_path / "export/model.safetensors",
            lambda old: {n: w + 1e-3 * ("vision_tower" in n) for n, w in old.items()},
        )

    def drop_processor(*_):
        (tmp_path / "full/preprocessor_config.json").unlink(missing_ok=True)

    after(ModelRunner, "run", lambda logits, *_: {key: 1.01 * each for key, each in logits.items()})
    after(checks, "export_model", change_tower)
    after(checks, "train_locally", drop_processor)
    outcome = check("mistral3")
    sampling, export, full = outcome.detail.split("; ")
    assert outcome.status == Status.WRONG
    assert sampling.startswith("sampling: the sampler's log-probs differ")
    assert export.startswith("export: ") and "vision_tower" in export
    assert full == "full: it is saved without preprocessor_config.json"


def test_an_export_whose_weights_are_right_and_whose_config_is_not_is_caught(
    check, after, tmp_path
):
    def change_config(*_):
        file = tmp_path / "export/config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"sliding_window": 17}))

    after(checks, "export_model", change_config)
    assert "export: the exported model's log-probs differ" in check("mistral").detail


@pytest.mark.exhaustive
def test_a_model_that_quantises_its_keys_is_not_wrong_for_a_merges_rounding(check):
    assert check("kolibri1_1").status == Status.WORKS


@pytest.mark.exhaustive
def test_an_export_of_the_language_model_alone_is_caught(check, after, tmp_path, built):
    def replace_model(*_):
        for name in ("config.json", "model.safetensors"):
            (tmp_path / "export" / name).write_bytes((built("mistral") / name).read_bytes())

    after(checks, "export_model", replace_model)
    assert "export: it is saved as a MistralForCausalLM" in check("mistral3").detail


@pytest.mark.exhaustive
def test_a_fault_that_only_bfloat16_has_is_caught(check, after):
    def shift(outputs, model, _):
        is_16_bits = next(model.parameters()).dtype == torch.bfloat16
        return outputs._replace(log_probs=outputs.log_probs - 0.2 * is_16_bits)

    after(LanguageModel, "forward", shift)
    assert check("mistral").detail.startswith("bfloat16: log-probs are about 0.2")


def test_a_model_that_sees_later_tokens_must_be_refused(built, tmp_path, monkeypatch):
    config = json.loads((built("bert") / "config.json").read_text())
    (built("bert") / "config.json").write_text(json.dumps(config | {"is_decoder": False}))
    monkeypatch.setattr(decoder.DecoderCheck, "require_causal", lambda *_: None)
    outcome = checks.check_checkpoint(named(built("bert")), tmp_path)
    assert outcome.status == Status.WRONG and "sees the tokens" in outcome.detail


@pytest.mark.parametrize(
    ("error", "status", "detail"),
    [
        (UserError("It cannot.\n  Do this."), Status.REFUSED, "It cannot. Do this."),
        (KeyError("x"), Status.CRASHED, "lora: KeyError: 'x'"),
    ],
)
def test_a_refusal_is_told_from_a_crash(check, monkeypatch, error, status, detail):
    def fail(*_):
        raise error

    monkeypatch.setattr(checks, "train_locally", fail)
    outcome = check("mistral")
    assert (outcome.status, outcome.detail) == (status, detail)
    assert outcome.is_fault == (status == Status.CRASHED)
