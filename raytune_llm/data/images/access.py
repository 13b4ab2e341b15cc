"""Where an image may come from, and reading it from there."""

import base64
import io
import os
import posixpath
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from raytune_llm.config.paths import is_url
from raytune_llm.data.images.image import Image, check_bytes, check_pixels, digest_of
from raytune_llm.data.sources.driver_files import caller_for
from raytune_llm.errors import BadRow, UserError, first_line
from raytune_llm.storage.location import Location

_DATA_URI = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
# How JPEG, PNG, GIF and WebP files start in base64.
BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[A-Za-z0-9+/\s]{40}")

_FETCH_SECONDS = 30
_MAX_REDIRECTS = 5
_RETRIES = urllib3.Retry(
    2,
    redirect=False,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.5,
    raise_on_status=False,
    respect_retry_after_header=False,
)
_POOL = urllib3.PoolManager(timeout=urllib3.Timeout(connect=10, read=10), retries=_RETRIES)


@dataclass(frozen=True)
class ImageAccess:
    """By default an image must be given whole: no path is opened and no URL is fetched."""

    folder: str | None = None  # where relative paths start. It allows any other local path too.
    hosts: tuple[str, ...] = ()  # that URLs may name
    # The digest of each file that was asked for, or "" if it could not be read.
    files: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def local(cls) -> "ImageAccess":
        """For the user of this machine, whose paths start at the working directory."""
        return cls(str(Path.cwd()))

    def load(self, given: Any) -> Image:
        """Takes a path, a URL, a data URI, a file's bytes or a PIL image. Raises BadRow."""
        if isinstance(given, Image):
            return given
        if isinstance(given, bytes | bytearray | memoryview):
            return Image.of(bytes(given))
        if not isinstance(given, str | os.PathLike):
            return Image.of(as_png(given))
        name = os.fspath(given).strip()
        if header := _DATA_URI.match(name):
            if (kind := header[1].lower().partition("/")[0]) in ("video", "audio"):
                raise BadRow(kind, f"it is {kind}, and only text and images are supported")
            return Image.of(_from_base64(name[header.end() :]))
        if BARE_BASE64.match(name):
            return Image.of(_from_base64(name))
        if self.folder is None:
            raise BadRow(
                "image not included",
                "no path or URL is opened here; send the image as `data:image/png;base64,...`",
            )
        if is_url(name):
            return Image.of(self._fetch(name))
        return self._load_path(name, Location(self.folder))

    def _load_path(self, name: str, folder: Location) -> Image:
        """macOS writes an accent apart from its letter, and finds a file under either spelling."""
        errors = []
        for spelling in dict.fromkeys([name, normalize("NFC", name), normalize("NFD", name)]):
            try:
                return self._load_file(self._locate(spelling, folder))
            except BadRow as error:
                if error.reason != "missing image":
                    raise
                errors.append(error)
        raise errors[0]

    def _load_file(self, file: Location) -> Image:
        self.files[file.name] = ""
        content = _read(file)
        try:
            image = Image.of(content, file.name)
        except BadRow as error:
            self.files[file.name] = digest_of(content)
            raise BadRow(error.reason, f"{file}: {error.detail}") from None
        self.files[file.name] = image.digest
        return image

    def _locate(self, name: str, folder: Location) -> Location:
        if len(name) > 4096 or min(name, default="") < " ":
            raise BadRow("missing image", f"{name!r:.60} is not a path, a URL or a data URI")
        if name.startswith("file://"):
            name = unquote(name.removeprefix("file://"))
        uri = urlsplit(folder.name)
        if "://" not in name:
            name = os.path.expanduser(name)  # noqa: PTH111 (`Path` raises on an unknown user)
            if name.startswith("/") or folder.is_local:
                return Location(str(Path(folder.name, name)))
            key = posixpath.normpath(f"{unquote(uri.path)}/{name}")
        elif name.startswith(bucket := f"{uri.scheme}://{uri.netloc}/") and not folder.is_local:
            key = name.removeprefix(bucket)
        else:
            raise BadRow("image host not allowed", "set `media_dir` to a URI in the image's bucket")
        # A row's own options could name any endpoint, so the folder's are used.
        return Location(folder.store) / key

    def _fetch(self, url: str) -> bytes:
        """Errors name only the host, since the rest of a URL may be a key."""
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                host = self._allowed_host(url)
                with _POOL.request("GET", url, redirect=False, preload_content=False) as response:
                    if target := response.get_redirect_location():
                        url = urljoin(url, target)
                    elif response.status == 200:
                        return _body(response)
                    else:
                        raise _not_fetched(f"{host} answers with status {response.status}")
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise _not_fetched(type(getattr(error, "reason", error)).__name__) from None
        raise _not_fetched(f"it is redirected more than {_MAX_REDIRECTS} times")

    def _allowed_host(self, url: str) -> str:
        parts = urllib3.util.parse_url(url)  # as the client will read it
        if not (is_url(url) and {parts.host, parts.netloc} & {h.lower() for h in self.hosts}):
            raise BadRow(
                "image host not allowed",
                f"to fetch images from {parts.host or '':.100}, add it to `image_hosts`",
            )
        return str(parts.host)


def current_digest(name: str) -> str:
    """What `ImageAccess.files` would hold for that file now."""
    try:
        return digest_of(_read(Location(name)))
    except BadRow:
        return ""


def _read(file: Location) -> bytes:
    call = caller_for(file)
    try:
        if (size := call(getattr, file, "size")) is None:
            raise BadRow(
                "missing image",
                f"there is no file {file}; set `media_dir` to the folder where the paths start, "
                "or give --columns.images '' if they are not images",
            )
        check_bytes(size)
        return call(Location.read, file)
    except UserError as error:
        raise BadRow("missing image", first_line(getattr(error, "cause", error))) from None


def _body(response: urllib3.BaseHTTPResponse) -> bytes:
    check_bytes(getattr(response, "length_remaining", None) or 0)
    content, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    while chunk := response.read1(2**20):
        content += chunk
        check_bytes(len(content))
        if time.monotonic() > deadline:
            raise _not_fetched(f"it takes more than {_FETCH_SECONDS} seconds")
    return bytes(content)


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")  # some writers leave the padding out
    except ValueError:
        raise BadRow("broken image", "its data is not base64; encode it again") from None


def as_png(given: Any) -> bytes:
    from PIL import Image, ImageOps

    if not isinstance(given, Image.Image):
        raise BadRow("wrong type", "an image is a path, a URL, a data URI, bytes or a PIL image")
    check_pixels(given)
    try:
        upright = ImageOps.exif_transpose(given).convert("RGB")
    except (OSError, ValueError) as error:
        raise BadRow("broken image", f"{first_line(error):.100}; replace it") from None
    upright.info.clear()
    upright.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _not_fetched(cause: str) -> BadRow:
    return BadRow("missing image", f"its URL cannot be fetched ({cause}); check it")
