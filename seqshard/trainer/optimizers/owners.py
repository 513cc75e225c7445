"""Step each weight on one rank, its owner, which alone keeps that weight's optimizer state.

That serves fp32 master weights, optimizers that need a full weight where FSDP2 has left shards, and Muon, whose step
costs too much to repeat on every rank.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from seqshard.parallel.balance import distribute_by_cost
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.optimizers import check_one_at_a_time, is_elementwise, standing_in, steps_one_at_a_time
from seqshard.trainer.optimizers.muon import Muon

_BUCKET_ELEMENTS = 2**23
_ELEMENTWISE_BITSANDBYTES = ("adagrad", "adam", "lion", "momentum", "rmsprop")


def on_replicas(
    optimizer: Optimizer, mesh: Mesh, fp32: bool = False, offload: bool = False, experts: Collection[Tensor] = ()
) -> Optimizer:
    """For weights that all ranks of a stage hold, or that are split `experts`.

    `fp32` steps 16-bit weights in fp32, and `offload` on the host.
    """
    if isinstance(optimizer, OwnedSteps):
        return optimizer
    rounds = fp32 and any(weight.element_size() < 4 for group in optimizer.param_groups for weight in group["params"])
    if rounds or offload or (isinstance(optimizer, Muon) and mesh.stage_size > 1):
        return MasterWeights(optimizer, mesh, fp32, offload, experts)
    return optimizer


def on_shards(optimizer: Optimizer, device: torch.device) -> Optimizer:
    """For FSDP2's weights. bitsandbytes' kernels take no DTensor, even where they treat each element alone."""
    if isinstance(optimizer, OwnedSteps):
        return optimizer
    if not isinstance(optimizer, Muon) and not _is_bitsandbytes(optimizer) and is_elementwise(optimizer, device):
        return optimizer
    check_one_at_a_time(optimizer, device)
    return UnshardedSteps(optimizer, device)


def check_on_experts(optimizer: Optimizer, device: torch.device) -> None:
    """Muon takes each expert as a matrix of its own. bitsandbytes' state has parts that no range of a weight names."""
    if isinstance(optimizer, Muon | OwnedSteps):
        return
    if _is_bitsandbytes(optimizer) or not is_elementwise(optimizer, device):
        raise ValueError(
            f"{type(optimizer).__name__} keeps state for a fused weight as a whole, and at ep > 1 a rank has only "
            "some of its experts. Choose an optimizer that treats each element alone, such as torch's AdamW, or Muon."
        )


class OwnedSteps(Optimizer):
    """Has the groups of `inner`, and steps that on tensors which stand in for the weights. `state` is this rank's."""

    def __init__(self, inner: Optimizer, device: torch.device) -> None:
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self._device = inner, inner.param_groups, device
        if _is_bitsandbytes(inner):
            # It finds a weight's own settings, such as an embedding's 32 bits, by identity or else by position.
            library: Any = inner
            library.check_overrides()
            library.mng.register_parameters(inner.param_groups)

    def state_dict(self) -> dict[str, Any]:
        if self.state:
            raise RuntimeError(
                f"The state of this {type(self.inner).__name__} is spread over the ranks, so no state_dict has it. "
                "Save it in the trainer's checkpoints."
            )
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)
        self.param_groups = self.inner.param_groups

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError(f"{type(self.inner).__name__} takes no closure here. Call backward before step.")
        self._step()

    def _step(self) -> None:
        raise NotImplementedError

    def _step_on(self, stand_ins: dict[Tensor, Tensor], gradients: Iterable[Tensor | None]) -> None:
        for stand_in, gradient in zip(stand_ins.values(), gradients, strict=True):
            stand_in.grad = gradient
        with standing_in(self.inner, stand_ins, self.state):
            self.inner.step()
        for stand_in in stand_ins.values():
            stand_in.grad = None

    def _distribute(self, weights: Iterable[Tensor], ranks: int) -> dict[Tensor, int]:
        """Each weight's owner, the costliest first. Muon's matrices cost their matmuls, and others their size."""
        is_stock_muon = isinstance(self.inner, torch.optim.Muon)
        matrices = {one for group in self.param_groups if is_stock_muon or group.get("muon") for one in group["params"]}
        costs = {weight: weight.numel() * (min(weight.shape[-2:]) if weight in matrices else 1) for weight in weights}
        owners: dict[Tensor, int] = {}
        for is_matrix in (True, False):
            alike = sorted((one for one in costs if (one in matrices) == is_matrix), key=lambda one: -costs[one])
            for weight, rank in zip(alike, distribute_by_cost([costs[one] for one in alike], ranks), strict=True):
                owners[weight] = ranks - 1 - rank if is_matrix else rank  # the first of each kind gets the most
        return owners

    @property
    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]


