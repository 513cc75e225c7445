"""Turn a conversation into tokens, and mark those that the assistant wrote."""

import json
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from seqshard.data.jsonl import Conversation, DataError, SampleError


@dataclass(frozen=True, eq=False)
class Document:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether each token is to be predicted."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(self.trained[1:].sum())


class ChatEncoder:
    """Finds the assistant's turns in the rendered text, so the template needs no generation tags.

    A turn runs from the end of its generation prompt through its end-of-turn token. The text is tokenized
    once and whole, which gives the tokens that the model sees when it is used.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise DataError(
                f"The tokenizer of {tokenizer.name_or_path} has no chat template. "
                "Set data.chat_template to a Jinja file, or choose the model's instruction-tuned form."
            )
        if not tokenizer.is_fast:
            raise DataError(
                f"The tokenizer of {tokenizer.name_or_path} does not say where its tokens are in the text, so "
                "the assistant's turns cannot be marked. Use a model folder that has a tokenizer.json."
            )
        self._tokenizer = tokenizer

    def encode(self, conversation: Conversation) -> Document:
        text = self._render(conversation)
        # The template writes its own BOS.
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoding["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), dtype=bool)
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                start, end = self._turn(conversation, index, text)
                # Some tokenizers give a token of spaces no width.
                trained |= ((ends > start) | (starts >= start)) & (starts < end)
        return Document(np.array(encoding["input_ids"], dtype=np.int32), trained)

    def _turn(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """The span of `text` that the assistant writes in message `index`."""
        if index == 0:
            raise SampleError("the first message is the assistant's, so it has no prompt to answer")
        prompt = self._render(conversation, index, add_generation_prompt=True)
        # A generation prompt may open a thinking block that the template leaves out of finished turns.
        start = len(commonprefix([prompt, text]))  # noqa: RUF071 (these are not paths)
        if start == len(prompt) or start > len(self._render(conversation, index)):
            through = self._render(conversation, index + 1)
            # Some templates rewrite a turn once another follows, as those that drop thinking do.
            end = len(through.rstrip()) if text.startswith(through) else self._after_end_of_turn(through, text, start)
            if end > start:
                return start, end
        raise SampleError(
            f"the chat template does not write message {index + 1} after its generation prompt, so the "
            "assistant's tokens cannot be told from the rest"
        )

    def _after_end_of_turn(self, through: str, text: str, start: int) -> int:
        """`through` ends with the special tokens that close a turn; find where the first is in `text`."""
        added = self._tokenizer.added_tokens_decoder.values()
        specials = [token.content for token in added if token.special]
        closer, rest = None, through.rstrip()
        while last := next((token for token in specials if rest.endswith(token)), None):
            closer, rest = last, rest.removesuffix(last).rstrip()
        found = -1 if closer is None else text.find(closer, start)
        return found if closer is None or found < 0 else found + len(closer)

    def _render(self, conversation: Conversation, count: int | None = None, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                conversation.messages[:count], tools=conversation.tools, tokenize=False, **options
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise SampleError(f"the chat template rejects it ({json.dumps(str(error))})") from None
