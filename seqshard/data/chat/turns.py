"""All learned turns of a conversation, in time that is linear in its length.

Writing every prompt in full takes quadratic time. So in a long conversation, a turn's prompt is the one before it with
the change that a window of recent messages shows. That is checked against the full prompt at the last turn, at half of
the turns, at a quarter, and so on. A stretch that fails its check is written in full.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from seqshard.data.chat.script import Script
from seqshard.data.chat.template import Message
from seqshard.errors import SampleError

_SHORT_CHAT = 12
"""Up to so many messages, a window would save nothing."""


class Turn(NamedTuple):
    """Prompts are held in chunks that are tokenized apart, each from one control token to the next."""

    index: int  # type: ignore[assignment]
    """Of its message, which is also the number of messages in its prompt."""
    kept: int
    """Its prompt starts with so many chunks of the prompt before."""
    context: list[str]
    """The other chunks of its prompt."""
    completion: str
    """Empty where nothing is learned."""


class Turns:
    """Those of one conversation, in order."""

    def __init__(self, script: Script, split: Callable[[str], list[str]]) -> None:
        self._script, self._split, self._messages = script, split, script.conversation.messages
        self._prompt: list[str] = []
        self._last = "", ""
        """The last turn that was written in full: with its prompt, and as the template has it."""

    def __iter__(self) -> Iterator[Turn]:
        conversation = self._script.conversation
        if conversation.is_prompt:
            yield Turn(len(self._messages), 0, self._split(self._script.write(self._messages, True)), "")
            return
        learned, done = [at for at in self._of_role["assistant"] if at not in conversation.unlearned], 0
        for end in sorted({len(learned) >> halvings for halvings in range(len(learned).bit_length())}):
            is_long = done and end - done > 1 and learned[end - 1] > _SHORT_CHAT
            yield from (is_long and self._from_windows(learned[done - 1 : end])) or map(self._full, learned[done:end])
            done = end
        yield from self._rest(learned[-1])

    def _rest(self, last: int) -> Iterator[Turn]:
        """What follows the last stop token, if the template has it on that path. Its tokens are then the usual ones."""
        path, text = self._last
        if last + 1 < len(self._messages):
            text = self._script.write(self._messages, False)
        if text.startswith(path) and text != path:
            yield self._next(len(self._messages), self._split(text), "")

    @cached_property
    def _of_role(self) -> dict[str, list[int]]:
        roles = [message["role"] for message in self._messages]
        return {role: [at for at, one in enumerate(roles) if one == role] for role in ("user", "assistant")}

    def _written_in_full(self, index: int) -> tuple[list[str], str]:
        prompt, completion, through = self._script.turn(self._messages[:index], index)
        self._last = prompt + completion, through
        return self._split(prompt), completion

    def _full(self, index: int) -> Turn:
        return self._next(index, *self._written_in_full(index))

    def _next(self, index: int, prompt: list[str], completion: str) -> Turn:
        kept, self._prompt = _common(self._prompt, prompt), prompt
        return Turn(index, kept, prompt[kept:], completion)

    def _from_windows(self, indices: list[int]) -> list[Turn]:
        """The turns after the first of `indices`, or none if they fail their check."""
        expected, start, turns = self._written_in_full(indices[-1]), list(self._prompt), []
        for before, index in pairwise(indices):
            turns.append(self._from_window(before, index) or self._full(index))
        if (self._prompt, turns[-1].completion) != expected:
            self._prompt = start
            return []
        return turns

    def _from_window(self, before: int, index: int) -> Turn | None:
        earlier = self._window(before, index)
        try:
            old = self._split(self._script.write(earlier, True))
            prompt, completion, _ = self._script.turn(earlier + self._messages[before:index], index)
        except SampleError:  # it may be the window's fault, and otherwise is raised again in full
            return None
        same = _common(old, new := self._split(prompt))
        if (kept := len(self._prompt) - len(old) + same) < 0 or self._prompt[kept:] != old[same:]:
            return None
        self._prompt[kept:] = new[same:]
        return Turn(index, kept, new[same:], completion)

    def _window(self, before: int, index: int) -> list[Message]:
        """Stands for the messages up to `before`: the opening ones, the last question, and the last round.

        A new question may make the template rewrite all since the last one, and then that is all in the window.
        """
        users, answers, messages = self._of_role["user"], self._of_role["assistant"], self._messages
        if not (asked := bisect_left(users, before)):
            return messages[:before]
        first, question = users[0], users[asked - 1]
        is_new = bisect_left(users, index) > asked
        recent = question + 1 if is_new else max(question + 1, answers[max(bisect_left(answers, before) - 1, 0)])
        lead = [messages[question - 1]] if messages[question - 1]["role"] == "assistant" else []
        return [
            *messages[: first + 1],
            *([*lead, messages[question]] if question > first else []),
            *messages[recent:before],
        ]


def _common(first: list[str], second: list[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))
