"""Batches with images, against each model's own processor and forward pass, row by row."""

import json
import shutil

import pytest
import torch

from raytune_llm.data.groups import Completion, Group
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request
from raytune_llm.hub.repo import Repo
from raytune_llm.models import vision
from raytune_llm.models.batch import make_batch
from raytune_llm.models.kernels import require_padded
from raytune_llm.models.loading import load_frozen
from raytune_llm.models.model import LanguageModel
from raytune_llm.models.vision import VisionTower, attach_tower
from tests.support import tiny
from tests.support.families import load_family
from tests.support.models import CPU
from tests.support.seeing import conversations, own_greedy, own_log_probs, source_of, template_for
from tests.support.vision import VISION_FAMILIES, own_inputs, smolvlm

ANSWERS = [[40, 41, 42, 43], [40, 51, 52], [60, 61]]


def groups_of(folder):
    """With two completions, one, two, one and two."""
    template, answers = template_for(folder), list(map(Completion.trained, ANSWERS))
    return [
        Group(template.prompt_ids(messages), answers[2:] if number % 2 else answers[:2])
        for number, messages in enumerate(conversations())
    ]


def expected_of(model, folder):
    pairs = zip(conversations(), groups_of(folder), strict=True)
    rows = [(messages, each.ids) for messages, group in pairs for each in group.completions]
    return torch.cat([own_log_probs(model, folder, *row) for row in rows])


def log_probs(model, groups):
    return model(make_batch(groups, CPU.device)).log_probs


@pytest.fixture
def tower_passes(monkeypatch):
    """The images that a tower has run on, starting from an empty cache."""
    seen, computed = [], VisionTower._computed
    monkeypatch.setattr(vision, "_features", vision._LruCache(vision.CACHE_BYTES))
    monkeypatch.setattr(VisionTower, "_computed", lambda t, i: seen.append(i) or computed(t, i))
    return seen


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_packed_batch_of_mixed_rows_has_the_models_own_log_probs_and_gradients(
    vision_family, name
):
    folder = vision_family(name)
    own, network = load_family(folder), load_family(folder)
    attach_tower(network, source_of(folder))
    model = LanguageModel(network)
    assert model.decoder.is_packed
    expected, found = expected_of(own, folder), log_probs(model, groups_of(folder))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (expected[0] - expected[7]).abs() > 1e-3  # the same token, after another picture

    expected.sum().backward()
    found.sum().backward()
    for (path, weight), ours in zip(own.named_parameters(), network.parameters(), strict=True):
        if weight.grad is not None:
            gap = (ours.grad - weight.grad).norm()
            assert gap <= 1e-3 * weight.grad.norm() + 1e-4, path


@pytest.mark.exhaustive
@torch.no_grad()
def test_smolvlm_has_its_own_log_probs_and_greedy_answers(tmp_path):
    """With one tile for each image, where its default makes up to 17."""
    folder = shutil.copytree(Repo(smolvlm(), "hf").folder(), tmp_path / "model")
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"size": {"longest_edge": 512}}))
    own, network = load_family(folder), load_frozen(source_of(folder), CPU)
    found, expected = log_probs(LanguageModel(network), groups_of(folder)), expected_of(own, folder)
    print("largest gap", (found - expected).abs().max().item())
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)

    tokenizer = template_for(folder).tokenizer
    requests = [Request(group.prompt, 8, temperature=0) for group in groups_of(folder)]
    samples = tiny.sampler_of(network, 2048, tokenizer).sample(requests)
    expected = [own_greedy(own, folder, messages, 8) for messages in conversations()]
    assert [sample.ids for sample in samples] == expected


@pytest.mark.parametrize("name", ["qwen3_vl", "idefics3"])
@torch.no_grad()
def test_padded_rows_take_images_too(vision_family, name):
    folder = vision_family(name)
    network = load_frozen(source_of(folder), CPU)
    require_padded(network, "of this test")
    found = log_probs(LanguageModel(network), groups_of(folder))
    torch.testing.assert_close(found, expected_of(load_family(folder), folder), atol=1e-4, rtol=0)


def test_padded_rows_refuse_a_model_that_attends_both_ways(vision_family):
    network = load_frozen(source_of(vision_family("gemma3")), CPU)
    require_padded(network, "of this test")
    with pytest.raises(UserError, match="attends both ways"):
        log_probs(LanguageModel(network), groups_of(vision_family("gemma3")))


def with_other_decoder(network):
    def by_other_rules(_, args, keys):
        if keys.get("input_ids") is None:  # as the multimodal class calls it
            return args, keys | {"inputs_embeds": keys["inputs_embeds"].flip(-1)}

    network.model.language_model.register_forward_pre_hook(by_other_rules, with_kwargs=True)


