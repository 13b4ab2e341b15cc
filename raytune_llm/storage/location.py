"""A file or a folder, on a disk or behind any URI that pyarrow opens.

Each operation that is safe to repeat waits out an outage of the store: see `outages`.
"""

import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem
from safetensors import SafetensorError

from raytune_llm.config.paths import user_folder, user_path
from raytune_llm.errors import StorageOutage, UserError, first_line, with_disk_advice
from raytune_llm.storage.outages import best_effort, is_outage, retry

P = ParamSpec("P")
T = TypeVar("T")

STAGING_SUFFIX = ".raytune-llm.partial"  # ends the name of whatever is still being written

_WITHOUT_FOLDERS = ("s3", "gcs")
_UPLOAD_BYTES = 2**26
_MOST_READS = 10  # of a file that is replaced during each
_SILENCE_SECONDS = 60  # without a byte either way, after which a request has failed
_PARTIAL_NAME = re.compile(r"\..+\.partial")
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")  # tokenizers raises these as plain Exceptions


class FileStat(NamedTuple):
    size: int
    changed_ns: int


def open_filesystem(name: str) -> tuple[FileSystem, str]:
    if "://" not in name:
        return LocalFileSystem(), str(user_path(name))
    try:
        filesystem, path = FileSystem.from_uri(name)
    except (pa.ArrowException, OSError, ImportError, ValueError) as error:
        raise UserError(f"Cannot open {name}: {first_line(error)}") from None
    if filesystem.type_name == "s3":
        # It would wait for ever for a server that has gone silent. No URI option sets this.
        rebuild, (options,) = filesystem.__reduce__()
        filesystem = rebuild(options | {"request_timeout": _SILENCE_SECONDS})
    return filesystem, path


@cache  # a new S3 client may first look up its bucket's region
def _open_root(name: str) -> tuple[FileSystem, str]:
    try:
        return open_filesystem(name)
    except UserError as error:
        if is_outage(error):
            raise StorageOutage(str(error)) from None
        raise


