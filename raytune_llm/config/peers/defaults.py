"""A key that a peer's config leaves unset has our default. The user is told where it differs."""

from raytune_llm.config.peers.draft import Draft
from raytune_llm.config.peers.untyped import names

# The key, the peer's default, ours, and the stages or tuners that it matters in (default: all).
_LLAMA_FACTORY = [
    ("do_train", "false", "true", ""),
    ("learning_rate", "5e-5", "1e-4 for an adapter, else 1e-5", ""),
    ("kl_coef", "0.2", "0.05", "ppo"),
    ("ppo_target", "6", "off", "ppo"),
    ("temperature", "0.95", "0.9", "ppo"),
    ("top_p", "0.7", "1", "ppo"),
    ("top_k", "50", "off", "ppo"),
]
_SWIFT = [
    ("stage", "dpo under `swift rlhf`", "sft", ""),
    ("lr_scheduler_type", "cosine", "linear", ""),
    ("weight_decay", "0.1", "0", ""),
    ("adam_beta2", "0.95", "0.999", ""),
    ("per_device_train_batch_size", "1", "8", ""),
    (
        "gradient_accumulation_steps",
        "enough for 16 rows",
        "1",
        "pt sft rm dpo kto orpo simpo cpo ppo gkd",
    ),
    ("cutoff_len", "the model's limit", "2048", ""),
    ("lora_alpha", "32", "twice the rank", "lora"),
    ("critic", "reward_model", "head", "ppo"),
]


def tell_of_defaults(draft: Draft) -> None:
    if draft.is_swift:
        peer, defaults = "ms-swift", _SWIFT
    elif "stage" in draft.of_peer and "dataset" in draft.keys:
        peer, defaults = "LLaMA-Factory", _LLAMA_FACTORY
    else:
        return
    run = {draft.stage, str(draft.keys.get("finetuning_type", "lora"))}
    for key, theirs, ours, where in defaults:
        if key not in draft.keys and (not where or run & set(names(where))):
            draft.changes.append(f"unset: {key} is {ours} here, and {theirs} in {peer}")
