"""What a forward must know of a model's modules, from one walk over them.

Nothing is remembered between forwards, because PEFT, a `device_map` or checkpointing may come at any time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from seqshard.parallel.randomness import rank_randomness
from seqshard.patches.checkpointing import check_shared_keys, checkpointed_layers, levered_checkpoints
from seqshard.patches.inspection import check_still_patched
from seqshard.patches.placement import devices_of, is_hooked, select_devices
from seqshard.patches.state import patch_of
from seqshard.patches.tiling import renew_tiles


class Survey:
    """Made, and then `prepare`d, within a forward's roll call."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._patch = root, patch_of(root)
        self._modules = dict(root.named_modules())
        self._devices: set[torch.device] = set()
        self._checkpointed: list[nn.Module] = []
        if any(map(is_hooked, self._modules.values())):
            select_devices(root)
            self._devices = set(devices_of(root))

    @property
    def size(self) -> int:
        return len(self._modules)

    def prepare(self) -> None:
        """Raises if the model has been changed so that it would not be exact, or so that a lever would do nothing."""
        check_still_patched(self._root, self._modules)
        check_shared_keys(self._root, self._modules.values())
        self._checkpointed = checkpointed_layers(self._root, self._modules)
        renew_tiles(self._root, self._modules.values())

    @contextmanager
    def running(self) -> Iterator[None]:
        with rank_randomness(self._patch.mesh, self._devices), levered_checkpoints(self._patch, self._checkpointed):
            yield
