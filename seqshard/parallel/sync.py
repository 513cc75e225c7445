"""Keep the ranks in step: an error on one is raised on all, and none is left waiting in a collective.

`BatchSync` is the first collective of every forward. The functions below it exchange Python objects.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from operator import or_
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from seqshard.errors import BatchError, UnsupportedModelError, is_out_of_memory
from seqshard.parallel import drift
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import TokenCounts
from seqshard.parallel.mesh import Mesh

Value = TypeVar("Value")

# The syncs so far in each group. Its ranks agree on the count, and so sample the same weights.
_SYNC_COUNTS: Counter[dist.ProcessGroup | None] = Counter()


class BatchSync:
    """A block in which each rank prepares a batch and fills in these fields. Leaving it is one all-gather.

    Every rank raises if the block raised on any, or if they disagree on a field. Otherwise the fields are reduced.
    The ranks are those of this SP group, or with `all_replicas` of this stage, or with `all_stages` too of the world.
    Counts are always those of one stage.
    """

    def __init__(self, mesh: Mesh, *, all_replicas: bool, all_stages: bool = False) -> None:
        self.mesh, self._stages = mesh, mesh.pp_size if all_stages else 1
        self.size = self._stages * mesh.stage_size if all_replicas else mesh.sp_size
        self.group = (None if all_stages else mesh.stage_group) if all_replicas else mesh.sp_group
        self.checksum = 0
        """Of the batch. It must be equal within a replica."""
        self.scaling = self.objective = self.plan = 0
        """Checksums of what divides the loss, of the objective's settings and of the pipeline. Equal on all ranks."""
        self.local_tokens = 0
        """Gathered into `counts`."""
        self.targets = self.sequences = 0
        """Summed."""
        self.with_aux_loss = False
        """Whether the load-balancing loss is wanted. Equal on all ranks that have tokens; the others adopt it."""
        self.has_hooks = False
        """Becomes true on all ranks if any has a user's hook to watch."""
        self.has_noise = False
        """Becomes true on all ranks if dropout keeps any from sharing a prefix."""
        self.encoders = 0
        """A bit for each encoder, which is set on all ranks if any has media for it."""
        self.local_copies: torch.Tensor | None = None
        """How often each of this rank's rows counts among its `local_tokens`, unless the first ones count once."""
        self.counts = TokenCounts(())
        self._parts: dict[str, int] = {}
        self._weights = drift.WeightSample({}, [])

    def compare(self, name: str, checksum: int) -> None:
        """Adds a part of the batch to `checksum`, so that an error can name the first one that differs."""
        self._parts[name] = checksum = hash((self._parts.get(name, 0), checksum))
        self.checksum = hash((self.checksum, checksum)) % 2**32

    def compare_weights(self, modules: Mapping[str, nn.Module]) -> None:
        """Every rank raises if the ranks' trained weights have drifted apart.

        Only in training: an evaluation may come before DDP has broadcast the first rank's new adapter.
        """
        if self.size > 1 and torch.is_grad_enabled():
            self._weights = drift.WeightSample.of(modules, _SYNC_COUNTS[self.group])

    def __enter__(self) -> "BatchSync":
        return self

    @torch.compiler.disable
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.counts = TokenCounts((self.local_tokens,))
        if self.size == 1 or not isinstance(error, Exception | None):
            return
        # The message always has room for a weight sample. Unequal sizes abort gloo and hang NCCL, and ranks cannot
        # agree on a size beforehand: one may have failed, be under no_grad, or be in another kind of call.
        fields = [error is not None, self.plan, self.checksum, self.scaling, self.objective]
        fields += [self.local_tokens, self.targets, self.sequences, self.with_aux_loss, self.has_hooks, self.has_noise]
        fields += [self.encoders]
        keys = list(self._weights.names)
        message = torch.tensor([*fields, *keys, *[0] * (drift.WORDS - len(keys))], dtype=torch.int64)
        message = send_ahead(message, self.mesh.device)
        self._weights.write(message[len(fields) :])
        _SYNC_COUNTS[self.group] += 1
        messages = message.new_empty(self.size, len(message))
        dist.all_gather(list(messages), message, group=self.group)
        messages = messages.cpu()
        failed, plans, checksums, scalings, objectives = messages[:, :5].unbind(1)
        tokens, targets, sequences, with_aux_loss = messages[: self.size // self._stages, 5:9].unbind(1)
        self.has_hooks, self.has_noise = messages[:, 9:11].any(0).tolist()
        self.encoders = reduce(or_, messages[:, 11].tolist())

        if failed.any() and (failure := first_failure(error, self.group)):
            if error is None:
                raise BatchError("Rank {} was given a bad batch: {}".format(*failure))
            return
        if drifted := drift.first_drift(messages[:, len(fields) :]):
            raise UnsupportedModelError(self._drift_message(*drifted))
        if (objectives != objectives[0]).any():
            raise BatchError(
                "The ranks were given objectives that differ in their aggregation, settings or metrics, or some were "
                "given none, but the loss covers them all. Pass the same kind on every rank, also with an empty batch."
            )
        by_replica = checksums.view(-1, self.mesh.sp_size)
        if (by_replica != by_replica[:, :1]).any():
            raise BatchError(self._difference_message(checksums))
        if (plans != plans[0]).any():
            raise BatchError(
                "The ranks differ in their layer ranges, dtype, autocast or number of micro-batches, or in "
                "share_prefixes or exchange, so the stages would not fit together. Load and call the model in the "
                "same way on every rank."
            )
        by_stage = checksums.view(self._stages, -1)
        if (by_stage != by_stage[0]).any():
            raise BatchError(
                "The stages of one replica were given different batches, but each needs the same documents and "
                "labels. Split the data by mesh.dp_rank and mesh.dp_size, and seed every rank alike."
            )
        if (scalings != scalings[0]).any():
            raise BatchError(
                "The ranks were given different values of num_items_in_batch or accumulation_steps, so their "
                "losses would differ. Count over all replicas, and pass the same values on every rank."
            )
        flags = with_aux_loss[tokens > 0] if tokens.any() else with_aux_loss
        if tokens.any() and flags.any() != flags.all():
            raise BatchError(
                "Some replicas were given output_router_logits=True and others were not, but the load-balancing "
                "loss covers them all. Pass the same value on every rank."
            )
        self.counts, self.targets = TokenCounts(tuple(tokens.tolist())), int(targets.sum())
        self.sequences, self.with_aux_loss = int(sequences.sum()), bool(flags.any())

    def _drift_message(self, first: int, other: int, key: int) -> str:
        ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        name = self._weights.names.get(key, "a weight")
        return (
            f"Ranks {ranks[first]} and {ranks[other]} hold different values of {name}, so they do not train one model. "
            "Gradients must be averaged over all ranks before each optimizer step: once the model has all its adapters "
            "and heads, wrap it in DistributedDataParallel, fully_shard or accelerate's prepare, and call the wrapper. "
            "If you average them yourself, seed every rank alike."
        )

    def _difference_message(self, checksums: torch.Tensor) -> str:
        everyone = from_all_ranks((dist.get_rank(), self._parts), self.group)
        firsts = checksums[:: self.mesh.sp_size].repeat_interleave(self.mesh.sp_size)
        place = int((checksums != firsts).nonzero()[0])
        (first, ours), (other, theirs) = everyone[place - place % self.mesh.sp_size], everyone[place]
        part = next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), "other arguments")
        if part == "exchange":
            return (
                f"Ranks {first} and {other} differ in their exchange, so their shards and all-to-alls would not fit "
                "together. Pass the same exchange to parallelize on every rank."
            )
        return (
            "The ranks of one SP group were given different batches, so their shards are not one sequence: "
            f"ranks {first} and {other} differ in their {part}. Split the data by mesh.dp_rank and mesh.dp_size, not "
            "by rank, as seqshard.Trainer does, and seed any randomness in the dataset and collator alike."
        )


