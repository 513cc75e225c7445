"""What `seqshard inspect` prints. It depends on the documents alone: not on their file, and not on the terminal."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from seqshard.data.document import Document
from seqshard.data.formats.sft import SIDES
from seqshard.data.prepare import CHANGES, Tally
from seqshard.errors import shortened

OPEN, CLOSE = "⟦", "⟧"
_BAR = 40
_LEAD_IN = 12
"""A path is shown with so many of the tokens that it shares with the one before."""
# Control characters, those that reorder or break lines, and the marks themselves.
_UNSAFE = re.compile(f"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069{OPEN}{CLOSE}]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def counts(kind: str, tally: Tally) -> str:
    name, size = {"pairs": ("Pairs", 2), "prompts": ("Prompts", 1)}.get(kind, ("Documents", 1))
    rows = {name: tally.documents // size, "Paths": tally.forks and tally.paths, "Tokens": tally.tokens}
    others = {"Targets": tally.targets, "Images": tally.images, "Videos": tally.videos, "Audio clips": tally.audios}
    others |= {f"Samples {what}": getattr(tally, key) for key, what in CHANGES.items()}
    asides = {"Targets": f" ({tally.targets / tally.tokens:.1%} of the tokens)"}
    asides |= {"Tokens": " (with a prefix that a document's paths share counted once)"} if tally.forks else {}
    return "\n".join(f"{name}: {count:,}{asides.get(name, '')}" for name, count in (rows | others).items() if count)


def histogram(lengths: Sequence[int], of_paths: bool) -> str:
    """Each bin ends at a power of two, as a row usually does."""
    values = np.sort(lengths)
    median, high = (int(values[math.ceil(share * len(values)) - 1]) for share in (0.5, 0.99))
    title = "Lengths of paths" if of_paths else "Lengths"
    lines = [f"{title} in tokens: least {values[0]:,}, median {median:,}, 99% within {high:,}, most {values[-1]:,}"]
    first, last = (int(length - 1).bit_length() for length in (values[0], values[-1]))
    edges = [2**power // 2 for power in range(first, last + 2)]
    sizes, room = np.diff(np.searchsorted(values, edges, side="right")), len(f"{edges[-1]:,}")
    for (low, top), size in zip(pairwise(edges), sizes, strict=True):
        bar = "#" * math.ceil(_BAR * size / sizes.max())
        lines.append(f"  {low + 1:>{room},} to {top:>{room},}  {bar:<{_BAR}} {size:,}")
    return "\n".join(lines)


def shown_row(kind: str, number: int, row: Sequence[Document], tokenizer: Any, width: int, paths: int) -> str:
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
    lines = []
    for title, one in zip(titles, row, strict=True):
        several = f"{len(one.forks) + 1:,} paths, " if one.forks else ""
        lines.append(f"{title}: {several}{len(one):,} tokens, {one.target_count:,} targets, in {OPEN} {CLOSE}")
        lines += _shown_paths(one, tokenizer, width, paths) if one.forks else [_marked(one, tokenizer, width)]
    return "\n".join(lines)


def _shown_paths(document: Document, tokenizer: Any, width: int, most: int) -> Iterator[str]:
    """Of more than `most`, the first ones and the last. Only a `width` of 0 repeats what they share."""
    depths = [0, *(fork.depth for fork in document.forks)]
    left_out = range(most, len(depths)) if most else range(0)
    for number, (path, depth) in enumerate(zip(document.paths(), depths, strict=True), 1):
        if number in left_out:
            yield from [f"[... {len(left_out):,} more paths, which --paths 0 shows ...]"] * (number == most)
            continue
        shared = f", the first {depth:,} as in path {number - 1:,}" if depth else ""
        yield f"Path {number:,}: {len(path):,} tokens{shared}, {path.target_count:,} targets"
        yield _marked(path, tokenizer, width, path.cut_before_media(max(depth - _LEAD_IN, 0)) if width else 0)


def _shortened(text: str, width: int) -> str:
    return shortened(text, width or len(text), "[... {:,} characters ...]")


def _marked(document: Document, tokenizer: Any, width: int, first: int = 0) -> str:
    """The tokens from `first` on as text, so that it shows what the tokenizer made of the sample."""
    media = {placed.start: placed for placed in document.media}
    changes = (np.flatnonzero(np.diff(document.trained)) + 1).tolist()
    edges = sorted({first, len(document), *changes, *media, *(placed.end for placed in document.media)})
    runs = [f"[... {first:,} tokens ...]"] if first else []
    for start, end in pairwise(edges[edges.index(first) :]):
        if start in media:
            runs.append(f"[{media[start].medium.kind}: {end - start:,} tokens]")
            continue
        text = tokenizer.decode(document.ids[start:end].tolist(), clean_up_tokenization_spaces=False)
        text = printable(_shortened(text, width))
        runs.append(OPEN + text + CLOSE if document.trained[start] else text)
    return "\n".join(f"  {line}" for line in "".join(runs).removesuffix("\n").split("\n"))
