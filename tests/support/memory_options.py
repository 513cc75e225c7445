"""`parallelize`'s options that save memory, and measures of memory."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqshard
from seqshard.patches.activations import offload
from tests.support.steps import checkpointed

MEMORY_OPTIONS = {
    "tiles": {"tile_tokens": 5},
    "offload": {"offload_activations": True},
    "kept": {"keep_attention": True},
}
ALL_MEMORY_OPTIONS = {name: value for option in MEMORY_OPTIONS.values() for name, value in option.items()}


def with_memory_options(model, mesh, reentrant=False, **memory_options):
    """With `reentrant=None`, no layer is checkpointed."""
    seqshard.parallelize(model, mesh, **memory_options)
    return model if reentrant is None else checkpointed(model, reentrant)


class LiveBytes(TorchDispatchMode):
    """The memory of the tensors that were made within this, less the host's blocks and what kernels use inside."""

    def __init__(self, smallest):
        super().__init__()
        self._smallest = smallest
        self.now = self.peak = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self._known.update(_storages((args, kwargs)))
        for storage in _storages(result):
            if storage not in self._known and self._smallest <= storage.nbytes() != offload.BLOCK_BYTES:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


def _storages(values):
    return [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