def _retried(
    method: Callable[Concatenate["Location", P], T],
) -> Callable[Concatenate["Location", P], T]:
    @wraps(method)
    def call(location: "Location", /, *arguments: P.args, **options: P.kwargs) -> T:
        return retry(partial(method, location, *arguments, **options), location.store)

    return call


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
    def store(self) -> str:
        """The URI of its bucket. Empty for a disk."""
        return "" if self.is_local else self._at("").name

    @property
    def parent(self) -> "Location":
        return self._at(posixpath.dirname(self._path))

    @property
    def last_part(self) -> str:
        return posixpath.basename(self._path)

    def holds(self, other: "Location") -> bool:
        """Whether `other` is this location or lies inside it."""
        if self.is_local and other.is_local:
            return Path(other.name).resolve().is_relative_to(Path(self.name).resolve())
        in_one_bucket = urlsplit(self.name)[:2] == urlsplit(other.name)[:2]
        return in_one_bucket and f"{other._path}/".startswith(f"{self._path}/")

    def name_of(self, filesystem: FileSystem, path: str) -> str | None:
        """A file's path relative to this folder, with links resolved. None if it lies elsewhere."""
        own, root = self._opened()
        if own.type_name != filesystem.type_name:
            return None
        if self.is_local:
            root, path = os.path.realpath(root), os.path.realpath(path)
        return path[len(root) + 1 :] if path.startswith(f"{root}/") else None

    def exists(self) -> bool:
        return self._kind() != FileType.NotFound

    @property
    def is_link(self) -> bool:
        return self.is_local and Path(self.name).is_symlink()

    @property
    def is_hard_link(self) -> bool:
        """Whether it is a file that has other names."""
        with suppress(OSError):
            return self.is_local and not self.is_folder and Path(self.name).stat().st_nlink > 1
        return False

    @property
    def is_folder(self) -> bool:
        return self._kind() == FileType.Directory

    @property
    def size(self) -> int | None:
        """The file's size in bytes. None if this is not a file."""
        return self._info().size

    @_retried
    def names(self) -> list[str]:
        """The names of the folder's direct entries, sorted."""
        if self.is_local and self.is_folder:  # pyarrow leaves out a link that leads nowhere
            with self.failing_to("read"):
                return sorted(each.name for each in Path(self.name).iterdir())
        return sorted(info.base_name for info in self._listed(recursive=False))

    def contents(self) -> list[str]:
        """`names`, without a crash's partial files and a new volume's lost+found."""
        return [n for n in self.names() if n != "lost+found" and not _PARTIAL_NAME.fullmatch(n)]

    @_retried
    def files(self, recursive: bool = True) -> dict[str, FileStat]:
        """The folder's files, by relative path."""
        root = self._opened()[1]
        return {
            info.path[len(root) :].lstrip("/"): FileStat(info.size, info.mtime_ns)
            for info in self._listed(recursive)
            if info.is_file
        }

    @_retried
    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """The file's bytes. A missing file reads as empty.

        An object store is asked for the size and then for that many bytes, so a file that is
        replaced in between would be cut short or padded. Without a `size`, it is then read again.
        """
        filesystem, path = self._opened()
        may_tear = size is None and not self.is_local
        for _ in range(_MOST_READS):
            if self._kind() != FileType.File:
                return b""
            with (
                self.failing_to("read"),
                suppress(FileNotFoundError),
                filesystem.open_input_file(path) as file,
                _unless_replaced(file, filesystem, path) if may_tear else nullcontext(),
            ):
                file.seek(start)
                return file.read(size)
        raise StorageOutage(f"Cannot read {self}: it keeps being replaced.")

    @_retried
    def write(self, content: bytes) -> None:
        """Replaces the file atomically. A link is replaced itself, and its target is untouched."""
        with self.failing_to("write to"):
            filesystem, path = self._with_parent()
            if not self.is_local:
                with filesystem.open_output_stream(path, compression=None) as stream:
                    stream.write(content)
                return
            with _scratch(self.staging_path) as staged, staged.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                staged.replace(path)

    def append(self, content: bytes) -> None:
        """Appends to a local file."""
        self.refuse_link()
        if self.is_hard_link:  # its other names keep what they had
            self.write(self.read())
        with self.failing_to("write to"), Path(self.name).open("ab") as file:
            file.write(content)

    def refuse_link(self) -> None:
        if self.is_link:
            raise UserError(f"{self} is a link, and nothing is written through one. Move it away.")

    @_retried
    def remove(self) -> None:
        """Removes a file, or a folder recursively. Of a link, only the link is removed."""
        filesystem, path = self._opened()
        with self.failing_to("remove"):
            if self.is_link:
                Path(path).unlink()
            elif self.is_folder:
                filesystem.delete_dir(path)
            elif self.exists():
                filesystem.delete_file(path)

    def move(self, target: "Location") -> None:
        """Renames within one file system."""
        try:
            self._move(target)
        except UserError:  # an attempt may have succeeded, and its reply been lost
            if self.is_local or self.exists() or not target.exists():
                raise

    @_retried
    def _move(self, target: "Location") -> None:
        filesystem, path = self._opened()
        with self.failing_to("move"):
            filesystem.move(path, target._opened()[1])

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a local folder to write to. For a URI, its files are uploaded after the block."""
        with self.failing_to("write to"):
            if self.is_local:
                Path(self.name).mkdir(parents=True, exist_ok=True)
                yield Path(self.name)
                return
            with self.staging() as staged:
                yield staged
                self.receive(staged)

    @contextmanager
    def logging(self) -> Iterator[Path]:
        """Like `writing`, but the files are uploaded even if the block fails."""
        with ExitStack() as stack:
            try:
                yield stack.enter_context(self.writing())
            except BaseException:
                with best_effort():  # the block's own error is the one to show
                    stack.close()
                raise

    @contextmanager
    def creating(self, last: Sequence[str]) -> Iterator[Path]:
        """Like `writing`, but staged, for a new or empty folder. See `receive` for `last`."""
        with self.staging() as staged:
            yield staged
            self.receive(staged, last)

    @contextmanager
    def staging(self, place: "Location | None" = None) -> Iterator[Path]:
        """Yields an empty local folder to fill and pass to `receive`. It is removed afterwards.

        It lies on this folder's own volume: at `place`, or else inside this folder or beside it.
        """
        with self.failing_to("write to"):
            if not self.is_local:
                with tempfile.TemporaryDirectory(prefix="raytune-llm-") as scratch:
                    yield Path(scratch)
                return
            with _scratch(
                place or (self / STAGING_SUFFIX if self.is_folder else self.staging_path)
            ) as staged:
                staged.mkdir(parents=True)
                yield staged

    @contextmanager
    def as_log(self) -> Iterator[Path]:
        """Yields a local file to append to. For a URI, it is uploaded after the block."""
        with self.parent.logging() as folder:
            if self.is_local:
                self.append(b"")
            else:
                (folder / self.last_part).write_bytes(self.read())
            yield folder / self.last_part

    def receive(self, staged: Path, last: Sequence[str] = ()) -> None:
        """Moves a staging folder's files here. On a disk, a new folder appears atomically.

        An object store cannot rename, and nothing can be renamed onto an existing folder. There,
        the `last` files arrive last and in that order, which shows that the rest are complete.
        """
        with self.failing_to("write to"):
            if self.is_local:
                _sync(staged)
                if not self.exists():
                    staged.rename(self._with_parent()[1])
                    return
            names = Location(str(staged)).files()
            for name in [*sorted(names.keys() - last), *(n for n in last if n in names)]:
                if self.is_local:
                    (staged / name).replace((self / name)._with_parent()[1])
                else:
                    (self / name).upload(staged / name)

    @property
    def staging_path(self) -> "Location":
        """The temporary name that this is written under, before it is renamed."""
        return self.parent / f".{self.last_part}{STAGING_SUFFIX}"

    @_retried
    def upload(self, file: Path) -> None:
        """Not with pyarrow's `copy_files`, which ignores an error in an upload's last part."""
        with self.failing_to("write to"), file.open("rb") as source:
            filesystem, path = self._with_parent()
            with filesystem.open_output_stream(path, compression=None) as stream:
                while chunk := source.read(_UPLOAD_BYTES):
                    stream.write(chunk)
                    stream.flush()  # or the parts that wait to be sent would pile up in memory

    @property
    def _path(self) -> str:
        return self.name if self.is_local else unquote(urlsplit(self.name).path).rstrip("/")

    def _at(self, path: str) -> "Location":
        if self.is_local:
            return Location(path)
        uri = urlsplit(self.name)
        query = f"?{uri.query}" if uri.query else ""
        return Location(f"{uri.scheme}://{uri.netloc}/{quote(path.lstrip('/'))}{query}")

    def _opened(self) -> tuple[FileSystem, str]:
        if self.is_local:
            return LocalFileSystem(), self.name
        filesystem, root = _open_root(self.store)
        return filesystem, posixpath.join(root, self._path.lstrip("/")).rstrip("/")

    def _with_parent(self) -> tuple[FileSystem, str]:
        filesystem, path = self._opened()
        if filesystem.type_name not in _WITHOUT_FOLDERS:
            filesystem.create_dir(posixpath.dirname(path))
        return filesystem, path

    def _kind(self) -> FileType:
        return self._info().type

    @_retried
    def _info(self) -> FileInfo:
        filesystem, path = self._opened()
        with self.failing_to("read"):
            return filesystem.get_file_info(path)

    def _listed(self, recursive: bool) -> list[FileInfo]:
        filesystem, path = self._opened()
        if self._kind() != FileType.Directory:
            return []
        with self.failing_to("read"):
            return filesystem.get_file_info(FileSelector(path, True, recursive))

    @contextmanager
    def failing_to(self, verb: str) -> Iterator[None]:
        """Turns a fault of the disk or the store into an error that names this location.

        That is a `StorageOutage` if it may pass by itself, and otherwise a `UserError`.
        """
        try:
            yield
        except (ConnectionError, UserError):  # the caller's own; pyarrow's are plain OSErrors
            raise
        except Exception as error:
            if code := _RUST_ERROR.search(str(error)):
                error = OSError(int(code[1]), os.strerror(int(code[1])))
            if not isinstance(error, OSError | pa.ArrowException | SafetensorError):
                raise
            cause = getattr(error, "strerror", None) or first_line(error)
            kind = StorageOutage if is_outage(error) else UserError
            raise kind(f"Cannot {verb} {self}: {with_disk_advice(cause)}") from None


@contextmanager
def _unless_replaced(file: pa.NativeFile, filesystem: FileSystem, path: str) -> Iterator[None]:
    """Raises FileNotFoundError if `path` is another file after the block, however that ends."""
    try:
        yield
    finally:
        with filesystem.open_input_file(path) as now:
            if len({(each.size(), each.metadata().get("ETag")) for each in (file, now)}) > 1:
                raise FileNotFoundError(path)


@contextmanager
def _scratch(staged: Location) -> Iterator[Path]:
    """Removes whatever has that name, before and after: a crashed writer's file, or a link."""
    staged.remove()
    try:
        yield Path(staged.name)
    finally:
        with best_effort():
            staged.remove()


def _sync(folder: Path) -> None:
    """Flushes a folder's files, or a power loss could keep its new name without its contents."""
    for path in folder.rglob("*"):
        with suppress(IsADirectoryError), path.open("rb") as file:
            os.fsync(file.fileno())
