"""What Python sees of a tensor on the device, and the ways to move one that no dispatch mode sees."""

from functools import wraps

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._device import _device_constructors

from tests.support.placement import HOST, is_device, location, tensors_in
from tests.support.simulated_cuda import counts
from tests.support.simulated_cuda.runtime import from_place, is_cuda, to_place

_Base = torch._C.TensorBase
_resize_storage, _host_repr = torch.UntypedStorage.resize_, Tensor.__repr__


def is_pinned(tensor, device=None):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def mark_pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _pin_memory(tensor, device=None):
    if tensor.is_cuda:
        counts.refuse("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else mark_pinned(tensor.clone())


def _to(tensor, *args, **kwargs):
    if "device" in kwargs:
        kwargs["device"] = to_place(kwargs["device"])
    return _Base.to(tensor, *map(to_place, args[:1]), *args[1:], **kwargs)


def _cuda(tensor, device=None, non_blocking=False):
    return tensor.to("cuda" if device is None else device, non_blocking=non_blocking)


def _tolist(tensor):
    if tensor.is_cuda:
        counts.sync("tolist")
    return _Base.tolist(tensor)


def _numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        counts.refuse(f"can't convert {tensor.device} device type tensor to numpy")
    return _Base.numpy(tensor.cpu() if tensor.is_cuda else tensor, force=force)


def _repr(tensor, **options):
    """torch turns dispatch modes off while it prints."""
    if not tensor.is_cuda:
        return _host_repr(tensor, **options)
    return f"{_host_repr(tensor.detach().cpu(), **options).removesuffix(')')}, device='{tensor.device}')"


def _from_data(make):
    """`torch.tensor` and its kin fill a host tensor, and move it with dispatch modes off."""

    @wraps(make)
    def made(data, *args, device=None, pin_memory=False, **options):
        if isinstance(data, Tensor):
            return make(data, *args, device=to_place(device), **options)
        for tensor in tensors_in(data):
            if tensor.is_cuda:
                counts.sync("item")
        device = torch.empty(0).device if device is None else device  # `with torch.device(...)` sets it
        if not is_cuda(device):
            tensor = make(data, *args, device=device, **options)
            return mark_pinned(tensor) if pin_memory else tensor
        tensor = make(data, *args, device=HOST, **options)
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return made


def _new_tensor(like, data, *, dtype=None, device=None, **options):
    return torch.tensor(data, dtype=dtype or like.dtype, device=like.device if device is None else device, **options)


def _make_wrapper_subclass(*args, device=None, **options):
    return _Base._make_wrapper_subclass(*args, device=to_place(device), **options)


def _resize(storage, size):
    """FSDP2 frees a full weight in this way. The memory stays, but whatever still reads it gets NaN."""
    if not is_device(storage.device):
        return _resize_storage(storage, size)
    if size not in (0, storage.nbytes()):
        raise NotImplementedError("The simulated device can only free a storage, and restore its size.")
    with torch._C._DisableTorchDispatch():
        storage.owner.fill_(0xFF)
    return storage


def _as_one_launch(function):
    @wraps(function)
    def call(*args, **kwargs):
        if not any(tensor.is_cuda for tensor in tensors_in([*args, *kwargs.values()])):
            return function(*args, **kwargs)
        with counts.one_launch(function.__name__):
            return function(*args, **kwargs)

    return call


def install():
    _device_constructors()  # it is cached, and with our functions in it `torch.device("meta")` would stop working
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _from_data(getattr(torch, name)))
    Tensor.device = property(lambda tensor: from_place(location(tensor)))
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.to, Tensor.cuda, Tensor.new_tensor = _to, _cuda, _new_tensor
    Tensor.tolist, Tensor.numpy, Tensor.__repr__ = _tolist, _numpy, _repr
    Tensor.pin_memory, Tensor.is_pinned = _pin_memory, is_pinned
    Tensor.record_stream = lambda tensor, stream: None
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper_subclass)
    torch.UntypedStorage.resize_ = _resize
    # On a CPU, `one_hot` also reads its input's range.
    F.scaled_dot_product_attention, F.one_hot = map(_as_one_launch, (F.scaled_dot_product_attention, F.one_hot))
