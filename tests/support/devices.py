"""Two devices in one process: real GPUs, or logical ones that are as strict.

A logical device is `cpu:0` or `cpu:1`. torch forgets that index when it allocates, so a dispatch mode puts it back on
every result. These are plain tensors with data, and autograd and accelerate see their devices as they see a GPU's.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

HOST = torch.device("cpu")
LOGICAL = (torch.device("cpu", 0), torch.device("cpu", 1))
PATIENCE = 60

aten = torch.ops.aten
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class _Thread(threading.local):
    index = 0
    """The current device. As with GPUs, each thread starts on the first."""
    checks_products = False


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
def products_as_launches():
    """In this thread, a forward's matrix products on logical devices need the right current device, as Triton does."""
    with patch.object(_thread, "checks_products", True):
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
        _check_launch(executor.fn.__name__, _common_device(executor.fn.__name__, _tensors(args)))
        with torch._C._DisableTorchDispatch():
            return launch(executor, *_alias(args, HOST), **kwargs)

    return checked


class _Logical(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            # Elsewhere these come in parts. Whole, a `to` that copies would pass for a view.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if name is aten.set_ and isinstance(args[1], torch.UntypedStorage):
            return func(args[0], _storage_on(args[1], args[0].device), *args[2:], **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        tensors, target = _tensors([args, list(kwargs.values())]), kwargs.get("device")
        if name is aten.copy_:
            tensors = tensors[:1]
        elif name in _TAKE_HOST_INDICES:
            tensors = [*_tensors([args[0], args[2:]]), *(part for part in _tensors(args[1]) if part.device != HOST)]
        source = _common_device(func, tensors)
        if source not in LOGICAL and target not in LOGICAL and name is not aten.copy_:
            return func(*args, **kwargs)
        # autograd's own threads select a GPU for backward. Recomputation is a forward, and has gradients on.
        is_forward = torch.is_grad_enabled() or torch._C._current_graph_task_id() < 0
        if _thread.checks_products and name in _PRODUCTS and is_forward:
            _check_launch(func, source)

        options = {key: HOST if key == "device" and target in LOGICAL else value for key, value in kwargs.items()}
        result = func(*_alias(args, HOST), **{key: _alias(value, HOST) for key, value in options.items()})
        if isinstance(result, torch.Tensor) and func._schema.returns[0].alias_info is not None:
            return kwargs.get("out", args[0])
        return _alias(result, target or source) if (target or source) in LOGICAL else result


def _common_device(name, tensors):
    found = {tensor.device for tensor in tensors if tensor.ndim or tensor.device != HOST}
    if len(found) > 1 and found & set(LOGICAL):
        raise RuntimeError(f"{name} expected all tensors on one device, but found {sorted(map(str, found))}")
    return found.pop() if found else HOST


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def _alias(value, device):
    """The same memory, as a tensor of `device`."""
    if isinstance(value, list | tuple):
        return [_alias(part, device) for part in value] if isinstance(value, list) else (*_alias([*value], device),)
    if not isinstance(value, torch.Tensor) or value.device == device or value.device.type != "cpu":
        return value
    storage = _storage_on(value.untyped_storage(), device)
    return _empty(device, value.dtype).data.set_(storage, value.storage_offset(), value.shape, value.stride())


def _storage_on(storage, device):
    if storage.device == device:
        return storage
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage
    return alias


class _Shell(torch.Tensor):
    """Only a wrapper subclass can be made with an index on the CPU."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@cache
def _empty(device, dtype):
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        return aten.alias(torch.Tensor._make_wrapper_subclass(_Shell, (0,), device=device, dtype=dtype))
