"""Callables that the user gives as objects: how they reach other processes, and their digests.

Code that is not installed, such as a notebook's or a script's neighbours, is pickled by value with
the globals that it uses. The pickles travel only in memory, and are never saved.
"""

import dis
import hashlib
import io
import linecache
import marshal
import re
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import WRAPPER_ASSIGNMENTS, cache, cached_property, lru_cache, partial
from importlib import metadata
from numbers import Number
from operator import attrgetter, itemgetter, methodcaller
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, get_type_hints

import cloudpickle

from raytune_llm.errors import UserError, first_line

_CACHED_FUNCTION = type(cache(len))
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_SECRET_NAME = re.compile(r"(api.?key|secret|password|passwd|credentials?|authorization)$", re.I)
# An `answer_key` or a `stop_token` is no secret, so under these names the text decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|auth)$", re.I)
_SECRET_TEXT = re.compile(r"[\w.+/=~:-]{20,}")

Lines = dict[str, dict[int, str]]  # by file and number


class Bundle:
    """The callables of one option. They are pickled together, so they share what they shared."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects: dict[str, Any] | None = objects
        self._pickled, self._lines = _pickled(objects)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_objects": None}

    def get(self, name: str) -> Any:
        # The first process keeps the originals: unpickling a class there would alter that class.
        if self._objects is None:
            _remember(self._lines)
            self._objects = _unpickled(self._pickled)
        return self._objects[name]


@lru_cache(maxsize=16)
def _unpickled(pickled: bytes) -> dict[str, Any]:
    return cloudpickle.loads(pickled)


def _remember(lines: Lines) -> None:
    """So that a traceback shows the code of a notebook's cell."""
    for file, known in lines.items():
        text = dict(enumerate(linecache.getlines(file), 1)) | known
        linecache.cache[file] = (0, None, [text.get(n + 1, "\n") for n in range(max(text))], file)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.lines: Lines = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED_FUNCTION) and _is_own(value.__module__):  # else only its name
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is cached_property:  # it holds a lock before Python 3.12
            return cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, FunctionType) and value.__doc__ and _is_own(value.__module__):
            value = _with_evaluated_hints(value)  # it may be a tool
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        self._keep_lines(value)
        return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop its file's name

    def _keep_lines(self, code: CodeType) -> None:
        """Not a lambda's, since its line may be the call of `train`, with a token."""
        if code.co_name != "<lambda>":
            file, numbers = code.co_filename, {n for *_, n in code.co_lines() if n}
            if found := {n: line for n in numbers if (line := linecache.getline(file, n))}:
                self.lines.setdefault(file, {}).update(found)


