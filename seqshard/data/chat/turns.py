"""All learned turns of a conversation, in time that is linear in its length.

Writing every prompt in full takes quadratic time. So in a long conversation, a turn's prompt is the one before it with
the change that a window of recent messages shows. The last turn of each run of windows is checked against its full
prompt, and a run that fails is written in full. Runs end at the last turn, at a quarter of the turns, and so on.
"""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from seqshard.data.chat.script import Script
from seqshard.data.chat.template import Message
from seqshard.errors import SampleError

Windows = Literal["checked", "trusted"] | None
"""With "trusted" nothing is checked, and nothing follows the last stop token."""
SHORT_CHAT = 12
"""Up to so many messages, a window would save nothing."""
_LONG_TEXT = 4096
_GAP = f"0{secrets.randbelow(10**30):030}"
"""Stands for the middle of a long text in a window."""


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
    is_scored: bool = False
    """Whether its context is all that a reward model reads. The turns before it only show where the response is."""


class Turns:
    """Those of one conversation, in order."""

    def __init__(self, script: Script, split: Callable[[str], list[str]], windows: Windows) -> None:
        self._script, self._split, self._windows = script, split, windows
        self.has_failed_check = False
        self._messages = script.conversation.messages
        self._prompt: list[str] = []
        self._last = "", ""
        """The last turn that was written in full: with its prompt, and as the template has it."""

    def __iter__(self) -> Iterator[Turn]:
        conversation = self._script.conversation
        if conversation.is_prompt:
            yield Turn(len(self._messages), 0, self._split(self._script.write(self._messages, True)), "")
            return
        learned = [at for at in self._of_role("assistant") if at not in conversation.unlearned]
        yield from self._by_windows(learned) if self._windows else map(self._full, learned)
        if conversation.is_scored:
            yield Turn(len(self._messages), 0, self._split(self._script.write(self._messages, False)), "", True)
        elif self._windows != "trusted":
            yield from self._rest(learned[-1])

    def _rest(self, last: int) -> Iterator[Turn]:
        """What follows the last stop token, if the template has it on that path. Its tokens are then the usual ones."""
        path, text = self._last
        if last + 1 < len(self._messages):
            text = self._script.write(self._messages, False)
        if text.startswith(path) and text != path:
            yield self._next(len(self._messages), self._split(text), "")

    def _of_role(self, role: str) -> list[int]:
        return [at for at, message in enumerate(self._messages) if message["role"] == role]

    def _written_in_full(self, index: int) -> tuple[list[str], str]:
        prompt, completion, through = self._script.turn(self._messages[:index], index)
        self._last = prompt + completion, through
        return self._split(prompt), completion

    def _full(self, index: int) -> Turn:
        return self._next(index, *self._written_in_full(index))

    def _next(self, index: int, prompt: list[str], completion: str) -> Turn:
        kept, self._prompt = _common(self._prompt, prompt), prompt
        return Turn(index, kept, prompt[kept:], completion)

    def _by_windows(self, learned: list[int]) -> Iterator[Turn]:
        ends = {learned[(len(learned) >> shift) - 1] for shift in range(0, len(learned).bit_length(), 2)}
        run, start = list[Turn](), self._prompt
        for before, index in zip([0, *learned], learned, strict=False):
            if not run:
                start, self._prompt = self._prompt, list(self._prompt)
            if turn := self._from_window(before, index) if before and index > SHORT_CHAT else None:
                run.append(turn)
            if run and (not turn or index in ends):
                yield from run if self._windows == "trusted" else self._checked(run, start)
                run = []
            if not turn:
                yield self._full(index)

    def _checked(self, run: list[Turn], start: list[str]) -> Iterable[Turn]:
        """`start` is the prompt before the run."""
        if self._written_in_full(run[-1].index) == (self._prompt, run[-1].completion):
            return run
        self._prompt, self.has_failed_check = start, True
        return (self._full(turn.index) for turn in run)

    def _from_window(self, before: int, index: int) -> Turn | None:
        """The turn of message `index`, where the prompt at hand is that of message `before`."""
        recent = self._recent(before, index)
        for opening in self._openings:
            earlier = opening + recent
            try:
                old = self._split(self._script.write(earlier, True))
                prompt, completion, _ = self._script.turn(earlier + self._messages[before:index], index)
            except SampleError:  # it may be the window's fault, and otherwise is raised again in full
                continue
            same = _common(old, new := self._split(prompt))
            kept, context = len(self._prompt) - len(old) + same, new[same:]
            fits = kept >= 0 and self._prompt[kept:] == old[same:] and self._prompt[-1] == old[-1]
            if fits and not any(_GAP in text for text in (*context, completion)):
                self._prompt[kept:] = context
                return Turn(index, kept, context, completion)
        return None

    @cached_property
    def _speakers(self) -> tuple[list[int], list[int]]:
        return self._of_role("user"), self._of_role("assistant")

    @cached_property
    def _openings(self) -> list[list[Message]]:
        """The messages before the first answer. Every window has them, so they are first tried with long texts cut."""
        full = self._messages[: self._speakers[1][0]]
        short = list(map(_shortened, full))
        return [full] if short == full else [short, full]

    def _recent(self, before: int, index: int) -> list[Message]:
        """Stands for the messages between the opening ones and `before`: the last question, and the last round.

        A new question may make the template rewrite all since the last one, and then that is all in the window.
        """
        (users, answers), messages = self._speakers, self._messages

        def round_before(at: int) -> int:
            return answers[max(bisect_left(answers, at) - 1, 0)]

        asked = bisect_left(users, before)
        since = max(users[asked - 1] + 1 if asked else 0, answers[0])
        start = since if bisect_left(users, index) > asked else max(since, round_before(before))
        return messages[round_before(since) : since] + messages[start:before]


def _shortened(message: Message) -> Message:
    def short(text: str) -> str:
        return text if len(text) <= _LONG_TEXT else text[:256] + _GAP + text[-256:]

    if isinstance(content := message["content"], list):
        return {**message, "content": [one | {"text": short(one["text"])} if "text" in one else one for one in content]}
    return {**message, "content": content and short(content)}


def _common(first: list[str], second: list[str]) -> int:
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return at
    return min(len(first), len(second))
