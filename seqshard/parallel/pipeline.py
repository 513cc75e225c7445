"""Pipeline parallelism: run micro-batches through the stages, on the schedules of `torch.distributed.pipelining`.

torch's own stage fixes one shape for all micro-batches, and keeps a buffer for each of them. This one takes the
same calls from a schedule, with a buffer of each micro-batch's own shape that lives only while it is needed.
Every message has a header, by which the receiver checks that it is the one that it expects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.errors import BatchError, BoundaryError, UnsupportedModelError
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_all_ranks

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_MOST_AXES = 6
_REMEDY = "Every rank must run the same forwards, on a model that was not changed after parallelize."
# A forward raises these on all ranks of a stage. After any other error, a rank's peers may be within a collective.
_SHARED_ERRORS = (BatchError, BoundaryError, UnsupportedModelError)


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
    """The activations between two stages, or in backward their gradient."""

    tag: Tag
    streams: Tensor
    """[1, local tokens, ...]: every residual stream, as the last layer left it."""
    ids: Tensor | None = None
    """[1, local tokens], for layers that route by token."""
    routing: Tensor | None = None
    """fp64. The earlier stages' router statistics, or in backward the load-balancing loss's gradient."""


@dataclass(frozen=True, eq=False)
class Channel:
    """One message's shapes, which both ends work out from the batch: gloo aborts on a size that it did not expect."""

    tag: Tag
    shape: tuple[int, ...]
    dtype: torch.dtype
    """In which the streams are sent. It must be at least as wide as their own."""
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
                "its hooks must hand on the full state, whose shape the family's streams() gives."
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


class Link(NamedTuple):
    """The two channels between neighbours."""

    forward: Channel
    backward: Channel


class MicroBatch(Protocol):
    """The first stage has no link `before` and is given no state, and the last has none `after` and gives none."""

    before: Link | None
    after: Link | None

    def forward(self, state: Boundary | None) -> Boundary | None: ...

    def backward(self, gradient: Boundary | None) -> Boundary | None: ...


def run_stages(
    mesh: Mesh, micro_batches: Sequence[MicroBatch], *, with_backward: bool, objection: Callable[[], Exception | None]
) -> None:
    """Every rank must make this call. After an error the schedule runs on with empty messages, and all ranks raise.

    They also raise what `objection` gives on any of them at the end.
    """
    from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

    stage: Any = _Stage(mesh, micro_batches, with_backward)
    # 1F1B holds the activations of at most pp micro-batches, and needs at least as many.
    schedule = Schedule1F1B if len(micro_batches) >= mesh.pp_size else ScheduleGPipe
    schedule(stage, len(micro_batches), scale_grads=False).step(return_outputs=False)
    stage.raise_on_all_ranks(objection())


def from_last_stage(value: Any, mesh: Mesh) -> Any:
    """The value of this rank's counterpart in the last stage. Its tensors should be on the host."""
    if mesh.pp_size == 1:
        return value
    dist.broadcast_object_list(values := [value], group=mesh.pp_group, group_src=mesh.pp_size - 1)
    return values[0]


def from_all_stages(value: Any, mesh: Mesh) -> list[Any]:
    """The values of this rank's counterparts, in the stages' order."""
    return from_all_ranks(value, mesh.pp_group) if mesh.pp_size > 1 else [value]


