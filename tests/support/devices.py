"""Two devices in one process: real GPUs, or logical ones that are as strict: `cpu:0` and `cpu:1` of placement.py."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tests.support.placement import HOST, Placement, PlacementError, alias, map_tensors, tensors_in

LOGICAL = (torch.device("cpu", 0), torch.device("cpu", 1))
PATIENCE = 60

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


class _Thread(threading.local):
    index = 0
    """The current device. As with GPUs, each thread starts on the first."""
    checks_matmuls = False


_thread = _Thread()


@pytest.fixture(name="devices", params=["logical", pytest.param("gpus", marks=pytest.mark.gpu)])
def two_devices(request):
    if request.param == "logical":
        with logical_devices():
            yield LOGICAL
    elif torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    else:
        yield torch.device("cuda", 0), torch.device("cuda", 1)


def current_index(device):
    return _thread.index if device in LOGICAL else torch.cuda.current_device()


def runnable(backend, devices):
    """On a machine with a GPU, Triton compiles its kernels and cannot run them on logical devices."""
    return "torch" if devices == LOGICAL and torch.accelerator.is_available() else backend


def in_threads(*functions):
    """Their results. Each runs in a new thread, which has the caller's kind of devices."""
    is_logical = any(isinstance(mode, _Logical) for mode in _get_current_dispatch_mode_stack())

    def run(function):
        with _Logical() if is_logical else nullcontext():
            return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result(PATIENCE) for future in [pool.submit(run, function) for function in functions]]


@contextmanager
def matmuls_as_launches():
    """In this thread, a forward's matmuls on logical devices need the right current device, as Triton does."""
    with patch.object(_thread, "checks_matmuls", True):
        yield


@contextmanager
def logical_devices():
    make = torch.tensor
    _device_constructors()  # it is cached, and with our function in it `torch.device("meta")` would stop working

    def tensor(data, *, device=None, **options):
        # It moves its data where no dispatch mode sees it.
        return make(data, device=device, **options).to(device=device)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "tensor", tensor))
        stack.enter_context(patch.object(torch.accelerator, "device_index", _device_index))
        if find_spec("triton"):
            from triton.runtime.interpreter import GridExecutor

            stack.enter_context(patch.object(GridExecutor, "__call__", _checked(GridExecutor.__call__)))
        stack.enter_context(_Logical())
        yield


@contextmanager
def _device_index(index):
    previous = _thread.index
    _thread.index = previous if index is None else index
    try:
        yield
    finally:
        _thread.index = previous


def _check_launch(name, device):
    if device in LOGICAL and device.index != _thread.index:
        raise RuntimeError(f"{name} was launched for {device} while device {_thread.index} was current")


def _checked(launch):
    def checked(executor, *args, **kwargs):
        name, places = executor.fn.__name__, {tensor.device for tensor in tensors_in(args)}
        if len(places) > 1:
            raise PlacementError(f"{name} expected all tensors on one device, but found {sorted(map(str, places))}")
        _check_launch(name, places.pop())
        with torch._C._DisableTorchDispatch():
            return launch(executor, *map_tensors(partial(alias, device=HOST), args), **kwargs)

    return checked


class _Logical(Placement):
    def launch(self, func, args, kwargs, device):
        # autograd's own threads select a GPU for backward. Recomputation is a forward, and has gradients on.
        is_forward = torch.is_grad_enabled() or torch._C._current_graph_task_id() < 0
        if _thread.checks_matmuls and func.overloadpacket in _PRODUCTS and is_forward:
            _check_launch(func, device)
        return super().launch(func, args, kwargs, device)
