"""Keys about the rows whose meaning depends on other keys."""

import re

from raytune_llm.config.option import user_path
from raytune_llm.config.parse import as_list, as_mapping
from raytune_llm.config.peers.draft import Draft
from raytune_llm.config.peers.untyped import names, switch

_SAMPLED = re.compile(r"(.+)#(\d+)")
# What ms-swift's `columns` may rename a column to, and the field that it is here.
_SWIFT_FIELDS = {"query": "prompt", "rejected_response": "rejected", "label": "kto_tag"} | {
    name: name for name in names("response system messages history tools margin")
}


def refuse_remote_registry(draft: Draft) -> None:
    if str(draft.keys.get("dataset_dir")).startswith("REMOTE:"):
        draft.refuse("dataset_dir", "Download that repository, and give its folder.")


def draw_samples(draft: Draft) -> None:
    """ms-swift writes `name#N` for N rows of a dataset. Here one number is for all of them."""
    if any(count for _, count in _counted(draft, "eval_dataset")):
        draft.refuse("eval_dataset", "Leave out #N. `max_samples` limits every dataset.")
    datasets = _counted(draft, "dataset")
    counts = {count for _, count in datasets}
    if not any(counts):
        return
    key = "num_samples" if draft.stage else "max_samples"
    if len(counts) > 1:
        advice = "Give all the same #N, or give each a `num_samples` in dataset_info.json."
        draft.refuse("dataset", advice)
        return
    draft.keys["dataset"], cause = [name for name, _ in datasets], f"#{datasets[0][1]}"
    if key in draft.keys:
        draft.idle[cause] = f"`{key}` is set"
    else:
        draft.put(key, datasets[0][1], cause)


def _counted(draft: Draft, key: str) -> list[tuple[str, str]]:
    """Each name, and its N if it has one."""
    given, found = as_list(draft.keys.get(key)), []
    for name in map(str, given if isinstance(given, list) else ()):
        match = _SAMPLED.fullmatch(name)
        found.append((match[1], match[2]) if match and not user_path(name).exists() else (name, ""))
    return found


def turn_columns_round(draft: Draft) -> None:
    """ms-swift's go from a column to its new name, and ours from a field to its column."""
    if not (draft.is_swift and "columns" in draft.of_peer and draft.is_on("columns")):
        return
    given = {old: str(new) for old, new in as_mapping(draft.keys["columns"], "columns").items()}
    if given.get("answer") == "solution":
        del given["answer"]
        draft.keys["columns"] = given
        draft.idle["columns.answer"] = (
            "the built-in rewards read `answer` too, and your own must take it by that name"
        )
    if given and set(given.values()) <= _SWIFT_FIELDS.keys():
        draft.put("columns", {_SWIFT_FIELDS[new]: old for old, new in given.items()}, "columns")


def mix_datasets(draft: Draft) -> None:
    """ms-swift interleaves exactly when it has probabilities."""
    if draft.name("mix_strategy") == "stopping_strategy" and not draft.is_on("interleave_probs"):
        draft.drop("mix_strategy", "without `interleave_prob` the datasets are concatenated")
    is_swifts = draft.name("interleave_probs") == "interleave_prob"
    if is_swifts and draft.is_on("interleave_probs") and "mix_strategy" not in draft.keys:
        draft.put("mix_strategy", "interleave_under", "interleave_prob")


def pack_neatly(draft: Draft) -> None:
    if "neat_packing" not in draft.keys:
        return
    if switch("neat_packing", draft.keys["neat_packing"]):
        del draft.keys["neat_packing"]
        draft.put("packing", True, "neat_packing")
    else:
        draft.drop("neat_packing", "packed rows never attend to each other")


def leave_prompts_unpacked(draft: Draft) -> None:
    if draft.stage in ("ppo", "grpo", "gkd") and "packing" in draft.of_peer:
        reason = f"a step of {draft.stage} is a number of rows, and not of packed sequences"
        draft.drop("packing", reason)
