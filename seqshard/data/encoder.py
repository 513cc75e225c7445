"""Turn samples of every format into documents: their texts into tokens, and the spans to learn into targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from seqshard.data.chat.reasoning import Handling
from seqshard.data.chat.renderer import Chat, ChatRenderer
from seqshard.data.document import Document
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Sample, Text
from seqshard.data.tokenize import Span, Tokenizing, Tokens, check_text_length
from seqshard.errors import DataError, SampleError


@dataclass(frozen=True)
class PlainText:
    text: str
    learned: list[Span]
    is_prompt: bool = False

    @property
    def texts(self) -> list[str]:
        return [self.text]


Draft = Chat | PlainText
"""A sample that waits to be tokenized with others."""


class Encoder:
    vision = False
    """Whether a conversation may have images and videos."""

    def __init__(
        self, tokenizer: Any, template_owner: Any = None, reasoning: Handling = None, own_tokens: Sequence[str] = ()
    ) -> None:
        """`own_tokens` are those that the user has added to the tokenizer."""
        self._tokenizer, self._template_owner, self._reasoning = tokenizer, template_owner, reasoning
        self._own_tokens = own_tokens
        self._tokenize = Tokenizing(tokenizer)
        self._vocabulary, self._eos, self._eos_id = len(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id

    @cached_property
    def _chat(self) -> ChatRenderer:
        """Made on demand, because a base model has no chat template and plain text needs none."""
        return ChatRenderer(self._tokenize, self._template_owner, self._reasoning, self._own_tokens)

    def __getstate__(self) -> dict[str, Any]:
        """A DataLoader worker that is not forked probes the template anew."""
        return {name: value for name, value in vars(self).items() if name != "_chat"}

    def draft(self, sample: Sample) -> Draft | Document:
        if isinstance(sample, Conversation):
            return self._chat.render(sample)
        if isinstance(sample, Text):
            check_text_length(len(sample.prompt) + len(sample.learned or ""))
            return self._draft_text(sample)
        if len(sample) and (largest := sample.ids.max()) >= self._vocabulary:
            raise SampleError(f"it has the id {largest}, but the tokenizer has {self._vocabulary:,} tokens")
        return sample

    def _draft_text(self, sample: Text) -> PlainText:
        if sample.learned is None:
            return PlainText(sample.prompt, [], is_prompt=True)
        if self._eos is None:
            raise DataError(
                f"The tokenizer of {self._tokenizer.name_or_path} has no EOS token to end a text with. Give it one."
            )
        text = sample.prompt + sample.learned
        if self._eos in sample.learned and sample.learned.rstrip().endswith(self._eos):
            text = text.rstrip()
        return PlainText(text, sample.targets(len(text) + 1))

    def finish(self, drafts: Sequence[Draft | Document]) -> list[Document]:
        texts = [one for one in drafts if isinstance(one, PlainText)]
        chats = [one for one in drafts if isinstance(one, Chat)]
        of_texts = map(self._document, texts, self._tokenize([one.text for one in texts]))
        of_chats = iter(self._chat.tokens.documents([one.turns for one in chats]) if chats else ())
        return [
            one if isinstance(one, Document) else next(of_chats if isinstance(one, Chat) else of_texts)
            for one in drafts
        ]

    def _document(self, draft: PlainText, tokens: Tokens) -> Document:
        ids, trained, opening = tokens.ids, tokens.within(draft.learned), self._tokenize.opening
        before = [] if ids[: len(opening)].tolist() == opening else opening
        after = [] if draft.is_prompt or ids[-1:].tolist() == [self._eos_id] else [self._eos_id]
        _surround(ids, before, after)
        _surround(trained, [False] * len(before), [True] * len(after))
        trained[:1] = False
        return Document(ids, trained)


def _surround(values: NDArray[Any], before: list[Any], after: list[Any]) -> None:
    """In place, since a long text's tokens may take 100 MB. Nothing else may have a view of `values`."""
    start, end = len(before), len(before) + len(values)
    values.resize(end + len(after), refcheck=False)
    values[start:end] = values[: end - start]
    values[:start], values[end:] = before, after
