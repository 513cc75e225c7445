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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "variants", "count"),
    [("bf16", "some", 4), *(pytest.param(one, "all", 48, marks=pytest.mark.exhaustive) for one in ("bf16", "fp32"))],
)
def test_the_kernel_of_distillation_does_too(dtype, variants, count, tmp_path):
    program = (sys.executable, "-m", "tests.loss.compile_kernels", dtype, variants)
    assert run(*program, TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path).stdout.count("compiled") == count
