"""Turn a conversation with images and videos into a document, with the tokens that the model's processor gives."""

import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from seqshard.data.chat.quotes import first_quote
from seqshard.data.chat.reasoning import Handling
from seqshard.data.chat.template import OTHER_TEMPLATE
from seqshard.data.chat.turns import Turn
from seqshard.data.document import Document, Placed
from seqshard.data.encoder import Draft, Encoder
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.parts import KINDS, Kind
from seqshard.data.formats.sft import Sample
from seqshard.data.tokenize import Ids, Span, Tokenizing
from seqshard.data.vision.media import MediaReader, Medium
from seqshard.data.vision.media_files import Sources
from seqshard.errors import SampleError

_MARKERS = (
    ("<|vision_start|>", "<|vision_end|>"),
    ("<|begin_of_image|>", "<|end_of_image|>"),
    ("<|begin_of_video|>", "<|end_of_video|>"),
)
_SLOT = f"s{secrets.token_hex(12)}"
"""Stands around a numbered placeholder."""


class MultimodalEncoder(Encoder):
    """Finds the turns in the template's text, and then expands each placeholder as the processor would."""

    vision = True

    def __init__(
        self, reader: MediaReader, sources: Sources, reasoning: Handling = None, own_tokens: Sequence[str] = ()
    ) -> None:
        processor = reader.processor
        super().__init__(processor.tokenizer, processor if processor.chat_template else None, reasoning, own_tokens)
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
        if isinstance(sample, Conversation):
            typed = first_quote(sample, self._reserved)
        else:
            typed = next(iter(self._reserved.findall(sample.prompt + (sample.learned or ""))), None)
        if typed:
            raise SampleError(f"its text holds {typed}, which only an image or video part may put there")
        return self._encode(sample) if isinstance(sample, Conversation) else super().draft(sample)

    def _encode(self, conversation: Conversation) -> Document:
        chat, sources = self._chat.render(conversation), replace(self._sources, folder=conversation.folder)
        turns = list(self._numbered(conversation, chat.turns))
        media = _Media([self._reader.inspect(part, sources) for part in conversation.media], self._reader)
        (document,) = self._chat.tokens.documents([turns], partial(media.tokenize, self._tokenize))
        return replace(media.placed_in(document), notes=chat.notes)

    def _numbered(self, conversation: Conversation, turns: list[Turn]) -> Iterator[Turn]:
        """With the number of its image or video at each placeholder. A prompt must have all of its messages'."""
        given = [part.kind for part in conversation.media]
        counts = [0, *accumulate(map(_media_count, conversation.messages))]
        written, edges = list[str](), [0]

        def numbered(slot: re.Match[str]) -> str:
            if slot[0] not in self._kinds:
                raise SampleError(
                    f"the chat template writes {slot[0]} outside a marked image or video placeholder",
                    remedy=OTHER_TEMPLATE,
                )
            written.append(self._kinds[slot[0]])
            return f"{_SLOT}{len(written) - 1}:{slot[0]}{_SLOT}"

        for turn in turns:
            del edges[turn.kept + 1 :], written[edges[turn.kept] :]
            context = []
            for chunk in turn.context:
                context.append(self._reserved.sub(numbered, chunk))
                edges.append(len(written))
            _check_slots(written, given[: counts[turn.index]], turn.index)
            if found := self._reserved.search(turn.completion):
                raise SampleError(f"the chat template puts {found[0]} inside an assistant turn", remedy=OTHER_TEMPLATE)
            yield turn._replace(context=context)


def _media_count(message: dict[str, Any]) -> int:
    return sum(part["type"] != "text" for part in message["content"]) if isinstance(message["content"], list) else 0


def _check_slots(written: list[str], given: list[Kind], message_count: int) -> None:
    if written == given:
        return
    cause = "changes the order of the images and videos"
    for kind in KINDS:
        if (slots := written.count(kind)) < (parts := given.count(kind)):
            cause = f"leaves out {parts - slots} of the {parts} {kind}(s)"
        elif slots > parts:
            cause = f"writes {slots} placeholder(s) for the {parts} {kind}(s)"
    raise SampleError(f"the chat template {cause} in the first {message_count} message(s)", remedy=OTHER_TEMPLATE)


class _Media:
    """While a conversation's paths are compared, each image's and video's tokens are a negative number of its own."""

    def __init__(self, media: list[Medium], reader: MediaReader) -> None:
        self._media, self._reader = media, reader
        self._codes: dict[tuple[int, bytes], int] = {}

    def tokenize(self, tokenizing: Tokenizing, texts: Sequence[str]) -> list[Ids]:
        expanded = list(map(self._expanded, texts))
        result = []
        for (_, spans), tokens in zip(expanded, tokenizing([text for text, _ in expanded]), strict=True):
            ids = tokens.ids.copy()
            for number, span in spans:
                covered = tokens.within([span])
                ids[covered] = self._codes.setdefault((number, tokens.ids[covered].tobytes()), -1 - len(self._codes))
            result.append(ids)
        return result

    def _expanded(self, numbered: str) -> tuple[str, list[tuple[int, Span]]]:
        """As the processor would write it, and where each image and video then is."""
        text, *rest = numbered.split(_SLOT)
        spans = []
        for slot, after in zip(rest[::2], rest[1::2], strict=True):
            number, _, placeholder = slot.partition(":")
            expansion = self._reader.expand(self._media[int(number)], placeholder)
            spans.append((int(number), (len(text), len(text) + len(expansion))))
            text += expansion + after
        return text, spans

    def placed_in(self, document: Document) -> Document:
        ids, placed, known = document.ids.copy(), list[Placed](), list(self._codes)
        for start in np.flatnonzero(ids < 0).tolist():
            if not placed or start >= placed[-1].end:
                number, tokens = known[-1 - ids[start]]
                own = np.frombuffer(tokens, np.int32)
                ids[start : start + len(own)] = own
                placed.append(Placed(self._media[number], start, start + len(own)))
        return replace(document, ids=ids, media=tuple(placed))
