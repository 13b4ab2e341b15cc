"""A function that the user names as `file.py:function` or `module:function`."""

import contextlib
import hashlib
import importlib
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from raytune_llm.config.option import user_path
from raytune_llm.errors import UserError


@dataclass(frozen=True)
class UserFunction:
    """It carries its file's text, so a worker on any node can load it."""

    origin: str  # a path, or a module's name
    name: str
    source: str | None

    @classmethod
    def find(cls, reference: str) -> "UserFunction":
        origin, _, name = reference.rpartition(":")
        if not origin.endswith(".py"):
            return cls(origin, name, None)
        path = user_path(origin)
        try:
            return cls(str(path), name, decode_source(path.read_bytes()))
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.source or "").encode()).hexdigest()[:16]

    def __str__(self) -> str:
        return f"{self.origin}:{self.name}"

    def load(self) -> Callable[..., Any]:
        """What the function raises is shown as the user's own mistake, with their traceback."""
        with self.blamed():
            module = importlib.import_module(self.origin) if self.source is None else self._run()
        if not callable(function := getattr(module, self.name, None)):
            raise UserError(f"{self.origin} has no function `{self.name}`.")
        return self.blamed()(function)

    def _run(self) -> ModuleType:
        assert self.source is not None
        path = Path(self.origin)
        module = sys.modules[f"raytune_llm_user_{path.stem}"] = ModuleType(
            f"raytune_llm_user_{path.stem}"
        )
        module.__file__ = self.origin
        linecache.cache[self.origin] = (0, None, self.source.splitlines(True), self.origin)
        if str(path.parent) not in sys.path:  # for the files beside it, on nodes that have them
            sys.path.append(str(path.parent))
        exec(compile(self.source, self.origin, "exec"), vars(module))
        return module

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            shown = traceback.TracebackException.from_exception(error)
            ours = (__file__, contextlib.__file__, importlib.__file__)
            shown.stack[:] = [frame for frame in shown.stack if frame.filename not in ours]
            raise UserError(f"{self} failed.\n{''.join(shown.format()).rstrip()}") from None