class MasterWeights(OwnedSteps):
    """For replicated weights, whose gradients are the same on all ranks that hold them, as DDP leaves them.

    With `fp32` the owner steps an fp32 copy: a step of 1e-5 would leave most bf16 weights as they were. With `offload`
    the copy and its state are on the host. If the optimizer needs all weights at once, each rank keeps them all.
    """

    def __init__(self, inner: Optimizer, mesh: Mesh, fp32: bool, offload: bool, experts: Collection[Tensor]) -> None:
        super().__init__(inner, mesh.device)
        self._mesh, self._fp32, self._offload, self._experts = mesh, fp32, offload, set(experts)
        self.has_owners = steps_one_at_a_time(inner, mesh.device)

    @cached_property
    def _owners(self) -> dict[dist.ProcessGroup | None, dict[Tensor, int]]:
        """For each group of ranks, the weights that they hold, and the rank among them that owns each."""
        held = defaultdict(list)
        for weight in self._weights:
            held[self._mesh.expert_group if weight in self._experts else self._mesh.stage_group].append(weight)
        if not self.has_owners:
            return {ranks: dict.fromkeys(weights, dist.get_rank(ranks)) for ranks, weights in held.items()}
        return {ranks: self._distribute(weights, dist.get_world_size(ranks)) for ranks, weights in held.items()}

    @cached_property
    def masters(self) -> dict[Tensor, Tensor]:
        """This rank's. Made on first use, by which the weights are on their device and equal on all ranks."""
        masters = {
            weight: weight.detach().to("cpu" if self._offload else weight.device, torch.float32 if self._fp32 else None)
            for ranks, owners in self._owners.items()
            for weight, owner in owners.items()
            if owner == dist.get_rank(ranks)
        }
        for weight, master in masters.items():  # Adagrad makes its state at once
            for name, value in self.inner.state.get(weight, {}).items():
                is_like = isinstance(value, Tensor) and value.is_floating_point() and value.shape == weight.shape
                self.state[weight][name] = value.to(master) if is_like else value
        self.inner.state.clear()
        return masters

    def _buckets(self, weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
        """So that no more than the largest weight is copied at a time."""
        return _buckets(weights, max((weight.numel() for weight in self._weights), default=0))

    def _step(self) -> None:
        masters = self.masters
        stepped = [weight for weight in masters if weight.grad is not None]
        for bucket in self._buckets(stepped) if self.has_owners else [list(masters)]:
            gradients = (None if weight.grad is None else weight.grad.to(masters[weight]) for weight in bucket)
            self._step_on({weight: masters[weight] for weight in bucket}, gradients)
        self.publish()

    def train(self) -> None:
        self._switch("train")

    def eval(self) -> None:
        self._switch("eval")

    def _switch(self, mode: str) -> None:
        """A schedule-free optimizer has other weights for evaluation."""
        if hasattr(self.inner, mode):
            with standing_in(self.inner, self.masters, self.state):
                getattr(self.inner, mode)()
            self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Round the masters into every rank's weights."""
        for weight, master in self.masters.items():
            weight.copy_(master)
        # One rank has no one to tell, and with a device_map NCCL would start on each of its devices.
        for ranks, owners in self._owners.items() if self.has_owners else ():
            for owner, weights in _by_owner(owners).items() if dist.get_world_size(ranks) > 1 else ():
                for bucket in self._buckets(weights):
                    _broadcast([weight.detach() for weight in bucket], owner, ranks, self._device)


class UnshardedSteps(OwnedSteps):
    """For FSDP2's weights, which are cut by rows. Under HSDP a weight has one owner among all replicas.

    In each round every rank gathers a bucket of its weights with their gradients, steps them, and sends the shards
    back. A weight for which a shard is enough has no owner, and is stepped where it is.
    """

    def __init__(self, inner: Optimizer, device: torch.device) -> None:
        super().__init__(inner, device)
        self._grouped = [list(group["params"]) for group in self.param_groups]
        # Split experts lie on a smaller one, and never have an owner.
        self._mesh: Any = max((one.device_mesh for one in self._weights), key=lambda mesh: mesh.size())  # type: ignore[attr-defined]
        full = (
            weight
            for group_index, group in enumerate(self.param_groups)
            for index, weight in enumerate(group["params"])
            if not _is_shard_enough(self.inner, group_index, index)
        )
        self._owners = self._distribute(full, self._mesh.size())
        """Numbered as in the weights' device mesh, replica by replica."""

    @property
    def _shards(self) -> int:
        return int(self._mesh.shape[-1])

    @property
    def _place(self) -> tuple[int, int]:
        """This rank's replica and shard."""
        replica, shard = [0, *self._mesh.get_coordinate()][-2:]
        return replica, shard

    def has_owner(self, weight: Tensor) -> bool:
        return weight in self._owners

    def owns(self, weight: Tensor) -> bool:
        return divmod(self._owners[weight], self._shards) == self._place

    def _step(self) -> None:
        # accelerate's `prepare` finds each weight again by its shard's address, and so mixes up the empty ones.
        for group, weights in zip(self.param_groups, self._grouped, strict=True):
            group["params"] = weights
        stepped = [weight for weight in self._weights if weight.grad is not None and not self.has_owner(weight)]
        if local := {weight: shard for weight in stepped if (shard := _local(weight)).numel()}:
            self._step_on(local, (_local(weight.grad) for weight in local))
        owned = _by_owner({weight: owner for weight, owner in self._owners.items() if weight.grad is not None})
        first = self._place[0] * self._shards
        for dtype in dict.fromkeys(weight.dtype for weight in self._owners):
            queues = (
                [one for one in owned.get(first + shard, ()) if one.dtype == dtype] for shard in range(self._shards)
            )
            for buckets in zip_longest(*(_buckets(queue, _BUCKET_ELEMENTS) for queue in queues), fillvalue=[]):
                self._step_round(buckets, dtype)
        if self._mesh.size() > self._shards:
            for replica, weights in _by_owner(
                {one: self._owners[one] // self._shards for some in owned.values() for one in some}
            ).items():
                for bucket in _buckets(weights, _BUCKET_ELEMENTS * self._shards):
                    _broadcast(list(map(_local, bucket)), replica, self._mesh.get_group(0), self._device)

    def _step_round(self, buckets: Sequence[list[Tensor]], dtype: torch.dtype) -> None:
        """`buckets` has one for each rank of this replica."""
        mine = buckets[self._place[1]]
        full, gradients = ([torch.empty(one.shape, dtype=dtype, device=one.device) for one in mine] for _ in range(2))
        shards = [list(map(_local, bucket)) for bucket in buckets]
        self._exchange([[_local(weight.grad) for weight in bucket] for bucket in buckets], self._cut(gradients), dtype)
        self._exchange(shards, self._cut(full), dtype)
        if mine:
            self._step_on(dict(zip(mine, full, strict=True)), gradients)
        del gradients
        self._exchange(self._cut(full), shards, dtype)

    def _cut(self, full: list[Tensor]) -> list[list[Tensor]]:
        """For each rank, its rows of each of these. The last ranks may have none."""
        rows = [math.ceil(len(one) / self._shards) for one in full]
        return [
            [one[rank * count : (rank + 1) * count] for one, count in zip(full, rows, strict=True)]
            for rank in range(self._shards)
        ]

    def _exchange(self, sent: list[list[Tensor]], received: list[list[Tensor]], dtype: torch.dtype) -> None:
        """One all-to-all within the replica. Both have a list of tensors for each rank."""
        sent_sizes, received_sizes = ([sum(map(Tensor.numel, one)) for one in side] for side in (sent, received))
        outgoing = _flattened([one for some in sent for one in some], dtype, self._device)
        arriving = outgoing.new_empty(sum(received_sizes))
        dist.all_to_all_single(
            arriving, outgoing, received_sizes, sent_sizes, self._mesh.get_group(self._mesh.ndim - 1)
        )
        _unflatten(arriving, [one for some in received for one in some])


def _is_bitsandbytes(optimizer: Optimizer) -> bool:
    return any(base.__module__.startswith("bitsandbytes.") for base in type(optimizer).__mro__)


def _is_shard_enough(optimizer: Any, group_index: int, index: int) -> bool:
    group = optimizer.param_groups[group_index]
    if isinstance(optimizer, Muon):  # a shard of fused experts is whole experts
        return not group["muon"] or group["params"][index].ndim == 3
    if not type(optimizer).__module__.startswith("bitsandbytes."):
        return False
    config = optimizer.get_config(group_index, index, group)
    uses_norms = config["max_unorm"] or config.get("percentile_clipping", 100) < 100
    return config["optim_bits"] == 32 and optimizer.optimizer_name in _ELEMENTWISE_BITSANDBYTES and not uses_norms


def _local(sharded: Any) -> Tensor:
    shard: Tensor = sharded.to_local().detach()
    return shard


def _by_owner(owners: dict[Tensor, int]) -> dict[int, list[Tensor]]:
    weights = defaultdict(list)
    for weight, owner in owners.items():
        weights[owner].append(weight)
    return weights


def _buckets(weights: Iterable[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Runs of one dtype and at most `limit` elements. A larger weight goes alone."""
    bucket, size = list[Tensor](), 0
    for weight in sorted(weights, key=lambda weight: str(weight.dtype)):
        if bucket and (size + weight.numel() > limit or weight.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(weight)
        size += weight.numel()
    if bucket:
        yield bucket


def _broadcast(tensors: list[Tensor], source: int, group: dist.ProcessGroup | None, device: torch.device) -> None:
    flat = _flattened(tensors, tensors[0].dtype, device)
    dist.broadcast(flat, group=group, group_src=source)
    _unflatten(flat, tensors)


def _flattened(tensors: list[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A single one is not copied."""
    if not tensors:
        return torch.empty(0, dtype=dtype, device=device)
    return (torch.cat([one.flatten() for one in tensors]) if tensors[1:] else tensors[0].flatten()).to(device)


def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    if tensors:
        parts = flat.to(tensors[0].device).split([one.numel() for one in tensors])
        torch._foreach_copy_(tensors, [part.view(one.shape) for part, one in zip(parts, tensors, strict=True)])
