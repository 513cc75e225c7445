"""A chat file's documents, with a rule for samples that are invalid or too long."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from seqshard.data.chat import ChatEncoder
from seqshard.data.document import Document
from seqshard.data.errors import DataError, SampleError
from seqshard.data.jsonl import numbered_lines, parse_conversation


@dataclass
class Corpus:
    path: Path
    documents: list[Document] = field(default_factory=list)
    truncated: int = 0
    dropped: int = 0
    skipped: int = 0

    def summary(self) -> str:
        tokens = sum(map(len, self.documents))
        targets = sum(document.target_count for document in self.documents)
        changes = {
            "truncated": self.truncated,
            "dropped as too long": self.dropped,
            "skipped as invalid": self.skipped,
        }
        notes = "".join(f"; {count:,} {what}" for what, count in changes.items() if count)
        kinds = Counter(placed.medium.kind for document in self.documents for placed in document.media)
        media = "".join(f", {count:,} {kind}s" for kind, count in sorted(kinds.items()))
        return f"{self.path}: {len(self.documents):,} documents, {tokens:,} tokens, {targets:,} targets{media}{notes}"


def load_corpus(
    path: Path,
    encoder: ChatEncoder,
    max_length: int,
    overlong: Literal["refuse", "truncate", "drop"] = "refuse",
    skip_invalid: bool = False,
    threads: int = 0,
) -> Corpus:
    corpus = Corpus(path)
    for number, document in _encode_lines(path, encoder, threads):
        if isinstance(document, SampleError):
            if not skip_invalid:
                raise DataError(
                    f"{path}, line {number}: {document}. Mend or remove the line, or set data.skip_invalid: true."
                )
            corpus.skipped += 1
            continue

        if len(document) > max_length:
            if overlong == "refuse":
                raise DataError(
                    f"{path}, line {number}: it has {len(document):,} tokens, and data.max_length is "
                    f"{max_length:,}. Raise that, or set data.overlong to truncate or drop."
                )
            document = document.truncated(max_length)
            if overlong == "drop" or not document.target_count:
                corpus.dropped += 1
                continue
            corpus.truncated += 1
        corpus.documents.append(replace(document, origin=f"{path}, line {number}") if document.media else document)
    if not corpus.documents:
        raise DataError(f"{corpus.summary()}. Give a file with at least one usable sample.")
    return corpus


def _encode_lines(path: Path, encoder: ChatEncoder, threads: int) -> Iterator[tuple[int, Document | SampleError]]:
    """In the file's order. Decoders release the GIL, so threads help with images and videos."""

    def encode(number: int, line: str) -> tuple[int, Document | SampleError]:
        try:
            return number, encoder.encode(parse_conversation(line, encoder.vision))
        except SampleError as error:
            return number, error

    if threads < 2 or not encoder.vision:
        yield from (encode(number, line) for number, line in numbered_lines(path))
        return
    # `Executor.map` would read the whole file first, and work through it after an error.
    pending: deque[Future[tuple[int, Document | SampleError]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for number, line in numbered_lines(path):
            pending.append(pool.submit(encode, number, line))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
