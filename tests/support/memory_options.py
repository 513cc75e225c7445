"""`parallelize`'s options that save memory, and measures of memory."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqshard
from seqshard.patches.activations import offload
from tests.support.live_bytes import LiveBytes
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


class LiveActivations(LiveBytes):
    """Without small tensors and the host's blocks."""

    def __init__(self, smallest):
        super().__init__()
        self._smallest = smallest

    def _add(self, size):
        if self._smallest <= abs(size) != offload.BLOCK_BYTES:
            super()._add(size)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result
