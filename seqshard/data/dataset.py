"""A recipe's data as tokenized documents: read anew on each pass, or prepared once into the token cache.

The first process to ask prepares a cache entry, and the others wait at a file lock. An entry is a folder with an Arrow
file and a manifest. The manifest is put in place last, and names the Arrow file by its checksum, so an entry is
complete or is not there.

pyarrow writes the file, `datasets` maps it, and filelock holds the lock. The cache of `Dataset.map` would not do for
the rest: it notices neither a damaged file nor a changed image, and after a bad sample each waiting rank would read
all the data again to find it.
"""

import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from seqshard.atomic import removed_on_error, replacing
from seqshard.data.chat.reasoning import Handling
from seqshard.data.digests import digest_of, file_digest, files_digest
from seqshard.data.document import Document, Fork, Placed
from seqshard.data.encoder import Encoder
from seqshard.data.files.locations import Files, Location, pointing_to_entry
from seqshard.data.files.records import in_order
from seqshard.data.formats.last_turn import LastTurnSchema
from seqshard.data.formats.sft import Schema
from seqshard.data.packing import ORDER_VERSION, Integers, Packing, Row, RowSampler, Steps, pack, repack, shuffled_steps
from seqshard.data.prepare import Rules, Tally, read_documents
from seqshard.data.regrouping import Outline, Regrouping
from seqshard.data.tokenize import Tokenizing
from seqshard.data.vision.media_files import Sources, state
from seqshard.errors import DataError, reason

if TYPE_CHECKING:
    from seqshard.data.vision.media import MediaReader

FORMAT_VERSION = 2
"""Format 1 has no column of forks, and does not say which documents are of one sample."""
_MANIFEST, _FAILURE = "manifest.json", "failure.txt"
_SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "trained": pa.large_list(pa.bool_()),
        "media": pa.string(),
        "fields": pa.large_string(),
        "forks": pa.large_list(pa.list_(pa.int64(), len(Fork._fields))),
        "continues": pa.bool_(),
    }
)
_BATCH_TOKENS = 2**20
Prepare = Callable[[Tally, dict[Path, str]], Iterable[Document]]
"""Gives the documents, and meanwhile fills in their tally and the state of each image and video file."""


