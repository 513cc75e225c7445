import sys

import pytest

from tests.support.commands import run


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
@pytest.mark.parametrize(
    "dtype", ["bf16", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("fp16", "fp32"))]
)
def test_every_variant_of_the_kernels_compiles_without_spills(target, dtype, tmp_path):
    program = (sys.executable, "-m", "tests.loss.compile_kernels", target, dtype)
    assert run(*program, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path).stdout.count("compiled") == 8
