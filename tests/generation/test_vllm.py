"""`infer_backend: vllm`, on a stand-in and, where it is installed, on vLLM itself."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch
from torch.testing import assert_close

from raytune_llm.config.model import TuningSettings
from raytune_llm.config.sampling import SamplerSettings, SleepLevel
from raytune_llm.data.images.tokens import ImageToken
from raytune_llm.errors import UserError
from raytune_llm.generation.protocol import Request
from raytune_llm.generation.sampler import load_sampler
from raytune_llm.models.find import find_model
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import load_trainable
from raytune_llm.models.parts import is_within, tower_paths
from tests.support import tiny
from tests.support.families import load_family
from tests.support.models import reloaded
from tests.support.serving import expected, said, serve
from tests.support.vision import image_of
from tests.support.with_vllm import either_vllm, only_real  # noqa: F401

EAGER = {"vllm_config": {"enforce_eager": True}, "max_num_seqs": 8, "prefill_chunk_size": 64}
CPU = Hardware.detect("float32", gpu=False)
FULL = TuningSettings(finetuning_type="full")
PROMPT = list(range(10, 50))  # over two blocks of the prefix cache


def start(folder, tuning=None, length=0, level=SleepLevel.AWAKE):
    settings = SamplerSettings(infer_backend="vllm", **EAGER)
    return load_sampler(find_model(tiny.named(folder)), settings, CPU, tuning, length, level)


def assert_sampled_from(model, sampler, **keys):
    request = Request(PROMPT, 3, seed=1, **keys)
    (sample,) = sampler.sample([request], sampler.version)
    logits = model(input_ids=torch.tensor([PROMPT + sample.ids[:-1]])).logits[0, -3:]
    rows = (logits / (request.temperature or 1)).log_softmax(-1)
    assert_close(torch.tensor(sample.log_probs), rows[range(3), sample.ids], atol=1e-3, rtol=0)
    return rows, sample


def changed(folder, by=0.05):
    """The checkpoint's model as training leaves it, and its weights in buckets."""
    model = load_family(folder)
    towers = tower_paths(model)
    weights = {n: w.data for n, w in model.named_parameters() if not is_within(n, towers)}
    for weight in weights.values():
        weight += by * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    return model, [{name: weight} for name, weight in weights.items()]


def test_the_routes_give_the_same_on_either_engine(vllm, model_folder, tmp_path):
    one = tiny.save_adapter(tmp_path / "one", model_folder, 1, lora_alpha=3)
    ours = serve(model_folder, adapters={"one": one})
    theirs = serve(model_folder, adapters={"one": one}, infer_backend="vllm", **EAGER)
    assert said(theirs, "base") == expected(tiny.make_model())
    assert said(theirs, "one") == expected(reloaded(tmp_path / "one"))
    greedy = tiny.greedy(tiny.make_model(), PROMPT, 2)
    bans = [{"min_tokens": 2, "stop_ids": (greedy[0],)}, {"bad_words": (tuple(greedy),)}]
    requests = [Request(PROMPT, 3, temperature=0, **each) for each in bans]
    own, other = (
        [each.ids for each in api.backends["policy"].model.sample(requests)]
        for api in (ours, theirs)
    )
    assert own == other and own[0][0] != greedy[0] and own[1][:2] != greedy
    body = {"prompt": "a lamp", "max_tokens": 3, "prompt_logprobs": 2, "logprobs": 2}
    first, second = (
        api.post("/v1/completions", json=body).json()["choices"][0] for api in (ours, theirs)
    )
    for key in ("token_logprobs", "tokens"):
        assert first["logprobs"][key] == pytest.approx(second["logprobs"][key], abs=1e-4)
    for mine, other in zip(*(each["prompt_logprobs"][1:] for each in (first, second)), strict=True):
        assert {id: v["rank"] for id, v in mine.items()} == {
            id: v["rank"] for id, v in other.items()
        }


def test_an_adapter_is_served_as_the_model(vllm, model_folder, tmp_path):
    sampler = start(tiny.save_adapter(tmp_path / "one", model_folder, 1, lora_alpha=3))
    assert_sampled_from(reloaded(tmp_path / "one"), sampler)
    with pytest.raises(UserError, match="temperature must be"):
        sampler.sample([Request(PROMPT, 1, temperature=3, tempered=False)])
    with pytest.raises(UserError, match="vLLM is sent only text"):
        sampler.sample([Request(PROMPT + ImageToken(image_of(0), [9, 9]).repeated(), 1)])


@pytest.mark.parametrize(
    "keys",
    [
        {"sleep_level": 2},
        {"create_new_adapter": True},
        {"finetuning_type": "full", "sleep_level": 2},
    ],
    ids=["continued", "stacked", "full"],
)
def test_rollouts_come_from_the_trainers_current_weights(vllm, train, keys):
    start = {"model_name_or_path": train("sft", "sft"), "max_completion_length": 4}
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 5}
    log = tiny.read_log(train("ppo", infer_backend="vllm", **EAGER | start | sampling | keys))
    assert max(record["sampler_gap"] for record in log) < 1e-4 < abs(log[-1]["kl"])


def test_log_probs_come_after_the_temperature_and_before_top_k_and_top_p(vllm, model_folder):
    sampler, model = start(model_folder), tiny.make_model()
    for temperature in (0.5, 1.0, 3.0, 0.0):
        rows, sample = assert_sampled_from(model, sampler, temperature=temperature, top_k=2)
        assert all(id in row.topk(2).indices for id, row in zip(sample.ids, rows, strict=True))
        assert rows.topk(2).values.exp().sum(-1).min() < 0.9  # so renormalising would show
    assert_sampled_from(model, sampler, temperature=0.5, top_p=0.3)
    with pytest.raises(RuntimeError, match="one temperature at a time"):
        sampler.sample([Request(PROMPT, 2, temperature) for temperature in (0.5, 0.7)])


