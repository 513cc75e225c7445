"""Turn a path, a URL, a data URI or bytes into a local file. No decoder is ever given a URL.

urllib does the download. fsspec would open any scheme that the data names, and neither it nor transformers' loaders
limit a download's size or total time.
"""

import base64
import hashlib
import http.client
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib import request
from urllib.parse import quote, unquote, unquote_to_bytes

from filelock import FileLock

from seqshard.atomic import replacing
from seqshard.errors import DataError, SampleError, reason, shortened

_UNREADABLE, _UNKNOWN = "unreadable", "unknown"


@dataclass(frozen=True)
class File:
    name: str
    """As an error should show it."""
    path: Path
    digest: bytes
    held: bytes | None = field(default=None, compare=False, repr=False)
    """The content of a file that is only in memory, and has no path."""
    depends_on_working_folder: bool = False

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.held is None else io.BytesIO(self.held)

    def check_unchanged(self) -> None:
        if self.held is None and _digest(self.path, self.name) != self.digest:
            raise SampleError(f"{self.name} has changed since the data was loaded")


@dataclass(frozen=True)
class Sources:
    folder: Path
    """Where relative paths start. One that names no file there starts in `working_folder`."""
    store: Path | None
    """Holds what is downloaded or inline, so that neither stays in memory. Ranks may share it.

    With None, nothing is downloaded or written.
    """
    allow_urls: bool = False
    max_bytes: int = 2**30
    silent_seconds: float = 30
    total_seconds: float = 600
    inline_store: Path | None = None
    """Takes the place of `store` for what is inline, if that is to outlast the run."""
    seen: dict[Path, str] = field(default_factory=dict)
    """The `state` of each file that was looked for. Many samples may ask about one long video."""
    working_folder: Path = field(default_factory=Path.cwd)
    """As it was at the start, so that workers and later epochs find the same files."""

    def find(self, reference: str | bytes, what: str) -> File:
        if isinstance(reference, bytes):
            return self._inline_file(reference, f"{what} of {len(reference):,} bytes")
        if (scheme := reference[:8].lower()).startswith("data:"):
            name = f"{what} {json.dumps(reference[:32] + '...')}"
            return self._inline_file(_inline(reference, name), name)
        if scheme.startswith(("http://", "https://")):
            # The query of a signed URL is a secret.
            name = f"{what} {json.dumps(reference.partition('?')[0][:200])}"
            if self.store is None:
                raise SampleError(f"{name} is a URL, and must be downloaded and given as a path or as bytes")
            if not self.allow_urls:
                raise SampleError(f"{name} is a URL, and those are fetched only with vision.allow_urls: true")
            path = self.store.absolute() / hashlib.sha256(reference.encode()).hexdigest()
            self.seen.setdefault(path, _UNKNOWN)  # a failed download is worth another try at the next launch
            _keep(path, self._download(reference, name), path.exists)
            return self._file(path, name)
        return self._local(reference, what)

    def _file(self, path: Path, name: str) -> File:
        if self.seen.get(path, _UNKNOWN) in (_UNKNOWN, _UNREADABLE):
            self.seen[path] = _digest(path, name).hex()
        return File(name, path, bytes.fromhex(self.seen[path]))

    def _local(self, reference: str, what: str) -> File:
        if reference.startswith("file://"):
            reference = reference.removeprefix("file://")
            respelled = unquote(reference)
        elif "://" in reference:
            raise SampleError(f"{what} {_shown(reference.partition('?')[0])} is neither a path nor an http(s) URL")
        else:
            respelled = reference.replace("\\", "/")
        first, second = self.folder / respelled, self.working_folder / respelled
        for at, place in enumerate([self.folder / reference, first, self.working_folder / reference, second]):
            # Also where there is none: a file that turns up there must renew the token cache.
            self.seen.setdefault(path := place.absolute(), _UNREADABLE)
            # Unlike Path.is_file, this takes a name that is too long.
            if os.path.isfile(path):
                return replace(self._file(path, f"{what} {_shown(str(place))}"), depends_on_working_folder=at > 1)
        name = f"{what} {_shown(str(first))}"
        if first.absolute() == second or os.path.exists(first):
            return self._file(first.absolute(), name)  # which says what is wrong with it
        raise SampleError(
            f"{name} cannot be read (No such file), nor {_shown(str(second))}. A relative path starts in the data "
            "file's folder, or else in the working folder"
        )

    def _inline_file(self, data: bytes, name: str) -> File:
        digest = hashlib.sha256(data).hexdigest()
        if self.store is None:
            return File(name, Path(), bytes.fromhex(digest), data)
        path = (self.inline_store or self.store).absolute() / digest
        if path not in self.seen:
            _keep(path, [data], lambda: state(path) == digest)
        return self._file(path, name)

    def _download(self, url: str, name: str) -> Iterator[bytes]:
        deadline, size = time.monotonic() + self.total_seconds, 0
        try:
            query = request.Request(quote(url, safe="%/:?#[]@!$&'()*+,;="), headers={"User-Agent": "seqshard"})
            with request.build_opener(_NoFTP).open(query, timeout=self.silent_seconds) as response:
                while chunk := response.read1(2**20):
                    size += len(chunk)
                    if size + (response.length or 0) > self.max_bytes:
                        raise ValueError(f"it has more than {self.max_bytes:,} bytes")
                    if time.monotonic() > deadline:
                        raise ValueError(f"it takes more than {self.total_seconds:g} seconds")
                    yield chunk
                if response.length:
                    raise ValueError("the connection closed early")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise SampleError(f"{name} cannot be fetched ({reason(error)})") from None


def state(path: Path) -> str:
    """What `Sources.seen` would hold for this file now."""
    try:
        return _digest(path, "").hex()
    except SampleError:
        return _UNREADABLE


def _keep(path: Path, chunks: Iterable[bytes], is_kept: Callable[[], bool]) -> None:
    """`chunks` is read only by the first rank to ask, so all ranks see the same bytes."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not is_kept():
                with replacing(path, path.with_suffix(".partial")) as partial, partial.open("wb") as file:
                    file.writelines(chunks)
    except OSError as error:
        raise DataError(
            f"{path.parent} cannot be written ({reason(error)}). Choose another output_dir or data.cache_dir."
        ) from None


class _NoFTP(request.FTPHandler):
    """Beside http and https, FTP is the one scheme to which urllib follows a redirect."""

    ftp_open: Any = request.UnknownHandler.unknown_open


def _inline(uri: str, name: str) -> bytes:
    """Encoders differ in their base64 alphabet and padding, and urllib's `DataHandler` takes only one form."""
    header, _, payload = uri.partition(",")
    data = unquote_to_bytes(payload)
    try:
        return base64.urlsafe_b64decode(data + b"==") if header.lower().endswith(";base64") else data
    except ValueError:
        raise SampleError(f"{name} is not valid base64") from None


def _digest(path: Path, name: str) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except (OSError, ValueError) as error:
        raise SampleError(f"{name} cannot be read ({reason(error)})") from None


def _shown(text: str) -> str:
    text = shortened(text, 200)
    return json.dumps(text, ensure_ascii=not text.isprintable())
