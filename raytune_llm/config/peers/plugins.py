"""The reward functions that ms-swift's `external_plugins` register, found without running them."""

import ast
from importlib.util import find_spec

from raytune_llm.config.parse import as_list
from raytune_llm.config.paths import user_path
from raytune_llm.config.peers.state import Translation
from raytune_llm.errors import UserError


def name_plugin_rewards(state: Translation) -> None:
    if "external_plugins" not in state.keys:
        return
    files, given = as_list(state.keys.pop("external_plugins")), state.keys.get("reward_funcs")
    rewards = as_list(given)
    if not (isinstance(files, list | tuple) and isinstance(rewards, list | tuple)):
        raise UserError("`external_plugins` and `reward_funcs` each need a list of names.")
    found: dict[str, str] = {}
    for file in map(str, files):
        statements = _statements(file)
        registered = _registered_rewards(file, statements)
        if not any(str(name) in registered for name in rewards):
            state.refuse(
                "external_plugins",
                f"Only rewards are taken from a plugin, and {file} registers none of "
                "`reward_funcs`. Name your code as file.py:function, and your rows in `dataset`.",
            )
        elif any(map(_imports_swift, statements)) and not find_spec("swift"):
            used = [registered[str(name)] for name in rewards if str(name) in registered]
            state.refuse(
                "external_plugins",
                f"{file} imports ms-swift, which is not installed. Install it, or remove what "
                f"uses `swift` and `orms`, and give {','.join(used)} in `reward_funcs` instead.",
            )
        found |= registered
    if (named := [found.get(str(name), name) for name in rewards]) != list(rewards):
        state.put("reward_funcs", named, "external_plugins")


def _statements(file: str) -> list[ast.stmt]:
    try:
        return ast.parse(user_path(file).read_bytes()).body
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot read {user_path(file)} of `external_plugins`: {cause}.") from None


def _imports_swift(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import(names=aliases):
            return any(alias.name.partition(".")[0] == "swift" for alias in aliases)
        case ast.ImportFrom(module=str(module), level=0):
            return module.partition(".")[0] == "swift"
    return False


def _registered_rewards(file: str, statements: list[ast.stmt]) -> dict[str, str]:
    """Each line such as `orms["name"] = Class`, as name: file.py:Class."""
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign(
                targets=[ast.Subscript(value=ast.Name(id="orms"), slice=ast.Constant(value=name))],
                value=ast.Name(id=function),
            ):
                found[str(name)] = f"{file}:{function}"
    return found
