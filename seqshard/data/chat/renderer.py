"""Write a conversation's turns, or refuse it if the template would lose a part of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from seqshard.data.chat.losses import Skeleton
from seqshard.data.chat.quotes import quotable, quoted
from seqshard.data.chat.reasoning import Handling, Reasoning
from seqshard.data.chat.template import ANSWER, CALL, QUESTION, RESULT, Template
from seqshard.data.chat.tokens import ChatTokens
from seqshard.data.chat.turns import SHORT_CHAT, Turn, Turns, Windows
from seqshard.data.digests import digest_of
from seqshard.data.formats.messages import Conversation
from seqshard.data.tokenize import Tokenizing, check_text_length
from seqshard.errors import SampleError

_MOST_SHAPES = 2**16


@dataclass(frozen=True)
class Chat:
    """A conversation that waits to be tokenized with others."""

    turns: list[Turn]
    notes: tuple[str, ...]

    @property
    def texts(self) -> list[str]:
        """All that is to be tokenized."""
        return [text for turn in self.turns for text in (*turn.context, turn.completion)]


class ChatRenderer:
    def __init__(
        self,
        tokenize: Tokenizing,
        template_owner: Any = None,
        reasoning: Handling = None,
        own_tokens: Sequence[str] = (),
    ) -> None:
        template = Template(tokenize.tokenizer, template_owner, own_tokens)
        self._reasoning, self._drops = Reasoning(template, reasoning), reasoning == "drop"
        self._control = quotable(template.control_tokens)
        self.tokens = ChatTokens(tokenize.ids, template.control_tokens)
        self._shape_notes: dict[str, tuple[str, ...]] = {}

    def render(self, conversation: Conversation) -> Chat:
        script, turns, length = self._reasoning.script(quoted(conversation, self._control)), [], 0
        windows: Windows = "checked" if len(conversation.messages) > SHORT_CHAT and self._windows_hold else None
        for turn in (written := Turns(script, self.tokens.split, windows)):
            # A template that rewrites all of each prompt gives far more text than the sample has.
            check_text_length(length := length + sum(map(len, turn.context)))
            turns.append(turn)
        # The skeleton would pass the same checks, and Gemma 4's template takes quadratic time for a single one.
        windows = "trusted" if windows and not written.has_failed_check else windows
        return Chat(turns, script.conversation.notes + self._check_losses(conversation, windows))

    @cached_property
    def _windows_hold(self) -> bool:
        """Not where a template counts, as for a reminder in every fifth prompt, and the checks at the ends miss it."""
        chat, calls = [QUESTION, ANSWER] * 25, [QUESTION, *[CALL, RESULT] * 25]
        # Of two lengths, at most one has such a turn at its end.
        for messages in (chat, chat[:-2], calls, calls[:-2]):
            script = self._reasoning.script(Conversation(messages))
            with suppress(SampleError):  # the template takes no such messages
                if list(Turns(script, self.tokens.split, None)) != list(Turns(script, self.tokens.split, "checked")):
                    return False
        return True

    def _check_losses(self, conversation: Conversation, windows: Windows) -> tuple[str, ...]:
        if (notes := self._shape_notes.get(shape := digest_of(Skeleton.key(conversation)))) is None:
            skeleton = Skeleton.of(conversation)
            script = self._reasoning.script(skeleton.conversation)
            notes = skeleton.check(Turns(script, self.tokens.split, windows), self._drops)
            if len(self._shape_notes) < _MOST_SHAPES:
                self._shape_notes[shape] = notes
        return notes
