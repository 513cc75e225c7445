import atexit
import contextlib
import gc
import os
import shutil
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")
# gloo's polling thread spins while the thread that it interrupted holds a lock. Where ranks outnumber the cores, a
# collective is four times as fast if waking a thread interrupts no other. Every process that a test starts inherits it.
with contextlib.suppress(AttributeError, OSError):  # only Linux has the policy
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# seqshard's token cache is in here too. The ranks and commands that tests start inherit it.
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="seqshard-tests-")
atexit.register(shutil.rmtree, os.environ["HF_DATASETS_CACHE"], ignore_errors=True)
# Until the tests are collected, as in `seqshard.cli.common`.
gc.disable()
import torch  # noqa: E402

# Triton reads this when it is first imported, which importing transformers does.
if not torch.accelerator.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Convolutions would use TF32 on a GPU, which is far from the fp32 limits.
torch.backends.cudnn.allow_tf32 = False

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from tests.support.cases import default_cases  # noqa: E402
from tests.support.ranks import PRELOADED, Pools  # noqa: E402


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture(scope="module")
def ranks(pools):
    """`ranks(sp=2, dp=2).run(function, *args)` calls `function(mesh, *args)` on real ranks."""
    yield pools.get
    pools.close_grown()


@pytest.fixture(scope="module")
def cuda_ranks(pools):
    """As `ranks`, on the simulated CUDA device. It also takes the fields of a `simulated_cuda.Machine`."""
    yield pools.get_simulated
    pools.close_unusual()
    pools.close_grown()


@pytest.fixture(scope="session")
def device():
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of every test")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    """Here a test still has all its cases, whichever the command line names."""
    cases = yield
    if not cases or not isinstance(cases, list) or collector.config.getoption("--exhaustive"):
        return cases
    return sorted(default_cases(cases), key=cases.index)


def pytest_collection_finish(session):
    if any(item.get_closest_marker("extras") and item.get_closest_marker("slow") for item in session.items):
        PRELOADED.append("tests.support.preload_deepspeed")
    gc.freeze()
    gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
