"""The data files that a path, a folder, a glob or a URI stands for."""

import logging
import posixpath
import re
from collections.abc import Sequence
from glob import has_magic

from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import FileSelector, FileSystem, FileType

from raytune_llm.data.sources.files import DataFile, format_of
from raytune_llm.errors import UserError, first_line, some_of
from raytune_llm.storage.location import open_filesystem

log = logging.getLogger(__name__)

_SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
}
# What `datasets`, ModelScope and people keep beside the data.
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\.txt)?|(dataset_(infos?|dict)|state)\.json")


def find_files(name: str, splits: Sequence[str]) -> tuple[DataFile, ...]:
    """Nothing if there is no such path. A folder gives the first of `splits` that it has."""
    filesystem, path = open_filesystem(name)
    try:
        kind = filesystem.get_file_info(path).type
        if kind == FileType.Directory:
            paths = _in_folder(filesystem, path.rstrip("/"), splits)
        elif kind == FileType.NotFound:
            paths = _matching(filesystem, path) if has_magic(path) else []
        else:
            paths = [path]
    except OSError as error:
        raise UserError(f"Cannot open {name}: {first_line(error)}") from None
    root = posixpath.commonpath(map(posixpath.dirname, paths)) if paths else ""
    return tuple(DataFile(filesystem, each, each[len(root) :].lstrip("/")) for each in paths)


def _matching(filesystem: FileSystem, pattern: str) -> list[str]:
    found = ArrowFSWrapper(filesystem, skip_instance_cache=True).glob(pattern, detail=True)
    files = (path for path, info in found.items() if info["type"] == "file")
    return sorted(path for path in files if _is_data(posixpath.basename(path)))


def _in_folder(filesystem: FileSystem, folder: str, splits: Sequence[str]) -> list[str]:
    found = filesystem.get_file_info(FileSelector(folder, recursive=True))
    names = [info.path[len(folder) + 1 :] for info in found if info.is_file]
    names = sorted(filter(_is_data, names))
    if not names:
        raise UserError(f"The folder {folder} holds no data file.")

    chosen = _of_split(names, splits)
    if not chosen:
        raise UserError(
            f"{folder} has no file of the split {splits[0]}, only {some_of(names)}. Set `split` "
            "or `eval_split`, or name a file."
        )
    if others := sorted(set(names) - set(chosen)):
        log.info("Reading %s in %s, and not %s.", some_of(chosen), folder, some_of(others))
    if len(kinds := {format_of(name): name for name in chosen}) > 1:
        raise UserError(
            f"{folder} mixes formats: {some_of(kinds.values())}. Choose files with a glob."
        )
    return [f"{folder}/{name}" for name in chosen]


def _is_data(name: str) -> bool:
    parts = name.lower().split("/")
    is_hidden = any(part.startswith((".", "__")) for part in parts)
    return bool(format_of(name)) and not is_hidden and not _NOT_DATA.fullmatch(parts[-1])


def _of_split(names: list[str], splits: Sequence[str]) -> list[str]:
    """A test file that lies beside the training file is never trained on by accident."""
    words = {name: _words(name) for name in names}
    held_out = {"test", "validation"} - set.intersection(*words.values())
    words = {name: own - {"train"} if own & held_out else own for name, own in words.items()}
    for split in splits:
        if "[" in split or not (wanted := _words(split)):
            raise UserError(f"A folder has no split `{split}`. For fewer rows, set `max_samples`.")
        if chosen := [name for name in names if wanted <= words[name]]:
            return chosen
    if "train" not in splits:
        return []
    return [name for name in names if words[name].isdisjoint(_SPLITS.values())]


def _words(name: str) -> set[str]:
    words = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return {_SPLITS.get(re.sub(r"(data|set)+$", "", word), word) for word in words}
