"""Tokenize a long text in overlapping windows, to the ids that it has in one piece.

A tokenizer takes over 100 bytes of memory for each byte of its input. Its own `stride` cuts only after tokenizing.

Two windows are joined at a seam: a stretch in the middle of their overlap, on whose tokens and words they agree. A
word is what the pre-tokenizer hands to the model, and is all of the text if there is no pre-tokenizer. Where no seam
is found, the window doubles. So at worst the text is tokenized in one piece, at that cost in memory.
"""

import json
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, models

WINDOW = 2**14
"""In characters."""
MARGIN = 2**8
"""Windows overlap by four of these, and the middle two are the seam."""
_SHIFTS = sorted(range(-32, 33), key=abs)
_LEAST_WORDS = 3
"""A pattern may look ahead, so the last words that a window sees can be wrong."""

Span = tuple[int, int]
Ids = NDArray[np.int32]
Encode = Callable[[str], Encoding]


class _Token(NamedTuple):
    id: int
    span: Span
    opens_word: bool


class Window:
    """The tokens of `text[start:end]`, with their places in all of the text."""

    def __init__(self, encoding: Encoding, start: int, end: int) -> None:
        self.encoding, self.start, self.end = encoding, start, end

    def span(self, index: int) -> Span:
        start, end = self.encoding.token_to_chars(index)
        return self.start + start, self.start + end

    def find(self, is_reached: Callable[[Span], bool]) -> int:
        """The first such token. By bisection: making a list of all offsets takes a fifth as long as tokenizing."""
        return bisect_left(range(len(self.encoding)), True, key=lambda index: is_reached(self.span(index)))

    def edge(self, index: int) -> int:
        """Where a token starts. Its own span may leave out a leading space."""
        return self.span(index - 1)[1] if index else self.start

    def after(self, place: int) -> int:
        return self.find(lambda span: span[1] > place)

    def tokens(self, start: int, end: int) -> list[_Token]:
        """Those that end within this stretch."""
        first, last, word = self.after(start), self.after(end), self.encoding.token_to_word
        pairs = enumerate(self.encoding.ids[first:last], first)
        return [_Token(token, self.span(at), not at or word(at) != word(at - 1)) for at, token in pairs]

    def outer_word_edges(self, first: int, last: int) -> list[int]:
        """Of the first and the last word that open among these tokens, if any does."""
        word, tokens = self.encoding.token_to_word, range(len(self.encoding))
        earliest = bisect_right(tokens, word(first - 1), key=word) if first else 0
        if earliest >= last:
            return []
        return [self.edge(earliest), self.edge(bisect_left(tokens, word(last - 1), key=word))]


class _Seam(NamedTuple):
    start: int
    end: int
    tokens: list[_Token]

    def is_in(self, window: Window) -> bool:
        return window.tokens(self.start, self.end) == self.tokens


class _Piece(NamedTuple):
    """What one window gives: its tokens from the seam before it up to the next."""

    window: Span
    seam: Span | None
    first_span: Span
    position: int
    """Of its first token among all."""
    word_edges: list[int]


