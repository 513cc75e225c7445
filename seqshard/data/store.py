"""Documents in an Arrow file, which is mapped into memory and so shared by the ranks of a machine."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from seqshard.data.document import Document, Placed
from seqshard.data.ordering import ORDER_VERSION, RowSampler, Steps, shuffled_steps
from seqshard.data.packing import Packing, Row, repack

_SCHEMA = pa.schema(
    {
        "ids": pa.large_list(pa.int32()),
        "trained": pa.large_list(pa.bool_()),
        "media": pa.string(),
        "fields": pa.large_string(),
    }
)
_BATCH_TOKENS = 2**20


def write_documents(path: Path, documents: Iterable[Document]) -> tuple[str, int]:
    """Gives a digest of what the model and rewards will see, wherever the files are, and the largest token id."""
    digest, largest = xxhash.xxh3_128(), 0
    with path.open("wb") as file, pa.ipc.new_stream(file, _SCHEMA) as writer:
        for batch, fields in _batches(documents):
            edges = np.cumsum([0, *map(len, batch)])
            ids, trained = (np.concatenate([getattr(one, name) for one in batch]) for name in ("ids", "trained"))
            lists = [pa.LargeListArray.from_arrays(edges, values) for values in (ids, trained)]
            writer.write_batch(pa.record_batch([*lists, list(map(_media_text, batch)), fields], schema=_SCHEMA))
            media = [placed.medium for one in batch for placed in one.media]
            shown = [
                (one.grid, one.indices, str(one.footage), [file.digest.hex() for file in one.files]) for one in media
            ]
            for part in (edges.tobytes(), ids.tobytes(), trained.tobytes(), json.dumps(shown).encode()):
                digest.update(part)
            for text in filter(None, fields):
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


class StoredDocuments:
    def __init__(self, path: Path) -> None:
        from datasets.table import MemoryMappedTable

        self._table = MemoryMappedTable.from_file(str(path))
        self.lengths = pc.list_value_length(self._table.column("ids")).to_numpy()

    def fields(self) -> Iterator[dict[str, Any]]:
        """Each document's, without reading its tokens."""
        return (json.loads(text.as_py() or "{}") for text in self._table.column("fields"))

    def __getitem__(self, index: int) -> Document:
        row = self._table.fast_slice(index, 1)
        ids, trained = (
            row[name][0].values.to_numpy(zero_copy_only=False, writable=True) for name in ("ids", "trained")
        )
        fields = json.loads(text) if (text := row["fields"][0].as_py()) else {}
        if (text := row["media"][0].as_py()) is None:
            return Document(ids, trained, fields=fields)
        from seqshard.data.media import Medium  # which needs the vision extra

        origin, media = json.loads(text)
        placed = tuple(Placed(Medium.from_json(one), *span) for one, *span in media)
        return Document(ids, trained, placed, origin, fields)


@dataclass(frozen=True)
class StoredRows:
    """A map-style dataset."""

    documents: StoredDocuments
    packing: Packing
    order_version: ClassVar[int] = ORDER_VERSION

    def __len__(self) -> int:
        return len(self.packing)

    def __getitem__(self, row: int | list[int]) -> Row:
        """By its number in `packing`, or by its documents, as `order` gives them."""
        members = row if isinstance(row, list) else self.packing[range(len(self))[row]]
        return [self.documents[index] for index in members]

    def __iter__(self) -> Iterator[Row]:
        return (self[row] for row in range(len(self)))

    def order(self, steps: Steps, seed: int) -> RowSampler:
        return RowSampler(partial(self._arrange, steps), len(self), seed)

    def _arrange(self, steps: Steps, random: np.random.Generator) -> Iterator[list[int]]:
        return shuffled_steps(repack(self.packing, random), np.arange(len(self)), steps, random)
