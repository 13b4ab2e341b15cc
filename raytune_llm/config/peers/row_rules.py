"""Rules for peers' keys about the datasets, whose meaning depends on other keys."""

import re

from raytune_llm.config.parse import as_list, as_mapping
from raytune_llm.config.paths import user_path
from raytune_llm.config.peers.state import Translation
from raytune_llm.config.peers.values import names, switch

_SAMPLED = re.compile(r"(.+)#(\d+)")
# What ms-swift's `columns` may rename a column to, and the field that it is here.
_SWIFT_FIELDS = {"query": "prompt", "rejected_response": "rejected", "label": "kto_tag"} | {
    name: name for name in names("response system messages history tools margin")
}


def refuse_remote_registry(state: Translation) -> None:
    if str(state.keys.get("dataset_dir")).startswith("REMOTE:"):
        state.refuse("dataset_dir", "Download that repository, and give its folder.")


def translate_sample_counts(state: Translation) -> None:
    """ms-swift writes `name#N` for N rows of a dataset. Here one number is for all of them."""
    if any(count for _, count in _with_counts(state, "eval_dataset")):
        state.refuse("eval_dataset", "Leave out #N. `max_samples` limits every dataset.")
    datasets = _with_counts(state, "dataset")
    counts = {count for _, count in datasets}
    if not any(counts):
        return
    key = "num_samples" if state.stage else "max_samples"
    if len(counts) > 1:
        advice = "Give all the same #N, or give each a `num_samples` in dataset_info.json."
        state.refuse("dataset", advice)
        return
    state.keys["dataset"], cause = [name for name, _ in datasets], f"#{datasets[0][1]}"
    if key in state.keys:
        state.ignored[cause] = f"`{key}` is set"
    else:
        state.put(key, datasets[0][1], cause)


def _with_counts(state: Translation, key: str) -> list[tuple[str, str]]:
    """Each name, and its N if it has one."""
    given, found = as_list(state.keys.get(key)), []
    for name in map(str, given if isinstance(given, list) else ()):
        match = _SAMPLED.fullmatch(name)
        found.append((match[1], match[2]) if match and not user_path(name).exists() else (name, ""))
    return found


def invert_columns(state: Translation) -> None:
    """ms-swift's `columns` maps a column to its new name; ours maps a field to its column."""
    if not (state.is_swift and "columns" in state.from_peer and state.is_on("columns")):
        return
    given = {old: str(new) for old, new in as_mapping(state.keys["columns"], "columns").items()}
    if given.get("answer") == "solution":
        del given["answer"]
        state.keys["columns"] = given
        state.ignored["columns.answer"] = (
            "the built-in rewards read `answer` too, and your own must take it by that name"
        )
    if given and set(given.values()) <= _SWIFT_FIELDS.keys():
        state.put("columns", {_SWIFT_FIELDS[new]: old for old, new in given.items()}, "columns")


def mix_datasets(state: Translation) -> None:
    """ms-swift interleaves exactly when it has probabilities."""
    if state.name("mix_strategy") == "stopping_strategy" and not state.is_on("interleave_probs"):
        state.drop("mix_strategy", "without `interleave_prob` the datasets are concatenated")
    is_swifts = state.name("interleave_probs") == "interleave_prob"
    if is_swifts and state.is_on("interleave_probs") and "mix_strategy" not in state.keys:
        state.put("mix_strategy", "interleave_under", "interleave_prob")


def translate_neat_packing(state: Translation) -> None:
    if "neat_packing" not in state.keys:
        return
    if switch("neat_packing", state.keys["neat_packing"]):
        del state.keys["neat_packing"]
        state.put("packing", True, "neat_packing")
    else:
        state.drop("neat_packing", "packed rows never attend to each other")


def leave_prompts_unpacked(state: Translation) -> None:
    if state.stage in ("ppo", "grpo", "gkd") and "packing" in state.from_peer:
        reason = f"a step of {state.stage} is a number of rows, and not of packed sequences"
        state.drop("packing", reason)
