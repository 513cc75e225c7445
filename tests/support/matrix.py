"""Choose, of a test's cases, few that still cover its parameters' values."""

from collections import defaultdict
from itertools import combinations


def left_out(items):
    """Those marked `exhaustive`, and the cases that `matrix(n)` spares once any `n` parameters meet in all values."""
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("matrix"):
            tests[item.path, item.originalname].append(item)
    long = [item for item in items if item.get_closest_marker("exhaustive")]
    return long + [item for cases in tests.values() for item in _redundant(cases)]


def _redundant(cases):
    (strength,) = cases[0].get_closest_marker("matrix").args
    spare = {case: set(combinations(_values(case), strength)) for case in cases}
    missing = set().union(*spare.values())
    while missing:
        missing -= spare.pop(max(spare, key=lambda case: len(spare[case] & missing)))
    return spare


def _values(case):
    """`sp` and `dp` together are one parameter, the mesh."""
    values = dict(case.callspec.params)
    if {"sp", "dp"} <= values.keys():
        values["mesh"] = values.pop("sp"), values.pop("dp")
    return [(name, repr(value)) for name, value in values.items()]
