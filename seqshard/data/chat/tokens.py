"""Tokenize turns as generation sees them, and hold what their paths have in common once."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from seqshard.data.chat.quotes import CUT
from seqshard.data.chat.template import any_of
from seqshard.data.chat.turns import Turn
from seqshard.data.document import Document, Fork
from seqshard.data.tokenize import Ids
from seqshard.prefixes import SHORTEST_PREFIX

Tokenize = Callable[[Sequence[str]], list[Ids]]
_SPACES = ("", " ", "\n")
_NONE = np.zeros(0, dtype=np.int32)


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

        def completion(last: str, joint: list[str], text: str) -> Ids:
            tokens, known = _joined([ids[chunk] for chunk in joint]), ids[last]
            if not text or np.array_equal(tokens[: len(known)], known):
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

    def _ids(self, chunks: Iterable[str], tokenize: Tokenize) -> dict[str, Ids]:
        """What follows a `CUT` is tokenized by itself, as text that goes on and does not start."""
        pieces = {chunk: chunk.split(CUT) for chunk in dict.fromkeys(chunks)}
        guard, skipped = self._guard
        texts = [guard + piece if at else piece for some in pieces.values() for at, piece in enumerate(some)]
        tokens = iter(tokenize(texts))
        return {
            chunk: np.concatenate([next(tokens), *(next(tokens)[skipped:] for _ in some[1:])])
            if some[1:]
            else next(tokens)
            for chunk, some in pieces.items()
        }

    @cached_property
    def _guard(self) -> tuple[str, int]:
        """SentencePiece puts a space before a text. So a character that joins no other goes first. With its length."""
        guard, plain, guarded = self._tokenize(["\0", "a", "\0a"])
        return ("", 0) if np.array_equal(guarded[len(guard) :], plain) else ("\0", len(guard))


def _tree(turns: Sequence[Turn], ids: dict[str, Ids], completions: Iterable[Ids]) -> Document:
    """A turn whose prompt starts with the whole path before it goes on with that path. Any other forks from it."""
    prompt, ends, answer = list[Ids](), [0], _NONE
    stored, is_target, forks, size = list[Ids](), list[bool](), list[Fork](), 0
    for turn, completion in zip(turns, completions, strict=True):
        context = [ids[chunk] for chunk in turn.context]
        old, new = np.concatenate([*prompt[turn.kept :], answer]), np.concatenate([_NONE, *context])
        length = min(len(old), len(new))
        same = int(np.append(old[:length] != new[:length], True).argmax())
        own, depth = new[same:], ends[turn.kept] + same
        if turn.is_scored and (forks or same < len(old)):
            return _scored(new, stored[0])
        if same < len(old):
            if not len(completion) and turn is turns[-1]:
                continue  # a path without targets
            if depth < SHORTEST_PREFIX:
                own, depth = np.concatenate([*prompt[: turn.kept], new]), 0
            forks.append(Fork(size, depth))
        prompt[turn.kept :], answer = context, completion
        del ends[turn.kept + 1 :]
        for chunk in context:
            ends.append(ends[-1] + len(chunk))
        stored += [own, completion]
        is_target += [False, True]
        size += len(own) + len(completion)
    trained = np.repeat(is_target, list(map(len, stored)))
    trained[:1] = False
    return Document(np.concatenate(stored), trained, forks=tuple(forks))


def _joined(parts: list[Ids]) -> Ids:
    """One part, which may be long, is not copied."""
    return parts[0] if len(parts) == 1 else np.concatenate([_NONE, *parts])


def _scored(ids: Ids, prompt: Ids) -> Document:
    """For a text that is not the one that generation gives. The response starts where it leaves its prompt."""
    length = min(len(ids), len(prompt))
    start = int(np.append(ids[:length] != prompt[:length], True).argmax())
    return Document(ids, np.arange(len(ids)) >= max(start, 1))