def first_failure(error: Exception | None, group: dist.ProcessGroup | None = None) -> tuple[int, str] | None:
    """The lowest rank of `group` that has an `error`, and its message, on every rank.

    If that rank is out of memory, the ranks without an error raise that, as no input is to blame.
    """
    own = None if error is None else (dist.get_rank(), str(error) or type(error).__name__, is_out_of_memory(error))
    for rank, message, is_oom in filter(None, from_all_ranks(own, group)):
        if is_oom and error is None:
            raise torch.OutOfMemoryError(f"Rank {rank}: {message}")
        return rank, message
    return None


@contextmanager
def raise_on_all_ranks(kind: type[Exception]) -> Iterator[None]:
    """A block that ends in a barrier. If it raised on one rank, the others raise a `kind` with that message."""
    try:
        yield
    except Exception as error:
        first_failure(error)
        raise
    if failure := first_failure(None):
        raise kind(failure[1])


def from_all_ranks(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """The `value` of each rank of `group`, in rank order. It is pickled, so its tensors should be on the host."""
    values = [value] * dist.get_world_size(group)
    if len(values) > 1:
        dist.all_gather_object(values, value, group=group)
    return values


def from_first_rank(value: Value) -> Value:
    """Rank 0's `value`, on all ranks."""
    dist.broadcast_object_list(values := [value], 0)
    return values[0]


def on_first_rank(job: Callable[[], Value], kind: type[Exception]) -> Value:
    """Run `job` on rank 0 alone, and give all ranks its result. If it fails, the others raise a `kind`."""
    with raise_on_all_ranks(kind):
        result: Any = job() if dist.get_rank() == 0 else None
    return from_first_rank(result)
