"""GPTQ and AWQ checkpoints. These need the gptq extra, which brings its own version of torch."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.models import logits, ours
from tests.support.runs import curve, own_loss

pytest.importorskip("gptqmodel")

GROUP = 32
STORED = {"gptq": {"desc_act": False, "sym": True}, "awq": {"zero_point": True, "version": "gemm"}}


def packed(nibbles):
    """Eight to an integer, along the last axis."""
    return (nibbles.long() << 4 * torch.arange(8)).sum(-1).int().contiguous()


def save_with_twin(folder, method):
    """The weights rounded to 4 bits: once packed, and once as a plain model."""
    model = tiny.make_model(hidden_size=128, intermediate_size=256, initializer_range=0.05).half()
    stored = load_file(tiny.save_model(folder / method, model) + "/model.safetensors")
    for name in [key.removesuffix(".weight") for key in stored if "_proj" in key]:
        weight = stored.pop(f"{name}.weight").float().T
        rows, columns = weight.shape
        scales = (weight.reshape(-1, GROUP, columns).abs().amax(1) / 7).half().contiguous()
        steps = scales.float().repeat_interleave(GROUP, 0)
        levels = (weight / steps).round() + 8
        model.get_submodule(name).weight.data = ((levels - 8) * steps).T.half().contiguous()
        zeros = torch.full((rows // GROUP, columns // 8, 8), 7 if method == "gptq" else 8)
        stored |= {f"{name}.scales": scales, f"{name}.qzeros": packed(zeros)}
        if method == "gptq":
            stored[f"{name}.qweight"] = packed(levels.reshape(-1, 8, columns).mT)
            stored[f"{name}.g_idx"] = (torch.arange(rows) // GROUP).int()
        else:
            stored[f"{name}.qweight"] = packed(
                levels.reshape(rows, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
            )
    save_file(stored, folder / method / "model.safetensors", {"format": "pt"})
    config = folder / method / "config.json"
    quantization = {"quant_method": method, "bits": 4, "group_size": GROUP} | STORED[method]
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization})
    )
    return folder / method, tiny.save_model(folder / "twin", model)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("method", STORED)
def test_a_quantised_checkpoint_trains_as_its_dequantised_twin_would(
    train, tmp_path, method, dtype
):
    base, twin = save_with_twin(tmp_path, method)
    keys = {"model_name_or_path": base, "torch_dtype": dtype, "global_batch_size": 11}
    with torch.compiler.set_stance("force_eager"):
        folder = train("sft", max_steps=4, save_steps=3, **keys)
        reloaded = logits(ours(folder))
    assert curve(folder)[-1] < curve(folder)[0] - 0.3

    def on_twin(adapter):
        model = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)

    (loss := own_loss(oracle := on_twin(folder / "checkpoint-3"), tiny.sft_rows(11))).backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in oracle.parameters() if w.requires_grad])
    last = tiny.read_log(folder)[-1]
    assert (last["loss"], last["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=0.02)
    assert (reloaded - logits(on_twin(folder))).abs().max() < 0.02
