import sys

import pytest

from tests.support.commands import run


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_variant_of_the_kernels_compiles_without_spills(target, tmp_path):
    program = (sys.executable, "-m", "tests.loss.compile_kernels", target)
    assert run(*program, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path).stdout.count("compiled") == 24
