"""The architectures that we write ourselves: their metadata and weights as llama.cpp wants them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from raytune_llm.errors import UserError

Metadata = dict[str, Any]  # by GGUF's keys. Here they lack the architecture's name in front.


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    # Values of the config that llama.cpp takes for granted.
    assumes: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    metadata: Callable[[Any], Metadata] = lambda config: {}
    weight: Callable[[Any, str, Tensor], Tensor] = lambda config, name, weight: weight

    def describe(self, config: Any) -> Metadata:
        for key, value in self.assumes.items():
            _require(getattr(config, key, value) == value, f"{key}: {getattr(config, key, '')}")
        common = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": _head_size(config),
            "attention.value_length": _head_size(config),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }
        every = common | self._rope(config) | self.metadata(config)
        return {f"{self.name}.{key}": value for key, value in every.items()}

    def rope_divisors(self, config: Any) -> Tensor | None:
        """Llama 3's scaling is stored as a tensor, by which each frequency is divided."""
        if (rope := _rope_of(config))["rope_type"] != "llama3":
            return None
        size = _head_size(config)
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        return plain / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]

    def _rope(self, config: Any) -> Metadata:
        rope = _rope_of(config)
        kind, share = rope["rope_type"], rope.get("partial_rotary_factor", 1)
        found = {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": int(_head_size(config) * share),
        }
        if kind == "default" or (kind, self.name) == ("llama3", "llama"):
            return found
        _require(kind in ("linear", "yarn"), f"RoPE scaling of the type {kind}")
        found |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        if kind == "yarn":
            for key, usual in _USUAL_YARN.items():
                _require(rope.get(key) in (None, usual), f"YaRN's {key}: {rope.get(key)}")
            found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        return found


_USUAL_YARN: dict[str, Any] = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_USUAL_YARN |= dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim"])


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise UserError(f"the built-in writer does not take {what}")


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rope_of(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention") or config.rope_parameters


def _require_period(config: Any, period: int) -> None:
    full = [kind == "full_attention" for kind in config.layer_types]
    expected = [(number + 1) % period == 0 for number in range(len(full))]
    _require(full == expected, f"`layer_types` other than full attention in each {period}th")


def _llama_weight(config: Any, name: str, weight: Tensor) -> Tensor:
    """Its RoPE turns neighbouring pairs, where transformers pairs a head's two halves."""
    if ".q_proj." in name or ".k_proj." in name:
        return weight.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    return weight


def _mistral_metadata(config: Any) -> Metadata:
    """llama.cpp has no sliding window for it, so it is the same model only inside one window."""
    window = config.sliding_window or config.max_position_embeddings
    return {"context_length": min(window, config.max_position_embeddings)}


def _gemma3_metadata(config: Any) -> Metadata:
    _require_period(config, 6)
    # llama.cpp knows the 27B model, whose attention has another scale, by its depth.
    is_27b, local = config.num_hidden_layers == 62, config.rope_parameters["sliding_attention"]
    scalar = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    _require(config.query_pre_attn_scalar == scalar, "this `query_pre_attn_scalar`")
    _require(local["rope_type"] == "default", "RoPE scaling in sliding-window layers")
    return {
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base_swa": float(local["rope_theta"]),
        "rope.local.freq_base": float(local["rope_theta"]),  # Ollama's name for it
    }


def _gemma3_weight(config: Any, name: str, weight: Tensor) -> Tensor:
    return weight + 1 if name.endswith("norm.weight") else weight  # its norms are centred on 0


def _qwen35_metadata(config: Any) -> Metadata:
    period = [*config.layer_types, "full_attention"].index("full_attention") + 1
    _require_period(config, period)
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    return {
        "full_attention_interval": period,
        "rope.dimension_sections": [*sections, 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def _qwen35_weight(config: Any, name: str, weight: Tensor) -> Tensor:
    part = name.partition(".linear_attn.")[2].removesuffix(".weight")
    if not part:
        return _gemma3_weight(config, name, weight)
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads

    def tiled(rows: Tensor) -> Tensor:
        """In llama.cpp value head i reads key head i % keys. Here a key head's own adjoin."""
        return rows.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)

    if part in ("in_proj_qkv", "conv1d"):
        start, weight = 2 * keys * config.linear_key_head_dim, weight.flatten(1)
        return torch.cat([weight[:start], tiled(weight[start:])])
    if part == "out_proj":
        return tiled(weight.T).T
    if part == "norm":
        return weight
    return tiled(-weight.exp() if part == "A_log" else weight)


_QWEN = {"hidden_act": "silu", "attention_bias": False, "use_sliding_window": False}
_GEMMA3 = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}

# By the `model_type` of the language model. On text alone, M-RoPE is plain RoPE.
ARCHITECTURES = {
    "llama": Architecture("llama", weight=_llama_weight),
    "mistral": Architecture("llama", metadata=_mistral_metadata, weight=_llama_weight),
    "qwen2": Architecture("qwen2", _QWEN),
    "qwen3": Architecture("qwen3", _QWEN),
    "qwen3_vl_text": Architecture("qwen3", _QWEN),
    "qwen3_5_text": Architecture("qwen35", _QWEN, _qwen35_metadata, _qwen35_weight),
    "gemma3_text": Architecture(
        "gemma3",
        _GEMMA3 | {"final_logit_softcapping": None, "use_bidirectional_attention": False},
        _gemma3_metadata,
        _gemma3_weight,
    ),
}
