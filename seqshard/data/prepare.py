"""From records to documents, with a rule for samples that are invalid or too long."""

import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from seqshard.data.document import Document, trees
from seqshard.data.encoder import Draft, Encoder
from seqshard.data.files.records import Record
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError, SampleError, TextOnlyError

CHANGES = {
    "truncated": "truncated",
    "split": "split",
    "dropped": "dropped as too long",
    "skipped": "skipped as invalid",
}
_BLANK = "are blank, and were skipped."
_FORKED = (
    "became several paths, as their later prompts do not have the earlier turns as those were generated: a chat "
    "template may drop earlier thinking, for one. Each turn is learned once, after its own prompt."
)
_INVISIBLE = "have {}. That is kept as it is, and gives other tokens than the plain form."
_BATCH_SAMPLES, _BATCH_CHARACTERS = 256, 2**18


@dataclass(frozen=True)
class Rules:
    max_length: int
    overlong: Literal["refuse", "truncate", "split", "drop"] = "refuse"
    skip_invalid: bool = False
    schema: Schema = field(default_factory=Schema)

    def __post_init__(self) -> None:
        if self.overlong not in (rules := ("refuse", *self.schema.overlong_rules)):
            raise DataError(
                f"data.overlong: {self.overlong} cannot apply to {self.schema.kind}. Set it to {_or(rules)}."
            )


