"""Call the tokenizer, and find which tokens hold a part of the text."""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqshard.data.files.records import MAX_TEXT_CHARACTERS
from seqshard.errors import DataError, SampleError

Span = tuple[int, int]
Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: NDArray[np.int32]
    encoding: Any

    def within(self, spans: Iterable[Span]) -> NDArray[np.bool_]:
        """Whether each token holds a character of one of these spans of the text."""
        marked = np.zeros(len(self.ids), dtype=bool)
        for start, end in spans:
            marked[self._covering(start, end)] = True
        return marked

    def _covering(self, start: int, end: int) -> slice:
        """By bisection: making a list of all offsets takes a fifth as long as tokenizing."""
        offsets, tokens = self.encoding.token_to_chars, range(len(self.ids))
        # Some tokenizers give a token of spaces no width.
        first = bisect_left(tokens, True, key=lambda at: (span := offsets(at))[1] > start or span[0] >= start)
        return slice(first, bisect_left(tokens, True, first, key=lambda at: offsets(at)[0] >= end))


def check_text_length(length: int) -> None:
    if length > MAX_TEXT_CHARACTERS:
        raise SampleError(f"its text is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")


class Tokenizing:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.is_fast:
            raise DataError(
                f"The tokenizer of {tokenizer.name_or_path} does not say where its tokens are in the text, so "
                "the targets cannot be marked. Use a model folder that has a tokenizer.json."
            )
        self.tokenizer = tokenizer
        self._lock = threading.Lock()  # a call may change its padding and truncation settings

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader worker that is not forked gets a lock of its own."""
        return Tokenizing, (self.tokenizer,)

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        """With no BOS or EOS but those in the text. The tokenizer spreads a batch over the cores."""
        if not texts:
            return []
        options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        with self._lock:
            batch = self.tokenizer(list(texts), add_special_tokens=False, **options)
        pairs = zip(batch["input_ids"], batch.encodings, strict=True)
        return [Tokens(np.array(ids, dtype=np.int32), encoding) for ids, encoding in pairs]

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """For callers that need not know where the tokens are in the text."""
        return [tokens.ids for tokens in self(texts)]

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a text by itself: a BOS, or nothing."""
        with self._lock:
            encoding = self.tokenizer("a", return_special_tokens_mask=True)
        added = encoding["special_tokens_mask"]
        return encoding["input_ids"][: added.index(0) if 0 in added else 0]

    def definition(self) -> str:
        """The vocabulary and all rules, as text."""
        self(["a"])  # which clears the padding and truncation that the last call left behind
        return self.tokenizer.backend_tokenizer.to_str()
