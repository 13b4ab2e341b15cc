"""Temporary process state. Little is written to the environment, since that can crash a thread."""

import os

import pytest

from raytune_llm.process import environment, hidden
from tests.support.models import ours


@pytest.fixture
def written(monkeypatch):
    names, put, unset = [], os.putenv, os.unsetenv
    monkeypatch.setattr(os, "putenv", lambda name, value: (names.append(name), put(name, value)))
    monkeypatch.setattr(os, "unsetenv", lambda name: (names.append(name), unset(name)))
    return names


def test_all_is_put_back_and_nothing_else_is_touched(written):
    before = dict(os.environ)
    written.clear()  # pytest notes its current test there
    with environment({"PATH": "nowhere", "LANTERN": "lit"}):
        assert (os.environ["PATH"], os.environ["LANTERN"]) == ("nowhere", "lit")
        os.environ["WICK"] = "set by a library"
    assert dict(os.environ) == before
    assert set(written) == {b"PATH", b"LANTERN", b"WICK"}


def test_to_load_another_model_writes_nothing(model_folder, written):
    ours(model_folder)
    written.clear()
    ours(model_folder)
    assert written == []


def test_a_hidden_package_comes_back():
    import yaml

    with hidden("yaml"), pytest.raises(ImportError):
        __import__("yaml")
    assert __import__("yaml") is yaml
