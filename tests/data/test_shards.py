"""Reading a dataset in shards, and on another node than the driver's."""

import shutil
import threading
from contextlib import chdir
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow.fs import LocalFileSystem

from raytune_llm.config.load import load_train_config
from raytune_llm.data import shards
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources import driver_files
from raytune_llm.data.sources.files import DataFile
from raytune_llm.data.tables import encode_here, encode_table
from raytune_llm.errors import UserError
from raytune_llm.storage.copies import DriverNode
from raytune_llm.training.job import prepare_job
from tests.data.test_sources import SAVED, lines, save
from tests.support import tiny


@pytest.fixture
def job_of(tmp_path, model_folder, monkeypatch):
    """Takes the number of rows in each file. A shard ends once it has three of them."""

    def make(*counts, dataset=tmp_path, **keys):
        row = {"prompt": "q", "output": "a"}
        monkeypatch.setattr(shards, "_SHARD_BYTES", 3 * len(lines([row])))
        for number, count in enumerate(counts):
            save(tmp_path / f"{number}.jsonl", lines([row] * count))
        keys |= {"model_name_or_path": model_folder, "dataset": str(dataset)}
        return prepare_job(load_train_config(keys))

    return make


def in_shards(job):
    """The last shard is read first."""
    (source,) = job.sources["train"]
    read = [list(shards.read_shard(shard)) for shard in shards.shards_of(source)[::-1]][::-1]
    encoded = (encode_table(t, job.encoder, source.reader) for tables in read for t in tables)
    return pa.concat_tables(shards.raising_errors(encoded))


@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_small_files_share_a_shard(job_of, tmp_path, pattern):
    job = job_of(1, 0, 2, 9, 1, dataset=tmp_path / pattern)
    (source,) = job.sources["train"]
    found = ["".join(part.name[0] for part in each.parts) for each in shards.shards_of(source)]
    assert found == ["012", "3", "4"]
    assert in_shards(job) == pa.concat_tables(encode_here(source, job.encoder))


def test_max_samples_counts_over_the_files_and_opens_no_later_one(job_of, tmp_path):
    save(tmp_path / "9.jsonl", b"\xff")
    places = in_shards(job_of(3, 3, max_samples=4))["place"].to_pylist()
    assert places == ["0.jsonl, line 1", "0.jsonl, line 2", "0.jsonl, line 3", "1.jsonl, line 1"]


def test_the_first_bad_file_is_named_though_a_later_one_fails_sooner(job_of, tmp_path):
    save(tmp_path / "1.jsonl", f"[{lines()}, oops]")
    save(tmp_path / "2.jsonl", b"\xff")
    with pytest.raises(UserError, match=r"^1.jsonl is not valid JSON: Expecting value at line 4"):
        in_shards(job_of(3))


@pytest.mark.parametrize(
    ("encoders", "nodes", "readers"), [(0, 1, 1), (2, 1, 1), (64, 1, 16), (6, 3, 3), (1, 3, 1)]
)
def test_readers_grow_with_the_encoders_and_the_nodes(encoders, nodes, readers):
    assert shards.count_readers(encoders, nodes) == readers


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A relative path names a file in `node`, and in `driver` for calls to the driver's node.

    Gives a list of the sizes that are read through the driver.
    """
    sizes = []

    def call(function, *arguments):
        with chdir(tmp_path / "driver"):
            result = function(*arguments)
        sizes.extend([len(result)] if isinstance(result, bytes) else [])
        return result

    for name in ("driver", "node"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "node")
    monkeypatch.setattr(DriverNode, "call", call)
    return sizes


def rows_of(path):
    return DataFile(LocalFileSystem(), str(path), Path(path).name).rows(Columns())


@pytest.mark.parametrize("name", SAVED)
def test_a_file_that_only_the_driver_has_is_read_through_it(elsewhere, tmp_path, name):
    expected = list(rows_of(save(tmp_path / "driver" / name, SAVED[name])))
    assert len(expected) == 3 and not elsewhere  # an absolute path is one file on both
    assert list(rows_of(name)) == expected and elsewhere


def test_another_file_of_the_same_path_size_and_date_is_not_read(elsewhere, tmp_path):
    theirs = save(tmp_path / "driver/rows.txt", "right\n")
    shutil.copystat(theirs, own := save(tmp_path / "node/rows.txt", "wrong\n"))
    assert Path(own).stat().st_mtime_ns == Path(theirs).stat().st_mtime_ns
    assert [row.text for row in rows_of("rows.txt")] == ['{"text": "right"}']

    Path(theirs).unlink()
    with pytest.raises(UserError, match=r"Cannot read rows.txt: .*No such file"):
        next(rows_of("rows.txt"))


def test_a_file_is_fetched_in_pieces_and_may_not_change_between_them(elsewhere, tmp_path):
    text = lines(tiny.sft_rows(40_000))
    save(tmp_path / "driver/rows.jsonl", text)
    assert "".join(row.text for row in rows_of("rows.jsonl")) == text
    assert len(elsewhere) > 1 and max(elsewhere) <= 2**20 and sum(elsewhere) == len(text)

    next(rows := rows_of("rows.jsonl"))
    Path(save(tmp_path / "new", text.upper())).replace(tmp_path / "driver/rows.jsonl")
    with pytest.raises(UserError, match=r"Cannot read rows.jsonl: it changed while"):
        list(rows)


def test_a_node_whose_storage_does_not_answer_reads_through_the_driver(
    elsewhere, tmp_path, monkeypatch
):
    identify, released = driver_files._identify, threading.Event()

    def hang_on_the_node(*arguments):
        assert Path.cwd().name == "driver" or released.wait()
        return identify(*arguments)

    monkeypatch.setattr(driver_files, "_identify", hang_on_the_node)
    monkeypatch.setattr(driver_files, "_SECONDS_TO_FIND", 0.2)
    try:
        assert len(list(rows_of(save(tmp_path / "shared.jsonl", lines())))) == 3 and elsewhere
    finally:
        released.set()