def _or(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass
class Tally:
    """The counts of one pass over the data. Its fields are keys in the token cache's manifest."""

    documents: int = 0
    tokens: int = 0
    targets: int = 0
    images: int = 0
    videos: int = 0
    truncated: int = 0
    split: int = 0
    dropped: int = 0
    skipped: int = 0
    first_skipped: str = ""
    formats: dict[str, int] = field(default_factory=Counter)
    remarks: dict[str, int] = field(default_factory=Counter)
    """The samples with each of the notes on how they were read."""
    forks: int = 0
    audios: int = 0
    """Sounds of their own, and not the tracks of videos."""

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Tally":
        """Format 1 has the `_invisible_differences` under a key of their own."""
        remarks = {_INVISIBLE.format(name): count for name, count in stored.get("oddities", {}).items()}
        counts: dict[str, Any] = {"remarks": remarks} | {key: stored[key] for key in stored.keys() - {"oddities"}}
        return cls(**counts)

    @property
    def blank(self) -> int:
        """Records that hold no text."""
        return self.remarks.get(_BLANK, 0)

    @property
    def paths(self) -> int:
        return self.documents + self.forks

    def add(self, document: Document) -> None:
        self.documents += 1
        self.forks += len(document.forks)
        self.tokens += len(document)
        self.targets += document.target_count
        for placed in document.media:
            self.images += placed.medium.kind == "image"
            self.videos += placed.medium.kind == "video"
            self.audios += placed.medium.kind == "audio"

    def summary(self) -> str:
        counts = {"images": self.images, "videos": self.videos, "audio clips": self.audios}
        media = "".join(f", {count:,} {kind}" for kind, count in counts.items() if count)
        notes = "".join(f"; {count:,} {what}" for key, what in CHANGES.items() if (count := getattr(self, key)))
        targets = "" if self.tokens and not self.targets else f", {self.targets:,} targets"  # prompts have none
        paths = f" of {self.paths:,} paths" if self.forks else ""
        return f"{self.documents:,} documents{paths}, {self.tokens:,} tokens{targets}{media}{notes}"

    def notes(self) -> list[str]:
        return list(self.notes_by_kind().values())

    def notes_by_kind(self) -> dict[str, str]:
        notes = {"skipped": f"The first that was skipped: {self.first_skipped}"} if self.skipped else {}
        return notes | {remark: f"{count:,} sample(s) {remark}" for remark, count in self.remarks.items()}

    def check_not_empty(self, name: str) -> None:
        if not self.documents:
            first = f" (first, {self.first_skipped})" if self.skipped else ""
            first += f"; {self.blank:,} sample(s) whose text is blank" if self.blank else ""
            raise DataError(f"{name}: {self.summary()}{first}. Give a file with at least one usable sample.")


class _Pending(NamedTuple):
    """A record that waits for its texts to be tokenized, or the error that it gave."""

    origin: str
    unit: str
    finish: Callable[[list[Document]], list[Document]] | SampleError
    format: str = ""
    drafts: Sequence[Draft | Document] = ()
    notes: Sequence[str] = ()


def read_documents(
    records: Iterable[Record], encoder: Encoder, rules: Rules, tally: Tally, threads: int = 0, media_remedy: str = ""
) -> Iterator[Document]:
    """In the order of `records`, of which only a few are held at a time. A pair's documents follow each other."""
    for batch in _batches(_drafts(records, encoder, rules.schema, threads)):
        finished = iter(encoder.finish([draft for item in batch for draft in item.drafts]))
        for item in batch:
            try:
                if isinstance(item.finish, SampleError):
                    raise item.finish
                if not item.drafts:
                    tally.remarks[_BLANK] += 1
                    continue
                full = item.finish([next(finished) for _ in item.drafts])
                documents = _fitted(full, item.origin, rules, tally)
            except SampleError as error:
                if media_remedy and isinstance(error, TextOnlyError):
                    raise DataError(f"{item.origin}: {error.found}. {media_remedy}") from None
                if not rules.skip_invalid:
                    remedy = error.remedy or f"Fix or remove the {item.unit}, or set data.skip_invalid: true."
                    raise DataError(f"{item.origin}: {error}. {remedy}") from None
                tally.skipped += 1
                tally.first_skipped = tally.first_skipped or f"{item.origin}: {error}"
                continue
            tally.formats[item.format] += 1
            for note in (*item.notes, _FORKED) if documents and any(one.forks for one in full) else item.notes:
                tally.remarks[note] += 1
            for at, document in enumerate(documents):
                tally.add(document := replace(document, continues=True) if at else document)
                yield replace(document, origin=item.origin) if document.media else document


def _fitted(documents: list[Document], origin: str, rules: Rules, tally: Tally) -> Iterable[Document]:
    """Paths that fit one by one, but not together, go into several documents. A side of a pair must stay one."""
    fitting, limit = _with_fitting_paths(documents, origin, rules, tally), rules.max_length
    if rules.schema.row_size or not any(one.forks for one in documents):
        return fitting
    return [tree for one in fitting for tree in (trees(one.paths(), limit) if one.forks else [one])]


def _with_fitting_paths(documents: list[Document], origin: str, rules: Rules, tally: Tally) -> Iterable[Document]:
    """The documents of one record share one fate."""
    if (length := max(document.longest for document in documents)) <= rules.max_length:
        return documents
    if rules.overlong == "refuse":
        raise DataError(
            f"{origin}: {rules.schema.too_long.format(length=length, limit=rules.max_length)}. Raise that, "
            f"or set data.overlong to {_or(rules.schema.overlong_rules)}."
        )
    if rules.overlong == "split":
        (document,) = documents
        pieces: Iterable[Document] = (piece for piece in document.split(rules.max_length) if piece.target_count)
        # Only an image or video can fail to fit. A long text's pieces are not all held beside it.
        pieces = [piece.checked_for_lone_image() for piece in pieces] if document.media else pieces
        tally.split += 1
        return pieces
    if rules.overlong == "truncate":
        starts = [document.truncated(rules.max_length) for document in documents]
        are_distinct = len({(start.ids.tobytes(), start.forks) for start in starts}) == len(starts)
        if are_distinct and all(start.target_count for start in starts):
            tally.truncated += 1
            return starts
    tally.dropped += 1
    return []


def _batches(waiting: Iterator[_Pending]) -> Iterator[list[_Pending]]:
    batch, size = [], 0
    for item in waiting:
        batch.append(item)
        # Only text gains from waiting for more.
        size += sum(map(len, _texts(item.drafts))) or _BATCH_CHARACTERS
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_SAMPLES:
            yield batch
            batch, size = [], 0
    yield batch


def _drafts(records: Iterable[Record], encoder: Encoder, schema: Schema, threads: int) -> Iterator[_Pending]:
    """Decoders release the GIL, so threads help with images and videos."""

    def draft(record: Record) -> _Pending:
        try:
            name, samples, finish = schema.example(record, encoder.vision)
            drafts = [encoder.draft(sample) for sample in samples]
            invisible = _invisible_differences(record.fields, _texts(drafts))
            notes = dict.fromkeys(note for one in (*samples, *drafts) for note in getattr(one, "notes", ()))
            return _Pending(record.origin, record.unit, finish, name, drafts, [*notes, *invisible])
        except SampleError as error:
            return _Pending(record.origin, record.unit, error)

    if threads < 2 or not encoder.vision:
        yield from map(draft, records)
        return
    # `Executor.map` would read the entire file first, and work through it after an error.
    pending: deque[Future[_Pending]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for record in records:
            pending.append(pool.submit(draft, record))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _texts(drafts: Sequence[Draft | Document]) -> list[str]:
    return [text for draft in drafts if isinstance(draft, Draft) for text in draft.texts]


def _invisible_differences(fields: Any, texts: list[str]) -> list[str]:
    """What a text may hold unseen that changes its tokens. It is reported and kept, because it may be meant."""
    values = [value for value in fields.values() if isinstance(value, str)] if isinstance(fields, dict) else []
    texts, size = [text for text in texts if not text.isascii()], _BATCH_CHARACTERS
    # In overlapping parts, as the check may copy what it is given several times.
    parts = (text[at : at + size + 32] for text in texts for at in range(0, len(text), size))
    is_nfc = all(unicodedata.is_normalized("NFC", part) for part in parts)
    found = {
        "accents or other characters that are not in Unicode's form NFC": not is_nfc,
        "no-break spaces": any("\xa0" in text for text in texts),
        "spaces around a value": any(value[:1] == value[-1:] == " " for value in values),
        "spaces at the end of a line": any(" \n" in value for value in values),
    }
    return [_INVISIBLE.format(name) for name, is_there in found.items() if is_there]
