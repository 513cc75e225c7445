"""Data loaders that distribute batches over the DP replicas, so that the ranks of an SP group get the same ones."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, get_worker_info
from transformers.trainer_utils import seed_worker

from seqshard.parallel.mesh import Mesh
from seqshard.patches.accelerate_loop import MEASURED_LOADERS
from seqshard.patches.vision.sharded_encoder import ReadAhead
from seqshard.patches.vision.transfer import defer_pixels, splits_pixels
from seqshard.trainer.faults.signals import serve_only_the_rank

_WORKER_OPTIONS = (
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


@dataclass(frozen=True)
class BatchSharder:
    """Of each `dp_size` batches in a row, keeps this replica's.

    At the end of the data that batch may be short or empty. Repeating samples to fill it would weigh them twice.
    """

    batch_size: int
    dp_rank: int
    dp_size: int
    drop_last: bool

    @classmethod
    def on(cls, mesh: Mesh, batch_size: int, drop_last: bool) -> "BatchSharder":
        return cls(batch_size, mesh.dp_rank, mesh.dp_size, drop_last)

    def batches(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        source, size = iter(items), self.batch_size * self.dp_size
        while (group := list(islice(source, size))) and (len(group) == size or not self.drop_last):
            yield group[self.dp_rank * self.batch_size : (self.dp_rank + 1) * self.batch_size]

    def batch_count(self, item_count: int) -> int:
        full, rest = divmod(item_count, self.batch_size * self.dp_size)
        return full + bool(rest and not self.drop_last)


class _EpochOrder:
    """A sampler's order as a function of seed and epoch alone, so that all ranks and a resumed run agree."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self.sampler, self.seed, self.epoch = sampler, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        if hasattr(self.sampler, "generator"):
            self.sampler.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(self.sampler)


class _ReplicaIndices(Sampler[list[int]]):
    def __init__(self, order: _EpochOrder, sharder: BatchSharder) -> None:
        # accelerate looks for `sampler.set_epoch`, also beneath its wrapper that skips batches on resuming.
        self.sampler, self.sharder = order, sharder

    def __iter__(self) -> Iterator[list[int]]:
        return self.sharder.batches(self.sampler)

    def __len__(self) -> int:
        return self.sharder.batch_count(len(self.sampler.sampler))


class _ReplicaStream(IterableDataset[list[Any]]):
    def __init__(self, dataset: Any, sharder: BatchSharder) -> None:
        self.dataset, self.sharder = dataset, sharder

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        return self.sharder.batches(self.dataset)

    def __len__(self) -> int:
        # A stream with no length raises the TypeError that Trainer expects.
        return self.sharder.batch_count(len(self.dataset))


