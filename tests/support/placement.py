"""Devices whose tensors are in host memory, under CUDA's rules for which tensors may meet in one operator.

Such a device is `cpu:0`, `cpu:1` and so on, and the host is plain `cpu`. torch forgets that index when it allocates, so
a dispatch mode puts it back on every result. These are plain tensors with data, and autograd, DDP and `Tensor.to` tell
the devices apart as they do GPUs.
"""

from functools import cache

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

from seqshard.patches.lazy_weights import LazyWeight

HOST = torch.device("cpu")

aten = torch.ops.aten
COPIES = (aten.copy_, aten._foreach_copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# Beside the pointwise operators, these read a host tensor with no dimensions as a number.
_TAKE_HOST_SCALARS = ("fill", "masked_fill", "index_fill", "floor_divide", "rsub", "complex", "bernoulli")
# The attention kernels keep the state of their random generator on the host.
_HOST_ARGUMENTS = ("philox_seed", "philox_offset", "rng_state", "unused")

location = torch._C.TensorBase.device.__get__
"""A tensor's device as C++ sees it, whatever `Tensor.device` has been made to say."""


class PlacementError(RuntimeError):
    """A GPU would refuse this."""


def is_device(place):
    return place is not None and place.type == "cpu" and place.index is not None


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        parts = [map_tensors(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return function(value) if isinstance(value, torch.Tensor) else value


class Placement(TorchDispatchMode):
    """Checks where each operator's tensors are, runs it on the host, and places its results.

    A subclass may give the devices other names, by `place_of` and `name_of`, and do more in `dispatch` or `launch`.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs["device"] = self.place_of(kwargs["device"])
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if LazyWeight in types or any(map(is_traceable_wrapper_subclass_type, types)):
            return NotImplemented  # a DTensor, say, which comes back with its local tensors
        if _is_composite(func):
            # These come whole only where autograd is off altogether. Then a `to` that copies would pass for a view.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.overloadpacket is aten.set_ and len(args) > 1 and isinstance(args[1], torch.UntypedStorage):
            return func(args[0], _storage_on(args[1], location(args[0])), *args[2:], **kwargs)
        if _only_describes_memory(func):
            return func(*args, **kwargs)
        return self.dispatch(func, args, kwargs)

    def dispatch(self, func, args, kwargs):
        tensors, target = tensors_in([args, list(kwargs.values())]), kwargs.get("device")
        places = set(map(location, tensors))
        if not is_device(target) and not any(map(is_device, places)):
            return func(*args, **kwargs)
        if len(places) > 1:
            places = set(map(location, _that_must_meet(func, args, kwargs)))
        if len(places) > 1:
            self.refuse(f"{func} expected all tensors on one device, but found {sorted(map(self.name_of, places))}")
        return self.launch(func, args, kwargs, target or places.pop())

    def launch(self, func, args, kwargs, device):
        """`device` is where the results belong."""
        return run_on_host(func, func, args, kwargs, device)

    def place_of(self, device):
        return device

    def name_of(self, place):
        return str(place)

    def refuse(self, message):
        raise PlacementError(message)


def run_on_host(func, kernel, args, kwargs, device):
    """Calls `kernel`, which stands for the operator `func`, with host tensors over the same memory."""
    originals = {}

    def on_host(tensor):
        if not is_device(location(tensor)):
            return tensor
        twin = alias(tensor, HOST)
        if func.overloadpacket is aten.resize_:  # to grow in place would free the memory under the tensor's views
            twin.set_(twin.untyped_storage().clone(), twin.storage_offset(), twin.shape, twin.stride())
        originals[id(twin)] = twin, tensor
        return twin

    def placed(tensor):
        if id(tensor) in originals:
            return originals[id(tensor)][1]
        return alias(tensor, device) if is_device(device) else tensor

    options = {key: map_tensors(on_host, value) for key, value in kwargs.items()}
    if is_device(options.get("device")):
        options["device"] = HOST
    result = kernel(*map_tensors(on_host, args), **options)
    for twin, tensor in originals.values() if func._schema.is_mutable else ():
        if twin.shape != tensor.shape:  # it was resized, as an empty `out` is
            storage = _storage_on(twin.untyped_storage(), location(tensor))
            tensor.set_(storage, twin.storage_offset(), twin.shape, twin.stride())
    return map_tensors(placed, result)


def alias(tensor, device):
    """The same memory, as a tensor of `device`. No dispatch mode may be on."""
    if location(tensor) == device or location(tensor).type != "cpu":
        return tensor
    storage = _storage_on(tensor.untyped_storage(), device)
    return _empty(device, tensor.dtype).data.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@cache
def _is_composite(func):
    has_kernel = func.has_kernel_for_dispatch_key
    return func.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


@cache
def _only_describes_memory(func):
    is_view = func.is_view or func.overloadpacket in _UNDECLARED_VIEWS
    return is_view or (torch.Tag.inplace_view in func.tags and func.overloadpacket is not aten.resize_)


def _that_must_meet(func, args, kwargs):
    """Of an operator's tensors, those that CUDA wants on one device."""
    if func.overloadpacket in COPIES:
        return tensors_in(args[0])[:1]
    if func.overloadpacket in INDEXING:
        indices = [index for index in tensors_in(args[1]) if location(index) != HOST]
        return [args[0], *indices, *(values for values in tensors_in(args[2:]) if not _is_host_scalar(values))]
    found = []
    for position, argument in enumerate(func._schema.arguments):
        tensors = tensors_in(args[position] if position < len(args) else kwargs.get(argument.name))
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if _takes_host_scalars(func) and not is_written:
            found += [tensor for tensor in tensors if not _is_host_scalar(tensor)]
        elif argument.name not in _HOST_ARGUMENTS:
            found += tensors
    return found


def _is_host_scalar(tensor):
    return tensor.ndim == 0 and location(tensor) == HOST


@cache
def _takes_host_scalars(func):
    name = func.overloadpacket.__name__.removesuffix("_")
    if name in _TAKE_HOST_SCALARS or name.startswith(("_foreach_", "_fused_")):
        return True
    packet = getattr(aten, name, func.overloadpacket)  # not every in-place form has the tag
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads())


def _storage_on(storage, device):
    if storage.device == device:
        return storage
    owner = getattr(storage, "owner", storage)
    if device == HOST and owner is not storage:
        return owner
    made = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    made.owner = owner
    return made


class _Shell(torch.Tensor):
    """Only a wrapper subclass can be made with an index on the CPU."""

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@cache
def _empty(device, dtype):
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        return aten.alias(torch._C.TensorBase._make_wrapper_subclass(_Shell, (0,), device=device, dtype=dtype))
