"""Keys about workers, evaluation and trackers whose meaning depends on other keys."""

import math
import os

from raytune_llm.config.parse import as_list
from raytune_llm.config.peers.draft import Draft
from raytune_llm.config.peers.untyped import plain, switch
from raytune_llm.errors import UserError

_USUAL_INTERVAL = 500  # of transformers, for logging and for saving


def count_workers(draft: Draft) -> None:
    """A script for ms-swift sizes its batches for the processes that these variables start."""
    if not draft.is_swift or "num_workers" in draft.keys or not os.environ.get("NPROC_PER_NODE"):
        return
    given = {name: text for name in ("NPROC_PER_NODE", "NNODES") if (text := os.environ.get(name))}
    for name, text in given.items():
        if not (text.isdecimal() and int(text)):
            raise UserError(f"{name} is {text!r}. Make it 1 or more, or set `num_workers`.")
    draft.put("num_workers", math.prod(map(int, given.values())), " x ".join(given))


def add_swanlab(draft: Draft) -> None:
    if "use_swanlab" not in draft.keys:
        return
    if not switch("use_swanlab", draft.keys["use_swanlab"]):
        draft.skip("use_swanlab")
    elif isinstance(others := as_list(draft.keys.get("report_to")), list | tuple):
        del draft.keys["use_swanlab"]
        draft.put("report_to", [*others, "swanlab"], "use_swanlab")


def schedule_evaluation(draft: Draft) -> None:
    keys, name = draft.keys, draft.name("eval_strategy")
    if draft.name("val_size") == "split_dataset_ratio" and draft.is_on("eval_dataset"):
        draft.drop("val_size", f"`{draft.name('eval_dataset')}` is set")
    if "eval_strategy" not in keys:
        return

    strategy = "no" if plain(keys["eval_strategy"]) == "0" else keys["eval_strategy"]
    if strategy not in ("no", "steps", "epoch"):
        draft.refuse("eval_strategy", "Choose one of: no, steps, epoch.")
        return
    if strategy != "steps":
        draft.drop("eval_steps", f"`{name}` is {strategy}")
    if strategy != "no" and "do_eval" in keys and not draft.is_on("do_eval"):
        draft.drop("do_eval", f"`{name}` is {strategy}")  # as in transformers
    if strategy == "no" and "do_eval" not in keys:
        del keys["eval_strategy"]
        draft.put("do_eval", False, f"{name}: no")
    elif strategy == "no" and draft.is_on("do_eval"):
        draft.drop("eval_strategy", "`do_eval` evaluates after each epoch")
    elif strategy == "steps" and "eval_steps" not in keys:
        del keys["eval_strategy"]
        like = "save_steps" if draft.is_swift else "logging_steps"
        draft.put("eval_steps", keys.get(like, _USUAL_INTERVAL), f"{name}: steps")
        draft.of_peer.add("eval_steps")
    else:
        draft.skip("eval_strategy")


def allow_for_no_held_out_rows(draft: Draft) -> None:
    keys = draft.keys
    if draft.is_on("val_size") or draft.is_on("eval_dataset"):
        return
    actions = [
        key for key in ("do_eval", "do_predict") if key in draft.of_peer and draft.is_on(key)
    ]
    if actions and "dataset" in keys and not (draft.is_on("do_train") or draft.is_swift):
        # Early LLaMA-Factory evaluates `dataset` when it does not train.
        for given, ours in (("dataset", "eval_dataset"), ("split", "eval_split")):
            if given in keys:
                keys[ours], draft.spelled[ours] = keys.pop(given), given
        return
    reason = "neither `val_size` nor `eval_dataset` is set"
    for key in ("eval_steps", "eval_on_start", "do_eval"):
        if key in draft.of_peer and draft.is_on(key):
            draft.drop(key, reason)
    if (name := draft.name("eval_strategy")) in draft.needless:
        draft.needless.remove(name)
        draft.idle[name] = reason
