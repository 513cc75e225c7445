"""Tokenize turns as generation sees them, and hold what their paths have in common once."""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from seqshard.data.chat.quotes import CUT
from seqshard.data.chat.template import any_of
from seqshard.data.chat.turns import Turn
from seqshard.data.document import Document, Fork
from seqshard.data.tokenize import Ids
from seqshard.prefixes import SHORTEST_PREFIX

Tokenize = Callable[[Sequence[str]], list[Ids]]
_SPACES = ("", " ", "\n")
_Run: TypeAlias = "array[int]"
"""Token ids. A turn's are few, and numpy would take longer to be called than to join or compare them."""


class ChatTokens:
    def __init__(self, tokenize: Tokenize, control_tokens: list[str]) -> None:
        self._tokenize = tokenize
        plain = [one for one in control_tokens if self._can_cut([("a" + space, one) for space in _SPACES])]
        others = set(control_tokens) - set(plain)
        # These swallow the space on their left.
        greedy = [one for one in others if self._can_cut([("a", space + one) for space in _SPACES])]
        with_space = rf"|(?<!\s)[ \t\r\n]*(?:{any_of(greedy).pattern})" if greedy else ""
        self._anchor = re.compile(any_of(plain).pattern + with_space)

    def _can_cut(self, places: list[tuple[str, str]]) -> bool:
        """Whether a text that is cut between these two keeps its tokens."""
        pairs = [(before, start + space + "b") for before, start in places for space in _SPACES]
        probes = (self._tokenize([before, after, before + after]) for before, after in pairs)
        return all(np.array_equal(np.append(before, after), joint) for before, after, joint in probes)

    def split(self, text: str) -> list[str]:
        """Into chunks, whose tokens are together those of the text."""
        starts = [found.start() for found in self._anchor.finditer(text, 1)]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]

    def documents(self, chats: Sequence[Sequence[Turn]], tokenize: Tokenize | None = None) -> list[Document]:
        """A chunk is tokenized once, however many prompts have it."""
        tokenize = tokenize or self._tokenize
        joints = [list(self._joints(turns)) for turns in chats]
        chunks = [chunk for turns in chats for turn in turns for chunk in turn.context]
        ids = self._ids([*chunks, *(chunk for some in joints for _, joint in some for chunk in joint)], tokenize)

        def completion(last: str, joint: list[str], text: str) -> _Run:
            tokens, known = _joined([ids[chunk] for chunk in joint]), ids[last]
            if not text or tokens[: len(known)] == known:
                return tokens[len(known) :]
            # Together they would have other tokens than the prompt has alone, which is how generation is given it.
            return self._ids([CUT + text], tokenize)[CUT + text]

        return [
            _tree(turns, ids, (completion(*joint, turn.completion) for joint, turn in zip(some, turns, strict=True)))
            for turns, some in zip(chats, joints, strict=True)
        ]

    def _joints(self, turns: Sequence[Turn]) -> Iterable[tuple[str, list[str]]]:
        """Each prompt's last chunk, and the chunks of that with the completion. The next prompt often has these too."""
        prompt: list[str] = []
        for turn in turns:
            prompt[turn.kept :] = turn.context
            yield prompt[-1], self.split(prompt[-1] + turn.completion) if turn.completion else []

    def _ids(self, chunks: Iterable[str], tokenize: Tokenize) -> dict[str, _Run]:
        """What follows a `CUT` is tokenized by itself, as text that goes on and does not start."""
        pieces = {chunk: chunk.split(CUT) for chunk in dict.fromkeys(chunks)}
        guard, skipped = self._guard
        texts = [guard + piece if at else piece for some in pieces.values() for at, piece in enumerate(some)]
        tokens = (array("i", ids.tobytes()) for ids in tokenize(texts))
        return {
            chunk: _joined([next(tokens), *(next(tokens)[skipped:] for _ in some[1:])])
            for chunk, some in pieces.items()
        }

    @cached_property
    def _guard(self) -> tuple[str, int]:
        """SentencePiece puts a space before a text. So a character that joins no other goes first. With its length."""
        guard, plain, guarded = self._tokenize(["\0", "a", "\0a"])
        return ("", 0) if np.array_equal(guarded[len(guard) :], plain) else ("\0", len(guard))


def _joined(runs: Iterable[_Run]) -> _Run:
    joined = array("i")
    for run in runs:
        joined += run
    return joined


def _shared(first: _Run, second: _Run) -> int:
    """The length of their common start."""
    length = min(len(first), len(second))
    first, second = first[:length], second[:length]
    return length if first == second else int(np.not_equal(first, second).argmax())


def _tree(turns: Sequence[Turn], ids: dict[str, _Run], completions: Iterable[_Run]) -> Document:
    """A turn whose prompt starts with the whole path before it goes on with that path. Any other forks from it."""
    prompt, ends, answer = list[_Run](), [0], _joined([])
    stored, is_target, forks, size = list[_Run](), list[bool](), list[Fork](), 0
    for turn, completion in zip(turns, completions, strict=True):
        context = [ids[chunk] for chunk in turn.context]
        old, new = _joined([*prompt[turn.kept :], answer]), _joined(context)
        same = _shared(old, new)
        own, depth = new[same:], ends[turn.kept] + same
        if turn.is_scored and (forks or same < len(old)):
            return _scored(new, stored[0], answer[-1:])
        if same < len(old):
            if not len(completion) and turn is turns[-1]:
                continue  # a path without targets
            if depth < SHORTEST_PREFIX:
                own, depth = _joined([*prompt[: turn.kept], new]), 0
            forks.append(Fork(size, depth))
        prompt[turn.kept :], answer = context, completion
        del ends[turn.kept + 1 :]
        for chunk in context:
            ends.append(ends[-1] + len(chunk))
        stored += [own, completion]
        is_target += [False, True]
        size += len(own) + len(completion)
    trained = np.array(is_target).repeat(list(map(len, stored)))
    trained[:1] = False
    return Document(np.frombuffer(_joined(stored), np.int32), trained, forks=tuple(forks))


def _scored(ids: _Run, prompt: _Run, stop: _Run) -> Document:
    """For a text that is not the one that generation gives. The response ends at the last `stop`."""
    start, places = max(_shared(ids, prompt), 1), np.arange(len(ids))
    end = start + max(np.flatnonzero(np.isin(ids[start:], stop)), default=len(ids))
    return Document(np.frombuffer(ids, np.int32), (start <= places) & (places <= end))
