"""Setting environment variables for a while."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards all is as it was, and only what has changed is written.

    `mock.patch.dict` empties the environment and fills it again. That can crash a native thread,
    such as one of Ray's, that is in `getenv` meanwhile.
    """
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
