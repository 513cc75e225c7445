"""Batches for a model that takes images, video or audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from seqshard.data.packing import Row, collate_rows
from seqshard.data.vision.media import IMAGE_COUNTS, MediaReader
from seqshard.pixels import join_media
from seqshard.unread import Values


@dataclass(frozen=True)
class VisionCollator:
    """`collate_rows`, plus the processor's tensors for each document's media. It decodes no file."""

    reader: MediaReader

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        batch: dict[str, Any] = collate_rows(rows)
        if name := self.reader.token_types:
            batch[name] = torch.tensor(self.reader.processor.create_mm_token_type_ids(batch["input_ids"].tolist()))
        features: dict[str, dict[str, Values]] = {}
        shown, image_counts = [], []
        for document in (path for row in rows for one in row for path in one.paths()):
            for medium in (placed.medium for placed in document.media):
                if (key := repr((medium.kind, medium.shown()))) not in features:
                    features[key] = self.reader.features(medium, document.origin)
                shown.append(features[key])
            image_counts.append(sum(placed.medium.kind == "image" for placed in document.media))
        batch |= join_media(shown)
        if IMAGE_COUNTS in batch:
            batch[IMAGE_COUNTS] = torch.tensor([count for count in image_counts if count])
        return batch | ({"use_audio_in_video": True} if self.reader.budget.video_sound else {})