def with_positions_from_zero(network):
    """As in HunYuan-VL."""
    own = network.model.get_vision_position_ids
    network.model.get_vision_position_ids = lambda _, *args, **keys: own(0, *args, **keys)


def with_other_delimiter(network):
    """As in Gemma 3n, a token outside the image gets an embedding from elsewhere."""
    own = network.model.get_input_embeddings()

    def embed(ids):
        return own(ids) + (torch.arange(ids.shape[1]) == ids.shape[1] - 1)[:, None]

    network.model.get_input_embeddings = lambda: embed
    network.get_input_embeddings = lambda: own


def with_failing_tower(network):
    def fail(*_):
        raise ImportError("It needs timm.")

    network.model.visual.register_forward_pre_hook(fail)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_other_decoder, "its decoder needs more"),
        (with_positions_from_zero, "its own way to number the positions"),
        (with_other_delimiter, "changes the embeddings of the tokens around"),
        (with_failing_tower, "It needs timm"),
    ],
)
def test_a_model_with_other_rules_is_refused_and_still_takes_text(vision_family, change, reason):
    folder = vision_family("qwen3_vl")
    change(network := load_frozen(source_of(folder), CPU))
    network.head_reads_decoder = True
    model, groups = LanguageModel(network), groups_of(folder)
    assert log_probs(model, groups[3:4]).isfinite().all()
    with pytest.raises(UserError, match=f"cannot take images here: .*{reason}"):
        log_probs(model, groups)


def test_a_frozen_tower_has_no_dropout(vision_family, tower_passes):
    folder = vision_family("gemma3")
    network = load_frozen(source_of(folder), CPU)
    network.model.vision_tower.encoder.layers[0].self_attn.dropout = 0.5
    model = LanguageModel(network)
    model.uses_dropout = True
    found = log_probs(model.train(), groups_of(folder))
    torch.testing.assert_close(found, expected_of(load_family(folder), folder), atol=1e-4, rtol=0)


def test_a_frozen_tower_runs_once_for_an_image_whatever_model_reads_it(vision_family, tower_passes):
    folder = vision_family("qwen3_vl")
    one, other = (LanguageModel(load_frozen(source_of(folder), CPU)) for _ in range(2))
    first = log_probs(one, groups_of(folder))
    assert torch.equal(log_probs(other, groups_of(folder)), first)
    assert len(tower_passes) == 4

    changed = load_frozen(source_of(folder), CPU)
    changed.model.visual.merger.linear_fc2.bias.data += 0.1
    assert not torch.allclose(log_probs(LanguageModel(changed), groups_of(folder)), first)


def test_the_cache_of_features_stays_within_its_size(vision_family, tower_passes, monkeypatch):
    folder = vision_family("qwen3_vl")
    monkeypatch.setattr(vision, "_features", vision._LruCache(100))
    model = LanguageModel(load_frozen(source_of(folder), CPU))
    assert torch.equal(log_probs(model, groups_of(folder)), log_probs(model, groups_of(folder)))
    assert len(tower_passes) == 8


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_text_rows_give_a_trained_tower_a_gradient_of_zeros(vision_family, name):
    folder = vision_family(name)
    network = load_family(folder)
    attach_tower(network, source_of(folder))
    found = log_probs(LanguageModel(network), groups_of(folder)[3:4])
    expected = own_log_probs(load_family(folder), folder, conversations()[3], ANSWERS[2])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found.sum().backward()
    of_tower = [w.grad for path, w in network.named_parameters() if "language_model" not in path]
    assert all(each is not None and not each.any() for each in of_tower[:-1])


@torch.no_grad()
def test_a_placeholder_in_a_completion_is_an_ordinary_token(vision_family):
    """The model's own pass would count it as an image's, so the oracle decodes it from a cache."""
    folder = vision_family("idefics3")
    own, messages = load_family(folder), conversations()[0]
    ids = [own.config.image_token_id, 41]
    group = Group(template_for(folder).prompt_ids(messages), [Completion.trained(ids)])
    found = log_probs(LanguageModel(load_frozen(source_of(folder), CPU)), [group])

    prefill = own(**own_inputs(folder, messages), use_cache=True)
    step = own(input_ids=torch.tensor([ids[:1]]), cache=prefill.cache)
    logits = torch.cat([prefill.logits[0, -1:], step.logits[0]]).log_softmax(-1)
    torch.testing.assert_close(found, logits[[0, 1], ids], atol=1e-4, rtol=0)
