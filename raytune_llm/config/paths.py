"""Resolving and checking the paths and URLs that a user gives."""

import os
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from raytune_llm.errors import UserError, redact


def user_path(name: str | Path) -> Path:
    """An absolute path from one that a user typed. `Path.expanduser` raises on an unknown user."""
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111


def user_text(path: Path, kind: str) -> str:
    """The text of a file that the user named. `kind` is what errors call it."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"The {kind} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(f"Cannot read the {kind} {path}: {cause}.") from None


def user_folder(name: str) -> str:
    """A URI unchanged, or an absolute path. A URI with credentials is refused."""
    if "://" not in name:
        return str(user_path(name))
    uri = urlsplit(name)
    if uri.password or redact(name) != name:
        raise UserError(
            f"A {uri.scheme}:// URI with a key in it would be logged and saved. Give the key in "
            "the environment, as AWS_SECRET_ACCESS_KEY or the like."
        )
    return str(user_path(unquote(uri.path))) if uri.scheme == "file" else name


def is_temporary_copy(name: str) -> bool:
    """Whether the path is in a job's copy of its `--working-dir`, which Ray deletes."""
    return (
        "://" not in name and "runtime_resources" in Path(os.path.realpath(user_path(name))).parts
    )


def output_path(key: str, name: str) -> str:
    """`user_folder` for an output, refusing a place that Ray deletes when the job ends."""
    if is_temporary_copy(path := user_folder(name)):
        raise UserError(
            f"`{key}` ({name}) is in Ray's temporary copy of --working-dir, where the result "
            "would be deleted. Give an absolute path outside it."
        )
    return path


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def saves_folder() -> str:
    """The default parent of run folders. It avoids a Ray job's temporary `--working-dir`."""
    usual = "~/raytune-llm/saves" if is_temporary_copy("saves") else "saves"
    return os.environ.get("RAYTUNE_LLM_SAVES") or usual


def new_run_folder(name: str) -> str:
    root, mark, options = saves_folder().partition("?")
    return f"{root.rstrip('/')}/{name}-{datetime.now():%Y%m%d-%H%M%S}{mark}{options}"


def refuse_password(url: str) -> None:
    """Refuses a server URL with credentials, since the URL is saved with the run."""
    try:
        has_password = "@" in urlsplit(url).netloc
    except ValueError as error:
        raise UserError(f"A server's URL is not valid: {error}.") from None
    if has_password:
        raise UserError("A server's URL is saved with the run. Give its key as `server_api_key`.")
