"""What only a device other than the CPU sets off, on the virtual ones of `support/devices.py`."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from raytune_llm.models.attention import AttentionParams, Window, attend
from raytune_llm.models.decoder_check import DecoderCheck
from tests.support import tiny
from tests.support.devices import VirtualDevices, virtual_gpus


class _Built(Exception):
    pass


def test_the_layout_is_probed_as_it_will_train_and_the_masters_stay_exact(train, monkeypatch):
    hardware, probed, try_packed = virtual_gpus(1, torch.bfloat16), [], DecoderCheck.try_packed

    def noting(check):
        probed.append((check._model.device, check._model.dtype))
        return try_packed(check)

    def stop(model, *_, **__):
        raise _Built(model)

    monkeypatch.setattr(DecoderCheck, "try_packed", noting)
    monkeypatch.setattr("raytune_llm.worker.Learner", stop)
    with VirtualDevices(), pytest.raises(_Built) as built:
        train("sft", adjust=lambda c: replace(c, hardware=hardware), finetuning_type="full")
    (model,) = built.value.args
    assert probed == [(hardware.device, torch.bfloat16)] and model.decoder.is_packed
    stored = tiny.make_model().state_dict()
    torch.testing.assert_close(model.network.state_dict(), stored, atol=0, rtol=0)


@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (12, 12), (24, 10)])
@pytest.mark.parametrize(("queries", "window"), [(9, None), (4, None), (9, Window(3))])
def test_a_gpus_attention_suits_the_memory_efficient_kernel(
    monkeypatch, size, value_size, queries, window
):
    """The conditions are those of `can_use_mem_efficient_attention` in torch's sdp_utils.cpp."""
    sdpa, calls = F.scaled_dot_product_attention, []

    def checked(*given, enable_gqa, **options):
        calls.append(given)
        assert len({each.shape[1] for each in given[:3]}) == 1 and not enable_gqa
        assert all(each.shape[-1] % 8 == 0 and each.stride(-1) == 1 for each in given[:3])
        return sdpa(*given, **options)

    torch.manual_seed(0)
    inputs = (
        torch.randn(1, 4, queries, size),
        *(torch.randn(1, 2, 9, n) for n in (size, value_size)),
    )
    distance = torch.arange(9 - queries, 9)[:, None] - torch.arange(9)
    visible = (distance >= 0) & (distance < (window.size if window else 9))
    expected = sdpa(*inputs, visible, scale=0.3, enable_gqa=True)

    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    with VirtualDevices():
        params = AttentionParams(0.3, window, 0.0, None, None)
        found = attend(*(each.to("cpu:0") for each in inputs), params)
    assert calls
    torch.testing.assert_close(found, expected)
