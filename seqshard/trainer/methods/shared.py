"""What the trainers for pairs and for responses share: their arguments, their batches and their logs.

Their datasets hold records, in the formats of docs/data.md, which `processing_class` tokenizes.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainingArguments

from seqshard.data.in_memory import Examples
from seqshard.data.packing import Row
from seqshard.loss.labels import IGNORE_INDEX, compute_rolled_labels
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.pipeline import from_last_stage
from seqshard.patches.state import shadowed
from seqshard.trainer.methods.settings import default_learning_rate
from seqshard.trainer.metrics import Mean
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.trainer import Trainer

# Batches are never padded, and the loss is not the language model's.
_SFT_LOGS = ("packing_efficiency", "language_loss")
IS_REJECTED = "seqshard_is_rejected"
"""A batch's key for [1, tokens]: which side of its pair each token is on. The model does not take it."""


def check_trainer_arguments(
    trainer: type, model: Any, args: Any, options: dict[str, Any], reads_records: bool = True
) -> None:
    """Refuses what TRL's trainers of the same names take, and these do not."""
    if reads_records and options.get("data_collator") is not None:
        raise ValueError(f"{trainer.__name__} forms its own batches. Leave data_collator out.")
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Load it with from_pretrained, and pass the result.")
    if any(cls.__module__.partition(".")[0] == "trl" for cls in type(args).__mro__):
        raise ValueError(
            f"{trainer.__name__} would ignore the settings in TRL's {type(args).__name__}. Pass transformers' "
            "TrainingArguments, and the method's settings as keyword arguments: docs/rl.md."
        )
    if reads_records and options.get("processing_class") is None:
        raise ValueError(f"{trainer.__name__} tokenizes its records. Pass the tokenizer as processing_class.")


def own_arguments(args: Any) -> Any:
    """A copy, if the method's learning rate will be written into it: `args` may go on to another method's trainer."""
    return copy(args) if args is not None and _is_unset(args.learning_rate) else args


def set_default_learning_rate(trainer: Trainer, method: str) -> None:
    if not _is_unset(trainer.args.learning_rate) or trainer.optimizer is not None:
        return
    trainer.args.learning_rate = rate = default_learning_rate(method, hasattr(trainer.model, "peft_config"))
    plugin = trainer.accelerator.state.deepspeed_plugin
    for section in ("optimizer", "scheduler") if plugin is not None else ():
        settings = plugin.deepspeed_config.get(section, {}).get("params", {})
        settings |= {name: rate for name, value in settings.items() if _is_unset(value)}  # those that were "auto"


def _is_unset(rate: Any) -> bool:
    """Only the default is that very object. A rate that the user gives is another, even if it is equal."""
    return rate is TrainingArguments.learning_rate


@dataclass(frozen=True)
class RowExamples:
    """Stands in for `Examples` where the datasets hold rows already, as a recipe's do."""

    tokenizer: Any
    collate: Callable[[Sequence[Row]], Batch]
    text_tokens: Collection[int] = ()
    """Special tokens that a reward is to see in a response's text."""
    row = list


ExampleSource = Examples | RowExamples


@dataclass(frozen=True)
class RecordCollator:
    row: Callable[[Any], Row]
    join: Callable[[Sequence[Row]], Any]

    def __call__(self, records: Sequence[Any]) -> Any:
        return self.join([self.row(record) for record in records])


def without_sft_logs(logs: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if name not in _SFT_LOGS}


class Means:
    """Means over the last stage's ranks, which all add under the same names. Copies on other ranks cancel out."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._device = mesh, mesh.device
        self._sums: dict[str, Tensor] = {}

    def add(self, **values: Tensor) -> None:
        for name, some in values.items():
            self.add_sum(name, some.detach().sum(dtype=torch.float64), some.numel())

    def add_sum(self, name: str, total: Tensor, count: Tensor | int) -> None:
        sums = self._sums.setdefault(name, torch.zeros(2, dtype=torch.float64, device=self._device))
        sums[0] += total.to(self._device)
        sums[1] += count

    def apart(self) -> AbstractContextManager[None]:
        """For an evaluation, which may come between two readings of training."""
        return shadowed(self, "_sums", {})

    def read(self) -> dict[str, float]:
        return {name: mean.value for name, mean in self.take().items()}

    def take(self) -> dict[str, Mean]:
        """Since the last reading. Every rank must make this call."""
        return from_last_stage(self._read_stage(), self._mesh)

    def _read_stage(self) -> dict[str, Mean]:
        named, self._sums = self._sums, {}
        if not named:
            return {}
        dist.all_reduce(sums := torch.stack(list(named.values())), group=self._mesh.stage_group)
        return {name: Mean(total, count) for name, (total, count) in zip(named, sums.tolist(), strict=True) if count}


def document_numbers(batch: Batch) -> Tensor:
    """[tokens]: the document of each token of a collated batch, which is one row."""
    positions = batch["position_ids" if "position_ids" in batch else "input_ids"][0]  # an empty batch has no positions
    return (positions == 0).cumsum(0) - 1


def collate_pairs(collate: Callable[[Sequence[Row]], Batch], rows: Sequence[Row]) -> Batch:
    """A response with forks is several documents to the model, so then `IS_REJECTED` shows where each ends."""
    batch, responses = collate(rows), [response for row in rows for response in row]
    if not any(response.forks for response in responses):
        return batch
    paths = torch.tensor([len(response.forks) + 1 for response in responses])
    is_rejected = (torch.arange(len(responses)) % 2 == 1).repeat_interleave(paths)
    return batch | {IS_REJECTED: is_rejected[document_numbers(batch)][None]}


def response_numbers(batch: Batch) -> Tensor:
    """[tokens]: the response of each token of a batch of pairs. The chosen ones are even."""
    if IS_REJECTED not in batch:
        return document_numbers(batch)
    return batch[IS_REJECTED][0].diff(prepend=batch[IS_REJECTED][0, :1]).cumsum(0)


def response_sums(values: Tensor, numbers: Tensor) -> Tensor:
    """[1, tokens] -> [responses]. In fp64, because a response may have a million tokens."""
    count = int(numbers[-1]) + 1 if len(numbers) else 0
    return values.new_zeros(count, dtype=torch.float64).index_add(0, numbers, values[0].double())


def target_mask(batch: Batch) -> Tensor:
    """[1, tokens], aligned with `log_probs`. The collator never labels a document's first token."""
    return compute_rolled_labels(None, batch["labels"], "torch") != IGNORE_INDEX
