"""Some samples of several entries of the token cache, as one list of documents. Nothing is copied."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqshard.data.dataset import Documents, StoredDocuments
from seqshard.data.digests import array_digest, digest_of
from seqshard.data.document import Document
from seqshard.data.packing import Integers
from seqshard.data.regrouping import Outline

_FOR_HOLDING_OUT = 4
"""With the seed, it gives other random numbers than those that order the data."""


@dataclass(frozen=True, eq=False)
class Part:
    documents: StoredDocuments
    is_chosen: NDArray[np.bool_]
    """For each document. Those of one sample are alike."""

    @classmethod
    def all_of(cls, documents: StoredDocuments) -> "Part":
        return cls(documents, np.ones(len(documents.lengths), bool))

    @property
    def samples(self) -> int:
        return int(np.count_nonzero(self.is_chosen & self.documents.starts_sample()))

    @property
    def tokens(self) -> int:
        return int(self.documents.lengths[self.is_chosen].sum())


def held_out_count(samples: int, fraction: float) -> int:
    """Rounded up, as in `datasets`' train_test_split, but 7% of 100 is not 7.000000000000001."""
    return max(math.ceil(round(fraction * samples, 6)), 1)


def hold_out(documents: StoredDocuments, fraction: float, seed: int) -> tuple[Part, Part]:
    """Those to train on, and the others. Other sources have no say, so a change to the mix keeps the choice."""
    sample_of = documents.starts_sample().cumsum() - 1
    places = np.random.default_rng([seed, _FOR_HOLDING_OUT, 1]).permutation(samples := int(sample_of[-1]) + 1)
    is_held_out = places[sample_of] < held_out_count(samples, fraction)
    return Part(documents, ~is_held_out), Part(documents, is_held_out)


class SelectedDocuments(Documents):
    def __init__(self, parts: Sequence[Part], names: Sequence[str] = ()) -> None:
        """`names` has the `source` of each part's documents."""
        self._parts, self._names = parts, names
        self._indices = np.concatenate([np.flatnonzero(part.is_chosen) for part in parts])
        self.edges: list[int] = np.cumsum([0, *(part.is_chosen.sum() for part in parts)]).tolist()
        """Where each part starts, and where the last one ends."""
        self.lengths = self._gathered(lambda stored: stored.lengths)
        self.path_edges = np.append(0, self._gathered(lambda stored: np.diff(stored.path_edges)).cumsum())
        self.path_lengths = np.concatenate(
            [part.documents.path_lengths[part.is_chosen.repeat(np.diff(part.documents.path_edges))] for part in parts]
        )

    def _gathered(self, values: Callable[[StoredDocuments], Integers]) -> Integers:
        return np.concatenate([values(part.documents)[part.is_chosen] for part in self._parts])

    def _place(self, index: int) -> tuple[int, int]:
        return bisect_right(self.edges, index) - 1, int(self._indices[index])

    def digest(self) -> str:
        """Of which documents are chosen."""
        return digest_of(self.edges, array_digest(self._indices))

    def attention_costs(self) -> Integers:
        return self._gathered(StoredDocuments.attention_costs)

    def fields(self) -> Iterator[dict[str, Any]]:
        return (fields for part in self._parts for fields in compress(part.documents.fields(), part.is_chosen))

    def outline_reader(self) -> Callable[[int], Outline]:
        readers = [part.documents.outline_reader() for part in self._parts]

        def outline(index: int) -> Outline:
            part, own = self._place(index)
            return readers[part](own)

        return outline

    def __getitem__(self, index: int) -> Document:
        part, own = self._place(index)
        document = self._parts[part].documents[own]
        return replace(document, source=self._names[part]) if self._names else document
