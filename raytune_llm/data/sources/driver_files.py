"""Reading a data file as the driver's node has it, from any node.

Another node may lack the file, lack the credentials for it, or have another file of that path. So
it reads the file itself only if it sees the very same one, and otherwise through the driver's node.
"""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow.fs import FileSystem, LocalFileSystem

from raytune_llm.storage.copies import Call, DriverNode
from raytune_llm.storage.location import Location

# Without credentials, a cloud's client may retry for many minutes.
_SECONDS_TO_FIND = 10


class _Identity(NamedTuple):
    size: int
    marks: tuple[Any, ...]


def open_through_driver(filesystem: FileSystem, path: str) -> pa.NativeFile | None:
    """The driver's file. None if this node can open that very file itself."""
    if DriverNode.call is None:
        return None
    identity = _on_driver(_identify, filesystem, path)
    if _identify_here(filesystem, path) == identity:
        return None
    return pa.PythonFile(_DriverFile(filesystem, path, identity), "r")


def caller_for(file: Location) -> Call:
    """Calls a function here if this node sees the driver's file, and otherwise on that node."""
    if DriverNode.call is None or not file.is_local:
        return call
    own = _stamp(file.name)
    return call if own and own == DriverNode.call(_stamp, file.name) else DriverNode.call


def _stamp(path: str) -> _Identity | None:
    with suppress(OSError):
        stat = Path(path).stat()
        return _Identity(stat.st_size, (stat.st_ino, stat.st_ctime_ns, stat.st_mtime_ns))
    return None


def _identify(filesystem: FileSystem, path: str) -> _Identity:
    """Two files can have one size and mtime. Their inodes and ctimes or ETags tell them apart."""
    with filesystem.open_input_file(path) as file:
        if isinstance(filesystem, LocalFileSystem) and (stamp := _stamp(path)):
            return stamp
        tags = [value for key, value in file.metadata().items() if key.lower() == "etag"]
        return _Identity(file.size(), (filesystem.get_file_info(path).mtime_ns, *tags))


def _identify_here(filesystem: FileSystem, path: str) -> _Identity | None:
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(_identify, filesystem, path).result(_SECONDS_TO_FIND)
    except OSError:  # a timeout is one too
        return None
    finally:
        thread.shutdown(wait=False)


class _DriverFile(io.RawIOBase):
    """Each read is a call to the driver's node, so readers should buffer."""

    def __init__(self, filesystem: FileSystem, path: str, identity: _Identity) -> None:
        self._file, self._size, self._at = (filesystem, path, identity), identity.size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._at, 0)
        size = left if size < 0 else min(size, left)
        content = _on_driver(_read, *self._file, self._at, size) if size else b""
        self._at += size
        return content


def _read(filesystem: FileSystem, path: str, identity: _Identity, start: int, size: int) -> bytes:
    with filesystem.open_input_file(path) as file:
        content = file.read_at(size, min(start, file.size()))
    if _identify(filesystem, path) != identity:
        raise OSError("it changed while it was being read.")
    return content


def _on_driver(function: Callable[..., Any], *arguments: Any) -> Any:
    """An OSError comes back as a value, or Ray would put a traceback in its text."""
    assert DriverNode.call is not None
    if isinstance(result := DriverNode.call(_result_or_error, function, *arguments), OSError):
        raise result
    return result


def _result_or_error(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except OSError as error:
        return error
