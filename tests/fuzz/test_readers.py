"""A short run of each fuzzer. What a long run has found is a named test beside the reader's others."""

import pytest

from tests.fuzz import handoffs, recipes
from tests.fuzz.harness import READ, REFUSED, fuzz

pytestmark = pytest.mark.slow


def assert_sound(report):
    assert not report.findings, str(report)
    assert min(report.outcomes[READ], report.outcomes[REFUSED]) >= 10, "the damage must be neither too light nor fatal"


def test_a_damaged_recipe_is_read_as_written_or_refused(tmp_path):
    assert_sound(fuzz(recipes.Fuzzer(), range(500), tmp_path))


@pytest.mark.extras
def test_a_damaged_data_file_is_read_as_written_or_refused(tmp_path):
    from tests.fuzz import data_files

    assert_sound(fuzz(data_files.Fuzzer(), range(600), tmp_path))


def _fuzz_handoffs(mesh, folder):
    return fuzz(handoffs.Fuzzer(mesh), range(800), folder)


def test_a_damaged_handoff_gives_its_own_state_or_is_rejected(ranks, tmp_path):
    assert_sound(ranks().run(_fuzz_handoffs, tmp_path)[0])
