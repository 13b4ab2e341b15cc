"""The manifest of the files that we wrote in a folder. Only those are deleted or replaced.

A file is recorded before it gets its name, so a crash leaves none unrecorded. It is recorded by its
contents: one that the user has replaced is theirs, and a copied folder is still ours.

Several processes of a run write to one folder in turn, so the manifest is read anew for each
operation. Threads of one process take turns by a lock.
"""

import hashlib
import json
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from raytune_llm.errors import UserError
from raytune_llm.storage.location import STAGING_SUFFIX, Location

log = logging.getLogger(__name__)

_SAMPLES, _SAMPLE_BYTES = 16, 2**20
# No program looks for these by name, so ours can take another one.
_FOR_PEOPLE = (".md", ".png", ".html", ".csv", ".yaml")
_CHECKS_AT_ONCE = 16  # a large file takes a request for each sample
_UPDATING = threading.RLock()


class Fingerprint(NamedTuple):
    size: int
    digest: str
    grows: bool = False  # a log: these are its first bytes

    @classmethod
    def of(cls, file: Location) -> "Fingerprint":
        size = file.size or 0
        return cls(size, _digest(file.read, size))

    @classmethod
    def of_bytes(cls, content: bytes, grows: bool) -> "Fingerprint":
        digest = _digest(lambda start, size: content[start : start + size], len(content))
        return cls(len(content), digest, grows)

    def matches(self, file: Location) -> bool:
        size = file.size
        has_size = size is not None and (size >= self.size if self.grows else size == self.size)
        return has_size and _digest(file.read, self.size) == self.digest


# A file that is being replaced has two fingerprints.
_Record = dict[str, list[Fingerprint]]


