"""Decoding an image, and where it may come from."""

import base64
import io
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest

from raytune_llm.data.images import access, image
from raytune_llm.data.images.access import ImageAccess
from raytune_llm.data.images.image import Image
from raytune_llm.errors import BadRow, UserError
from raytune_llm.storage.copies import DriverNode
from raytune_llm.storage.location import Location


def noise(seed=0, channels=3):
    values = np.random.default_rng(seed).integers(256, size=(20, 30, channels), dtype=np.uint8)
    return PIL.Image.fromarray(values)


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return exif


def reason_for(given, allowed=None):
    with pytest.raises(BadRow) as caught:
        (allowed or ImageAccess()).load(given)
    return caught.value.reason


PNG = saved(noise())
FILES = {
    "rotated": saved(noise(), "JPEG", exif=turned()),
    "rotated tiff": saved(noise(), "TIFF", exif=turned()),
    "grey": saved(noise().convert("L")),
    "one bit": saved(noise().convert("1"), "BMP"),
    "palette": saved(noise().convert("P"), "GIF"),
    "transparent palette": saved(noise().convert("P"), transparency=3),
    "cmyk": saved(noise().convert("CMYK"), "JPEG"),
    "16 bits": saved(PIL.Image.fromarray(np.arange(600, dtype=np.uint16).reshape(20, 30) * 99)),
    "transparent": saved(noise(channels=4)),
    "animated": saved(noise(), "WEBP", save_all=True, append_images=[noise(1)]),
}


@pytest.mark.parametrize("name", FILES)
def test_an_image_has_the_pixels_that_transformers_loads_from_its_file(tmp_path, name):
    from transformers.image_utils import load_image

    (path := tmp_path / "picture").write_bytes(FILES[name])
    expected = load_image(str(path))
    assert expected.size == ((20, 30) if "rotated" in name else (30, 20))
    for given in (path, FILES[name], PIL.Image.open(path)):
        found = ImageAccess.local().load(given)
        assert found.size == expected.size
        assert np.array_equal(found.open(), expected)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>Not found</html>",
        PNG[: len(PNG) // 2],
        FILES["rotated"][:-200],
        saved(noise(), "EPS"),
        saved(noise(), "PCX"),
    ],
    ids=range(6),
)
def test_a_broken_file_or_a_rare_format_is_refused(content):
    assert reason_for(content) == "broken image"


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])  # around Pillow's own two limits
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, recwarn, side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    content = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    assert (reason_for(content), list(recwarn)) == ("image too large", [])


def test_too_many_bytes_are_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(image.MAX_BYTES + 1)
    monkeypatch.setattr(Location, "read", lambda *_: pytest.fail("read"))
    assert reason_for("large.png", ImageAccess(str(tmp_path))) == "image too large"


@pytest.mark.parametrize(("stored", "given"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_an_accent_in_a_name_may_be_spelt_either_way(tmp_path, stored, given):
    (tmp_path / stored).write_bytes(PNG)
    assert ImageAccess(str(tmp_path)).load(given).read() == PNG


@pytest.mark.parametrize("content", [saved(noise(1)), None], ids=["changed", "gone"])
def test_a_file_that_changes_is_never_taken_for_the_image(tmp_path, content):
    (path := tmp_path / "a.png").write_bytes(PNG)
    found = ImageAccess(str(tmp_path)).load("a.png")
    assert found.source == str(path)
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UserError, match=r"a\.png has changed or gone"):
        found.open()


@pytest.mark.parametrize("own", [saved(noise(1)), None], ids=["another file", "no file"])
def test_another_node_gets_the_drivers_file(tmp_path, monkeypatch, own):
    """The two nodes' disks take turns at one path."""
    here, driver, disk = (tmp_path / name for name in ("here", "driver", "disk"))
    for folder, content in ((here, own), (driver, PNG)):
        folder.mkdir()
        if content:
            (folder / "a.png").write_bytes(content)
    disk.symlink_to(here)

    def on_driver(function, *arguments):
        disk.unlink(), disk.symlink_to(driver)
        result = function(*arguments)
        disk.unlink(), disk.symlink_to(here)
        return result

    monkeypatch.setattr(DriverNode, "call", on_driver)
    assert ImageAccess(str(disk)).load("a.png").read() == PNG


@pytest.fixture
def host():
    """A server's address, and the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            other = f"http://localhost:{self.server.server_port}/a.png"
            target = {"/moved": "/a.png", "/away": other, "/loop": "/loop"}.get(self.path)
            self.send_response(302 if target else 404 if "gone" in self.path else 200)
            if target:
                self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_by_default_no_path_is_opened_and_no_url_fetched(tmp_path, host):
    (path := tmp_path / "a.png").write_bytes(PNG)
    url, asked = host
    for given in (path, str(path), path.as_uri(), f"{url}/a.png"):
        assert reason_for(given) == "image not included"
    assert not asked
    text = base64.b64encode(PNG).decode()
    for given in (PNG, f"data:image/png;base64,{text}", text, text.rstrip("=")):
        assert ImageAccess().load(given) == Image.of(PNG)


def test_urls_are_fetched_only_from_the_named_hosts(tmp_path, host):
    (url, asked), allowed = host, ImageAccess(str(tmp_path), ("127.0.0.1",))
    assert reason_for(f"{url}/a.png", ImageAccess(str(tmp_path))) == "image host not allowed"
    assert reason_for(f"{url}/away", allowed) == "image host not allowed"
    assert asked == ["/away"]
    assert allowed.load(f"{url}/moved").source == PNG
    assert reason_for(f"{url}/loop", allowed) == "missing image"
    with pytest.raises(BadRow, match="status 404") as caught:
        allowed.load(f"{url}/gone?grant=hunter2")
    assert "hunter2" not in str(caught.value)


def test_a_download_ends_at_the_limits(tmp_path, host, monkeypatch):
    url, allowed = f"{host[0]}/a.png", ImageAccess(str(tmp_path), ("127.0.0.1",))
    monkeypatch.setattr(access, "_FETCH_SECONDS", -1)
    assert reason_for(url, allowed) == "missing image"
    monkeypatch.setattr(image, "MAX_BYTES", 100)
    assert reason_for(url, allowed) == "image too large"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a b.png", "s3://own/data/a%20b.png"),
        ("../pictures/a.png", "s3://own/pictures/a.png"),
        ("s3://own/pictures/a.png", "s3://own/pictures/a.png"),
        ("s3://own/a.png?scheme=http", "s3://own/a.png%3Fscheme%3Dhttp"),
        ("s3://other/a.png", None),
        ("gs://own/a.png", None),
    ],
)
def test_a_row_names_no_store_but_that_of_its_folder(monkeypatch, given, expected):
    monkeypatch.setattr(access, "_read", lambda file: PNG)
    allowed = ImageAccess("s3://own/data?region=here")
    if expected:
        assert allowed.load(given).source == f"{expected}?region=here"
    else:
        assert reason_for(given, allowed) == "image host not allowed"
