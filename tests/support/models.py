"""Loading trained models, with raytune-llm and with plain libraries, and comparing their logits."""

import json
from dataclasses import replace

import peft
import torch
import transformers

from raytune_llm.engines.base import Backend
from raytune_llm.models.find import find_model
from raytune_llm.models.hardware import Hardware
from raytune_llm.models.loading import load_frozen
from tests.support import tiny

IDS = torch.arange(40, 70)[None]


class Watched(Backend):
    """Keeps the model that a run trains, and its weights as they were."""

    def engine(self, model, optimizer, hardware):
        engine = super().engine(model, optimizer, hardware)
        self.network = model.network
        self.before = {name: w.detach().clone() for name, w in self.network.named_parameters()}
        return engine

    def __call__(self, context):
        return replace(context, backend=self)


@torch.no_grad()
def logits(model):
    model.set_attn_implementation("eager")
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model.eval()(input_ids=IDS).logits


def reloaded(folder, keys=None):
    """With plain PEFT or transformers."""
    if not (folder / "adapter_config.json").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = {}
    if bits := (keys or {}).get("quantization_bit"):
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=bits == 4,
            load_in_8bit=bits == 8,
            bnb_4bit_quant_type=keys.get("quantization_type", "nf4"),
            bnb_4bit_use_double_quant=keys.get("double_quantization", True),
        )
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)


CPU = Hardware.detect("float32", gpu=False)


def ours(folder, **keys):
    return load_frozen(find_model(tiny.named(folder, **keys)), CPU)


def merged_in_order(*adapters, base=None):
    """By plain PEFT, which is handed the config that an adapter on a changed base withholds."""
    model = base or tiny.make_model()
    for adapter in adapters:
        stored = json.loads((adapter / "adapter_config.json").read_text())
        config = peft.get_peft_config(stored.get("adapter_on_changed_base", stored))
        model = peft.PeftModel.from_pretrained(model, adapter, config=config).merge_and_unload()
    return model


def assert_same_logits(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=2e-4, rtol=0)
