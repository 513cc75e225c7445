"""Choose, of a test's cases, those that run without --exhaustive."""

from collections import defaultdict
from itertools import combinations


def left_out(items):
    """Those marked `exhaustive`, those outside a `sample`, and of the rest the ones that `matrix(n)` spares."""
    spare, tests = [], defaultdict(list)
    for item in items:
        if item.get_closest_marker("exhaustive") or not _is_sampled(item):
            spare.append(item)
        elif item.get_closest_marker("matrix"):
            tests[item.path, item.originalname].append(item)
    return spare + [item for cases in tests.values() for item in _redundant(cases)]


def _is_sampled(case):
    """`sample(name=[...])` lists, for some of the parameters, the values that run."""
    mark = case.get_closest_marker("sample")
    return not mark or all(case.callspec.params[name] in values for name, values in mark.kwargs.items())


def _redundant(cases):
    """The cases that are left over once any `n` parameters have met in all their values."""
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
