"""Batches for a vision-language model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seqshard.data.packing import Row, collate_rows
from seqshard.data.vision.media import MediaReader, Medium
from seqshard.errors import DataError, SampleError


@dataclass(frozen=True)
class VisionCollator:
    """`collate_rows`, plus the pixels of each document's images and videos, which are read here, once each."""

    reader: MediaReader

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = collate_rows(rows)
        batch["mm_token_type_ids"] = torch.tensor(
            self.reader.processor.create_mm_token_type_ids(batch["input_ids"].tolist())
        )
        columns: dict[str, list[Any]] = defaultdict(list)
        features: dict[Medium, dict[str, Tensor]] = {}
        for document in (path for row in rows for one in row for path in one.paths()):
            for placed in document.media:
                try:
                    if placed.medium not in features:
                        features[placed.medium] = self.reader.features(placed.medium)
                except SampleError as error:
                    raise DataError(f"{document.origin}: {error}. Leave the files as they are during a run.") from None
                for name, values in features[placed.medium].items():
                    columns[name].append(values)
        return batch | {name: torch.cat(values) for name, values in columns.items()}
