import sys

import pytest

from tests.support.commands import run


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", ["bf16", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("fp16", "fp32"))]
)
def test_every_variant_of_the_kernels_compiles_for_every_target_without_spills(dtype, tmp_path):
    program = (sys.executable, "-m", "tests.loss.compile_kernels", dtype)
    assert run(*program, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path).stdout.count("compiled") == 32
