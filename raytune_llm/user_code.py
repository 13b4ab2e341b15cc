"""A function that the user names as `file.py:function` or `module:function`, or gives as it is."""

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

from raytune_llm.config.objects import current_objects, is_object, name_of
from raytune_llm.config.paths import user_path
from raytune_llm.errors import UserError, is_out_of_memory
from raytune_llm.user_objects import Bundle, digest_of


@dataclass(frozen=True)
class UserFunction:
    """A reference to a user's function. It carries its source or pickle, for any node to load."""

    origin: str  # a path, a module's name, or for an object its option, as <reward_funcs>
    name: str
    source: str | None
    settings: dict[str, Any] = field(default_factory=dict)  # for a class that takes `args`
    neighbours: str | None = None  # the folder of the modules beside it, on this node
    bundle: Bundle | None = field(default=None, repr=False, compare=False)  # holds an object
    object_digest: str | None = None

    @classmethod
    def find(cls, reference: str) -> "UserFunction":
        origin, _, name = reference.rpartition(":")
        if is_object(reference):
            objects = current_objects(reference)
            if origin not in objects.made:
                together = {n: f for n, f in objects.by_name.items() if n.startswith(f"{origin}:")}
                digests = {n: digest_of(function) for n, function in together.items()}
                objects.made[origin] = Bundle(together), digests
            bundle, digests = objects.made[origin]
            return cls(origin, name, None, bundle=bundle, object_digest=digests[reference])
        if not origin.endswith(".py"):
            return cls(origin, name, None)
        path = user_path(origin)
        try:
            return cls(str(path), name, decode_source(path.read_bytes()))
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None

    @classmethod
    def of(cls, given: Callable[..., Any] | str, key: str) -> "UserFunction":
        """From an argument that is no part of a config. `key` is what errors call it."""
        if isinstance(given, str):
            return cls.find(given)
        origin, name = f"<{key}>", name_of(given)
        bundle = Bundle({f"{origin}:{name}": given})
        return cls(origin, name, None, bundle=bundle, object_digest=digest_of(given))

    @property
    def digest(self) -> str:
        return self.object_digest or hashlib.sha256((self.source or "").encode()).hexdigest()[:16]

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
        if self.bundle:
            with self.blamed():
                return self.bundle.get(str(self))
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
