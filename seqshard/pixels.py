"""A batch's pixels as a tensor that is neither decoded nor copied to a device until its values are asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from seqshard.notices import say_once
from seqshard.unread import Unread, Values, concatenate, read

# What the host's tensor answers as the moved one would. FSDP2 reads `requires_grad` of every input.
_READS_NO_VALUE = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "requires_grad")),
        *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
        torch.is_floating_point,
    )
)


def join_media(samples: Iterable[Mapping[str, Any]]) -> dict[str, Tensor]:
    """A processor's tensors for each of some samples -> those for all of them, in order. No file is decoded."""
    columns = defaultdict[str, list[Values]](list)
    for sample in samples:
        for name, values in sample.items():
            columns[name].append(source_of(values))
    # Gemma 4 marks a patch that is padding by its position.
    return {name: as_tensor(concatenate(some, -name.endswith("position_ids"))) for name, some in columns.items()}


def as_tensor(values: Values) -> Tensor:
    return DeferredPixels(values, torch.device("cpu")) if isinstance(values, Unread) else values


def source_of(pixels: Values) -> Values:
    """What holds the values, perhaps on the host or in files though `pixels` reports a GPU."""
    return pixels.source if isinstance(pixels, DeferredPixels) else pixels


class DeferredPixels(Tensor):
    """The result of `source.to(device)`, before anything is decoded or copied.

    Trainer, DDP and FSDP2 move every input, and have no option to leave one out. Code that reads a value, such as a
    user's augmentation or a stock teacher, turns this very object into the plain tensor that it stands for.
    """

    source: Values
    _device: torch.device

    def __new__(cls, source: Values, device: torch.device) -> "DeferredPixels":
        # Outside the graph, or FSDP2 would swap it for an autograd node's output. The gradient goes to `source`.
        blank = source.data if isinstance(source, Tensor) else torch.empty((), dtype=source.dtype, device="cpu")
        pixels = Tensor._make_subclass(cls, blank.expand(source.shape))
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
        source, device = read(self.source), self._device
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
