import threading
import uuid
from pathlib import Path

import pytest

from raytune_llm import UserError
from raytune_llm.storage import copies, lock
from raytune_llm.storage.copies import DriverNode, local_copy
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import holder, locked


@pytest.fixture(params=["disk", "uri"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.2)
    return Location(str(tmp_path / "run") if request.param == "disk" else f"mock:///{uuid.uuid4()}")


def test_a_uri_keeps_its_options_behind_its_path():
    run = Location("s3://bucket/my%20runs/a/?scheme=http&endpoint_override=127.0.0.1:1")
    assert (run / "b#1").name == (
        "s3://bucket/my%20runs/a/b%231?scheme=http&endpoint_override=127.0.0.1:1"
    )
    assert (run.last_part, run.parent.last_part) == ("a", "my runs")
    assert run.holds(run / "b") and not run.holds(run.parent / "ab")
    assert Location.of("file:///data/my%20run").name == "/data/my run"


def test_a_folder_has_one_writer_and_a_dead_one_does_not_count(folder):
    (folder / ".lock").write(b"left-behind")
    with locked(folder) as token:
        with pytest.raises(UserError, match="Another run is using"), locked(folder):
            pass
        assert holder(folder) == token
    assert folder.names() == []


def test_of_two_that_come_at_once_one_gets_the_folder(folder):
    refused, both = [], threading.Barrier(2)

    def come():
        both.wait()
        try:
            with locked(folder):
                both.wait()
        except UserError as error:
            refused.append(error)
            both.wait()

    folder.parent.names()  # opens the file system once
    threads = [threading.Thread(target=come) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(refused) == 1


def test_a_node_copies_the_drivers_folder_unless_it_has_the_very_same(tmp_path, monkeypatch):
    for node, text in {"here": "old", "home": "the driver's"}.items():
        (tmp_path / node / "checkpoint-1").mkdir(parents=True)
        for name in ("config.json", "notes.txt", "checkpoint-1/config.json"):
            (tmp_path / node / name).write_text(text)

    def at_home(function, location, *arguments):
        return function(Location(location.name.replace("/here", "/home")), *arguments)

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(copies, "_BYTES_AT_ONCE", 5)
    monkeypatch.setattr(DriverNode, "call", at_home)
    copy = local_copy(Location(str(tmp_path / "here")), ["*.json"])
    assert {f.name: f.read_text() for f in copy.rglob("[!.]*")} == {"config.json": "the driver's"}
    assert local_copy(Location(str(tmp_path / "home")), ["*"]) == Path(tmp_path / "home")
