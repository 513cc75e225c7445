"""Pack documents into rows, and rows into batches."""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqshard.data.document import Document

Row = list[Document]


def pack(documents: Sequence[Document], max_length: int) -> list[Row]:
    """Best fit, longest first: each document goes whole into the fullest row that has room for it."""
    rows: list[Row] = []
    room: list[tuple[int, int]] = []  # (free tokens, row), sorted
    for document in sorted(documents, key=len, reverse=True):
        place = bisect_left(room, (len(document), 0))
        if place < len(room):
            free, row = room.pop(place)
        else:
            free, row = max_length, len(rows)
            rows.append([])
        rows[row].append(document)
        if free > len(document):
            insort(room, (free - len(document), row))
    return rows


def collate_rows(rows: Sequence[Row]) -> dict[str, Tensor]:
    """All rows as one, with no padding. `position_ids` restart at each document."""
    documents = [document for row in rows for document in row]
    ids = np.concatenate([document.ids for document in documents])
    trained = np.concatenate([document.trained for document in documents])
    columns = {
        "input_ids": ids,
        "labels": np.where(trained, ids, -100),
        "position_ids": np.concatenate([np.arange(len(document)) for document in documents]),
    }
    return {name: torch.from_numpy(values).long()[None] for name, values in columns.items()}
