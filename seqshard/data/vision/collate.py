"""Documents and batches for a vision-language model."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqshard.data.chat_template import Span
from seqshard.data.document import Document, Placed
from seqshard.data.encoder import Draft, Encoder
from seqshard.data.formats.messages import KINDS, Conversation
from seqshard.data.formats.sft import Sample
from seqshard.data.packing import Row, collate_rows
from seqshard.data.tokenize import check_text_size
from seqshard.data.vision.media import MediaReader, Medium
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError, SampleError

_MARKERS = (
    ("<|vision_start|>", "<|vision_end|>"),
    ("<|begin_of_image|>", "<|end_of_image|>"),
    ("<|begin_of_video|>", "<|end_of_video|>"),
)


class MultimodalEncoder(Encoder):
    """Finds the turns in the template's text, and then expands each placeholder as the processor would."""

    vision = True

    def __init__(self, reader: MediaReader, sources: Sources) -> None:
        processor = reader.processor
        super().__init__(processor.tokenizer, processor if processor.chat_template else None)
        self._reader, self._sources = reader, sources
        vocabulary = processor.tokenizer.get_added_vocab()
        markers = [pair for pair in _MARKERS if pair[0] in vocabulary]
        placeholders = {kind: getattr(processor, f"{kind}_token") for kind in KINDS}
        self._kinds = {start + token + end: kind for start, end in markers for kind, token in placeholders.items()}
        tokens = [*placeholders.values(), *(marker for pair in markers for marker in pair)]
        self._reserved = re.compile("|".join(map(re.escape, [*self._kinds, *tokens])))
        self._reserved_ids = [vocabulary[token] for token in tokens if token in vocabulary]

    def draft(self, sample: Sample) -> Draft | Document:
        if isinstance(sample, Document):
            if np.isin(sample.ids, self._reserved_ids).any():
                raise SampleError("it has the token ids of an image or video, but no pixels for them")
            return super().draft(sample)
        written = [sample.messages, sample.tools] if isinstance(sample, Conversation) else vars(sample)
        if typed := self._reserved.search(json.dumps(written, default=str)):
            raise SampleError(f"its text holds {typed[0]}, which only an image or video part may put there")
        return self._encode(sample) if isinstance(sample, Conversation) else super().draft(sample)

    def _encode(self, conversation: Conversation) -> Document:
        text, turns = self._chat.render(conversation)
        check_text_size(text)
        slots, sources = self._slots(conversation, text), replace(self._sources, folder=conversation.folder)
        media = [self._reader.inspect(part, sources) for part in conversation.media]
        expansions = [self._reader.expand(medium, slot[0]) for medium, slot in zip(media, slots, strict=True)]
        growth = [(slot.end(), len(new) - len(slot[0])) for slot, new in zip(slots, expansions, strict=True)]

        def moved(span: Span) -> Span:
            start, end = (at + sum(added for after, added in growth if after <= at) for at in span)
            return start, end

        pieces = iter(expansions)
        (tokens,) = self._tokenize([self._reserved.sub(lambda _: next(pieces), text)])
        trained, placed = tokens.within(map(moved, turns)), []
        for medium, slot in zip(media, slots, strict=True):
            (covered,) = tokens.within([moved(slot.span())]).nonzero()
            if trained[covered].any():
                raise SampleError(f"the chat template puts {medium.files[0].name} inside an assistant turn")
            placed.append(Placed(medium, int(covered[0]), int(covered[-1]) + 1))
        return Document(tokens.ids, trained, tuple(placed))

    def _slots(self, conversation: Conversation, text: str) -> list[re.Match[str]]:
        """Where each image and video stands in `text`, with its markers."""
        slots = list(self._reserved.finditer(text))
        for slot in slots:
            if slot[0] not in self._kinds:
                raise SampleError(f"the chat template writes {slot[0]} outside a marked image or video placeholder")
        written, given = [self._kinds[slot[0]] for slot in slots], [part.kind for part in conversation.media]
        for kind in KINDS:
            if written.count(kind) != given.count(kind):
                raise SampleError(
                    f"it has {given.count(kind)} {kind} part(s), but the chat template writes "
                    f"{written.count(kind)} placeholder(s) for them"
                )
        if written != given:
            raise SampleError("the chat template changes the order of its images and videos")
        return slots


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
