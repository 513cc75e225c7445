"""Turn samples of every format into documents: their texts into tokens, and the spans to learn into targets."""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqshard.data.chat_template import ChatRenderer, Span
from seqshard.data.document import Document
from seqshard.data.files.records import MAX_TEXT_CHARACTERS
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample, Text
from seqshard.errors import DataError, SampleError


@dataclass(frozen=True)
class Draft:
    """A sample that waits to be tokenized with others."""

    text: str
    learned: list[Span]
    is_chat: bool
    is_prompt: bool = False


class Encoder:
    vision = False
    """Whether a conversation may have images and videos."""

    def __init__(self, tokenizer: Any, template_owner: Any = None) -> None:
        self._tokenizer, self._template_owner = tokenizer, template_owner
        self._tokenize = Tokenizing(tokenizer)
        self._vocabulary, self._eos, self._eos_id = len(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id

    @cached_property
    def _chat(self) -> ChatRenderer:
        """Made on demand, because a base model has no chat template and plain text needs none."""
        return ChatRenderer(self._tokenizer, self._template_owner)

    def draft(self, sample: Sample) -> Draft | Document:
        if isinstance(sample, Conversation):
            draft = Draft(*self._chat.render(sample), is_chat=True)
        elif isinstance(sample, Text):
            draft = self._draft_text(sample)
        else:
            if len(sample) and (largest := sample.ids.max()) >= self._vocabulary:
                raise SampleError(f"it has the id {largest}, but the tokenizer has {self._vocabulary:,} tokens")
            return sample
        check_text_size(draft.text)
        return draft

    def _draft_text(self, sample: Text) -> Draft:
        if sample.learned is None:
            return Draft(sample.prompt, [], is_chat=False, is_prompt=True)
        if self._eos is None:
            raise DataError(
                f"The tokenizer of {self._tokenizer.name_or_path} has no EOS token to end a text with. Give it one."
            )
        text = sample.prompt + sample.learned
        text = text.rstrip() if sample.learned.rstrip().endswith(self._eos) else text
        return Draft(text, [(len(sample.prompt), len(text) + 1)], is_chat=False)

    def finish(self, drafts: Sequence[Draft | Document]) -> list[Document]:
        """Each text is tokenized in one piece, which gives the tokens that the model sees when it is used."""
        tokens = iter(self._tokenize([draft.text for draft in drafts if isinstance(draft, Draft)]))
        return [self._document(draft, next(tokens)) if isinstance(draft, Draft) else draft for draft in drafts]

    def _document(self, draft: Draft, tokens: "Tokens") -> Document:
        ids, trained = tokens.ids, tokens.within(draft.learned)
        if not draft.is_chat:  # a chat template writes its own BOS and EOS
            opening = self._tokenize.opening
            before = [] if ids[: len(opening)].tolist() == opening else opening
            after = [] if draft.is_prompt or ids[-1:].tolist() == [self._eos_id] else [self._eos_id]
            ids = np.concatenate([before, ids, after]).astype(np.int32)
            trained = np.concatenate([np.zeros(len(before), dtype=bool), trained, np.ones(len(after), dtype=bool)])
        trained[:1] = False
        return Document(ids, trained)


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


def check_text_size(text: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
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
