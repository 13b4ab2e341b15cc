"""Importing large libraries."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """The garbage collector takes a sixth of the time to import torch and transformers."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def never_collected() -> Iterator[None]:
    """Later collections, of which DeepSpeed asks for many, skip what is imported here.

    They also skip all else that is alive by then, so this is only for the start of our own
    processes.
    """
    modules = len(sys.modules)
    with without_collection():
        yield
        if len(sys.modules) > modules:
            gc.freeze()


@contextmanager
def hidden(package: str) -> Iterator[None]:
    """To a library that looks for it, the package seems not to be installed."""
    imported = sys.modules.pop(package, None)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        sys.modules.update({package: imported} if imported else {})
