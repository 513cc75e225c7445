"""A recipe's data and its model's tokenizer or processor, joined into documents that are read anew or cached."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from seqshard.data.digests import digest_of
from seqshard.data.document import Document
from seqshard.data.encoding import Encoder
from seqshard.data.errors import DataError
from seqshard.data.formats import Schema
from seqshard.data.loading import Rules, Tally, read_documents
from seqshard.data.locations import Files, Location
from seqshard.data.sources import Sources
from seqshard.data.tokenizing import Tokenizing

if TYPE_CHECKING:
    from seqshard.data.cache import Entry
    from seqshard.data.media import MediaReader


def with_progress(documents: Iterable[Document]) -> Iterable[Document]:
    """Shown on a terminal, once the wait gets long."""
    return tqdm(documents, "Tokenizing", unit=" documents", delay=2, leave=False, disable=None)


@dataclass(frozen=True)
class Reading:
    name: str
    """As an error should show it."""
    locations: Sequence[Location]
    processor: Any
    rules: Rules
    sources: Sources
    media: "MediaReader | None" = None
    """None for a model that is trained on text, whose `processor` is its tokenizer."""
    threads: int = 0

    @property
    def tokenizer(self) -> Any:
        return self.processor if self.media is None else self.processor.tokenizer

    def documents(self, tally: Tally, seed: int | None = None) -> Iterator[Document]:
        """One pass. With a seed, the files come in an order that it decides."""
        records = (record for location in self._ordered(seed) for record in location.records(seed))
        yield from read_documents(records, self._encoder(), self.rules, tally, self.threads)
        tally.check_not_empty(self.name)

    def _ordered(self, seed: int | None) -> Sequence[Location]:
        return self.locations if seed is None else random.Random(seed).sample(self.locations, len(self.locations))

    def _encoder(self) -> Encoder:
        if self.media is None:
            return Encoder(self.processor)
        from seqshard.data.vision import VisionEncoder  # which needs the vision extra

        return VisionEncoder(self.media, self.sources)

    def describe(self) -> str:
        return "; ".join(dict.fromkeys(location.describe() for location in self.locations))

    def identity(self) -> str:
        """Of the settings, the tokenizer or processor, and what is cheap to read of the data, but of no path."""
        return digest_of(self._content(whole=False), self._rule_settings(), self._processor_settings())

    def _content(self, whole: bool) -> list[str]:
        return [location.identity(whole) for location in self.locations]

    def _rule_settings(self) -> dict[str, Any]:
        """Checkpoints hold the digest of this, so a key that is added for all kinds would keep them from resuming."""
        kind = self.rules.schema.kind
        return asdict(self.rules) | ({} if kind == Schema.kind else {"kind": kind})

    def _processor_settings(self) -> list[Any]:
        tokenizer = self.tokenizer
        backend = Tokenizing(tokenizer).definition()
        settings = [type(tokenizer).__name__, backend, tokenizer.special_tokens_map, tokenizer.split_special_tokens]
        settings += [tokenizer.chat_template, self.processor.chat_template]
        return settings if self.media is None else [*settings, *self.media.settings(), self.sources.allow_urls]

    def cached(self, root: Path) -> "Entry":
        from seqshard.data.cache import cached

        content = self._content(whole=True)
        key = digest_of(content, self._rule_settings(), self._processor_settings(), self._stored_paths())
        return cached(root, key, partial(self._prepare, root, content))

    def _stored_paths(self) -> list[Any]:
        """An entry names the files that media are found from, that samples were skipped in, and its downloads."""
        if self.media is None and not self.rules.skip_invalid:
            return []
        files = [file.path for one in self.locations if isinstance(one, Files) for file in one.files]
        return [self.name, Path.cwd(), files, self.sources.allow_urls and self.sources.store]

    def _prepare(self, root: Path, content: list[str], tally: Tally, seen: dict[Path, str]) -> Iterator[Document]:
        sources = replace(self.sources, inline_store=root / "media", seen=seen)
        yield from with_progress(replace(self, sources=sources).documents(tally))
        if self._content(whole=True) != content:
            raise DataError(f"{self.name} changed while it was read. Start again once it is written.")
