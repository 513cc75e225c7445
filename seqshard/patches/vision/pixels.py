"""Move a batch to a rank's device, but leave its pixels on the host: the rank encodes only its share of them."""

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils._pytree import tree_leaves

from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.patches.families.base import IMAGE, VIDEO

PIXEL_ARGUMENTS = {IMAGE: "pixel_values", VIDEO: "pixel_values_videos"}

# What the host's tensor answers as the moved one would. FSDP2 reads `requires_grad` of every input.
_READS_NO_VALUE = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "requires_grad")),
        *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
        torch.is_floating_point,
    )
)


def to_device(batch: Any, mesh: Mesh) -> Any:
    """`batch`, a mapping such as a processor's, on this rank's device.

    Its pixels act as tensors on that device, but a forward copies only the frames that this rank encodes.
    """
    return send_to_device(defer_pixels(batch) if splits_pixels(mesh) else batch, mesh.device)


def splits_pixels(mesh: Mesh) -> bool:
    """Whether a rank needs only some of a batch's pixels on its device."""
    return mesh.device.type != "cpu" and mesh.sp_size * mesh.pp_size > 1


def defer_pixels(batch: Any) -> Any:
    """`batch`, with pixels that are neither pinned nor copied when it is."""
    if not isinstance(batch, Mapping):
        return batch
    deferred = {
        name: DeferredPixels(pixels, pixels.device)
        for name in PIXEL_ARGUMENTS.values()
        if type(pixels := batch.get(name)) is Tensor and pixels.is_cpu
    }
    if not deferred:
        return batch
    batch = copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    batch.update(deferred)
    return batch


def source_of(pixels: Tensor) -> Tensor:
    """The tensor that holds the values, perhaps on the host though `pixels` reports a GPU."""
    return pixels.source if isinstance(pixels, DeferredPixels) else pixels


class DeferredPixels(Tensor):
    """The result of `source.to(device)`, before anything is copied.

    Trainer, DDP and FSDP2 move every input, and have no option to leave one out. Code that reads a value, such as a
    user's augmentation or a stock teacher, turns this very object into the plain tensor that it stands for.
    """

    source: Tensor
    _device: torch.device

    def __new__(cls, source: Tensor, device: torch.device) -> "DeferredPixels":
        # Outside the graph, or FSDP2 would swap it for an autograd node's output. The gradient goes to `source`.
        pixels = Tensor._make_subclass(cls, source.data)
        pixels.source, pixels._device = source, device
        return pixels

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self._device.type == "cpu"

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._device.type == "cuda"

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        before = torch.empty(0, device=self.device, dtype=self.dtype)
        after = before.to(*args, **kwargs)
        return self if after is before else DeferredPixels(self.source.to(after.dtype), after.device)

    def pin_memory(self, *args: Any, **kwargs: Any) -> Tensor:
        """A `DataLoader` would lock all of every batch that it has prefetched in RAM."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A loader's worker then sends `source` through shared memory."""
        return DeferredPixels, (self.source, self._device)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS_NO_VALUE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, cls):
                leaf._materialize()
        return function(*args, **kwargs or {})

    def _materialize(self) -> None:
        """In place, so that whoever holds this object sees later writes to it, and its gradient."""
        source, device = self.source, self._device
        if device.type != "cpu":
            say_once(
                "Code outside seqshard's forward has read a batch's pixels on the device, so each rank copies all of "
                "them there and not only its share. To avoid that, change pixels in the collator."
            )
        del self.source, self._device
        self.__class__ = Tensor  # type: ignore[assignment]
        with torch.inference_mode(source.is_inference()), torch.enable_grad():
            self.data = torch.empty(source.shape, device=device, dtype=source.dtype)
            self.copy_(source)
