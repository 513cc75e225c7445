"""Turn a path, a URL or a data URI into a local file. No decoder is ever given a URL."""

import base64
import hashlib
import http.client
import json
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib import request
from urllib.parse import quote, unquote, unquote_to_bytes

from filelock import FileLock

from seqshard.data.errors import DataError, SampleError, reason


@dataclass(frozen=True)
class File:
    name: str
    """As an error should show it."""
    path: Path
    digest: bytes

    def check_unchanged(self) -> None:
        if _digest(self.path, self.name) != self.digest:
            raise SampleError(f"{self.name} has changed since the data was loaded")


@dataclass(frozen=True)
class Sources:
    folder: Path
    """Where relative paths start."""
    store: Path
    """Holds what is downloaded or inline, so that neither stays in memory. Ranks may share it."""
    allow_urls: bool = False
    max_bytes: int = 2**30
    silent_seconds: float = 30
    total_seconds: float = 600
    _digests: dict[Path, bytes] = field(default_factory=dict, init=False)
    """Many samples may ask about one long video."""

    def find(self, reference: str, what: str) -> File:
        scheme = reference[:8].lower()
        if scheme.startswith("data:"):
            name = f"{what} {json.dumps(reference[:32] + '...')}"
            path = self._keep(reference, _inline(reference, name))
        elif scheme.startswith(("http://", "https://")):
            # The query of a signed URL is a secret.
            name = f"{what} {json.dumps(reference.partition('?')[0][:200])}"
            if not self.allow_urls:
                raise SampleError(f"{name} is a URL, and those are fetched only with vision.allow_urls: true")
            path = self._keep(reference, self._download(reference, name))
        else:
            path = self._local(reference, what)
            name = f"{what} {_shown(str(path))}"
        if path not in self._digests:
            self._digests[path] = _digest(path, name)
        return File(name, path, self._digests[path])

    def _local(self, reference: str, what: str) -> Path:
        if reference.startswith("file://"):
            reference = reference.removeprefix("file://")
            respelled = unquote(reference)
        elif "://" in reference:
            raise SampleError(f"{what} {_shown(reference.partition('?')[0])} is neither a path nor an http(s) URL")
        else:
            respelled = reference.replace("\\", "/")
        # Unlike Path.exists, this takes a name that is too long.
        return self.folder / (reference if os.path.exists(self.folder / reference) else respelled)

    def _keep(self, reference: str, chunks: Iterable[bytes]) -> Path:
        """`chunks` is read only by the first rank to ask, so all ranks see the same bytes."""
        path = self.store / hashlib.sha256(reference.encode()).hexdigest()
        partial = path.with_suffix(".partial")
        try:
            self.store.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    try:
                        with partial.open("wb") as file:
                            file.writelines(chunks)
                        partial.replace(path)
                    finally:
                        partial.unlink(missing_ok=True)
        except OSError as error:
            raise DataError(f"{self.store} cannot be written ({reason(error)}). Choose another output_dir.") from None
        return path

    def _download(self, url: str, name: str) -> Iterator[bytes]:
        deadline, size = time.monotonic() + self.total_seconds, 0
        try:
            with _web_opener().open(quote(url, safe="%/:?#[]@!$&'()*+,;="), timeout=self.silent_seconds) as response:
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


def _web_opener() -> request.OpenerDirector:
    """urllib's own would follow a redirect to FTP."""
    opener = request.OpenerDirector()
    opener.addheaders = [("User-Agent", "seqshard")]
    for handler in (
        request.ProxyHandler,
        request.HTTPHandler,
        request.HTTPSHandler,
        request.HTTPRedirectHandler,
        request.HTTPErrorProcessor,
        request.HTTPDefaultErrorHandler,
        request.UnknownHandler,
    ):
        opener.add_handler(handler())
    return opener


def _inline(uri: str, name: str) -> Iterator[bytes]:
    header, _, payload = uri.partition(",")
    data = unquote_to_bytes(payload)
    try:
        # Encoders differ in their alphabet, their padding and their line breaks.
        yield base64.urlsafe_b64decode(data + b"==") if header.lower().endswith(";base64") else data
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
    text = text if len(text) <= 200 else f"{text[:100]}...{text[-100:]}"
    return json.dumps(text, ensure_ascii=not text.isprintable())
