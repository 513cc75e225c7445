"""What one stage hands to its neighbour, and how the neighbour knows that it is the state it waits for."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from seqshard.errors import BoundaryError
from seqshard.parallel.devices import send_ahead

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_AXES = 6
_REMEDY = "Every rank must run the same forwards, on a model that was not changed after parallelize."


class Tag(NamedTuple):
    step: int
    """Counts the passes through the stages, also those that evaluate."""
    micro_batch: int
    layer: int
    """The first layer after the boundary."""

    def __str__(self) -> str:
        return f"step {self.step}, micro-batch {self.micro_batch}, before layer {self.layer}"


@dataclass(frozen=True, eq=False)
class Boundary:
    """The state between two layers, or on the way back its gradient."""

    tag: Tag
    streams: Tensor
    """[1, local tokens, ...]: every residual stream, as the last layer left it."""
    ids: Tensor | None = None
    """[1, local tokens], for layers that route by token."""
    routing: Tensor | None = None
    """What the routers so far have counted, or on the way back the balance loss's slope. fp64."""


@dataclass(frozen=True, eq=False)
class Channel:
    """One message's form, which both ends work out from the batch: gloo aborts on a size that it did not expect."""

    tag: Tag
    shape: tuple[int, ...]
    dtype: torch.dtype
    """Of the streams on their way. It must hold the one that they have."""
    ids: Tensor | None = None
    routing_shape: tuple[int, ...] | None = None

    def buffers(self, device: torch.device) -> list[Tensor]:
        """A header, which says "nothing" until it is written to, the streams, and any ids and routing."""
        parts = [torch.zeros(6 + _MOST_AXES, dtype=torch.long, device=device)]
        parts.append(torch.empty(self.shape, dtype=self.dtype, device=device))
        if self.ids is not None:
            parts.append(torch.full(self.ids.shape, -1, device=device))
        if self.routing_shape is not None:
            parts.append(torch.zeros(self.routing_shape, dtype=torch.float64, device=device))
        return parts

    def pack(self, state: Boundary | None, device: torch.device) -> list[Tensor]:
        """Always of the agreed sizes. The header tells what the state really was, and the receiver judges it."""
        header, streams, *others = self.buffers(device)
        if state is None:
            return [header, streams, *others]
        shape = state.streams.shape[:_MOST_AXES]
        fields = [1, *state.tag, _DTYPES.index(state.streams.dtype), len(shape), *shape]
        header[: len(fields)] = send_ahead(torch.tensor(fields), device)
        if state.streams.shape == self.shape:
            streams = state.streams.detach().to(device, self.dtype).contiguous()
            if self.ids is not None and state.ids is not None:
                others[0].copy_(state.ids)
            if self.routing_shape is not None and state.routing is not None:
                others[-1].copy_(state.routing)
        return [header, streams, *others]

    def unpack(self, parts: list[Tensor]) -> Boundary:
        header, streams, *others = parts
        is_written, *fields = header.tolist()
        if not is_written:
            raise BoundaryError(f"The boundary state of {self.tag} is missing: the neighbour sent none. {_REMEDY}")
        tag, dtype, shape = Tag(*fields[:3]), _DTYPES[fields[3]], tuple(fields[5:][: fields[4]])
        if tag != self.tag:
            raise BoundaryError(f"The boundary state is stale: it is of {tag}, not of {self.tag}. {_REMEDY}")
        if shape != self.shape:
            collapsed = ", so its residual streams were collapsed too early" if len(shape) < len(self.shape) else ""
            raise BoundaryError(
                f"The boundary state of {tag} has shape {list(shape)}, not {list(self.shape)}{collapsed}. A layer and "
                "its hooks must hand on the whole state, whose shape the family's streams() gives."
            )
        if torch.promote_types(dtype, self.dtype) != self.dtype:
            raise BoundaryError(
                f"The boundary state of {tag} is {dtype}, which the embeddings' {self.dtype} would round. "
                "Load the embeddings in the dtype that the layers give."
            )
        ids = None if self.ids is None else others[0]
        if self.ids is not None and not torch.equal(others[0], send_ahead(self.ids, others[0].device)):
            raise BoundaryError(f"The boundary state of {tag} is stale: it has another batch's token ids. {_REMEDY}")
        return Boundary(tag, streams.to(dtype), ids, None if self.routing_shape is None else others[-1])
