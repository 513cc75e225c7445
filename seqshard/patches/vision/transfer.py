"""Move a batch to a rank's device, but leave its pixels on the host: the rank encodes only its share of them."""

from collections.abc import Mapping, MutableMapping
from copy import copy
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from seqshard.parallel.mesh import Mesh
from seqshard.pixels import DeferredPixels
from seqshard.unread import PIXEL_ARGUMENTS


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
        for name in PIXEL_ARGUMENTS
        if type(pixels := batch.get(name)) is Tensor and pixels.is_cpu
    }
    if not deferred:
        return batch
    batch = copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    batch.update(deferred)
    return batch
