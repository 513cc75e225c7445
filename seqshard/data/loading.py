"""A chat file's documents, with a rule for samples that are invalid or too long."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from seqshard.data.chat import ChatEncoder, Document
from seqshard.data.jsonl import DataError, SampleError, numbered_lines, parse_conversation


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
        return f"{self.path}: {len(self.documents):,} documents, {tokens:,} tokens, {targets:,} targets{notes}"


def load_corpus(
    path: Path,
    encoder: ChatEncoder,
    max_length: int,
    overlong: Literal["refuse", "truncate", "drop"] = "refuse",
    skip_invalid: bool = False,
) -> Corpus:
    corpus = Corpus(path)
    for number, line in numbered_lines(path):
        try:
            document = encoder.encode(parse_conversation(line))
        except SampleError as error:
            if not skip_invalid:
                raise DataError(
                    f"{path}, line {number}: {error}. Mend or remove the line, or set data.skip_invalid: true."
                ) from None
            corpus.skipped += 1
            continue

        if len(document) > max_length:
            if overlong == "refuse":
                raise DataError(
                    f"{path}, line {number}: it has {len(document):,} tokens, and data.max_length is "
                    f"{max_length:,}. Raise that, or set data.overlong to truncate or drop."
                )
            document = Document(document.ids[:max_length].copy(), document.trained[:max_length].copy())
            if overlong == "drop" or not document.target_count:
                corpus.dropped += 1
                continue
            corpus.truncated += 1
        corpus.documents.append(document)
    if not corpus.documents:
        raise DataError(f"{corpus.summary()}. Give a file with at least one usable sample.")
    return corpus
