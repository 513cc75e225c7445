"""Tokenize once: the first process to ask prepares the documents, and the others wait at a file lock.

An entry is a folder with an Arrow file and a manifest. The manifest is put in place last, and names the Arrow file
by its checksum, so an entry is whole or is not there.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from seqshard.data.digests import digest_of, file_digest, files_digest
from seqshard.data.document import Document
from seqshard.data.errors import DataError, reason
from seqshard.data.loading import Tally
from seqshard.data.sources import state
from seqshard.data.store import StoredDocuments, write_documents

FORMAT_VERSION = 1
_MANIFEST, _FAILURE = "manifest.json", "failure.txt"
Prepare = Callable[[Tally, dict[Path, str]], Iterable[Document]]
"""Gives the documents, and meanwhile fills in their tally and the state of each image and video file."""


@dataclass(frozen=True)
class Entry:
    documents: StoredDocuments
    tally: Tally
    digest: str
    largest_id: int
    is_new: bool


def default_folder() -> Path:
    from datasets import config

    return Path(config.HF_DATASETS_CACHE).expanduser() / "seqshard"


def cached(root: Path, key: str, prepare: Prepare) -> Entry:
    """`key` must change with all that the documents depend on, but for the code and the image and video files."""
    folder = root / f"v{FORMAT_VERSION}" / digest_of(key, _code_digest())
    try:
        manifest, failure = _read(folder / _MANIFEST), _read(folder / _FAILURE)
        # Outside the lock, so that all ranks check the files at once.
        if entry := _open(folder, manifest, check_media=True):
            return entry
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            # What another rank found meanwhile holds for this one. Otherwise each would read it all in its turn.
            if (newer := _read(folder / _FAILURE)) != failure:
                raise DataError(newer.decode(errors="replace").partition(" ")[2])
            newer = _read(folder / _MANIFEST)
            entry = _open(folder, newer, check_media=False) if newer != manifest else None
            return entry or _build(folder, prepare)
    except OSError as error:
        raise DataError(
            f"The token cache {root} cannot be written ({reason(error)}). Set data.cache_dir to another folder."
        ) from None


@cache
def _code_digest() -> str:
    own = files_digest(sorted(Path(__file__).parent.glob("*.py")), whole=True)
    return digest_of(own, [_own_version(), version("transformers"), version("tokenizers")])


def _own_version() -> str | None:
    """None in a working tree that is not installed."""
    try:
        return version("seqshard")
    except PackageNotFoundError:
        return None


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _open(folder: Path, manifest: bytes, check_media: bool) -> Entry | None:
    """None if the entry is absent, damaged or stale."""
    try:
        checksum, about = json.loads(manifest)
        if checksum != digest_of(about) or file_digest(path := folder / f"{about['file']}.arrow") != about["file"]:
            return None
        if check_media and any(state(Path(name)) != seen for name, seen in about["media"].items()):
            return None
        return Entry(StoredDocuments(path), Tally(**about["tally"]), about["digest"], about["largest_id"], False)
    except (OSError, TypeError, ValueError):
        return None


def _build(folder: Path, prepare: Prepare) -> Entry:
    partial, tally = folder / "partial", Tally()
    media: dict[Path, str] = {}
    try:
        digest, largest_id = write_documents(partial, prepare(tally, media))
        path = partial.replace(folder / f"{file_digest(partial)}.arrow")
        about = {
            "build": str(uuid4()),
            "file": path.stem,
            "digest": digest,
            "largest_id": largest_id,
            "tally": vars(tally),
            "media": {str(name): seen for name, seen in media.items()},
        }
        partial.write_text(json.dumps([digest_of(about), about]))
        partial.replace(folder / _MANIFEST)
    except DataError as error:
        (folder / _FAILURE).write_bytes(f"{uuid4()} {error}".encode(errors="replace"))
        raise
    finally:
        partial.unlink(missing_ok=True)
    for older in set(folder.glob("*.arrow")) - {path}:
        older.unlink()
    return Entry(StoredDocuments(path), tally, digest, largest_id, True)
