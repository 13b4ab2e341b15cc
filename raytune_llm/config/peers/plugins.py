"""The reward functions that ms-swift's `external_plugins` register, found without running them."""

import ast

from raytune_llm.config.option import user_path
from raytune_llm.config.parse import as_list
from raytune_llm.config.peers.draft import Draft
from raytune_llm.errors import UserError


def name_plugin_rewards(draft: Draft) -> None:
    if "external_plugins" not in draft.keys:
        return
    files, given = as_list(draft.keys.pop("external_plugins")), draft.keys.get("reward_funcs")
    rewards = as_list(given)
    if not (isinstance(files, list | tuple) and isinstance(rewards, list | tuple)):
        raise UserError("`external_plugins` and `reward_funcs` each need a list of names.")
    found: dict[str, str] = {}
    for file in map(str, files):
        registered = _registered_rewards(file)
        if not any(str(name) in registered for name in rewards):
            draft.refuse(
                "external_plugins",
                f"Only rewards are taken from a plugin, and {file} registers none of "
                "`reward_funcs`. Name your code as file.py:function, and your rows in `dataset`.",
            )
        found |= registered
    if (named := [found.get(str(name), name) for name in rewards]) != list(rewards):
        draft.put("reward_funcs", named, "external_plugins")


def _registered_rewards(file: str) -> dict[str, str]:
    """Each line such as `orms["name"] = Class`, as name: file.py:Class."""
    try:
        statements = ast.parse(user_path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot read {user_path(file)} of `external_plugins`: {cause}.") from None
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign(
                targets=[ast.Subscript(value=ast.Name(id="orms"), slice=ast.Constant(value=name))],
                value=ast.Name(id=function),
            ):
                found[str(name)] = f"{file}:{function}"
    return found
