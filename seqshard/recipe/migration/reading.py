"""Version 1 of how samples are read, in the places where a recipe's data lets it in."""

from functools import cached_property
from pathlib import Path

from seqshard.data.dataset import Entry, Reading
from seqshard.data.digests import files_digest
from seqshard.data.document import Document
from seqshard.data.encoder import Draft, Encoder
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample
from seqshard.recipe.data import Inputs
from seqshard.recipe.migration.records import SCHEMAS
from seqshard.recipe.migration.turns import TurnFinder


class _TextEncoder(Encoder):
    @cached_property
    def _finder(self) -> TurnFinder:
        return TurnFinder(self._tokenizer, self._tokenizer)

    def draft(self, sample: Sample) -> Draft | Document:
        if not isinstance(sample, Conversation):
            return super().draft(sample)
        text, turns = self._finder.render(sample)
        (tokens,) = self._tokenize([text])
        (trained := tokens.within(turns))[:1] = False
        return Document(tokens.ids, trained)


class _Reading(Reading):
    def _encoder(self) -> Encoder:
        if self.media is None:
            return _TextEncoder(self.processor)
        from seqshard.recipe.migration.vision import VisionEncoder  # which needs the vision extra

        return VisionEncoder(self.media, self.sources)

    def cached(self, root: Path) -> Entry:
        """Apart from today's entries, whose keys are the same. Those cover the code in data/, but not this folder's."""
        return super().cached(root / f"reading-1-{files_digest(sorted(Path(__file__).parent.glob('*.py')), full=True)}")


class OldInputs(Inputs):
    reading_version = 1
    _schemas = SCHEMAS
    _reading = _Reading