class Manifest:
    """Names are relative paths. The folder may be a link, but no link inside it is followed."""

    def __init__(
        self, folder: Location, record: str, earlier: Callable[[], Iterable[str]] = tuple
    ) -> None:
        """`record` names the manifest's file. `earlier` lists our files in a folder without one."""
        self.folder, self._file, self._earlier = folder, folder / record, earlier

    def names(self) -> list[str]:
        """Every recorded name. Some files may since have been removed, or replaced by the user."""
        return list(self._read())

    def ours(self, names: Iterable[str]) -> list[str]:
        """Those of `names` whose files still have the contents that we wrote."""
        record = self._read()
        return [name for name in names if self._matching(record, name)]

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that someone else's file, folder or link occupies."""
        record = self._read()
        return [name for name in names if self._is_foreign(record, name)]

    def adopt(self, names: Iterable[str]) -> None:
        """Records files as they are. The caller has other proof that they are ours."""
        record = self._read()
        found = self._fingerprints(name for name in names if not self._matching(record, name))
        if found:
            self._update(found)

    def write(self, name: str, content: bytes, grows: bool = False) -> Location:
        """Writes a file and returns where it went. One that `grows` stays ours when appended to."""
        return self.write_all({name: content}, grows)[0]

    def write_all(self, files: Mapping[str, bytes], grows: bool = False) -> list[Location]:
        """Like `write` for each file, in order, with one update of the manifest for them all."""
        record = self._read()
        placed = {self._make_room(record, name): content for name, content in files.items()}
        self._add(record, {n: Fingerprint.of_bytes(each, grows) for n, each in placed.items()})
        for name, content in placed.items():
            (self.folder / name).write(content)
        return [self.folder / name for name in placed]

    def reserve(self, files: Mapping[str, Fingerprint], inner: str = "") -> dict[str, str]:
        """Records files that are to come, here or in `inner`. Returns the name for each."""
        if inner and not self._is_taken(inner):  # that saves several requests for each file
            self._update({f"{inner}/{name}": [each] for name, each in files.items()})
            return {name: name for name in files}
        record = self._read()
        placed = {name: self._make_room(record, str(PurePosixPath(inner, name))) for name in files}
        self._add(record, {placed[name]: each for name, each in files.items()})
        return {name: str(PurePosixPath(new).relative_to(inner)) for name, new in placed.items()}

    @contextmanager
    def staging(self, last: Sequence[str] = ()) -> Iterator[Path]:
        """Yields an empty folder, whose files are then recorded and moved here."""
        with self.folder.staging(self.folder / STAGING_SUFFIX) as staged:
            yield staged
            rename_in(staged, self.reserve(fingerprints_in(staged)))
            self.folder.receive(staged, last)

    def remove(self, names: Sequence[str]) -> None:
        """Removes those files that are still ours, in order, and the folders left empty."""
        if not names:
            return
        record = self._read()
        if not self._file.exists():  # the files that `earlier` reads may be removed first
            self._update({})
        recorded = [name for name in names if name in record]
        with ThreadPoolExecutor(_CHECKS_AT_ONCE) as threads:
            matches = list(threads.map(partial(self._matching, record), recorded))
        for name, is_ours in zip(recorded, matches, strict=True):
            if is_ours:
                (self.folder / name).remove()
            if self.folder.is_local and not self._obstacle(name):
                (self.folder / name).staging_path.remove()
        for inner in sorted({each for name in names for each in _folders(name)}, reverse=True):
            folder = self.folder / inner
            if not self._obstacle(f"{inner}/.") and folder.is_folder and not folder.names():
                folder.remove()
        self._update({}, without=recorded)

    def set_aside(self, name: str) -> None:
        """Renames a user's file or folder to `name`.bak."""
        spares = (f"{name}.bak{number or ''}" for number in count())
        source, spare = self.folder / name, next(n for n in spares if not self._is_taken(n))
        if source.is_folder and not source.is_local:  # an object store moves only files
            for file in source.files():
                (self.folder / spare / file).write(b"")
                (source / file).move(self.folder / spare / file)
        else:
            source.move(self.folder / spare)
        log.warning("%s is in the way, and is not ours to replace, so it is now %s.", source, spare)

    def _make_room(self, record: _Record, name: str) -> str:
        """Returns the name to write to, after moving aside or avoiding what is not ours."""
        if obstacle := self._obstacle(name):
            self.set_aside(obstacle)
        if not self._is_foreign(record, name):
            return name
        path = PurePosixPath(name)
        if path.suffix not in _FOR_PEOPLE:
            self.set_aside(name)
            return name
        spare = path.with_stem(f"{path.stem}.raytune-llm")
        log.warning("%s is not ours to replace, so ours is %s.", self.folder / name, spare.name)
        return self._make_room(record, str(spare))

    def _matching(self, record: _Record, name: str) -> list[Fingerprint]:
        if name not in record or not self._is_plain_file(name):
            return []
        return [each for each in record[name] if each.matches(self.folder / name)][-1:]

    def _is_foreign(self, record: _Record, name: str) -> bool:
        return self._is_taken(name) and not self._matching(record, name)

    def _is_taken(self, name: str) -> bool:
        return (self.folder / name).is_link or (self.folder / name).exists()

    def _is_plain_file(self, name: str) -> bool:
        file = self.folder / name
        return not (self._obstacle(name) or file.is_link or file.size is None)

    def _obstacle(self, name: str) -> str | None:
        """A link or a file that stands where `name` needs a parent folder."""
        places = ((each, self.folder / each) for each in _folders(name))
        return next((each for each, at in places if at.is_link or at.size is not None), None)

    def _read(self) -> _Record:
        self._file.refuse_link()
        with _UPDATING:  # an object store gives the size first, which an update would outdate
            content = self._file.read()
        if not content:
            return dict(self._adopted)
        try:
            files = json.loads(content)["files"].items()
            return {n: [Fingerprint(*each) for each in all_] for n, all_ in files if _is_inside(n)}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise UserError(f"{self._file} is damaged. Remove it.") from None

    @cached_property
    def _adopted(self) -> _Record:
        return self._fingerprints(self._earlier())

    def _fingerprints(self, names: Iterable[str]) -> _Record:
        files = (name for name in names if _is_inside(name) and self._is_plain_file(name))
        return {name: [Fingerprint.of(self.folder / name)] for name in files}

    def _add(self, record: _Record, files: Mapping[str, Fingerprint]) -> None:
        self._update({name: [*self._matching(record, name), new] for name, new in files.items()})

    def _update(self, changed: _Record, without: Iterable[str] = ()) -> None:
        with _UPDATING:
            record = self._read() | changed
            for name in without:
                record.pop(name, None)
            self._file.write(json.dumps({"files": record}).encode())


def fingerprints_in(staged: Path) -> dict[str, Fingerprint]:
    folder = Location(str(staged))
    return {name: Fingerprint.of(folder / name) for name in folder.files()}


def rename_in(staged: Path, names: Mapping[str, str]) -> None:
    """Gives staged files the names that `reserve` has chosen."""
    for old, new in names.items():
        (staged / old).rename(staged / new)


def _is_inside(name: str) -> bool:
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


def _folders(name: str) -> list[str]:
    """The parent folders of a relative path, the outermost first."""
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]


def _digest(read: Callable[[int, int], bytes], size: int) -> str:
    """A hash of all the bytes of a small file, or of evenly spaced samples of a large one."""
    if size <= _SAMPLES * _SAMPLE_BYTES:
        parts = [read(0, size)]
    else:
        starts = ((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        parts = [read(start, _SAMPLE_BYTES) for start in starts]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