class Model:
    """Knows where a tokenizer's model lets a word be joined from two windows."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def can_join(self, ids: list[int]) -> bool:
        """A sequence is BPE's if each two neighbours in it are, so one common token is enough.

        Unigram takes the best of all ways through a word, so there they must all pass through one place.
        """
        if isinstance(self._backend.model, models.BPE):
            return True
        if not isinstance(self._backend.model, models.Unigram) or self._neighbours is None:
            return False
        # A name in angle brackets stands for a byte or an unknown character.
        pairs = (left[-1] + right[0] for left, right in pairwise(map(self._backend.id_to_token, ids)))
        return any(pair[0] != ">" and pair[1] != "<" and pair not in self._neighbours for pair in pairs)

    @cached_property
    def _neighbours(self) -> set[str] | None:
        """The pairs of characters within tokens. None if sums of scores round, as that decides between ties."""
        vocabulary = json.loads(self._backend.to_str())["model"]["vocab"]
        if not all((score * 2.0**23).is_integer() for _, score in vocabulary):
            return None
        return {left + right for token, _ in vocabulary for left, right in pairwise(token)}


class LongText:
    """Holds only the ids. To say where a token is, it tokenizes that window again."""

    def __init__(self, text: str, encode: Encode, model: Model) -> None:
        self._text, self._encode = text, encode
        self._looked_at: Window | None = None
        self._tokenize(model.can_join)
        if not all(self._is_one_word(*word) for word in self._long_words()):
            self._tokenize(lambda _: False)

    def find(self, is_reached: Callable[[Span], bool]) -> int:
        """As `Window.find`."""
        at = bisect_left(self._pieces, True, 1, key=lambda piece: is_reached(piece.first_span)) - 1
        piece, window = self._pieces[at], self._looked_at
        if window is None or (window.start, window.end) != piece.window:
            window = self._looked_at = self._window(*piece.window)
        return piece.position + window.find(is_reached) - (window.after(piece.seam[0]) if piece.seam else 0)

    def _window(self, start: int, end: int) -> Window:
        return Window(self._encode(self._text[start:end]), start, min(end, len(self._text)))

    def _tokenize(self, can_join: Callable[[list[int]], bool]) -> None:
        window, seam = self._window(0, WINDOW), None
        # Room that is not written to takes no memory. It is resized in place, where joining arrays would need double.
        room = len(window.encoding) * (len(self._text) // WINDOW + 1) * 5 // 4
        self.ids, self._count, self._pieces = np.empty(room, dtype=np.int32), 0, list[_Piece]()
        while window.end < len(self._text):
            if found := self._next(window, can_join):
                self._add(window, seam, window.after(found[1].start))
                window, seam = found
            else:
                window, seam = self._doubled(window, seam)
        self._add(window, seam, len(window.encoding))
        self.ids.resize(self._count, refcheck=False)

    def _next(self, window: Window, can_join: Callable[[list[int]], bool]) -> tuple[Window, _Seam] | None:
        start, end = window.end - 3 * MARGIN, window.end - MARGIN
        seam = _Seam(start, end, tokens := window.tokens(start, end))
        # Normalization reorders and composes accents over any distance.
        if not tokens or all(map(unicodedata.combining, self._text[start:end])):
            return None
        has_words = sum(token.opens_word for token in tokens) >= _LEAST_WORDS
        if not has_words and not can_join([token.id for token in tokens]):
            return None
        edge = max(window.edge(window.after(start - MARGIN)), start - 2 * MARGIN, window.start + 1)
        if has_words and seam.is_in(following := self._window(edge, edge + WINDOW)):
            return following, seam
        # In a run of one character or of digits, the tokens depend on where it starts, and a dummy prefix shifts that.
        for place in (edge + shift for shift in _SHIFTS if window.start < edge + shift < start):
            if seam.is_in(self._window(place, window.end)):
                following = self._window(place, place + WINDOW)
                return (following, seam) if seam.is_in(following) else None
        return None

    def _doubled(self, window: Window, seam: _Seam | None) -> tuple[Window, _Seam | None]:
        """What it then sees may change the tokens at its start. If so, it also takes the place of earlier pieces."""
        window = self._window(window.start, 2 * window.end - window.start)
        while seam and not seam.is_in(window):
            while (piece := self._pieces.pop()).seam and piece.window[0] > 2 * window.start - window.end:
                pass
            self._count = piece.position
            seam = piece.seam and _Seam(*piece.seam, self._window(*piece.window).tokens(*piece.seam))
            window = self._window(piece.window[0], window.end)
        return window, seam

    def _add(self, window: Window, seam: _Seam | None, last: int) -> None:
        first, position = window.after(seam.start) if seam else 0, self._count
        stretch, span = (seam[:2], window.span(first)) if seam else (None, (0, 0))
        edges = window.outer_word_edges(first, last)
        self._pieces.append(_Piece((window.start, window.end), stretch, span, position, edges))
        self._count += last - first
        if self._count > len(self.ids):
            self.ids.resize(self._count, refcheck=False)
        self.ids[position : self._count] = window.encoding.ids[first:last]

    def _long_words(self) -> Iterator[Span]:
        """Those that a seam lies in, and that no window need have seen in full."""
        edges = [*(edge for piece in self._pieces for edge in piece.word_edges), len(self._text)][1:]
        words = zip(edges[::2], edges[1::2], strict=True) if len(self._pieces) > 1 else ()
        return ((start, end) for start, end in words if end - start > 2 * MARGIN)

    def _is_one_word(self, start: int, end: int) -> bool:
        """Whether it is so with both ends in view, and one of each character between them.

        For Llama 3's pattern, a line break and the spaces after it are one word only if another line break follows.
        """
        text, inner = self._text, range(start + MARGIN, end - MARGIN, WINDOW)
        between = dict.fromkeys(chain.from_iterable(text[at : min(at + WINDOW, inner.stop)] for at in inner))
        before, after = text[max(start - MARGIN, 0) : start], text[end : end + MARGIN]
        word = text[start : inner.start] + "".join(between) + text[inner.stop : end]
        window = Window(self._encode(short := before + word + after), 0, len(short))
        words = window.encoding.word_ids
        edges = {0, len(short), *(window.edge(at) for at in range(1, len(words)) if words[at] != words[at - 1])}
        ends = {len(before), len(before + word)}
        return {edge for edge in edges if min(ends) <= edge <= max(ends)} == ends
