"""Turn samples of every format into documents: their texts into tokens, and the spans to learn into targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqshard.data.chat_template import ChatRenderer, Span
from seqshard.data.document import Document
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample, Text
from seqshard.data.tokenize import Tokenizing, Tokens, check_text_size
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

    def _document(self, draft: Draft, tokens: Tokens) -> Document:
        ids, trained = tokens.ids, tokens.within(draft.learned)
        if not draft.is_chat:  # a chat template writes its own BOS and EOS
            opening = self._tokenize.opening
            before = [] if ids[: len(opening)].tolist() == opening else opening
            after = [] if draft.is_prompt or ids[-1:].tolist() == [self._eos_id] else [self._eos_id]
            ids = np.concatenate([before, ids, after]).astype(np.int32)
            trained = np.concatenate([np.zeros(len(before), dtype=bool), trained, np.ones(len(after), dtype=bool)])
        trained[:1] = False
        return Document(ids, trained)
