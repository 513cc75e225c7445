"""What `seqshard inspect` prints. It depends on the documents alone: not on their file, and not on the terminal."""

import json
import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from seqshard.data.document import Document
from seqshard.data.formats.sft import SIDES
from seqshard.data.prepare import CHANGES, Tally
from seqshard.errors import shortened

OPEN, CLOSE = "⟦", "⟧"
_BAR = 40
# Control characters, those that reorder or break lines, and the marks themselves.
_UNSAFE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{OPEN}{CLOSE}]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counts(kind: str, tally: Tally) -> str:
    name, size = {"pairs": ("Pairs", 2), "prompts": ("Prompts", 1)}.get(kind, ("Documents", 1))
    rows = {name: tally.documents // size, "Tokens": tally.tokens, "Targets": tally.targets}
    others = {"Images": tally.images, "Videos": tally.videos}
    others |= {f"Samples {what}": getattr(tally, key) for key, what in CHANGES.items()}
    lines = [f"{name}: {count:,}" for name, count in (rows | others).items() if count]
    if tally.targets:
        lines[2] += f" ({tally.targets / tally.tokens:.1%} of the tokens)"
    return "\n".join(lines)


def histogram(lengths: Sequence[int]) -> str:
    """Each bin ends at a power of two, as a row usually does."""
    values = np.sort(lengths)
    median, high = (int(values[math.ceil(share * len(values)) - 1]) for share in (0.5, 0.99))
    lines = [f"Lengths in tokens: least {values[0]:,}, median {median:,}, 99% within {high:,}, most {values[-1]:,}"]
    first, last = (int(length - 1).bit_length() for length in (values[0], values[-1]))
    edges = [2**power // 2 for power in range(first, last + 2)]
    sizes, room = np.diff(np.searchsorted(values, edges, side="right")), len(f"{edges[-1]:,}")
    for (low, top), size in zip(pairwise(edges), sizes, strict=True):
        bar = "#" * math.ceil(_BAR * size / sizes.max())
        lines.append(f"  {low + 1:>{room},} to {top:>{room},}  {bar:<{_BAR}} {size:,}")
    return "\n".join(lines)


def shown_row(kind: str, number: int, row: Sequence[Document], tokenizer: Any, width: int) -> str:
    if kind == "prompts":
        (prompt,) = row
        columns = [
            f"  {_shortened(name, width)}: {_shortened(json.dumps(value, ensure_ascii=False), width)}"
            for name, value in sorted(prompt.fields.items())
            if name != "prompt"
        ]
        lines = [f"Prompt {number}: {len(prompt):,} tokens", _marked(prompt, tokenizer, width)]
        return "\n".join([*lines, "For the reward functions:", *map(printable, columns)] if columns else lines)
    titles = [f"Pair {number}, {side}" for side in SIDES] if kind == "pairs" else [f"Document {number}"]
    return "\n".join(
        f"{title}: {len(one):,} tokens, {one.target_count:,} targets, in {OPEN} {CLOSE}\n"
        + _marked(one, tokenizer, width)
        for title, one in zip(titles, row, strict=True)
    )


def _shortened(text: str, width: int) -> str:
    return shortened(text, width or len(text), "[... {:,} characters ...]")


def _marked(document: Document, tokenizer: Any, width: int) -> str:
    """The tokens as text, so that it shows what the tokenizer made of the sample."""
    media = {placed.start: placed for placed in document.media}
    changes = (np.flatnonzero(np.diff(document.trained)) + 1).tolist()
    edges = sorted({0, len(document), *changes, *media, *(placed.end for placed in document.media)})
    runs = []
    for start, end in pairwise(edges):
        if start in media:
            runs.append(f"[{media[start].medium.kind}: {end - start:,} tokens]")
            continue
        text = tokenizer.decode(document.ids[start:end].tolist(), clean_up_tokenization_spaces=False)
        text = printable(_shortened(text, width))
        runs.append(OPEN + text + CLOSE if document.trained[start] else text)
    return "\n".join(f"  {line}" for line in "".join(runs).removesuffix("\n").split("\n"))
