"""Ray Data's readers: on two nodes that have different disks, and on a private hub."""

import json
import os
import pickle
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from raytune_llm.cluster import data
from raytune_llm.cluster.data import EncodedRows
from raytune_llm.cluster.failures import user_errors_unwrapped
from raytune_llm.config.load import load_train_config
from raytune_llm.data import shards
from raytune_llm.data.images.tokens import images_in
from raytune_llm.data.sources.files import DataFile
from raytune_llm.data.tables import encode_here, example_at, read_tables
from raytune_llm.errors import UserError
from raytune_llm.nodes import model_runtime_env, this_node
from raytune_llm.storage.location import Location
from raytune_llm.training.job import prepare_job
from tests.cluster.test_faults import second_node
from tests.support import tiny
from tests.support.hub_server import TOKEN, Hub
from tests.support.on_ray import embedded_cluster, wait_for
from tests.support.s3_server import s3_bucket
from tests.support.vision import picture

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder of the driver's, on a cluster whose own HF_ENDPOINT is a hub without datasets."""
    folder, home = tmp_path_factory.mktemp("private"), tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch, Hub() as empty:
        variables = {"HF_HOME": str(home), "HF_ENDPOINT": empty.url, "NO_PROXY": "127.0.0.1"}
        variables |= {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        for name, value in (variables | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(name, value)
        patch.delenv("HF_TOKEN", raising=False)
        with embedded_cluster() as cluster, second_node(cluster, folder, home / "cache"):
            yield folder
        empty.shutdown()


@pytest.fixture
def job_of(private, stage_keys, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 1)
    return lambda name, **keys: prepare_job(
        load_train_config(stage_keys["sft"], {"dataset": str(name)} | keys)
    )


def encoded(job, source=None):
    with user_errors_unwrapped():
        tables = EncodedRows(job).encode(source or job.sources["train"][0], job.encoder)
        return pa.concat_tables(tables)


def with_two_readers(source, marks):
    """No file is read until two nodes have one each, and the first file is read last."""

    class Waiting(DataFile):
        def rows(self, columns):
            (marks / this_node()).touch()
            wait_for(lambda: len(list(marks.iterdir())) == 2, seconds=90)
            time.sleep(self.name.startswith("0"))
            return DataFile.rows(self, columns)

    marks.mkdir()
    return replace(source, parts=tuple(Waiting(**vars(part)) for part in source.parts))


def write_twins(files):
    """Files of the same paths, sizes and dates."""
    for path, stat in files.items():
        path.write_bytes(b"x" * stat.st_size)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("place", ["private", "shared", "s3"])
def test_two_nodes_read_the_drivers_files_in_order(job_of, private, tmp_path, place):
    folder = private if place == "private" else tmp_path
    for number in range(3):
        rows = tiny.sft_rows(700, number)
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet")
        tiny.write_rows(folder / f"{number}.jsonl", [*rows, {"x": 1}])
    files = {path: path.stat() for path in folder.glob("[012].*")}
    with ExitStack() as stack:
        name = folder / "[012].*"
        if place == "private":
            ray.get(ray.remote(write_twins).options(resources={"far": 1}).remote(files))
        if place == "s3":
            (server := tmp_path / "s3").mkdir()
            name = Location(stack.enter_context(s3_bucket(server))) / "rows"
            for path in folder.glob("*.parquet"):
                (name / path.name).upload(path)
        job = job_of(name)
        (source,) = job.sources["train"]
        expected = pa.concat_tables(encode_here(source, job.encoder))
        assert len(expected) == (2100 if place == "s3" else 4203)
        assert encoded(job, with_two_readers(source, tmp_path / "marks")) == expected


@pytest.mark.parametrize("place", ["private", "s3"])
def test_another_node_sees_the_drivers_images(job_of, private, tmp_path, vision_family, place):
    (folder := private / f"images-{place}").mkdir()
    for seed in range(3):
        picture(seed).save(folder / f"{seed}.png")
    rows = [{"prompt": "q", "output": "a", "image": f"{seed}.png"} for seed in range(4)]
    name = tiny.write_rows(folder / "rows.jsonl", rows)

    @ray.remote(resources={"far": 1})
    def from_afar(table, encoder, reader, driver):
        (encoded,) = data._encode(table, pickle.dumps(encoder), reader, driver)
        (placed,) = images_in(example_at(encoded, 2).groups[0].prompt)
        return encoded, placed.token.image.open().tobytes()

    with ExitStack() as stack:
        if place == "s3":
            remote = Location(stack.enter_context(s3_bucket(tmp_path))) / "my rows"
            for path in folder.iterdir():
                (remote / path.name).upload(path)
            name = remote / "rows.jsonl"
        job = job_of(name, model_name_or_path=vision_family("qwen3_vl"), image_hosts="127.0.0.1")
        (source,) = job.sources["train"]
        (expected,), (table,) = encode_here(source, job.encoder), read_tables(source)
        assert expected["dropped"].to_pylist() == [None, None, None, "missing image"]
        assert encoded(job) == expected
        found = ray.get(from_afar.remote(table, job.encoder, source.reader, this_node()))
        assert found == (expected, picture(2).tobytes())


def test_the_first_bad_file_is_named(job_of, private, tmp_path):
    (folder := private / "bad").mkdir()
    (folder / "0.json").write_text('[{"text": "a"},\noops]')
    (folder / "1.json").write_bytes(b"\xff")
    job = job_of(folder)
    with pytest.raises(UserError, match=r"^0.json is not valid JSON: Expecting value at line 2"):
        encoded(job, with_two_readers(job.sources["train"][0], tmp_path / "marks"))


def test_the_drivers_token_and_hub_reach_the_reader_and_no_log(job_of, monkeypatch, capfd):
    with Hub() as hub:
        text = "\n".join(map(json.dumps, tiny.sft_rows(5)))
        hub.repos["me/rows", "main"] = {"train.jsonl": text.encode()}
        hub.private.add("me/rows")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        with pytest.raises(UserError, match="me/rows without a token"):
            encoded(job_of("me/rows"))
        assert encoded(job_of("me/rows", hf_hub_token=TOKEN))["sizes"].drop_null().length() == 5

        monkeypatch.setenv("HF_TOKEN", TOKEN)
        rows, hub.paths = EncodedRows(job_of("me/rows", streaming=True)), []
        stream = ray.remote(lambda: sum(map(len, rows.tables("train", 0))))  # as rank 0 does
        on_a_worker = stream.options(resources={"far": 1}, runtime_env=model_runtime_env())
        assert ray.get(on_a_worker.remote()) == 5 and hub.paths
        hub.shutdown()

    logs = Path(ray._private.worker._global_node.get_session_dir_path(), "logs")
    texts = [file.read_bytes() for file in logs.rglob("*") if file.is_file()]
    assert any(b"TableSource" in text for text in texts)
    assert not any(TOKEN.encode() in text for text in texts)
    assert TOKEN not in "".join(capfd.readouterr())


def test_a_models_process_uses_the_drivers_hub(private, monkeypatch):
    """The node's own is another, which must not be sent the driver's token."""
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9/mirror")

    @ray.remote(num_cpus=0, runtime_env=model_runtime_env())
    def endpoint():
        return huggingface_hub.HfApi().endpoint

    assert ray.get(endpoint.remote()) == "http://127.0.0.1:9/mirror"
