"""Real models' shapes, as folders that hold a config and no weights."""

import transformers

from tests.support import tiny


def _sizes(vocabulary, hidden, intermediate, layers, heads, key_heads, **more):
    return more | {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "max_position_embeddings": 32_768,
    }


QWEN_05B = _sizes(151_936, 896, 4864, 24, 14, 2, tie_word_embeddings=True)
QWEN_7B = _sizes(152_064, 3584, 18_944, 28, 28, 4)  # its weights take 14.2 GiB
QWEN3_8B = _sizes(151_936, 4096, 12_288, 36, 32, 8, head_dim=128)
QWEN3_30B_A3B = _sizes(151_936, 2048, 6144, 48, 32, 4, head_dim=128, moe_intermediate_size=768)
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8}
LLAMA_70B = _sizes(128_256, 8192, 28_672, 80, 64, 8)


def config_only(folder, architecture, **sizes):
    transformers.AutoConfig.for_model(architecture, **sizes).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def reward_config_only(folder, architecture, **sizes):
    name = f"{architecture.capitalize()}ForSequenceClassification"
    return config_only(folder, architecture, num_labels=1, architectures=[name], **sizes)
