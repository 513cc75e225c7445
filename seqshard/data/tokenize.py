"""Call the tokenizer, and find which tokens hold a part of the text."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from seqshard.data.files.records import MAX_TEXT_CHARACTERS
from seqshard.data.long_text import Ids, LongText, Model, Span, Window
from seqshard.errors import DataError, SampleError

_AT_ONCE = 2**17
"""In characters. A longer text is tokenized in windows."""


@dataclass(frozen=True, eq=False)
class Tokens:
    ids: Ids
    find: Callable[[Callable[[Span], bool]], int]
    """The first token of whose place in the text something holds, as it then must of all later ones."""

    def within(self, spans: Iterable[Span]) -> NDArray[np.bool_]:
        """Whether each token holds a character of one of these spans of the text."""
        marked = np.zeros(len(self.ids), dtype=bool)
        for start, end in spans:
            marked[self._covering(start, end)] = True
        return marked

    def _covering(self, start: int, end: int) -> slice:
        # Some tokenizers give a token of spaces no width.
        first = self.find(lambda span: span[1] > start or span[0] >= start) if start else 0
        return slice(first, self.find(lambda span: span[0] >= end))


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
        self.tokenizer, self._model = tokenizer, Model(tokenizer.backend_tokenizer)
        self._lock = threading.Lock()  # a call may change its padding and truncation settings

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader worker that is not forked gets a lock of its own."""
        return Tokenizing, (self.tokenizer,)

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        """With no BOS or EOS but those in the text. The tokenizer spreads a batch over the cores."""
        short = [text for text in texts if len(text) <= _AT_ONCE]
        holds_offsets = sum(map(len, short)) <= 4 * _AT_ONCE
        encodings = iter(self._encode(short, offsets=True) if holds_offsets else ())

        def tokens(text: str) -> Tokens:
            if len(text) > _AT_ONCE or not holds_offsets:
                return Tokens((long := self._long(text)).ids, long.find)
            return Tokens(_ids(encoding := next(encodings)), Window(encoding, 0, len(text)).find)

        return list(map(tokens, texts))

    def ids(self, texts: Sequence[str]) -> list[Ids]:
        """For callers that need not know where the tokens are in the text."""
        batches = _batches(text for text in texts if len(text) <= _AT_ONCE)
        short = (ids for batch in batches for ids in map(_ids, self._encode(batch, offsets=False)))
        return [next(short) if len(text) <= _AT_ONCE else self._long(text).ids for text in texts]

    def _long(self, text: str) -> LongText:
        return LongText(text, lambda part: self._encode([part], offsets=True)[0], self._model)

    def _encode(self, texts: list[str], offsets: bool) -> list[Encoding]:
        """As calling the tokenizer does, which also makes Python lists of the results, and always finds offsets."""
        tokenizer, backend = self.tokenizer, self.tokenizer.backend_tokenizer
        with self._lock:
            if texts and not type(tokenizer).__module__.startswith("transformers."):  # its class may change the text
                return tokenizer(texts, add_special_tokens=False, verbose=False).encodings
            if backend.truncation or backend.padding:
                backend.no_truncation()
                backend.no_padding()
            if backend.encode_special_tokens != tokenizer.split_special_tokens:
                backend.encode_special_tokens = tokenizer.split_special_tokens
            return (backend.encode_batch if offsets else backend.encode_batch_fast)(texts, add_special_tokens=False)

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


def _ids(encoding: Encoding) -> Ids:
    return np.array(encoding.ids, dtype=np.int32)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for text in texts:
        if (size := size + len(text)) > _AT_ONCE:
            yield batch
            batch, size = [], len(text)
        batch.append(text)
    yield batch
