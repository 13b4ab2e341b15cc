"""A function that the user names as `file.py:function` or `module:function`."""

import contextlib
import hashlib
import importlib
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from raytune_llm.config.paths import user_path
from raytune_llm.errors import UserError, is_out_of_memory


@dataclass(frozen=True)
class UserFunction:
    """A reference to a user's function. It carries its file's source, so any node can load it."""

    origin: str  # a path, or a module's name
    name: str
    source: str | None
    settings: dict[str, Any] = field(default_factory=dict)  # for a class that takes `args`
    neighbours: str | None = None  # the folder of the modules beside it, on this node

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

    def on_this_node(self) -> "UserFunction":
        """With the Python files beside it copied to this node, so that its imports work."""
        if self.source is None or self.neighbours:
            return self
        from raytune_llm.storage.copies import local_copy  # pyarrow is slow to import
        from raytune_llm.storage.location import Location

        return replace(self, neighbours=str(local_copy(Location(self.origin).parent, ["*.py"])))

    def load(self) -> Callable[..., Any]:
        """The function, wrapped so that what it raises becomes a UserError with its traceback."""
        return self.blamed()(self.get())

    def resolve(self) -> Any:
        """The object that it names, as it is."""
        if (folder := self.on_this_node().neighbours) and folder not in sys.path:
            sys.path.append(folder)
        with self.blamed():
            origin, source = self.origin, self.source
            module = importlib.import_module(origin) if source is None else _run(origin, source)
        if not hasattr(module, self.name):
            raise UserError(f"{self.origin} has no function `{self.name}`.")
        return getattr(module, self.name)

    def get(self) -> Callable[..., Any]:
        """The unwrapped function. A class is instantiated."""
        function = self.resolve()
        with self.blamed():
            if isinstance(function, type):
                takes_args = "args" in inspect.signature(function).parameters  # as ms-swift's do
                function = function(
                    **{"args": SimpleNamespace(**self.settings)} if takes_args else {}
                )
        if not callable(function):
            raise UserError(f"{self.origin} has no function `{self.name}`.")
        return function

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an exception in the block into a UserError that names this function."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):  # a smaller micro-batch may fix that
                raise
            raise UserError(f"{self} failed.\n{users_traceback(error)}") from None


def users_traceback(error: BaseException) -> str:
    """The error's traceback without our frames, so that only the user's code shows."""
    shown = traceback.TracebackException.from_exception(error)
    ours = tuple(str(Path(file).parent) for file in (__file__, importlib.__file__))
    plumbing = (*ours, contextlib.__file__, str(Path(contextlib.__file__).with_name("asyncio")))
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(plumbing)]
    return "".join(shown.format()).rstrip()


@cache
def _run(origin: str, source: str) -> ModuleType:
    """Executes a file once, so that its functions share globals and its objects can be pickled."""
    name = f"raytune_llm_user_{hashlib.sha256(ascii(origin).encode()).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = origin
    linecache.cache[origin] = (0, None, source.splitlines(True), origin)
    exec(compile(source, origin, "exec"), vars(module))
    return module
