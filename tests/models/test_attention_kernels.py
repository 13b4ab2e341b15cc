"""The GPU's attention kernels, with stand-ins on a CPU, and the comparison that guards them."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

from raytune_llm.models import attention_kernels, flex, packed_layout
from raytune_llm.models.attention import AttentionParams, Window
from raytune_llm.models.batch import make_batch
from raytune_llm.models.model import LanguageModel
from raytune_llm.models.packed_layout import PackedLayout
from tests.support import tiny
from tests.support.attention import TREE, results_and_expected, varlen_by_its_docs, visible

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

CPU = torch.device("cpu")
PLAIN = AttentionParams(0.3, None, 0.0, None, None)
CAPPED = replace(PLAIN, softcap=2.0)
SINKS = replace(PLAIN, sinks=torch.tensor([-1.0, 0.0, 2.0, 5.0], requires_grad=True))


@pytest.fixture
def on_gpu(monkeypatch):
    """Installs the two kernels, and returns the list of the calls' options."""

    def suits(query, value, params, keys):
        return params.is_plain and not (params.window and params.window.is_chunked)

    def install(varlen=varlen_by_its_docs, flexible=torch_flex.flex_attention):
        calls = []

        def counted(kernel):
            return lambda *arguments, **options: (
                calls.append(options) or kernel(*arguments, **options)
            )

        monkeypatch.setattr(attention_kernels, "varlen_attn", counted(varlen))
        monkeypatch.setattr(flex, "_compiled", lambda _: counted(flexible))
        return calls

    monkeypatch.setattr(packed_layout, "suits_varlen_kernel", suits)
    monkeypatch.setattr(attention_kernels, "_verdicts", {})
    monkeypatch.setattr(attention_kernels, "_HAS_GQA", True)
    # Only the compiled kernel lacks a backward pass on a CPU.
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()  # uncompiled, it is still traced, and all soft caps would share a trace
    return install


def logged_by_us(caplog):
    return [each.getMessage() for each in caplog.records if each.name.startswith("raytune_llm")]


def assert_right(params):
    found, expected = results_and_expected(PackedLayout(TREE, CPU), params)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, Window(1), Window(260), Window(256, is_chunked=True)])
def test_the_blocks_of_the_mask_show_each_query_its_own_keys(window):
    """Uncompiled, FlexAttention ignores the lists of blocks."""
    mask, expected = flex.tree_mask(TREE, window, CPU), torch.eye(768, dtype=torch.bool)
    expected[:670, :670] = visible(TREE, window)

    def listed(counts, indices):
        blocks = torch.zeros(6, 6, dtype=torch.bool)
        for row, (count, index) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
            blocks[row, index[:count]] = True
        return blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    full, at = listed(mask.full_kv_num_blocks, mask.full_kv_indices), torch.arange(768)
    assert torch.equal(full | (partial & mask.mask_mod(0, 0, at[:, None], at)), expected)
    assert not (full & partial).any() and not (full | partial)[512:, :384].any()
    assert window or full.any()


@pytest.mark.parametrize(
    ("params", "option"),
    [
        (PLAIN, "window_size"),
        (replace(PLAIN, window=Window(50)), "window_size"),
        (CAPPED, "block_mask"),
        (replace(SINKS, window=Window(50)), "block_mask"),
        (replace(PLAIN, window=Window(64, is_chunked=True)), "block_mask"),
    ],
)
def test_a_fused_kernel_gives_the_formulas_output_and_gradients(on_gpu, caplog, params, option):
    calls = on_gpu()
    assert_right(params)
    assert (
        len(calls) == 3
        and option in calls[-1]
        and calls[-1]["enable_gqa"]
        and not logged_by_us(caplog)
    )


@pytest.mark.exhaustive
def test_other_lengths_and_caps_compile(on_gpu, monkeypatch, request):
    request.addfinalizer(flex._compiled.cache_clear)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    for cap in (2.0, 3.0, 4.0):
        for spans in (TREE, TREE[:2], TREE[:3]):
            results = results_and_expected(PackedLayout(spans, CPU), replace(PLAIN, softcap=cap))
            torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert list(attention_kernels._verdicts.values()) == [True] * 3


def failing(*_, **__):
    raise RuntimeError("no kernel image")


def failing_to_compile(*_, **__):
    def backend(graph, inputs):
        raise RuntimeError("No Triton.")

    return torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))


def without_gqa(*arguments, **options):
    return (failing if options.get("enable_gqa") else varlen_by_its_docs)(*arguments, **options)


