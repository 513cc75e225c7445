"""The bytes of live tensors, which repeat from run to run as resident memory does not."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Of the storages that operators have made within it."""

    now = peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not all(map(is_plain, types)):  # a subclass then makes its own tensors, within this mode
            return NotImplemented
        given = {id(storage) for storage in storages((args, kwargs))}
        result = op(*args, **(kwargs or {}))
        for storage in {id(one): one for one in storages(result) if id(one) not in given}.values():
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


def is_plain(kind):
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def storages(values):
    plain = (one for one in tree_leaves(values) if isinstance(one, torch.Tensor) and is_plain(type(one)))
    return [one.untyped_storage() for one in plain if not one.is_meta]
