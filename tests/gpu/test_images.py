"""Images on a CUDA device in bfloat16, against each model's own pass in float32 on the CPU."""

import pytest
import torch

from raytune_llm.models.batch import make_batch
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.model import LanguageModel
from tests.generation.test_images import requests_of
from tests.models.test_vision import expected_of, groups_of
from tests.support import tiny
from tests.support.families import load_family
from tests.support.seeing import conversations, own_log_probs, source_of

pytestmark = [pytest.mark.gpu, pytest.mark.rehearsed]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "idefics3"])
@torch.no_grad()
def test_packed_and_sampled_log_probs_are_the_models_own(vision_family, name):
    pytest.importorskip("trl")  # it has the chat templates
    folder, hardware = vision_family(name), Hardware.detect("bfloat16")
    own, network = load_family(folder), load_frozen(source_of(folder), hardware)
    found = LanguageModel(network)(make_batch(groups_of(folder), hardware.device)).log_probs
    assert (found.cpu() - expected_of(own, folder)).abs().mean() < 0.03

    samples = tiny.sampler_of(network, positions=2048).sample(requests_of(folder))
    pairs = zip(conversations(), samples, strict=True)
    expected = torch.cat([own_log_probs(own, folder, each, sample.ids) for each, sample in pairs])
    found = torch.tensor([value for sample in samples for value in sample.log_probs])
    assert (found - expected).abs().mean() < 0.03
