"""Version 1 of how samples are read, in the places where a recipe's data lets it in."""

import os
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from seqshard.data.dataset import Entry, Reading, _open
from seqshard.data.digests import digest_of, files_digest
from seqshard.data.document import Document
from seqshard.data.encoder import Draft, Encoder
from seqshard.data.files.locations import Files, Location
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample
from seqshard.recipe.data import Inputs
from seqshard.recipe.migration.records import SCHEMAS
from seqshard.recipe.migration.turns import TurnFinder

_CACHE_WRITERS = {"6f8245ce76b73a061db4f7ebbbc02094": True, "0682d8c32517c5667fac9c1735085d31": False}
"""The digests of the code in data/ at commits cb915e9 and 91a020c, and whether their keys cover a file's details."""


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
        """The run's own entry, if it is still there. A template that writes the date would not give it again."""
        settings = self._rule_settings(), self._processor_settings(), self._stored_paths()
        versions = ["0.1.0", version("transformers"), version("tokenizers")]
        for code, has_details in _CACHE_WRITERS.items() if os.path.isdir(root / "v1") else ():
            key = digest_of([_identity(one, has_details) for one in self.locations], *settings)
            folder = root / "v1" / digest_of(key, digest_of(code, versions))
            with suppress(OSError):
                if entry := _open(folder, (folder / "manifest.json").read_bytes(), check_media=True):
                    return entry
        # Apart from today's entries, whose keys cover the code in data/, but not this folder's.
        return super().cached(root / f"reading-1-{files_digest(sorted(Path(__file__).parent.glob('*.py')), full=True)}")


def _identity(location: Location, has_details: bool) -> str:
    if has_details or not isinstance(location, Files):
        return location.identity(full=True)
    files = location.files
    return digest_of(files_digest((file.path for file in files), full=True), [file.layout for file in files])


class OldInputs(Inputs):
    reading_version = 1
    _schemas = SCHEMAS
    _reading = _Reading
