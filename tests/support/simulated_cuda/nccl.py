"""Process groups that say they are NCCL's and take only what NCCL takes. gloo carries the data."""

from functools import wraps

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.placement import HOST, is_device, location, run_on_host, tensors_in
from tests.support.simulated_cuda import counts

NAMESPACES = ("c10d", "_c10d_functional")
# These keep their tensors, so they get the device's own: DDP reads the reduced gradients from the work's future.
_ON_DEVICE_TENSORS = ("allreduce_", "_wrap_tensor_autograd")


def collective(func, args, kwargs):
    name, tensors = func.overloadpacket.__name__, tensors_in(args)
    places = set(map(location, tensors))
    if (group := _group_in(func, args)) is not None and "nccl" in (backend := _backend_of(group)):
        if name == "barrier":  # its tensor is torch's own, made for gloo
            counts.sync(name)
        else:
            _check(name, tensors, places, func.namespace, backend)
    if not any(map(is_device, places)):
        return func(*args, **kwargs)
    if group is not None:
        counts.collective(name)
    return func(*args, **kwargs) if name in _ON_DEVICE_TENSORS else run_on_host(func, func, args, kwargs, places.pop())


def _check(name, tensors, places, namespace, backend):
    if len(places) > 1:
        counts.refuse(f"NCCL: the tensors of {name} are on different devices")
    if HOST in places and "gloo" not in backend:
        counts.refuse(f"NCCL: {name} got a host tensor. No backend type associated with device type cpu")
    if HOST in places:
        return
    if any(tensor.dtype == torch.int16 for tensor in tensors):
        counts.refuse(f"NCCL: {name} does not support int16")
    # These copy their lists through one flat buffer, and the functional collectives make their inputs contiguous.
    if namespace == "c10d" and name not in ("allgather_", "reduce_scatter_") and not all(map(_is_dense, tensors)):
        counts.refuse(f"NCCL: the tensors of {name} must be contiguous")


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _group_in(func, args):
    for argument, value in zip(func._schema.arguments, args, strict=False):
        if argument.name == "process_group":
            return dist.ProcessGroup.unbox(value)
        if argument.name == "group_name":
            return c10d._resolve_process_group(value) if isinstance(value, str) else value
    return None


def _backend_of(group):
    return str(c10d._world.pg_map[group][0]) if group in c10d._world.pg_map else "gloo"


def _on_gloo(make_group):
    @wraps(make_group)
    def made(size, rank, ranks, backend, *args, **options):
        if backend == dist.Backend.UNDEFINED:
            backend = dist.Backend.NCCL
        if "nccl" not in backend:
            return make_group(size, rank, ranks, backend, *args, **options)
        options |= {"backend_options": None, "device_id": None}
        group, store = make_group(size, rank, ranks, dist.Backend.GLOO, *args, **options)
        if group in c10d._world.pg_map:  # this rank is a member
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = str(dist.BackendConfig(backend))
        return group, store

    return made


def _object_device(group=None):
    return "cpu" if "gloo" in _backend_of(group or dist.group.WORLD) else "cuda"


def install():
    c10d._new_process_group_helper = _on_gloo(c10d._new_process_group_helper)
    c10d._get_object_coll_device = _object_device
