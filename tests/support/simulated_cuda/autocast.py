"""CUDA's autocast, which differs from a CPU's: it runs `exp`, `sum`, `softmax` and many others in fp32.

C++ takes the device's tensors for a CPU's. So the two autocast states swap places, and the CPU's autocast gets CUDA's
policy for each operator, as the header that torch ships lists them. Python's `autocast("cpu")` then casts nothing.
"""

import re
import warnings
from functools import partial
from pathlib import Path

import torch

from tests.support.placement import is_device, location, map_tensors, tensors_in

_KEY = "AutocastCPU"
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_SWAPPED = {"cuda": "cpu", "cpu": "cuda"}
_library = torch.library.Library("aten", "IMPL")


def _is_cast(tensor):
    return is_device(location(tensor)) and tensor.is_floating_point() and tensor.dtype != torch.float64


def _in_dtype(dtype, operator, args, kwargs):
    cast = partial(map_tensors, lambda tensor: tensor.to(dtype) if _is_cast(tensor) else tensor)
    return operator(*cast(args), **{name: cast(value) for name, value in kwargs.items()})


def _in_low_precision(operator, args, kwargs):
    return _in_dtype(torch.get_autocast_dtype("cuda"), operator, args, kwargs)


def _in_widest(operator, args, kwargs):
    if any(_is_cast(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args)):
        return _in_dtype(torch.float32, operator, args, kwargs)
    return _in_low_precision(operator, args, kwargs)


def _with_fp32_result(operator, args, kwargs):
    """Unless the caller has chosen a dtype."""
    is_chosen = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return operator(*args, **kwargs if is_chosen or not _is_cast(args[0]) else {**kwargs, "dtype": torch.float32})


_POLICIES = {
    "LOWER_PRECISION_FP": _in_low_precision,
    "FP32": partial(_in_dtype, torch.float32),
    "FP32_SET_OPT_DTYPE": _with_fp32_result,
    "PROMOTE": _in_widest,
}


def _cuda_policies():
    header = (Path(torch.__path__[0]) / "include/ATen/autocast_mode.h").read_text()
    for macro, policy in _POLICIES.items():
        body = header.split(f"#define AT_FORALL_{macro}(_)")[1].partition("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body):
            yield getattr(getattr(torch.ops.aten, name), overload or "default"), policy


def _kernel(policy, operator, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        return policy(operator, args, kwargs)


def _swapped(function):
    return lambda device_type="cuda", *args: function(_SWAPPED.get(device_type, device_type), *args)


def install():
    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        setattr(torch, name, _swapped(getattr(torch, name)))
    torch.set_autocast_dtype("cuda", torch.float16)
    torch.set_autocast_dtype("cpu", torch.bfloat16)

    only_on_cpu = set(torch._C._dispatch_get_registrations_for_dispatch_key(_KEY))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for operator, policy in _cuda_policies():
            # The CPU's own kernel for a matmul does the same, and has the cache of cast weights.
            if policy is not _in_low_precision or operator.name() not in only_on_cpu:
                _library.impl(operator, partial(_kernel, policy, operator), _KEY)
            only_on_cpu.discard(operator.name())
        for name in only_on_cpu:
            if name.startswith("aten::"):
                _library.impl(name, torch.library.fallthrough_kernel, _KEY)
