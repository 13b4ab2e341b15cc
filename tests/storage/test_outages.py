"""Outages, with pyarrow's own S3 client against a small server that fails when it is told to."""

import errno
import logging
import os
import socket
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem
from safetensors import SafetensorError

from raytune_llm import UserError
from raytune_llm.errors import StorageOutage
from raytune_llm.storage import location, lock, outages
from raytune_llm.storage.location import Location
from raytune_llm.storage.lock import holder, locked
from raytune_llm.training import run_folder
from raytune_llm.training.run_folder import RunFolder

HANGS_UP = (0, "")
OUTAGES = [HANGS_UP, (500, "InternalError"), (502, ""), (503, "SlowDown"), (429, "")]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        server, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        server.requests += 1
        if failure := server.failure():
            self.close_connection = True
            if failure != HANGS_UP:
                self.reply(failure[0], f"<Error><Code>{failure[1]}</Code></Error>".encode())
        elif self.command == "PUT":
            server.files[path] = body
            self.reply(200)
        elif self.command == "DELETE":
            server.files.pop(path, None)
            self.reply(204)
        elif "list-type" in self.path:
            self.reply(200, b"<ListBucketResult></ListBucketResult>")
        else:
            end = int(self.headers["Range"].split("-")[1]) + 1 if self.headers["Range"] else None
            content = server.files.get(path)
            status = 404 if content is None else 416 if end and not content else 200
            self.reply(status, (content or b"")[:end], ETag=str(zlib.crc32(content or b"")))

    do_GET = do_HEAD = do_PUT = do_DELETE = answer

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class Store(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.failure = {}, 0, lambda: None
        self.folder = Location(f"s3://bucket/run?endpoint_override=127.0.0.1:{self.server_port}")

    def fail(self, how=HANGS_UP, requests=None):
        """That many requests from now on, or all."""
        last = self.requests + (requests or 10**9)
        self.failure = lambda: how if self.requests <= last else None


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    monkeypatch.setattr(outages, "_FIRST_DELAY_SECONDS", 0.002)
    monkeypatch.setattr(outages, "_reachable", {""})
    with Store() as server:
        client = S3FileSystem(
            access_key="test",
            secret_key="test",
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{server.server_port}",
            allow_delayed_open=True,  # one request for a small file
            retry_strategy=AwsStandardS3RetryStrategy(1),  # the default takes 6 s to give up
        )
        monkeypatch.setattr(location, "_open_root", lambda name: (client, "bucket"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("how", OUTAGES)
def test_reads_and_writes_wait_out_an_outage(store, how, tmp_path, caplog):
    caplog.set_level(logging.INFO, "raytune_llm")
    (tmp_path / "weights").write_bytes(b"weights")
    store.fail(how, requests=3)
    (store.folder / "log").write(b"line")
    store.fail(how, requests=3)
    (store.folder / "weights").upload(tmp_path / "weights")
    assert store.files == {"/bucket/run/log": b"line", "/bucket/run/weights": b"weights"}
    store.fail(how, requests=3)
    assert (store.folder / "log").read() == b"line"  # an outage must not read as a missing file
    store.fail(how, requests=3)
    (store.folder / "log").remove()
    assert "/bucket/run/log" not in store.files
    assert caplog.text.count("Retrying for") == caplog.text.count("is back") == 4


@pytest.mark.parametrize("how", [(403, "InvalidAccessKeyId"), (404, "NoSuchBucket"), (507, "Full")])
def test_a_refusal_is_a_mistake_and_is_not_repeated(store, how):
    store.fail(how)
    with pytest.raises(UserError, match=r"Cannot write to s3://bucket/run/log"):
        (store.folder / "log").write(b"line")
    assert store.requests == 1


def test_a_lasting_outage_is_a_fault_unless_the_store_has_never_answered(store, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(outages, "_FIRST_CONTACT_SECONDS", 0.01)
    store.fail()
    with pytest.raises(UserError, match="Check the address"):
        store.folder.exists()
    store.fail(None)
    store.folder.exists()
    store.fail()
    started, store.requests = time.monotonic(), 0
    with pytest.raises(StorageOutage, match="Cannot read s3://bucket/run"):
        (store.folder / "log").read()
    assert time.monotonic() - started > 0.3
    assert store.requests < 25  # without backoff it would be hundreds


def test_a_lease_outlives_an_outage(store, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    with locked(store.folder) as token:
        store.fail(requests=5)
        assert holder(store.folder) == token
        before, deadline = store.files["/bucket/run/.lock"], time.monotonic() + 30
        while store.files["/bucket/run/.lock"] == before:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        store.fail()  # and leaving does not wait for the store


def test_a_step_does_not_wait_for_its_line_of_the_log(store, monkeypatch):
    monkeypatch.setattr(run_folder, "_UPLOAD_SECONDS", 0)
    folder = RunFolder(store.folder)
    folder.append({"current_steps": 1})
    store.fail()
    folder.append({"current_steps": 2})
    store.fail(requests=3)
    folder.flush()
    assert folder.records() == [{"current_steps": 1}, {"current_steps": 2}]


def test_an_error_is_neither_delayed_nor_hidden_by_the_upload_of_its_log(store):
    with pytest.raises(ZeroDivisionError), (store.folder / "ray.log").as_log():
        store.fail()
        raise ZeroDivisionError


@pytest.mark.exhaustive
def test_a_server_that_goes_silent_is_an_outage_and_no_hang(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(location, "_SILENCE_SECONDS", 1)
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        options = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{port}"
        file = Location(f"s3://key:secret@bucket/log?{options}")
        outages.mark_reachable(file.store)
        with pytest.raises(StorageOutage, match="curlCode: 28"):  # a time-out
            file.write(b"line")


def test_an_abandoned_write_does_not_arrive_when_the_store_is_back(store):
    store.fail(requests=1)
    with outages.retrying_until(lambda: True), pytest.raises(StorageOutage):
        (store.folder / "state.json").write(b"late")
    assert not store.files


@pytest.mark.parametrize("new", [b"a longer text", b"x", b"", None])
def test_a_file_that_is_replaced_or_removed_during_a_read_is_not_cut_short(store, new):
    """pyarrow asks for the size, and then for that many bytes."""
    store.files["/bucket/run/state"] = b"old"

    def replace_before_the_get():
        if store.requests == 3:  # after two HEADs
            store.files = {} if new is None else {"/bucket/run/state": new}

    store.failure = replace_before_the_get
    assert (store.folder / "state").read() == (new or b"")


def test_a_read_notices_two_replacements_that_restore_the_size(store):
    versions = {1: b"old", 3: b"a longer text", 4: b"new"}

    def replace():
        if store.requests in versions:
            store.files["/bucket/run/state"] = versions[store.requests]

    store.failure = replace
    assert (store.folder / "state").read() == b"new"


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize("library", ["os", "safetensors"])
def test_a_network_disk_that_fails_during_a_save_is_an_outage(tmp_path, code, library):
    error = OSError(code, os.strerror(code))
    if library == "safetensors":  # it gives the number only in its text
        error = SafetensorError(f"Error while serializing: I/O error: Failed (os error {code})")
    expected = UserError if code == errno.EACCES else StorageOutage
    with pytest.raises(expected, match=os.strerror(code)), Location(str(tmp_path)).staging():
        raise error
