"""Real CUDA graphs, against the same sampler without them. These need no Ray, DeepSpeed or TRL."""

import peft
import pytest
import torch

from raytune_llm.generation.cuda_graphs import Capturer, host_operation
from raytune_llm.generation.protocol import Request
from raytune_llm.models.hardware import Hardware, cast
from tests.support import tiny

pytestmark = pytest.mark.gpu

# The batch starts with padding, outgrows its first history and then shrinks.
REQUESTS = [
    Request(prompt, count, seed=0)
    for prompt, count in [([9, 8, 7, 6, 5] * 50, 12), ([30], 20), ([9, 8, 7], 12)]
]


def on_gpu(model, dtype="float32"):
    return cast(model, Hardware.detect(dtype))


def assert_same(found, expected):
    for mine, plain in zip(found, expected, strict=True):
        assert mine.ids == plain.ids
        assert mine.log_probs == pytest.approx(plain.log_probs, abs=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral", "gemma2", "gpt2"])
def test_graphs_give_what_the_plain_path_gives(architecture):
    graphed, plain = (
        tiny.sampler_of(on_gpu(tiny.make_model(architecture)), cuda_graphs=is_on)
        for is_on in (True, False)
    )
    for _ in range(2):  # the second time on kept prefixes, and with the graphs in another order
        assert_same(graphed.sample(REQUESTS), plain.sample(REQUESTS))
    assert {(4, 256), (1, 256)} <= graphed.engine.runner.graphs.captured.keys()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_in_16_bits_the_log_probs_are_the_models_own(architecture, dtype):
    model, served = (on_gpu(tiny.make_model(architecture), dtype) for _ in range(2))
    sampler = tiny.sampler_of(served, cuda_graphs=True)
    for request, sample in zip(REQUESTS, sampler.sample(REQUESTS), strict=True):
        expected = tiny.own_log_probs(model, request.prompt, sample.ids).cpu()
        assert (torch.tensor(sample.log_probs) - expected).abs().median() < 0.15
    assert sampler.engine.runner.graphs.captured


def test_graphs_follow_new_weights_of_the_base_and_of_a_lora():
    def adapted(size):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return on_gpu(peft.get_peft_model(tiny.nudged(size), config))

    sampler, other = tiny.sampler_of(adapted(0.0), cuda_graphs=True), adapted(0.1)
    for name, weight in other.named_parameters():
        weight.data *= 2 if "lora_" in name else 1
    sampler.sample(REQUESTS)
    before = dict(sampler.engine.runner.graphs.captured)
    version = sampler.publish([dict(other.named_parameters())])
    assert_same(sampler.sample(REQUESTS, version), tiny.sampler_of(other).sample(REQUESTS))
    assert before and sampler.engine.runner.graphs.captured == before


@pytest.mark.parametrize(
    "keys",
    [{"architecture": "mixtral"}, {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}],
    ids=["experts", "dynamic rope"],
)
def test_a_model_that_needs_the_host_is_found_before_capture(keys, caplog):
    graphed, plain = (
        tiny.sampler_of(on_gpu(tiny.make_model(**keys)), cuda_graphs=is_on)
        for is_on in (True, False)
    )
    assert_same(graphed.sample(REQUESTS), plain.sample(REQUESTS))
    assert caplog.text.count("needs the host") == 1


@pytest.mark.parametrize(
    "compute",
    [torch.Tensor.tolist, lambda x: x + torch.tensor([1], device="cuda"), lambda x: x[[0, 1]]],
    ids=["to a list", "from a list", "indexed by a list"],
)
def test_a_copy_between_host_and_gpu_is_seen(compute):
    x = torch.arange(3, device="cuda")
    with torch.inference_mode():
        assert host_operation(lambda: compute(x))


def test_an_error_during_capture_leaves_the_thread_on_its_stream():
    x, usual = torch.ones(3, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(ZeroDivisionError):
        Capturer(x.device)(lambda: x + x + 1 / (not torch.cuda.is_current_stream_capturing()))
    assert torch.cuda.current_stream() == usual and torch.rand_like(x).sum() < 3
