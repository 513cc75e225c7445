"""Version 1's documents for a vision-language model."""

import json
from dataclasses import replace
from functools import cached_property

from seqshard.data.document import Document, Placed
from seqshard.data.encoder import Draft
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample
from seqshard.data.tokenize import Span
from seqshard.data.vision.encoder import MultimodalEncoder
from seqshard.recipe.migration.messages import require
from seqshard.recipe.migration.turns import TurnFinder


class VisionEncoder(MultimodalEncoder):
    @cached_property
    def _finder(self) -> TurnFinder:
        return TurnFinder(self._tokenizer, self._template_owner or self._tokenizer)

    def draft(self, sample: Sample) -> Draft | Document:
        if not isinstance(sample, Document):
            written = [sample.messages, sample.tools] if isinstance(sample, Conversation) else vars(sample)
            require(not self._reserved.search(json.dumps(written, default=str)))
        if not isinstance(sample, Conversation):
            return super().draft(sample)
        text, turns = self._finder.render(sample)
        slots = list(self._reserved.finditer(text))
        require([self._placeholders.kind_of(slot[0]) for slot in slots] == [part.kind for part in sample.media])
        # Nothing was sought from the working folder.
        sources = replace(self._sources, folder=sample.folder, working_folder=sample.folder.absolute())
        media = [self._reader.inspect(part, sources) for part in sample.media]
        expansions = [self._reader.expand(medium, slot[0])[1] for medium, slot in zip(media, slots, strict=True)]
        growth = [(slot.end(), len(new) - len(slot[0])) for slot, new in zip(slots, expansions, strict=True)]

        def moved(span: Span) -> Span:
            start, end = (at + sum(added for after, added in growth if after <= at) for at in span)
            return start, end

        pieces = iter(expansions)
        (tokens,) = self._tokenize([self._reserved.sub(lambda _: next(pieces), text)])
        trained, placed = tokens.within(map(moved, turns)), []
        for medium, slot in zip(media, slots, strict=True):
            (covered,) = tokens.within([moved(slot.span())]).nonzero()
            require(not trained[covered].any())
            placed.append(Placed(medium, int(covered[0]), int(covered[-1]) + 1))
        return Document(tokens.ids, trained, tuple(placed))
