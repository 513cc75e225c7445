"""Which pipeline stage holds which layers. It imports no torch, so that a recipe can be checked at once."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any


def given_ranges(pairs: Any, stages: int, layers: int | None = None) -> list[range]:
    """From a `(start, stop)` or a `range` for each stage. Together they must hold each layer once, in order."""
    if not isinstance(pairs, list | tuple) or not all(map(_is_range, pairs)):
        raise ValueError(
            f"layer_ranges is {pairs!r}. Give a start and a stop for each stage, as in [(0, 22), (22, 43)]."
        )
    ranges = [pair if isinstance(pair, range) else range(*pair) for pair in pairs]
    if len(ranges) != stages:
        raise ValueError(f"layer_ranges has {len(ranges)} range(s), but pp is {stages}. Give one for each stage.")
    remedy = "Start the first range at 0 and each other where the one before stops; a stop is not included."
    for stop, own in zip([0, *(own.stop for own in ranges)], ranges, strict=False):
        if not own:
            raise ValueError(f"layer_ranges has {_show(own)}, which is empty. Give each stage at least one layer.")
        if own.start > stop:
            raise ValueError(f"layer_ranges has a gap: no stage holds {_show(range(stop, own.start))}. {remedy}")
        if own.start < stop:
            raise ValueError(f"layer_ranges has an overlap: {_show(own)} starts before layer {stop}. {remedy}")
    if layers is not None and ranges[-1].stop != layers:
        fault = "has a gap: it stops" if ranges[-1].stop < layers else "stops"
        raise ValueError(
            f"layer_ranges {fault} at {ranges[-1].stop}, but the model has {layers} layers. Stop the last at {layers}."
        )
    return ranges


def _is_range(pair: Any) -> bool:
    if isinstance(pair, range):
        return pair.step == 1 and pair.start >= 0
    return isinstance(pair, list | tuple) and len(pair) == 2 and all(type(end) is int and end >= 0 for end in pair)


def _show(layers: range) -> str:
    return f"[{layers.start}, {layers.stop})"


def balanced_ranges(
    sizes: Sequence[int], stages: int, least_first: int = 1, dependent: Collection[int] = ()
) -> list[range]:
    """The split whose largest stage is smallest, then its next largest, and so on. Earlier stages win a tie.

    No stage starts at a `dependent` layer.
    """
    if len(sizes) < least_first + stages - 1:
        raise ValueError(
            f"pp={stages} needs at least {least_first + stages - 1} layers, but the model has {len(sizes)}. Lower pp."
        )
    cuts = [layer for layer in range(least_first, len(sizes)) if layer not in dependent]
    if len(cuts) < stages - 1:
        raise ValueError(
            f"pp={stages} is too many stages for this model, whose layers reuse what earlier ones have computed, such "
            f"as a choice of keys. They can be split into at most {len(cuts) + 1}. Lower pp."
        )
    totals = [0, *accumulate(sizes)]

    @cache
    def best(start: int, left: int) -> tuple[list[int], list[int]]:
        """The sizes of the stages from `start` on, largest first, and their stops."""
        if left == 1:
            return [totals[-1] - totals[start]], [len(sizes)]
        options = []
        for stop in reversed([cut for cut in cuts[: len(cuts) - left + 2] if cut > start]):
            loads, stops = best(stop, left - 1)
            options.append((sorted([totals[stop] - totals[start], *loads], reverse=True), [stop, *stops]))
        return min(options, key=lambda option: option[0])

    return [range(*ends) for ends in pairwise([0, *best(0, stages)[1]])]