class _Stage:
    """Has the methods of torch's `PipelineStage` that a schedule calls."""

    def __init__(self, mesh: Mesh, micro_batches: Sequence[MicroBatch], with_backward: bool) -> None:
        self.stage_index, self.num_stages, self.device = mesh.pp_rank, mesh.pp_size, mesh.device
        self.is_first, self.is_last = mesh.pp_rank == 0, mesh.is_last_stage
        self._mesh, self._batches, self._with_backward = mesh, micro_batches, with_backward
        self._arriving: dict[Channel, list[Tensor]] = {}
        self._leaving: Boundary | None = None
        self._error: Exception | None = None
        self._is_cause = self._is_halted = False

    def get_fwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        link = self._batches[index].before
        return self._receive(link.forward, -1) if link else []

    def forward_one_chunk(self, index: int, *args: Any, **kwargs: Any) -> None:
        batch = self._batches[index]
        self._work(batch.forward, batch.before.forward if batch.before else None)

    def get_fwd_send_ops(self, index: int) -> list[dist.P2POp]:
        link = self._batches[index].after
        return self._send(link.forward, 1) if link else []

    def get_bwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        link = self._batches[index].after
        return self._receive(link.backward, 1) if link and self._with_backward else []

    def backward_one_chunk(self, index: int, *args: Any, **kwargs: Any) -> None:
        batch = self._batches[index]
        if self._with_backward:
            self._work(batch.backward, batch.after.backward if batch.after else None)

    def get_bwd_send_ops(self, index: int) -> list[dist.P2POp]:
        link = self._batches[index].before
        return self._send(link.backward, -1) if link and self._with_backward else []

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """NCCL needs all ranks of a group in its first batch of sends."""
        sides = [side for side in (-1, 1) if 0 <= self.stage_index + side < self.num_stages]
        pairs = [(kind, side) for side in sides for kind in (dist.isend, dist.irecv)]
        return [op for kind, side in pairs for op in self._ops(kind, [torch.zeros(1, device=self.device)], side)]

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        """Buffers are made as they are needed, and the caller reduces the gradients."""

    _prepare_forward_infra = _prepare_backward_infra = clear_runtime_states = perform_reduce_grad = _nothing

    def _receive(self, channel: Channel, side: int) -> list[dist.P2POp]:
        self._arriving[channel] = channel.buffers(self.device)
        return self._ops(dist.irecv, self._arriving[channel], side)

    def _send(self, channel: Channel, side: int) -> list[dist.P2POp]:
        state, self._leaving = self._leaving, None
        return self._ops(dist.isend, channel.pack(state, self.device), side)

    def _ops(self, kind: Callable[..., Any], tensors: list[Tensor], side: int) -> list[dist.P2POp]:
        group = self._mesh.pp_group
        return [dist.P2POp(kind, tensor, group=group, group_peer=self.stage_index + side) for tensor in tensors]

    def _work(self, compute: Callable[[Boundary | None], Boundary | None], channel: Channel | None) -> None:
        parts = self._arriving.pop(channel) if channel else []
        if self._is_halted:
            return
        try:
            arrived = channel.unpack(parts) if channel else None
        except BoundaryError as error:
            # A neighbour that has failed sends nothing, and its own error says more.
            self._error, self._is_cause = error, bool(parts[0].any())
        # The ranks of a stage share collectives, so they must all go on or all halt.
        self._is_halted = self._on_any_rank(self._error is not None, self._mesh.stage_group) if channel else False
        if self._is_halted:
            return
        del parts
        try:
            self._leaving = compute(arrived)
        except Exception as error:
            if self._mesh.stage_size > 1 and not isinstance(error, _SHARED_ERRORS):
                raise
            self._error, self._is_cause, self._is_halted = error, True, True

    def _on_any_rank(self, flag: bool, group: dist.ProcessGroup | None) -> bool:
        if dist.get_world_size(group) == 1:
            return flag
        dist.all_reduce(count := torch.tensor([int(flag)], device=self.device), group=group)
        return bool(count)

    def raise_on_all_ranks(self, objection: Exception | None) -> None:
        if objection is not None and not self._is_cause:
            self._error, self._is_cause = objection, True
        if not self._on_any_rank(self._error is not None, None):
            return
        kind = next((kind for kind in _SHARED_ERRORS if isinstance(self._error, kind)), RuntimeError)
        report = None if self._error is None else (not self._is_cause, dist.get_rank(), kind, str(self._error))
        _, rank, kind, message = min(filter(None, from_all_ranks(report)))
        if self._error is not None and (self._is_cause or rank == dist.get_rank()):
            raise self._error
        raise kind(f"Rank {rank}, in stage {rank // self._mesh.stage_size}, failed: {message}")