def _with_evaluated_hints(function: FunctionType) -> FunctionType:
    """A pickle lacks the globals that only postponed annotations name, such as `Literal`."""
    if not any(isinstance(hint, str) for hint in function.__annotations__.values()):
        return function
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in (*WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    with suppress(Exception):  # a hint may name what only a type checker imports
        copy.__annotations__ = get_type_hints(function, include_extras=True)
    return copy


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _pickled(objects: dict[str, Any]) -> tuple[bytes, Lines]:
    def dump(value: Any) -> tuple[bytes, Lines]:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(value)
        return file.getvalue(), pickler.lines

    with _own_modules_by_value():
        try:
            return dump(objects)
        except Exception as error:  # a `__reduce__` may raise anything
            cause = first_line(error)
        for culprit, value in objects.items():  # noqa: B007
            try:
                dump(value)
            except Exception:
                break
    raise UserError(
        f"{culprit} cannot be sent to other processes: {cause}\nCreate what it holds, such as a "
        "client, a lock or an open file, inside the function or in the `__init__` of a class that "
        "you give in its place. Or give it as file.py:name."
    )


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            is_module = type(module) is ModuleType and vars(module).get("__name__") == name
            if is_module and name not in registered and _is_own(name):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_own(module_name: str | None) -> bool:
    """Whether the module is the user's own, which another node may lack, and not installed."""
    package = (module_name or "__main__").partition(".")[0]
    if package in (__package__, *sys.builtin_module_names) or package in sys.stdlib_module_names:
        return False
    module = sys.modules.get(module_name or "")
    if package == "__main__" or module is None:
        return True
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_own_file(file, package)


@cache
def _is_own_file(file: str, package: str) -> bool:
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or "-packages/" in file
    if is_installed or not (file.endswith(".py") and PurePath(file).is_absolute()):
        return False
    return not any(metadata.distributions(name=package))  # one that is installed as editable


def digest_of(function: Any) -> str:
    """A hash of a callable's code and plain values, which is the same in every process.

    A pickle's would not be: it has file names, line numbers, ids, and sets in any order.
    """
    return hashlib.sha256(_Describer().text(function).encode()).hexdigest()[:16]


class _Describer:
    """Follows the user's own functions, classes and instances. Of a library's it takes the name."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}  # holding each value keeps its id its own

    def text(self, value: Any) -> str:
        if isinstance(value, str | bytes | Number | range | Enum | PurePath | None):
            return ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            text = " ".join(map(self.text, [_kind_of(value), *self._parts(value)]))
            self._seen[id(value)] = value, hashlib.sha256(ascii(text).encode()).hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(map(self.text, value))
            case dict():  # a new key or token is no other function
                kept = (pair for pair in value.items() if not _is_secret(*pair))
                return sorted(map(self.text, kept))
            case re.Pattern():
                return [value.pattern, value.flags]
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case BuiltinMethodType():  # also a function, whose `__self__` is its module
                return [value.__qualname__, value.__self__]
            case attrgetter() | itemgetter() | methodcaller():
                return list(value.__reduce__())
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
            case FunctionType():
                return _parts_of_function(value)
            case ModuleType():
                return [value.__name__]
            case type() if _is_own(value.__module__):
                return [value.__name__, value.__bases__, _attributes(value)]
            case type():
                return [value.__module__, value.__qualname__]
            case SimpleNamespace() | Namespace():
                return [vars(value)]
        if isinstance(value, _CACHED_FUNCTION):
            return [value.__wrapped__]
        if _is_own(type(value).__module__):
            return [_attributes(value)]
        return [getattr(value, "__name__", None)] if callable(value) else []  # such as `np.mean`


def _kind_of(value: Any) -> type | str:
    """A class of the user's own has code, even if it is a kind of tuple or dict."""
    kind = type(value)
    return kind if _is_own(kind.__module__) else kind.__name__


def _parts_of_function(function: FunctionType) -> list[Any]:
    code, cells = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            cells[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    if not _is_own(function.__globals__.get("__name__")):  # it may wrap one that is
        return [function.__module__, function.__qualname__, cells]
    arguments = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    names, attributes = _names_in(code)
    used = {name: value for name, value in function.__globals__.items() if name in names}
    for name, module in (used | cells).items():
        if isinstance(module, ModuleType) and _is_own(module.__name__):
            used |= {f"{name}.{k}": v for k, v in vars(module).items() if k in attributes}
    return [code, defaults, function.__kwdefaults__, cells, used]


def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code reads, and all its names, which include attributes."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname in _LOADS}
    attributes = set(code.co_names)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        more, more_attributes = _names_in(inner)
        names, attributes = names | more, attributes | more_attributes
    return names, attributes


def _attributes(value: Any) -> Mapping[str, Any]:
    """Without what Python and the libraries keep there, some of it only after a first pickling."""
    slots = {n: getattr(value, n, None) for n in getattr(type(value), "__slots__", ())}
    return {
        name: each
        for name, each in (slots | dict(getattr(value, "__dict__", {}))).items()
        if not name.startswith(("__", "_abc_")) or isinstance(each, FunctionType)
    }


def _is_secret(name: Any, value: Any) -> bool:
    if not (isinstance(name, str) and isinstance(value, str)):
        return False
    is_likely = _DOUBTFUL_NAME.search(name) and _SECRET_TEXT.fullmatch(value)
    return bool(is_likely or _SECRET_NAME.search(name))
