"""A file or a folder, on a disk or behind any URI that pyarrow opens."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem, copy_files
from safetensors import SafetensorError

from raytune_llm.config.option import user_folder, user_path
from raytune_llm.errors import UserError, first_line

_WITHOUT_FOLDERS = ("s3", "gcs")


class Stamp(NamedTuple):
    size: int
    changed_ns: int


def open_filesystem(name: str) -> tuple[FileSystem, str]:
    if "://" not in name:
        return LocalFileSystem(), str(user_path(name))
    try:
        return FileSystem.from_uri(name)
    except (pa.ArrowException, OSError, ImportError, ValueError) as error:
        raise UserError(f"Cannot open {name}: {first_line(error)}") from None


_open_root = cache(open_filesystem)  # a new S3 client may first look up its bucket's region


@dataclass(frozen=True)
class Location:
    name: str  # an absolute path, or a URI

    @classmethod
    def of(cls, given: str | Path) -> "Location":
        return cls(user_folder(str(given)))

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> "Location":
        return self._at(posixpath.join(self._path, child))

    @property
    def is_local(self) -> bool:
        return "://" not in self.name

    @property
    def parent(self) -> "Location":
        return self._at(posixpath.dirname(self._path))

    @property
    def last_part(self) -> str:
        return posixpath.basename(self._path)

    def holds(self, other: "Location") -> bool:
        """Whether the other is this one, or lies in it."""
        if self.is_local and other.is_local:
            return Path(other.name).resolve().is_relative_to(Path(self.name).resolve())
        in_one_bucket = urlsplit(self.name)[:2] == urlsplit(other.name)[:2]
        return in_one_bucket and f"{other._path}/".startswith(f"{self._path}/")

    def exists(self) -> bool:
        return self._kind() != FileType.NotFound

    def names(self) -> list[str]:
        """Of what a folder holds directly."""
        return sorted(info.base_name for info in self._listed(recursive=False))

    def files(self, recursive: bool = True) -> dict[str, Stamp]:
        """By their paths inside the folder."""
        root = self._opened()[1]
        return {
            info.path[len(root) :].lstrip("/"): Stamp(info.size, info.mtime_ns)
            for info in self._listed(recursive)
            if info.is_file
        }

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """A file that is not there is empty."""
        filesystem, path = self._opened()
        if self._kind() != FileType.File:
            return b""
        with self._failing_to("read"), filesystem.open_input_file(path) as file:
            file.seek(start)
            return file.read(size)

    def write(self, content: bytes) -> None:
        """The file is replaced at once."""
        with self._failing_to("write to"):
            filesystem, path = self._with_parent()
            if self.is_local:
                self._draft.write_bytes(content)
                self._draft.replace(path)
            else:
                with filesystem.open_output_stream(path, compression=None) as file:
                    file.write(content)

    def append(self, content: bytes) -> None:
        """Only on a disk."""
        with self._failing_to("write to"), Path(self.name).open("ab") as file:
            file.write(content)

    def remove(self) -> None:
        filesystem, path = self._opened()
        with self._failing_to("remove"):
            if (kind := self._kind()) == FileType.File:
                filesystem.delete_file(path)
            elif kind == FileType.Directory:
                filesystem.delete_dir(path)

    @contextmanager
    def writing(self, last: Sequence[str] = ()) -> Iterator[Path]:
        """A folder on this disk, whose files are in this one by the end; `last` ones, in order."""
        with self._failing_to("write to"):
            if self.is_local:
                Path(self.name).mkdir(parents=True, exist_ok=True)
                yield Path(self.name)
                return
            with tempfile.TemporaryDirectory(prefix="raytune-llm-") as scratch:
                yield Path(scratch)
                names = Location(scratch).files()
                for name in [*sorted(names.keys() - last), *(n for n in last if n in names)]:
                    (self / name).upload(Path(scratch, name))

    @contextmanager
    def logging(self) -> Iterator[Path]:
        """As `writing`, for files that are wanted even if the work fails."""
        with ExitStack() as stack:
            try:
                yield stack.enter_context(self.writing())
            finally:
                stack.close()

    @contextmanager
    def creating(self, last: Sequence[str]) -> Iterator[Path]:
        """As `writing`, for a new folder. On a disk it appears whole or not at all.

        An object store cannot rename. There the `last` files show that the rest have arrived.
        """
        if not self.is_local:
            with self.writing(last) as folder:
                yield folder
            return
        shutil.rmtree(self._draft, ignore_errors=True)
        try:
            with self._failing_to("write to"):
                self._draft.mkdir(parents=True)
                yield self._draft
                _sync(self._draft)
                self._draft.rename(self.name)
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)

    def upload(self, file: Path) -> None:
        with self._failing_to("write to"):
            filesystem, path = self._with_parent()
            copy_files(str(file), path, LocalFileSystem(), filesystem)

    @property
    def _path(self) -> str:
        return self.name if self.is_local else unquote(urlsplit(self.name).path).rstrip("/")

    @property
    def _draft(self) -> Path:
        return Path(self.name).with_name(f".{self.last_part}.partial")

    def _at(self, path: str) -> "Location":
        if self.is_local:
            return Location(path)
        uri = urlsplit(self.name)
        query = f"?{uri.query}" if uri.query else ""
        return Location(f"{uri.scheme}://{uri.netloc}/{quote(path.lstrip('/'))}{query}")

    def _opened(self) -> tuple[FileSystem, str]:
        if self.is_local:
            return LocalFileSystem(), self.name
        filesystem, root = _open_root(self._at("").name)
        return filesystem, posixpath.join(root, self._path.lstrip("/")).rstrip("/")

    def _with_parent(self) -> tuple[FileSystem, str]:
        filesystem, path = self._opened()
        if filesystem.type_name not in _WITHOUT_FOLDERS:
            filesystem.create_dir(posixpath.dirname(path))
        return filesystem, path

    def _kind(self) -> FileType:
        filesystem, path = self._opened()
        with self._failing_to("read"):
            return filesystem.get_file_info(path).type

    def _listed(self, recursive: bool) -> list[FileInfo]:
        filesystem, path = self._opened()
        if self._kind() != FileType.Directory:
            return []
        with self._failing_to("read"):
            return filesystem.get_file_info(FileSelector(path, True, recursive))

    @contextmanager
    def _failing_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ConnectionError:  # from the caller's own work: pyarrow raises plain OSErrors
            raise
        except (OSError, pa.ArrowException, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise UserError(f"Cannot {verb} {self}: {cause}") from None


def _sync(folder: Path) -> None:
    """Otherwise a loss of power could keep the folder's new name and not its contents."""
    for path in folder.rglob("*"):
        with suppress(IsADirectoryError), path.open("rb") as file:
            os.fsync(file.fileno())
