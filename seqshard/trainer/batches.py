"""The part of `Trainer` that gives each replica its batches, and counts them as the forward will."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_utils import seed_worker
from transformers.utils import is_datasets_available

from seqshard.errors import BatchError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import BatchSync
from seqshard.patches.arguments import LABELS, MARKERS, Request
from seqshard.patches.batch import count_batch
from seqshard.patches.vision.pixels import defer_pixels, splits_pixels
from seqshard.trainer.dataloader import Dealer, data_seed, distributed_loader, sample_count
from seqshard.trainer.faults.signals import serve_only_the_rank


class BatchingTrainer(transformers.Trainer):
    mesh: Mesh
    _backbone: nn.Module
    _longest_batch = 0
    """The most real tokens that a replica has had in one forward."""

    def _prepare_input(self, data: Any) -> Any:
        """Under DeepSpeed, Trainer would round a video's times to bf16."""
        if isinstance(data, Tensor):
            return data.to(self.args.device, non_blocking=data.is_cpu)
        # Not every batch comes from the loader: those of sampled responses are collated later.
        return super()._prepare_input(defer_pixels(data) if splits_pixels(self.mesh) else data)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        # The stock signature hides some of these in **kwargs, and Trainer would drop their columns.
        self._signature_columns.extend(name for name in (*MARKERS, *LABELS) if name not in self._signature_columns)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        args, collator = self.args, self.data_collator
        if _is_arrow_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        else:
            collator = self._get_collator_with_removed_columns(collator, description=description)
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        return distributed_loader(
            dataset,
            collator,
            Dealer.on(self.mesh, batch_size, args.dataloader_drop_last),
            sampler=None if is_stream or sampler_fn is None else sampler_fn(dataset),
            seed=data_seed(args),
            defers_pixels=splits_pixels(self.mesh),
            # With no `device`, a step's batches wait on the host until their turn. Their pixels can be gigabytes.
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            prefetch_factor=args.dataloader_prefetch_factor,
            worker_init_fn=partial(_start_worker, args.dataloader_num_workers, self.mesh.dp_rank),
        )

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.mesh.dp_size

    def num_examples(self, dataloader: Any) -> int:
        return sample_count(dataloader)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return super().floating_point_ops(inputs) // self.mesh.sp_size

    def _draw(self, source: Iterator[Any]) -> Iterator[tuple[Any, int, int, int]]:
        """Each batch, its room for tokens, and the real tokens and targets of all replicas, as forward counts them."""
        while True:
            with BatchSync(self.mesh, all_replicas=True, all_stages=True) as roll:
                # Within the roll call, as a dataset or collator may fail on one replica alone: on a damaged image, say.
                batches = list(islice(source, 1))
                for batch in batches:
                    room = self._take_room(batch)
                    self._count_items(batch, roll)
            if not batches:
                return
            self._longest_batch = max(self._longest_batch, *roll.counts.real)
            yield batches[0], room, roll.counts.total, roll.targets

    def _count_items(self, batch: Any, roll: BatchSync) -> None:
        """Leaves in `roll.targets` this rank's part of what the loss is a mean over."""
        count_batch(self._backbone, _labelled_arguments(batch), roll)

    def _take_room(self, batch: Any) -> int:
        """How many tokens the batch would hold if it were packed without a gap."""
        tokens = next((batch[name] for name in ("input_ids", "inputs_embeds") if batch.get(name) is not None), None)
        return math.prod(tokens.shape[:2]) if isinstance(tokens, Tensor) else 0


def _start_worker(workers: int, dp_rank: int, worker: int) -> None:
    serve_only_the_rank()
    seed_worker(worker, num_workers=workers, rank=dp_rank)


def _labelled_arguments(batch: Any) -> dict[str, Any]:
    arguments = {name: value for name, value in batch.items() if value is not None}
    if not Request.of(arguments).loss:
        raise BatchError(
            f"A batch has no labels, only {', '.join(arguments)}. Have the collator add labels: "
            "a copy of input_ids, with -100 where a token is not to be learned."
        )
    return arguments


def _is_arrow_dataset(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)
