"""The choice of the cases that run by default."""

import pytest

from tests.support.cases import exhaustive_except

pytest_plugins = ["pytester"]


def collect(pytester, source, *arguments):
    pytester.makeconftest("from tests.conftest import pytest_addoption, pytest_pycollect_makeitem")
    pytester.makeini("[pytest]\nmarkers =\n exhaustive\n gpu")
    pytester.makepyfile(f"import pytest\nfrom pytest import mark, param\n{source}")
    items, record = pytester.inline_genitems(*arguments)
    return [item.callspec.id for item in items], "".join(str(one.longrepr) for one in record.getfailedcollections())


def test_a_marked_product_runs_each_value_but_the_marked_ones(pytester):
    source = """
@mark.exhaustive
@mark.parametrize("letter", "abc")
@mark.parametrize("digit", [1, 2, param(3, marks=mark.exhaustive)])
def test_one(digit, letter): ...
"""
    assert collect(pytester, source) == (["1-a", "1-c", "2-b"], "")
    assert len(collect(pytester, source, "--exhaustive")[0]) == 9


@pytest.mark.parametrize("other", ["", "param(2, marks=mark.gpu)"])
def test_a_test_that_would_never_run_is_an_error(pytester, other):
    source = f'@mark.parametrize("digit", [param(1, marks=mark.exhaustive), {other}])\ndef test_one(digit): ...'
    assert "test_one never runs by default" in collect(pytester, source)[1]


def test_a_misspelt_usual_value_is_an_error():
    with pytest.raises(ValueError, match="lama"):
        exhaustive_except(["llama", "gpt2"], "lama")