def without_key_gradient(query, key, *rest, **options):
    return varlen_by_its_docs(query, key.detach() + 0 * key, *rest, **options)


def without_window(*arguments, **options):
    return varlen_by_its_docs(*arguments, **options | {"window_size": (-1, 0)})


def without_cap(*arguments, **options):
    return torch_flex.flex_attention(*arguments, **options | {"score_mod": None})


def without_lse_gradient(*arguments, **options):
    output, aux = torch_flex.flex_attention(*arguments, **options)
    return output, aux._replace(lse=aux.lse.detach())


def failing_when_long(query, *rest, **options):
    return (failing if query.shape[2] > 512 else torch_flex.flex_attention)(query, *rest, **options)


@pytest.mark.parametrize(
    ("kernel", "params", "logged"),
    [
        (without_gqa, PLAIN, ["shared key heads, which is slower: no kernel image"]),
        (without_key_gradient, PLAIN, ["shared key heads", "variable-length kernel"]),
        (without_window, PLAIN, ["differs", "differs"]),
        (without_cap, replace(PLAIN, softcap=50.0), ["FlexAttention, which is slower: its result"]),
        (without_lse_gradient, SINKS, ["differs"]),
        (failing_when_long, CAPPED, ["no kernel image"]),
        (failing_to_compile, CAPPED, ["which is slower: No Triton."]),
    ],
)
def test_a_kernel_that_differs_or_fails_is_dropped_once(
    on_gpu, caplog, monkeypatch, kernel, params, logged
):
    monkeypatch.setattr(
        "raytune_llm.models.kernel_check.tolerance", lambda _: 0.08
    )  # as in 16 bits
    on_gpu(kernel, kernel)
    assert_right(params)
    assert_right(params)
    assert all(part in line for part, line in zip(logged, logged_by_us(caplog), strict=True))


def test_lack_of_memory_drops_no_kernel(on_gpu):
    on_gpu(lambda *_, **__: torch.empty(2**58))
    with pytest.raises(RuntimeError, match="allocate memory"):
        assert_right(PLAIN)
    assert not attention_kernels._verdicts


@pytest.mark.parametrize(
    "architecture", ["llama", "gemma2", pytest.param("gpt_oss", marks=pytest.mark.exhaustive)]
)
def test_the_first_use_may_be_inside_a_checkpointed_layer(on_gpu, caplog, architecture):
    network = tiny.make_model(architecture, head_dim=16)
    groups = tiny.random_groups(0, ((100, [90, 60]), (5, [40])))

    def with_gradients(log_probs):
        return log_probs, torch.autograd.grad(log_probs.mean(), list(network.parameters()))

    expected = with_gradients(tiny.own_scored_log_probs(network, groups))
    calls = on_gpu(flexible=torch.compile(torch_flex.flex_attention, backend="aot_eager"))
    model, state = LanguageModel(network), torch.get_rng_state()
    model.enable_gradient_checkpointing()
    found = with_gradients(model.train()(make_batch(groups, CPU)).log_probs)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
    assert calls and not logged_by_us(caplog) and torch.equal(state, torch.get_rng_state())


@pytest.fixture
def compilations(monkeypatch, request):
    """`torch.compile` leaves each function as it is, as under `TORCHDYNAMO_DISABLE=1`."""
    functions = []
    flex._compiled.cache_clear()
    request.addfinalizer(flex._compiled.cache_clear)
    monkeypatch.setattr(torch, "compile", lambda given, **_: functions.append(given) or given)
    return functions


def test_flex_attention_does_not_run_uncompiled(compilations, monkeypatch, caplog):
    """It would keep the scores of all pairs of tokens in the micro-batch."""
    monkeypatch.setattr(
        packed_layout, "suits_varlen_kernel", lambda q, v, params, _: params.is_plain
    )
    monkeypatch.setattr(attention_kernels, "_verdicts", {})
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    assert_right(CAPPED)
    assert logged_by_us(caplog) == [
        "Attention does without FlexAttention, which is slower: `torch.compile` is turned off."
    ]


def test_each_device_has_its_own_limit_of_recompiles(compilations):
    """A frozen model may be spread over eight GPUs, and torch compiles once for each."""
    for device in ("cpu", "meta", "cpu"):
        states = torch.zeros(1, 2, 128, 16, device=device)
        with pytest.raises(RuntimeError, match="turned off"):
            flex.attend_flexibly(states, states, states, None, CAPPED)
    assert len({each.__code__ for each in compilations}) == len(compilations) == 2