class _RepeatedSteps(IterableDataset[Any]):
    def __init__(self, loader: DataLoaderShard, step_batches: int, repeats: int) -> None:
        self.loader, self.step_batches, self.repeats = loader, step_batches, repeats

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        source = iter(self.loader)
        while step := list(islice(source, self.step_batches)):
            yield from [*step, *(empty_batch() for _ in range(self.step_batches - len(step)))] * self.repeats

    def __len__(self) -> int:
        return -(-len(self.loader) // self.step_batches) * self.step_batches * self.repeats


@dataclass(frozen=True)
class _Collator:
    collate: Callable[[list[Any]], Any]
    defers_pixels: bool
    read_ahead: ReadAhead | None

    def __call__(self, samples: Sequence[Any]) -> Any:
        batch = self.collate(list(samples)) if samples else empty_batch()
        if self.read_ahead is not None and isinstance(batch, Mapping) and get_worker_info() is not None:
            self.read_ahead(batch)
        return defer_pixels(batch) if self.defers_pixels else batch


class _ReplicaLoader(DataLoaderShard):
    """Notes that a schedule may have been sized by its length, which accelerate would take for the plain loader's."""

    def __len__(self) -> int:
        MEASURED_LOADERS.add(self)
        return super().__len__()


def empty_batch() -> dict[str, Tensor]:
    return {name: torch.zeros(1, 0, dtype=torch.long) for name in ("input_ids", "labels")}


def data_seed(args: Any) -> int:
    """The seed that these `TrainingArguments` give the data's order."""
    return args.seed if args.data_seed is None else args.data_seed


def distributed_loader(
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    sharder: BatchSharder,
    sampler: Iterable[int] | None,
    seed: int,
    defers_pixels: bool,
    kind: type[DataLoaderShard] = DataLoaderShard,
    read_ahead: ReadAhead | None = None,
    **options: Any,
) -> DataLoaderShard:
    """Every replica gets equally many batches. `options` are `DataLoader`'s."""
    options["collate_fn"] = _Collator(collate, defers_pixels, read_ahead)
    # A loader would otherwise draw from the global random stream, at other times in a resumed run.
    options["generator"] = torch.Generator().manual_seed(seed + sharder.dp_rank)
    if isinstance(dataset, IterableDataset):
        return kind(_ReplicaStream(dataset, sharder), batch_size=None, **options)
    order = _EpochOrder(range(len(dataset)) if sampler is None else sampler, seed)
    return kind(dataset, batch_sampler=_ReplicaIndices(order, sharder), **options)


def trainer_loader(
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    sampler: Any,
    batch_size: int,
    mesh: Mesh,
    args: Any,
    read_ahead: ReadAhead | None = None,
) -> DataLoaderShard:
    """By these `TrainingArguments`. A step's batches wait on the host until their turn, as pixels can be gigabytes."""
    return distributed_loader(
        dataset,
        collate,
        BatchSharder.on(mesh, batch_size, args.dataloader_drop_last),
        sampler,
        data_seed(args),
        splits_pixels(mesh),
        read_ahead=read_ahead,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
        persistent_workers=args.dataloader_persistent_workers,
        multiprocessing_context=args.dataloader_multiprocessing_context,
        prefetch_factor=args.dataloader_prefetch_factor,
        worker_init_fn=partial(_start_worker, args.dataloader_num_workers, mesh.dp_rank),
    )


def _start_worker(workers: int, dp_rank: int, worker: int) -> None:
    serve_only_the_rank()
    seed_worker(worker, num_workers=workers, rank=dp_rank)


def replica_loader(loader: DataLoader[Any], mesh: Mesh, *, seed: int = 0) -> DataLoader[Any]:
    """`loader`'s samples, distributed over the replicas. The ranks of an SP group get the same batch, on their device.

    The batch size is per replica. At an epoch's uneven end a replica's batch is short or empty. Each epoch is
    shuffled anew, from `seed`, if `loader` shuffles. accelerate's `prepare` leaves the result as it is.
    """
    if getattr(loader, "_is_accelerate_prepared", False) or isinstance(loader.sampler, DistributedSampler):
        raise ValueError(
            "This loader already splits its data by rank, so an SP group would not get one batch. Pass a plain "
            "DataLoader, before accelerate's prepare and without a DistributedSampler."
        )
    if loader.batch_size is None:
        raise ValueError("replica_loader forms the batches itself. Give the DataLoader a batch_size, and a sampler.")
    sharded = distributed_loader(
        loader.dataset,
        loader.collate_fn,
        BatchSharder.on(mesh, loader.batch_size, loader.drop_last),
        loader.sampler,
        seed,
        splits_pixels(mesh),
        _ReplicaLoader,
        device=mesh.device,
        **{name: getattr(loader, name) for name in _WORKER_OPTIONS},
    )
    # accelerate takes DeepSpeed's batch size from here.
    sharded.batch_size, sharded._is_accelerate_prepared = loader.batch_size, True
    return sharded


def repeated_steps(loader: DataLoaderShard, step_batches: int, repeats: int) -> DataLoaderShard:
    """`loader`'s batches, with each step's given `repeats` times over. A short last step is filled with empty ones."""
    if repeats == 1:
        return loader
    steps = _RepeatedSteps(loader, step_batches, repeats)
    return DataLoaderShard(steps, batch_size=None, collate_fn=dict, generator=torch.Generator())


class RandomSamples:
    """Any of the samples of a loader's current epoch, each by a key. They do not depend on the mesh."""

    def __init__(self, loader: DataLoaderShard) -> None:
        self._loader, self._order, self._epoch = loader, loader.batch_sampler.sampler, -1

    def batch(self, keys: Iterable[Sequence[int]]) -> Any:
        if self._epoch != self._order.epoch:
            self._epoch, self._indices = self._order.epoch, sorted(self._order)
        seeds = ([self._order.seed, *key] for key in keys)
        chosen = (self._indices[np.random.default_rng(seed).integers(len(self._indices))] for seed in seeds)
        return self._loader.collate_fn([self._loader.dataset[index] for index in chosen])


def sample_count(loader: DataLoaderShard) -> int:
    """The samples of all replicas."""
    if isinstance(loader.dataset, _RepeatedSteps):
        return sample_count(loader.dataset.loader)
    return len(loader.dataset.dataset if isinstance(loader.dataset, _ReplicaStream) else loader.dataset)
