"""Rules for peers' keys about workers, evaluation and trackers, and for their defaults."""

import math
import os

from raytune_llm.config.parse import as_list
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import names, plain, switch
from raytune_llm.errors import UserError

_TRANSFORMERS_INTERVAL = 500  # its default steps between logs and between saves


# The key, the peer's default, ours, and the stages or tuners that it matters in (default: all).
_LLAMA_FACTORY_DEFAULTS = [
    ("do_train", "false", "true", ""),
    ("learning_rate", "5e-5", "1e-4 for an adapter, else 1e-5", ""),
    ("kl_coef", "0.2", "0.05", "ppo"),
    ("ppo_target", "6", "off", "ppo"),
    ("temperature", "0.95", "0.9", "ppo"),
    ("top_p", "0.7", "1", "ppo"),
    ("top_k", "50", "off", "ppo"),
]
_SWIFT_DEFAULTS = [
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
_TRL_DEFAULTS = [
    ("stage", "the command's or the trainer's", "sft", ""),
    ("finetuning_type", "full", "lora", ""),
    ("learning_rate", "2e-5 in sft, 1e-4 in rm, else 1e-6", "1e-4 for an adapter, else 1e-5", ""),
    ("cutoff_len", "1024 (no limit if it is null)", "2048", "pt sft rm dpo kto orpo simpo cpo"),
    ("cutoff_len", "no limit", "2048", "grpo"),
    ("truncation_strategy", "right", "delete", "sft dpo"),
    ("loss_scale", "all, for rows of `messages`,", "the assistant's turns", "sft"),
    ("lora_rank", "16", "8", "lora"),
    ("lora_alpha", "32", "twice the rank", "lora"),
    ("lora_dropout", "0.05", "0", "lora"),
    ("lora_target", "default", "all", "lora"),
    ("router_aux_loss_coef", "the model's own", "0", "sft dpo kto grpo"),
    ("simpo_gamma", "0.5", "1", "simpo"),
    ("temperature", "1", "0.9", "grpo"),
    ("beta", "0 (RLOO: 0.05)", "0.04", "grpo"),
    ("loss_type", "dapo", "grpo", "grpo"),
    ("beta", "1 for DistillationConfig", "0.5", "gkd"),
    ("lmbda", "1 for DistillationConfig", "0.5", "gkd"),
]
_VERL_DEFAULTS = [
    ("learning_rate", "1e-6", "1e-4 for an adapter, else 1e-5", ""),
    ("lr_scheduler_type", "constant", "linear", ""),
    ("weight_decay", "0.01", "0", ""),
    ("temperature", "1", "0.9", ""),
    ("loss_type", "dapo", "grpo", ""),
]


def count_workers(state: Translation) -> None:
    """A script for ms-swift sizes its batches for the processes that these variables start."""
    if not state.is_swift or "num_workers" in state.keys or not os.environ.get("NPROC_PER_NODE"):
        return
    given = {name: text for name in ("NPROC_PER_NODE", "NNODES") if (text := os.environ.get(name))}
    for name, text in given.items():
        if not (text.isdecimal() and int(text)):
            raise UserError(f"{name} is {text!r}. Make it 1 or more, or set `num_workers`.")
    state.put("num_workers", math.prod(map(int, given.values())), " x ".join(given))


def add_swanlab(state: Translation) -> None:
    if "use_swanlab" not in state.keys:
        return
    if not switch("use_swanlab", state.keys["use_swanlab"]):
        state.skip("use_swanlab")
    elif isinstance(others := as_list(state.keys.get("report_to")), list | tuple):
        del state.keys["use_swanlab"]
        state.put("report_to", [*others, "swanlab"], "use_swanlab")


def schedule_evaluation(state: Translation) -> None:
    keys, name = state.keys, state.name("eval_strategy")
    if state.name("val_size") == "split_dataset_ratio" and state.is_on("eval_dataset"):
        state.drop("val_size", f"`{state.name('eval_dataset')}` is set")
    if "eval_strategy" not in keys:
        return

    strategy = "no" if plain(keys["eval_strategy"]) == "0" else keys["eval_strategy"]
    if strategy not in ("no", "steps", "epoch"):
        state.refuse("eval_strategy", "Choose one of: no, steps, epoch.")
        return
    if strategy != "steps":
        state.drop("eval_steps", f"`{name}` is {strategy}")
    if strategy != "no" and "do_eval" in keys and not state.is_on("do_eval"):
        state.drop("do_eval", f"`{name}` is {strategy}")  # as in transformers
    if strategy == "no" and "do_eval" not in keys:
        del keys["eval_strategy"]
        state.put("do_eval", False, f"{name}: no")
    elif strategy == "no" and state.is_on("do_eval"):
        state.drop("eval_strategy", "`do_eval` evaluates after each epoch")
    elif strategy == "steps" and "eval_steps" not in keys:
        del keys["eval_strategy"]
        like = "save_steps" if state.is_swift else "logging_steps"
        state.put("eval_steps", keys.get(like, _TRANSFORMERS_INTERVAL), f"{name}: steps")
        state.from_peer.add("eval_steps")
    else:
        state.skip("eval_strategy")


def allow_for_no_held_out_rows(state: Translation) -> None:
    keys = state.keys
    if state.is_on("val_size") or state.is_on("eval_dataset"):
        return
    actions = [
        key for key in ("do_eval", "do_predict") if key in state.from_peer and state.is_on(key)
    ]
    trains = state.is_on("do_train") or state.is_swift or state.is_trl
    if actions and "dataset" in keys and not trains:
        # Early LLaMA-Factory evaluates `dataset` when it does not train.
        for given, ours in (("dataset", "eval_dataset"), ("split", "eval_split")):
            if given in keys:
                keys[ours], state.original_names[ours] = keys.pop(given), given
        return
    reason = "neither `val_size` nor `eval_dataset` is set"
    for key in ("eval_steps", "eval_on_start", "do_eval"):
        if key in state.from_peer and state.is_on(key):
            state.drop(key, reason)
    if (name := state.name("eval_strategy")) in state.redundant:
        state.redundant.remove(name)
        state.ignored[name] = reason


def report_differing_defaults(state: Translation) -> None:
    """A key that a peer's config leaves unset gets our default. Reports where the two differ."""
    if state.is_swift:
        peer, defaults = "ms-swift", _SWIFT_DEFAULTS
    elif state.is_verl:
        peer, defaults = "verl", _VERL_DEFAULTS
    elif state.is_trl:
        peer, defaults = "TRL", _TRL_DEFAULTS
    elif "stage" in state.from_peer and "dataset" in state.keys:
        peer, defaults = "LLaMA-Factory", _LLAMA_FACTORY_DEFAULTS
    else:
        return
    run = {state.keys.get("stage", state.stage), str(state.keys.get("finetuning_type", "lora"))}
    for key, theirs, ours, where in defaults:
        if key not in state.keys and (not where or run & set(names(where))):
            state.changes.append(f"unset: {key} is {ours} here, and {theirs} in {peer}")
