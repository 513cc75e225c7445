"""The tokens that a reward model reads of a sampled response: those of one side of a pair that it is trained on."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from seqshard.data.chat.quotes import quotable, quoted
from seqshard.data.chat.renderer import Chat
from seqshard.data.chat.template import ANSWER, ANSWERED, Template
from seqshard.data.document import Document
from seqshard.data.encoder import Draft, Encoder
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.sft import Text
from seqshard.data.in_memory import chat_of
from seqshard.errors import DataError, RewardError, SampleError
from seqshard.notices import say_once
from seqshard.trainer.methods.responses import Response


class RewardInputs:
    """A prompt may be refused, but no response is, as a policy may write anything."""

    def __init__(self, tokenizer: Any, placeholders: list[int]) -> None:
        """`placeholders` stand for images and videos, so the model takes none without pixels."""
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self._as_text = {
            token: [one for part in tokenizer.decode(token) for one in tokenizer.encode(part, add_special_tokens=False)]
            for token in placeholders
        }

    def __call__(self, response: Response) -> Document:
        if response.prompt.media:
            raise RewardError("A prompt has an image or video, but a reward model reads text only. Use a function.")
        try:
            ids = self._encoder.finish([draft := self._draft(response)])[0].ids
        except (DataError, SampleError) as error:
            cause = error.fault if isinstance(error, SampleError) else str(error).partition(". ")[0]
            raise RewardError(
                f"The reward model's tokenizer cannot write {response} ({cause}). Save it with the chat template that "
                "it was trained with, or leave out of the prompts what that rejects."
            ) from None
        for note in draft.notes if isinstance(draft, Chat) else ():
            say_once(f"In what a reward model reads, some conversations {note}")
        if np.isin(ids, list(self._as_text)).any():
            ids = np.concatenate([self._as_text.get(token, [token]) for token in ids.tolist()], dtype=np.int32)
        return Document(ids, np.zeros(len(ids), dtype=bool))

    def _draft(self, response: Response) -> Draft | Document:
        if isinstance(prompt := response.prompt.fields["prompt"], str):
            return self._encoder.draft(Text(prompt, response.text))
        chat = replace(chat_of(response.prompt.fields), is_prompt=False, is_scored=True)

        def answered(*turns: dict[str, Any]) -> Draft | Document:
            """As a turn that is not learned, whose thinking the template may cut, as it would in any other use."""
            messages = [*chat.messages, *turns]
            answers = frozenset(at for at, one in enumerate(messages) if one["role"] == "assistant")
            return self._encoder.draft(replace(chat, messages=messages, unlearned=answers))

        # An episode's turns, unless the template has no place for them. Then it reads all as one answer.
        with suppress(SampleError):
            if response.messages:
                return answered(*response.messages)
        try:
            return answered({"role": "assistant", "content": response.text})
        except SampleError:
            return self._in_place_of_the_answer(answered(ANSWER), response.text)

    def _in_place_of_the_answer(self, chat: Draft | Document, text: str) -> Chat:
        """Some templates reject an empty answer, or certain tags."""
        assert isinstance(chat, Chat)
        say_once("A reward model's chat template cannot write some responses. They go where it writes any other.")
        (turn,), (answer,) = chat.turns, quoted(Conversation([{"content": text}]), self._control).messages
        before, _, after = "".join(turn.context).rpartition(ANSWERED)
        return replace(chat, turns=[turn._replace(context=[before + answer["content"] + after])])

    @cached_property
    def _control(self) -> re.Pattern[str]:
        return quotable(Template(self._tokenizer).control_tokens)