@dataclass(frozen=True)
class Reading:
    """All that decides the documents of a source in `data.train` or `data.eval`."""

    name: str
    """As an error should show it."""
    locations: Sequence[Location]
    processor: Any
    rules: Rules
    sources: Sources
    media: "MediaReader | None" = None
    """None for a model that is trained on text, whose `processor` is its tokenizer."""
    threads: int = 0
    reasoning: Handling = None
    own_tokens: Sequence[str] = ()
    """`model.special_tokens`."""
    own_keys: Sequence[str] = ()
    """The recipe's keys that this source has values of its own for."""
    media_remedy: str = ""
    """If set, a sample with media in a text run is never skipped, and its error ends with this. It is in no digest."""

    @property
    def tokenizer(self) -> Any:
        return self.processor if self.media is None else self.processor.tokenizer

    def documents(self, tally: Tally, seed: int | None = None) -> Iterator[Document]:
        """One pass. With a seed, the files come in an order that it decides."""
        records = (record for location in in_order(self.locations, seed) for record in location.records(seed))
        with pointing_to_entry(self.own_keys):
            yield from read_documents(records, self._encoder(), self.rules, tally, self.threads, self.media_remedy)
        tally.check_not_empty(self.name)

    def _encoder(self) -> Encoder:
        if self.media is None:
            return Encoder(self.processor, reasoning=self.reasoning, own_tokens=self.own_tokens)
        from seqshard.data.vision.encoder import MultimodalEncoder  # which needs the vision extra

        return MultimodalEncoder(self.media, self.sources, self.reasoning, self.own_tokens)

    def describe(self) -> str:
        return "; ".join(dict.fromkeys(location.describe() for location in self.locations))

    def identity(self) -> str:
        """Of the settings, the tokenizer or processor, and what is cheap to read of the data, but of no path."""
        return digest_of(self._content(full=False), self._rule_settings(), self._processor_settings())

    def _content(self, full: bool) -> list[str]:
        return [location.identity(full) for location in self.locations]

    def _rule_settings(self) -> dict[str, Any]:
        """Checkpoints hold the digest of this, so a key that is added for all kinds would keep them from resuming."""
        schema, settings = self.rules.schema, asdict(self.rules)
        if not settings["schema"].get("tools"):
            settings["schema"].pop("tools", None)
        settings |= {} if schema.kind == Schema.kind else {"kind": schema.kind}
        return settings | ({"last_turn_only": True} if isinstance(schema, LastTurnSchema) else {})

    def _processor_settings(self) -> list[Any]:
        tokenizer = self.tokenizer
        backend = Tokenizing(tokenizer).definition()
        settings = [type(tokenizer).__name__, backend, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        settings += [tokenizer.chat_template, self.processor.chat_template]
        settings += filter(None, [self.reasoning, self.own_tokens])
        return settings if self.media is None else [*settings, *self.media.settings(), self.sources.allow_urls]

    def cached(self, root: Path) -> "Entry":
        content, schema = self._content(full=True), type(self.rules.schema).__name__  # two read pairs
        key = digest_of(content, schema, self._rule_settings(), self._processor_settings(), self._stored_paths())
        return cached(root, key, partial(self._prepare, root, content))

    def _stored_paths(self) -> list[Any]:
        """An entry names the files that media are found from, that samples were skipped in, and its downloads."""
        if self.media is None and not self.rules.skip_invalid:
            return []
        files = [file.path for one in self.locations if isinstance(one, Files) for file in one.files]
        return [self.name, self.sources.working_folder, files, self.sources.allow_urls and self.sources.store]

    def _prepare(self, root: Path, content: list[str], tally: Tally, seen: dict[Path, str]) -> Iterator[Document]:
        sources = replace(self.sources, inline_store=root / "media", seen=seen)
        yield from with_progress(replace(self, sources=sources).documents(tally))
        if self._content(full=True) != content:
            raise DataError(f"{self.name} changed while it was read. Start again once it is written.")


def with_progress(documents: Iterable[Document]) -> Iterable[Document]:
    """Shown on a terminal, once the wait gets long."""
    return tqdm(documents, "Tokenizing", unit=" documents", delay=2, leave=False, disable=None)


@dataclass(frozen=True)
class StoredRows:
    """A map-style dataset."""

    documents: "Documents"
    packing: Packing
    order_version: ClassVar[int] = ORDER_VERSION

    def __len__(self) -> int:
        return len(self.packing)

    def __getitem__(self, row: int | list[int]) -> Row:
        """By its number in `packing`, or by its documents, as `order` gives them."""
        members = row if isinstance(row, list) else self.packing[range(len(self))[row]]
        return list(map(self._member, members))

    def _member(self, index: int) -> Document:
        return self.documents[index]

    def with_separate_paths(self) -> "StoredRows":
        return _PathRows(self.documents, pack(self.documents.path_lengths, self.packing.max_length))

    def __iter__(self) -> Iterator[Row]:
        return (self[row] for row in range(len(self)))

    def order(self, steps: Steps, seed: int, regrouping: Regrouping | None = None) -> RowSampler:
        arrange = partial(self._arrange, steps) if regrouping is None else partial(self._regroup, steps, regrouping)
        return RowSampler(lambda epoch: arrange(np.random.default_rng([seed, epoch])), len(self))

    def _regroup(self, steps: Steps, regrouping: Regrouping, random: np.random.Generator) -> Iterator[list[int]]:
        return regrouping(self._arrange(steps, random), self.documents.outline_reader())

    def _arrange(self, steps: Steps, random: np.random.Generator) -> Iterator[list[int]]:
        return shuffled_steps(repack(self.packing, random), np.arange(len(self)), steps, random)


class _PathRows(StoredRows):
    """Its packing is of paths."""

    def _member(self, index: int) -> Document:
        return self.documents.path(index)


class Documents(ABC):
    """By index, with what packing needs to know of them at hand."""

    lengths: Integers
    path_lengths: Integers
    """Of all documents, one after the other."""
    path_edges: Integers
    """Where each document starts in `path_lengths`, and where the last one ends."""

    def path(self, index: int) -> Document:
        """By its place in `path_lengths`."""
        document = int(self.path_edges.searchsorted(index, "right")) - 1
        return next(islice(self[document].paths(), index - self.path_edges[document], None))

    @abstractmethod
    def attention_costs(self) -> Integers: ...

    @abstractmethod
    def fields(self) -> Iterator[dict[str, Any]]:
        """Each document's, without reading its tokens."""

    @abstractmethod
    def outline_reader(self) -> Callable[[int], Outline]:
        """By index. Each rank asks for all replicas' documents, so text is not copied."""

    @abstractmethod
    def __getitem__(self, index: int) -> Document: ...


class StoredDocuments(Documents):
    """An Arrow file that is mapped into memory, and so shared by the ranks of a machine. It is pickled as its path."""

    def __init__(self, path: Path) -> None:
        from datasets.table import MemoryMappedTable

        self._table = MemoryMappedTable.from_file(str(path))
        self.lengths = pc.list_value_length(self._table.column("ids")).to_numpy()
        self._forks, counts = np.zeros((0, 2), np.int64), np.zeros_like(self.lengths)
        if "forks" in self._table.column_names:
            self._forks = pc.list_flatten(pc.list_flatten(self._table.column("forks"))).to_numpy().reshape(-1, 2)
            counts = pc.list_value_length(self._table.column("forks")).to_numpy()
        self._fork_edges = np.append(0, counts.cumsum())

    @cached_property
    def path_edges(self) -> Integers:  # type: ignore[override]
        return self._fork_edges + np.arange(len(self._fork_edges))

    @cached_property
    def path_lengths(self) -> Integers:  # type: ignore[override]
        starts, depths = self._forks.T
        ends = np.insert(starts, self._fork_edges[1:], self.lengths)
        return ends + np.insert(depths - starts, self._fork_edges[:-1], 0)

    def attention_costs(self) -> Integers:
        depths = np.insert(self._forks[:, 1], self._fork_edges[:-1], 0)
        return np.add.reduceat(self.path_lengths**2 - depths**2, self.path_edges[:-1])

    def starts_sample(self) -> NDArray[np.bool_]:
        """For each document. Not for format 1."""
        return ~self._table.column("continues").to_numpy()

    def fields(self) -> Iterator[dict[str, Any]]:
        return (json.loads(text.as_py() or "{}") for text in self._table.column("fields"))

    def outline_reader(self) -> Callable[[int], Outline]:
        chunks = [chunk.flatten().to_numpy() for chunk in self._table.column("ids").chunks]
        firsts = np.cumsum([0, *map(len, self._table.column("ids").chunks)]).tolist()
        edges, has_media = np.append(0, self.lengths.cumsum()), self._table.column("media").is_valid().to_numpy()

        def outline(index: int) -> Outline:
            if has_media[index] or self._fork_edges[index] < self._fork_edges[index + 1]:
                return Outline.of(self[index])
            before = edges[firsts[chunk := bisect_right(firsts, index) - 1]]
            ids = chunks[chunk][edges[index] - before : edges[index + 1] - before]
            return Outline(ids, len(ids), len(ids))

        return outline

    def __getitem__(self, index: int) -> Document:
        row = self._table.fast_slice(index, 1)
        ids, trained = (
            row[name][0].values.to_numpy(zero_copy_only=False, writable=True) for name in ("ids", "trained")
        )
        fields = json.loads(text) if (text := row["fields"][0].as_py()) else {}
        forks = tuple(Fork(*one) for one in self._forks[slice(*self._fork_edges[index : index + 2])].tolist())
        if (text := row["media"][0].as_py()) is None:
            return Document(ids, trained, fields=fields, forks=forks)
        from seqshard.data.vision.media import Medium  # which needs the vision extra

        origin, media = json.loads(text)
        placed = tuple(Placed(Medium.from_json(one), *span) for one, *span in media)
        return Document(ids, trained, placed, origin, fields, forks)


@dataclass(frozen=True)
class Entry:
    """What the token cache holds for one `Reading`."""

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
    own = files_digest(sorted(Path(__file__).parent.rglob("*.py")), full=True)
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
        return Entry(StoredDocuments(path), Tally.restored(about["tally"]), about["digest"], about["largest_id"], False)
    except (OSError, TypeError, ValueError):
        return None


def _build(folder: Path, prepare: Prepare) -> Entry:
    staging, tally = folder / "partial", Tally()
    media: dict[Path, str] = {}
    try:
        with removed_on_error(staging):
            digest, largest_id = write_documents(staging, prepare(tally, media))
            path = staging.replace(folder / f"{file_digest(staging)}.arrow")
    except DataError as error:
        (folder / _FAILURE).write_bytes(f"{uuid4()} {error}".encode(errors="replace"))
        raise
    about = {
        "build": str(uuid4()),
        "file": path.stem,
        "digest": digest,
        "largest_id": largest_id,
        "tally": vars(tally),
        "media": {str(name): seen for name, seen in media.items()},
    }
    with replacing(folder / _MANIFEST, staging):
        staging.write_text(json.dumps([digest_of(about), about]))
    for older in set(folder.glob("*.arrow")) - {path}:
        older.unlink()
    return Entry(StoredDocuments(path), tally, digest, largest_id, True)


def write_documents(path: Path, documents: Iterable[Document]) -> tuple[str, int]:
    """Gives a digest of what the model and rewards will see, wherever the files are, and the largest token id."""
    digest, largest = xxhash.xxh3_128(), 0
    with path.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        for batch, fields in _batches(documents):
            edges = np.cumsum([0, *map(len, batch)])
            ids, trained = (np.concatenate([getattr(one, name) for one in batch]) for name in ("ids", "trained"))
            lists = [pa.LargeListArray.from_arrays(edges, values) for values in (ids, trained)]
            media, forks = list(map(_media_text, batch)), [one.forks for one in batch]
            continues = [one.continues for one in batch]
            writer.write_batch(pa.record_batch([*lists, media, fields, forks, continues], schema=_SCHEMA))
            shown = [placed.medium.shown() for one in batch for placed in one.media]
            for part in (edges.data, ids.data, trained.data, json.dumps(shown).encode()):
                digest.update(part)
            # Checkpoints hold this digest, so it stays what it was for data without forks.
            for text in filter(None, [*fields, json.dumps(forks) if any(forks) else None]):
                digest.update(text.encode())
            largest = max(largest, int(ids.max()))
    return digest.hexdigest(), largest


def _batches(documents: Iterable[Document]) -> Iterator[tuple[list[Document], list[str | None]]]:
    """With each document's fields as JSON. A prompt's test cases may be far longer than it is."""
    batch, fields, size = [], [], 0
    for document in documents:
        batch.append(document)
        fields.append(text := json.dumps(document.fields) if document.fields else None)
        if (size := size + len(document) + len(text or "")) >= _BATCH_TOKENS:
            yield batch, fields
            batch, fields, size = [], [], 0
    if batch:
        yield batch, fields


def _media_text(document: Document) -> str | None:
    if not document.media:
        return None
    return json.dumps([document.origin, [[one.medium.to_json(), one.start, one.end] for one in document.media]])
