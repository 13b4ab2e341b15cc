"""A real S3 server on 127.0.0.1: SeaweedFS."""

import os
import shutil
from contextlib import contextmanager, suppress

import pytest
import requests

from tests.on_ray import BIN, free_port, started, wait_for


@contextmanager
def s3_bucket(folder):
    """Gives the bucket's URI. It takes any client, so no key is needed."""
    weed = shutil.which("weed", path=f"{BIN.parent / 'tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if not weed:
        pytest.skip("needs SeaweedFS; run `make tools`")
    parts = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = {part: free_port() for part in parts}
    command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
    command += [f"-{part}={port}" for part, port in ports.items()]
    address = f"127.0.0.1:{ports['s3.port']}"

    def takes_files():
        with suppress(requests.ConnectionError):
            requests.put(f"http://{address}/runs", timeout=60)
            return requests.put(f"http://{address}/runs/probe", b"x" * 9999, timeout=60).ok

    with (folder / "log").open("w") as log, started(command, os.environ, folder, log) as server:
        wait_for(takes_files, server, seconds=120)
        yield f"s3://runs/?scheme=http&region=us-east-1&endpoint_override={address}"
