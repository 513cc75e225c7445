"""Turn a conversation with media into a document, with the tokens that the model's processor gives."""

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

_SLOT = f"s{secrets.token_hex(12)}"
"""Stands around a numbered placeholder."""
_START = f"b{secrets.token_hex(12)}"
"""Stands for the tokens that the tokenizer adds before a text."""


class MultimodalEncoder(Encoder):
    """Finds the turns in the template's text, and then expands each placeholder as the processor would."""

    vision = True

    def __init__(
        self, reader: MediaReader, sources: Sources, reasoning: Handling = None, own_tokens: Sequence[str] = ()
    ) -> None:
        processor = reader.processor
        super().__init__(processor.tokenizer, processor if processor.chat_template else None, reasoning, own_tokens)
        self._reader, self._sources = reader, sources
        self._placeholders = reader.placeholders()
        self._reserved = self._placeholders.reserved

    def draft(self, sample: Sample) -> Draft | Document:
        if isinstance(sample, Document):
            if np.isin(sample.ids, self._placeholders.reserved_ids).any():
                raise SampleError("it has the token ids of an image, video or sound, but no file for them")
            return super().draft(sample)
        if isinstance(sample, Conversation):
            typed = first_quote(sample, self._reserved)
        else:
            typed = next(iter(self._reserved.findall(sample.prompt + (sample.learned or ""))), None)
        if typed:
            raise SampleError(f"its text holds {typed}, which only an image, video or audio part may put there")
        return self._encode(sample) if isinstance(sample, Conversation) else super().draft(sample)

    def _encode(self, conversation: Conversation) -> Document:
        for part in conversation.media:
            self._reader.check_taken(part.kind)
        chat, sources = self._chat.render(conversation), replace(self._sources, folder=conversation.folder)
        turns = list(self._numbered(conversation, chat.turns))
        inspected = [self._reader.inspect(part, sources) for part in conversation.media]
        media = _Media(self._reader.in_one_sample(inspected), self._reader)
        (document,) = self._chat.tokens.documents([turns], partial(media.tokenize, self._tokenize))
        return replace(media.placed_in(document).checked_for_lone_image(), notes=chat.notes)

    def _numbered(self, conversation: Conversation, turns: list[Turn]) -> Iterator[Turn]:
        """With the number of its image or video at each placeholder. A prompt must have all of its messages'."""
        given = [part.kind for part in conversation.media]
        counts = [0, *accumulate(map(_media_count, conversation.messages))]
        written, edges = list[str](), [0]

        def numbered(slot: re.Match[str]) -> str:
            if (kind := self._placeholders.kind_of(slot[0])) is None:
                raise SampleError(
                    f"the chat template writes {slot[0]} outside a marked image or video placeholder",
                    remedy=OTHER_TEMPLATE,
                )
            written.append(kind)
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
            if context and not turn.kept:
                context[0] = self._opening(turn.context[0]) + context[0]
            yield turn._replace(context=context)

    def _opening(self, start: str) -> str:
        """What the processor's `apply_chat_template` puts before a text that starts so."""
        adds_bos, prefix = self._reader.opening
        has_bos = (bos := self._tokenizer.bos_token) and start.startswith(bos)
        return _START * bool(adds_bos and not has_bos and self._tokenize.opening) + prefix


def _media_count(message: dict[str, Any]) -> int:
    return sum(part["type"] != "text" for part in message["content"]) if isinstance(message["content"], list) else 0


def _check_slots(written: list[str], given: list[Kind], message_count: int) -> None:
    if written == given:
        return
    cause = "changes the order of the media"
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
        expanded = [self._expanded(text.removeprefix(_START)) for text in texts]
        result = []
        for text, (_, spans), tokens in zip(texts, expanded, tokenizing([one for one, _ in expanded]), strict=True):
            ids = tokens.ids.copy()
            for number, span in spans:
                covered = tokens.within([span]) & (ids >= 0)  # line breaks between two images may be one token
                ids[covered] = self._codes.setdefault((number, tokens.ids[covered].tobytes()), -1 - len(self._codes))
            result.append(np.insert(ids, 0, tokenizing.opening) if text.startswith(_START) else ids)
        return result

    def _expanded(self, numbered: str) -> tuple[str, list[tuple[int, Span]]]:
        """As the processor would write it, and where each image and video then is."""
        text, *rest = numbered.split(_SLOT)
        spans = []
        for slot, after in zip(rest[::2], rest[1::2], strict=True):
            number, _, placeholder = slot.partition(":")
            medium, expansion = self._reader.expand(self._media[int(number)], placeholder)
            if type(self._reader.processor).__name__ == "Idefics2Processor":
                # Images that follow each other share a marker, and a word does not touch one.
                if text.endswith(marker := self._reader.processor.fake_image_token) and medium.details:
                    medium = replace(medium, details=replace(medium.details, shares_marker=True))
                    expansion = expansion.removeprefix(marker)
                after = " " + after if re.match(r"[^\s<]", after) else after
            self._media[int(number)] = medium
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
