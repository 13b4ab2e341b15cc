"""The data files that a path, a folder, a glob or a URI stands for."""

import json
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from glob import has_magic
from typing import Any
from urllib.parse import unquote, urlsplit

from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from raytune_llm.data.sources.files import DataFile, format_of
from raytune_llm.errors import UserError, first_line, some_of, without_secrets
from raytune_llm.storage.location import Location, open_filesystem

log = logging.getLogger(__name__)

_SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
}
# What `datasets`, ModelScope and people keep beside the data.
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e)(\.txt)?|(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{8}.*\.arrow"
)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*\.parquet")  # as `push_to_hub` names a split's files


def find_files(name: str, splits: Sequence[str]) -> tuple[DataFile, ...]:
    """The data files at a path, if any. A folder gives the first of `splits` that it has."""
    filesystem, path = open_filesystem(name)
    try:
        info = filesystem.get_file_info(path)
        if info.type == FileType.Directory:
            sizes = _in_folder(filesystem, path.rstrip("/"), splits)
        elif info.type == FileType.NotFound:
            sizes = _matching(filesystem, path) if has_magic(path) else {}
        else:
            sizes = {path: info.size or 0}
    except OSError as error:
        raise UserError(f"Cannot open {name}: {first_line(error)}") from None
    root = posixpath.commonpath(map(posixpath.dirname, sizes)) if sizes else ""

    def folder_of(file: str) -> str:
        """Without a URI's credentials, since the paths of images are cached and shown."""
        if isinstance(filesystem, LocalFileSystem):
            return posixpath.dirname(file)
        bucket = path.rstrip("/").removesuffix(unquote(urlsplit(name).path).rstrip("/"))
        store = Location(Location(without_secrets(name)).store)
        return (store / posixpath.dirname(file).removeprefix(bucket)).name

    return tuple(
        DataFile(filesystem, each, each[len(root) :].lstrip("/"), size, folder_of(each))
        for each, size in sizes.items()
    )


def _matching(filesystem: FileSystem, pattern: str) -> dict[str, int]:
    """The size of each file, by path, in order."""
    found = ArrowFSWrapper(filesystem, skip_instance_cache=True).glob(pattern, detail=True)
    files = (path for path, info in found.items() if info["type"] == "file")
    paths = sorted(path for path in files if _is_data(posixpath.basename(path)))
    return {path: found[path]["size"] for path in _saved(filesystem, paths)}


def _in_folder(filesystem: FileSystem, folder: str, splits: Sequence[str]) -> dict[str, int]:
    """The size of each file, by path, in order."""
    found = filesystem.get_file_info(FileSelector(folder, recursive=True))
    sizes = {info.path[len(folder) + 1 :]: info.size for info in found if info.is_file}
    paths = _saved(filesystem, [f"{folder}/{name}" for name in sorted(filter(_is_data, sizes))])
    names = [path[len(folder) + 1 :] for path in paths]
    if not names:
        raise UserError(f"The folder {folder} holds no data file.")

    saved_splits = _listed(filesystem, f"{folder}/dataset_dict.json", "splits")
    if saved_splits is not None:  # an earlier save may have left others
        names = [name for name in names if name.partition("/")[0] in saved_splits]
    chosen = _of_one_split(_of_split(names, splits), splits, is_saved=saved_splits is not None)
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
    return {f"{folder}/{name}": sizes[name] for name in chosen}


def _saved(filesystem: FileSystem, paths: list[str]) -> list[str]:
    """Without the Arrow files that `map` or an earlier save left in a `save_to_disk` folder."""
    arrow_files, others = {path for path in paths if path.endswith(".arrow")}, set()
    for folder in set(map(posixpath.dirname, arrow_files)):
        if (files := _listed(filesystem, f"{folder}/state.json", "_data_files")) is None:
            continue
        own = {f"{folder}/{file['filename']}" for file in files}
        for info in filesystem.get_file_info(sorted(own)):
            if not info.is_file:
                raise UserError(f"{info.path} is missing, and state.json lists it. Copy it there.")
        others |= {path for path in arrow_files if posixpath.dirname(path) == folder} - own
    return [path for path in paths if path not in others]


def _listed(filesystem: FileSystem, path: str, key: str) -> list[Any] | None:
    """A list in one of the JSON files that `save_to_disk` writes, if there is that file."""
    if not filesystem.get_file_info(path).is_file:
        return None
    try:
        with filesystem.open_input_stream(path) as file:
            return dict(json.load(file)).get(key)
    except (ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


def _of_one_split(names: list[str], splits: Sequence[str], is_saved: bool) -> list[str]:
    """Narrows to one split: `train_sft` and `train_prefs` may overlap, and are not both `train`."""
    files = defaultdict(list)
    for name in names:
        shard = _SHARD.fullmatch(posixpath.basename(name))
        files[name.partition("/")[0] if is_saved else shard and shard[1]].append(name)
    if len(files) < 2 or None in files:
        return names
    if exact := [split for split in splits if split in files]:
        return files[exact[0]]
    raise UserError(
        f"The splits {some_of(map(str, files))} all fit. Choose one with `split` or `eval_split`."
    )


def _is_data(name: str) -> bool:
    parts = name.lower().split("/")
    is_hidden = any(part.startswith((".", "__")) for part in parts)
    return bool(format_of(name)) and not is_hidden and not _NOT_DATA.fullmatch(parts[-1])


def _of_split(names: list[str], splits: Sequence[str]) -> list[str]:
    """A split's files, by the words in their names. A test file is never taken for training."""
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
