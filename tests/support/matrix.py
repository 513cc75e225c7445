"""Choose, of a test's cases, those that run without --exhaustive."""

from collections import defaultdict
from itertools import combinations

import pytest


def left_out(items):
    """Those marked `exhaustive`, those outside a `sample`, and of the rest the ones that `matrix(n)` spares."""
    spare, tests = [], defaultdict(list)
    for item in items:
        if not _is_usual(item):
            spare.append(item)
        elif item.get_closest_marker("matrix"):
            tests[item.path, item.originalname].append(item)
    return spare + [item for cases in tests.values() for item in _redundant(cases)]


def check_sample(cases):
    """Of all the cases of one test. A misspelt or renamed value would drop its cases without a word."""
    usual = [case.callspec.params for case in cases if _sample(case) and _is_usual(case)]
    for name, values in _sample(cases[0]).items():
        if not values or any(value not in [params[name] for params in usual] for value in values):
            message = f"{cases[0].originalname}: sample({name}={values!r}) needs a case that runs for each value."
            pytest.fail(message, pytrace=False)


def _sample(case):
    """`sample(name=[...])` lists, for some of the parameters, the values that run."""
    mark = case.get_closest_marker("sample")
    return mark.kwargs if mark else {}


def _is_usual(case):
    is_sampled = all(case.callspec.params[name] in values for name, values in _sample(case).items())
    return is_sampled and not case.get_closest_marker("exhaustive")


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
