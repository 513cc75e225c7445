"""The dispatch mode that every operator passes: it applies CUDA's rules, and counts launches and host syncs."""

import threading
from contextlib import contextmanager, nullcontext

import torch
from torch._library.custom_ops import OPDEFS

from tests.support.placement import COPIES, HOST, INDEXING, Placement, is_device, location, run_on_host, tensors_in
from tests.support.simulated_cuda import counts, nccl, runtime
from tests.support.simulated_cuda.operators import CUDA_OPERATORS
from tests.support.simulated_cuda.tensors import is_pinned, mark_pinned

aten = torch.ops.aten
_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided),
    *(aten.resize_, aten._local_scalar_dense, aten.is_same_size, aten._has_same_storage_numel),
}
# The value or the shape of their result must reach the host.
_SYNCING = {
    *(aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique, aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_check_errors),
}
_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.dot}


class SimulatedCUDA(Placement):
    def dispatch(self, func, args, kwargs):
        if func.namespace in nccl.NAMESPACES:
            return nccl.collective(func, args, kwargs)
        if func.name() in OPDEFS and any(is_device(location(tensor)) for tensor in tensors_in(args)):
            # A library's operator in Python, whose own launches and syncs count. It is for CUDA, or for any device.
            keys = torch._C.DispatchKey
            key = keys.CUDA if func.has_kernel_for_dispatch_key(keys.CUDA) else keys.CompositeExplicitAutograd
            if not func.has_kernel_for_dispatch_key(key):
                self.refuse(f"{func} has no kernel for CUDA")
            with self:
                return func._op_dk(key, *args, **kwargs)
        if kwargs.get("pin_memory"):
            if is_device(kwargs.get("device")):
                self.refuse("Only dense CPU tensors can be pinned")
            return mark_pinned(super().dispatch(func, args, {**kwargs, "pin_memory": False}))
        return super().dispatch(func, args, kwargs)

    def launch(self, func, args, kwargs, device):
        operator = func.overloadpacket
        if operator in _MATMULS and not (args[0].is_floating_point() or args[0].is_complex()):
            self.refuse(f"{func} is not implemented for {args[0].dtype} on CUDA")
        _count(func, args, kwargs, device)
        is_random = torch.Tag.nondeterministic_seeded in func.tags and is_device(device)
        with _drawing_on(device, func, [*args, *kwargs.values()]) if is_random else nullcontext():
            result = run_on_host(func, CUDA_OPERATORS.get(func, func), args, kwargs, device)
        is_staged = operator is aten._to_copy and device == HOST and kwargs.get("non_blocking")
        return mark_pinned(result) if is_staged else result

    def place_of(self, device):
        return runtime.to_place(device)

    def name_of(self, place):
        return str(runtime.from_place(place))

    def refuse(self, message):
        counts.refuse(message)


def _count(func, args, kwargs, device):
    operator = func.overloadpacket
    if operator is aten._to_copy:
        _count_copy(args[0], device, kwargs.get("dtype") or args[0].dtype, kwargs.get("non_blocking"))
    elif operator in COPIES:
        for target, source in zip(tensors_in(args[0]), tensors_in(args[1]), strict=True):
            is_queued = any(args[2:]) and (is_device(location(target)) or is_pinned(target))
            _count_copy(source, location(target), target.dtype, is_queued)
    elif operator in INDEXING:
        _count_indices(tensors_in(args[1]), tensors_in(args[2:]), device)
    elif _waits(operator, args, kwargs):
        counts.sync("item" if operator is aten._local_scalar_dense else operator.__name__)
    if operator not in _NO_KERNEL:
        counts.launch(operator.__name__)


def _waits(operator, args, kwargs):
    if operator is aten._grouped_mm:  # without a kernel of its own, torch reads the offsets and loops over the groups
        return args[0].dtype != torch.bfloat16 or torch.cuda.get_device_capability()[0] not in (9, 10)
    return operator in _SYNCING or (operator is aten.repeat_interleave and kwargs.get("output_size") is None)


def _count_copy(source, target, dtype, is_queued):
    if not source.numel() or HOST not in (location(source), target) or location(source) == target:
        return
    if is_device(target):
        counts.copied_to_device(source.numel() * dtype.itemsize)
    if not is_queued:
        counts.sync("copy to device" if is_device(target) else "copy to host")


def _count_indices(indices, values, device):
    is_masked_fill = len(indices) == 1 and [value.numel() for value in values] == [1]
    for index in indices:
        if location(index) == HOST:
            _count_copy(index, device, index.dtype, is_queued=False)
        elif index.dtype == torch.bool and not is_masked_fill:
            counts.sync("index by mask")


@contextmanager
def _drawing_on(device, func, arguments):
    """A CPU kernel draws from the host's default generator, which gets the state of the device's for a while."""
    if given := [value for value in arguments if isinstance(value, torch.Generator)]:
        if not runtime.is_device_generator(given[0]):
            counts.refuse(f"{func} expected a 'cuda' device type for generator but found 'cpu'")
        yield
        return
    host, own = torch.default_generator, runtime.default_generator(device.index)
    state = host.get_state()
    host.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(host.get_state())
        host.set_state(state)


def install():
    """A dispatch mode belongs to one thread, so each new thread enters its own."""
    start = threading.Thread.start

    def start_on_device(thread):
        run = thread.run

        def run_on_device():
            torch._C._push_on_torch_dispatch_stack(SimulatedCUDA())
            try:
                run()
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        thread.run = run_on_device
        start(thread)

    threading.Thread.start = start_on_device
    SimulatedCUDA().__enter__()