@pytest.mark.parametrize("name", ["mixtral", "glm4_moe", "gemma3", "qwen3_vl"])
def test_full_weights_reach_the_language_model(vllm, family, tmp_path, name):
    """transformers stacks experts and renames Gemma 3's weights. GLM's routers have a buffer."""
    folder = tiny.save_model(tmp_path, tiny.make_model(name)) if name == "mixtral" else family(name)
    sampler, (model, buckets) = start(folder, FULL, 64), changed(folder)
    assert_sampled_from(load_family(folder), sampler)

    def cut_short():
        yield from buckets[:5]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        sampler.publish(cut_short())
    sampler.publish(buckets)
    assert_sampled_from(model, sampler)  # of a prompt that is cached for the older weights


@only_real
@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_5_moe", "gemma4_e", "mistral3", "llama4", "gpt_oss", "nemotron_h"]
)
def test_a_sync_gives_the_weights_that_vllm_loads_from_a_checkpoint(vllm, family, name):
    """For models that the CPU cannot run."""
    sampler = start(family(name), FULL, 64)

    def checksums():
        return sampler.engine._vllm.call("collective_rpc", "compute_weight_checksums")

    loaded = checksums()
    sampler.publish(changed(family(name))[1])
    assert checksums() != loaded
    sampler.publish(changed(family(name), by=0)[1])
    assert checksums() == loaded


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_trained_adapter_reaches_the_language_model(vllm, family, name):
    """vLLM passes over the layers of an adapter whose names it does not know."""
    source = replace(find_model(tiny.named(family(name))), is_sampled_outside=True)
    tuning = TuningSettings()
    network = load_trainable(source, tuning, CPU).eval()
    weights = {n: w.data.normal_(std=0.1) for n, w in network.named_parameters() if w.requires_grad}
    sampler = load_sampler(source, SamplerSettings(infer_backend="vllm", **EAGER), CPU, tuning, 64)
    sampler.publish([weights])
    assert_sampled_from(network, sampler)


@only_real
def test_short_prompts_get_long_ropes_short_factors(vllm, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    sizes = {"max_position_embeddings": 512, "original_max_position_embeddings": 64}
    model = tiny.make_model("phi3", intermediate_size=48, rope_parameters=rope, **sizes)
    sampler = start(tiny.save_model(tmp_path / "phi", model))
    assert sampler.engine.limit == 64
    assert_sampled_from(model, sampler)


@only_real
def test_a_server_takes_the_context_that_its_cache_holds(vllm, tmp_path):
    model = tiny.make_model(max_position_embeddings=2**17)
    token_bytes = 2 * 2 * 2 * 8 * 4  # layers, key and value, heads, their size, float32
    assert (
        8000 < start(tiny.save_model(tmp_path / "long", model)).engine.limit <= 2**22 / token_bytes
    )


@pytest.mark.parametrize("level", [SleepLevel.CACHE, SleepLevel.OFFLOAD, SleepLevel.DISCARD])
def test_it_takes_weights_while_asleep_and_samples_from_them(vllm, model_folder, level):
    sampler = start(model_folder, FULL, 64, level)
    for by in (0.05, 0.1):
        model, buckets = changed(model_folder, by)
        sampler.publish(buckets)
        if vllm == "real":
            assert sampler.engine._vllm.call("is_sleeping")
        else:
            assert sampler.engine._vllm._engine.asleep == {"scheduling", "kv_cache"}
        assert_sampled_from(model, sampler)
        sampler.sleep()
    if level is not SleepLevel.DISCARD:
        assert_sampled_from(model, sampler)


def engine_processes(parent):
    return [each for each in parent.children() if "EngineCore" in each.name()]


def test_an_engine_that_is_killed_in_a_step_fails_its_requests_and_its_health(vllm, model_folder):
    before = engine_processes(psutil.Process())
    sampler = start(model_folder)
    sampler.engine.check_health()
    stream = sampler.stream([Request(PROMPT, 400)])
    next(stream)
    if vllm == "real":
        (process,) = set(engine_processes(psutil.Process())) - set(before)
        listening = [each for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1"}
        stop, kill = process.suspend, process.kill
    else:
        engine = sampler.engine._vllm._engine
        stop, kill = engine.running.clear, engine.engine_core.shutdown
    stop()
    threading.Timer(0.2, kill).start()
    assert "process has ended" in str(list(stream)[-1][1].error)
    with pytest.raises(RuntimeError, match="process has ended"):
        sampler.engine.check_health()


@only_real
def test_the_engine_ends_with_a_process_that_is_killed(vllm, model_folder):
    program = (
        f"from {__name__} import start; s = start({str(model_folder)!r}); print('up'); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", program], env=os.environ, **pipes) as owner:
        assert "up\n" in owner.stdout
        (engine,) = engine_processes(psutil.Process(owner.pid))
        owner.kill()
    deadline = time.monotonic() + 20
    while engine.is_running() and engine.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline, engine.kill()
        time.sleep(0.2)


def test_a_constraint_is_sent_as_a_grammar(vllm, model_folder):
    choices = ["東京", "Zürich"]
    api = serve(model_folder, infer_backend="vllm")
    assert said(api, "base", extra_body={"structured_outputs": {"choice": choices}}) in choices
