"""Sets of tokens, as the few ranges that they consist of."""

from collections.abc import Iterable

Ranges = tuple[range, ...]
"""Ascending, with a gap between any two, and none empty."""


def merged(ranges: Iterable[range]) -> Ranges:
    """Their union."""
    union: list[range] = []
    for one in sorted(filter(None, ranges), key=lambda one: one.start):
        if union and one.start <= union[-1].stop:
            union[-1] = range(union[-1].start, max(union[-1].stop, one.stop))
        else:
            union.append(one)
    return tuple(union)


def count(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def common(first: Ranges, second: Ranges) -> Ranges:
    """A plan spends most of its time here, so it calls neither `max` nor `min`."""
    both, at, others = [], 0, len(second)
    for one in first:
        start, stop = one.start, one.stop
        while at < others and (other := second[at]).start < stop:
            ends_later = other.stop > stop
            if tokens := range(start if start > other.start else other.start, stop if ends_later else other.stop):
                both.append(tokens)
            if ends_later:
                break
            at += 1
    return tuple(both)


def without(tokens: Ranges, dropped: Ranges) -> Ranges:
    if not tokens or not dropped:
        return tokens
    starts, stops = [0, *(one.stop for one in dropped)], [*(one.start for one in dropped), tokens[-1].stop]
    return common(tokens, tuple(filter(None, map(range, starts, stops))))


def rows_of(tokens: Ranges, within: Ranges) -> list[range]:
    """Where each range of `tokens` is in a tensor that has a row for each token `within`, which include them."""
    rows, at, before = [], 0, 0
    for one in tokens:
        while within[at].stop < one.stop:
            at, before = at + 1, before + len(within[at])
        first = before + one.start - within[at].start
        rows.append(range(first, first + len(one)))
    return rows


def stretches(tokens: Ranges, within: Ranges) -> list[Ranges]:
    """`tokens` in groups, each of which is one slice of such a tensor."""
    groups: list[list[range]] = []
    stop = -1
    for one, rows in zip(tokens, rows_of(tokens, within), strict=True):
        if rows.start != stop:
            groups.append([])
        groups[-1].append(one)
        stop = rows.stop
    return list(map(tuple, groups))
