"""Which of a test's cases run without --exhaustive.

The mark `exhaustive` on a value leaves that value out. On a test with several parameters it leaves out their full
product: just enough combinations run for each value to occur.
"""

import pytest

_CASE = type(pytest.param())


def exhaustive_except(values, *usual):
    """The values of one parameter, with all but the `usual` ones marked `exhaustive`."""
    cases = [value if isinstance(value, _CASE) else pytest.param(value) for value in values]
    if absent := [value for value in usual if (value,) not in [case.values for case in cases]]:
        raise ValueError(f"{absent} is not among the values.")
    return [
        case if case.values[0] in usual else case._replace(marks=[*case.marks, pytest.mark.exhaustive])
        for case in cases
    ]


def default_cases(cases):
    """Of all the cases of one test function. One of them runs on a CPU, unless all need a GPU."""
    if not hasattr(cases[0], "callspec"):
        return cases
    chosen = [case for case in cases if not any(mark.name == "exhaustive" for mark in case.callspec.marks)]
    if chosen and chosen[0].get_closest_marker("exhaustive"):
        chosen = _covering(chosen)
    if not chosen or (all(map(_needs_gpu, chosen)) and not all(map(_needs_gpu, cases))):
        pytest.fail(f"{cases[0].originalname} never runs by default. Take `exhaustive` off one case.", pytrace=False)
    return chosen


def _needs_gpu(case):
    return case.get_closest_marker("gpu") is not None


def _covering(cases):
    rest, chosen = {case: _values(case) for case in cases}, []
    missing = set().union(*rest.values())
    while missing:
        chosen.append(max(rest, key=lambda case: len(rest[case] & missing)))
        missing -= rest.pop(chosen[-1])
    return chosen


def _values(case):
    """`sp` and `dp` together are one parameter, the mesh."""
    values = dict(case.callspec.params)
    if {"sp", "dp"} <= values.keys():
        values["mesh"] = values.pop("sp"), values.pop("dp")
    return {(name, repr(value)) for name, value in values.items()}
