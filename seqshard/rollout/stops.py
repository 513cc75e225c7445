"""Find stop strings in sampled tokens, at the same cost for each token however long the sample is."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from seqshard.errors import BatchError

_BYTES_OF_CHARACTER = 4
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class StopStrings:
    """They are looked for in the text that the tokenizer decodes from one turn's tokens, special ones included."""

    def __init__(self, strings: Any, tokenizer: Any) -> None:
        given = list(strings) if isinstance(strings, Iterable) and not isinstance(strings, str) else [strings]
        if not all(isinstance(one, str) and one for one in given):
            raise BatchError(f"stop_strings must be a list of strings, none of them empty, not {strings!r}.")
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if given and not hasattr(self._tokenizer, "decode"):
            raise BatchError("stop_strings are found in decoded text. Pass the model's tokenizer as tokenizer=.")
        self.strings = tuple(sorted(set(given)))
        self._vocabulary = len(self._tokenizer) if given else 0
        # A token has at least one byte. The first few decode wrongly if they begin with a space or within a character.
        self._reach = max((len(one.encode()) for one in given), default=0) + _BYTES_OF_CHARACTER

    def __repr__(self) -> str:
        return f"StopStrings({self.strings})"

    def ends(self, tokens: Sequence[int], start: int = 0, stop: int | None = None) -> bool:
        """Whether the last of `tokens[start:stop]` completes a stop string, given that none before it did."""
        stop = len(tokens) if stop is None else stop
        # A model's vocabulary may be padded beyond the tokenizer's, with ids that have no text.
        if tokens[stop - 1] >= self._vocabulary:
            return False
        backwards = (tokens[at] for at in range(stop - 1, start - 1, -1) if tokens[at] < self._vocabulary)
        tail = list(islice(backwards, self._reach))[::-1]
        # With byte fallback, a cut through one character spoils all the characters that are spelled in bytes after it.
        for cut in range(_BYTES_OF_CHARACTER):
            text = self._tokenizer.decode(tail[cut:], skip_special_tokens=False, clean_up_tokenization_spaces=False)
            if any(one in text for one in self.strings):
                return True
            if len(tail) < self._reach or not text.startswith(_BROKEN):
                break
        return False

    def cut(self, tokens: Sequence[int]) -> int | None:
        """How many tokens there are up to the one that completes the first stop string, or None if none does."""
        return next((stop for stop in range(1, len(tokens) + 1) if self.ends(tokens, 0, stop)), None)
