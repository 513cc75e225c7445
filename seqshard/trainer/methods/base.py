"""What the trainers for preferences and rewards share: their examples, their companions and their logs."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainingArguments

from seqshard.data.in_memory import Examples
from seqshard.data.packing import Row
from seqshard.loss.labels import IGNORE_INDEX, compute_rolled_labels
from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.pipeline import from_last_stage
from seqshard.trainer.methods.dropout import Disabled, Dropout
from seqshard.trainer.methods.settings import default_learning_rate
from seqshard.trainer.trainer import Trainer

_SFT_LOGS = ("packing_efficiency", "language_loss")


class ExampleSource(Protocol):
    @property
    def tokenizer(self) -> Any: ...

    @property
    def row(self) -> Callable[[Any], Row]: ...

    @property
    def collate(self) -> Callable[[Sequence[Row]], dict[str, Any]]: ...


class MethodTrainer(Trainer):
    """Its datasets hold records, in the formats of docs/data.md, and `processing_class` tokenizes them."""

    _kind: ClassVar[Literal["pairs", "prompts"]]
    _method: ClassVar[str]
    _settings: Any

    def __init__(
        self,
        model: nn.Module,
        args: Any = None,
        *,
        disable_dropout: Disabled = True,
        _examples: ExampleSource | None = None,
        **options: Any,
    ) -> None:
        if disable_dropout not in (True, False, "model", "lora"):
            raise ValueError(f'disable_dropout is {disable_dropout!r}. Pass True, False, "model" or "lora".')
        if options.pop("data_collator", None) is not None:
            raise ValueError(f"{type(self).__name__} forms its own batches. Leave data_collator out.")
        check_model_and_arguments(type(self), model, args)
        if options.get("processing_class") is None:
            raise ValueError(f"{type(self).__name__} tokenizes its records. Pass the tokenizer as processing_class.")
        self._examples: ExampleSource = _examples or Examples(options["processing_class"], self._kind)
        # The same arguments may go on to another method's trainer.
        args = copy(args) if args is not None and _is_unset(args.learning_rate) else args
        super().__init__(model, args, _Batcher(self._examples.row, self._join_rows()), **options)
        self._means = Means(self.mesh)
        self._disabled_dropout, self._dropout = disable_dropout, Dropout(self.model, disable_dropout)
        if _is_unset(self.args.learning_rate) and self.optimizer is None:
            self._set_learning_rate(default_learning_rate(self._method, hasattr(self.model, "peft_config")))

    def _set_learning_rate(self, rate: float) -> None:
        self.args.learning_rate = rate
        plugin = self.accelerator.state.deepspeed_plugin
        for section in ("optimizer", "scheduler") if plugin is not None else ():
            settings = plugin.deepspeed_config.get(section, {}).get("params", {})
            settings |= {name: rate for name, value in settings.items() if _is_unset(value)}  # those that were "auto"

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._dropout = Dropout(self.model, self._disabled_dropout)
        if self._dropout:
            say_once(f"{self._method} trains without this model's dropout, which would add noise to what it compares.")
        return super()._prepare_for_training(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._dropout.off():
            return super().training_step(*args, **kwargs)

    def _loss(self, model: nn.Module, inputs: dict[str, Any], items: Tensor | int | None) -> tuple[Tensor, Any]:
        """A forward's part of the step's loss, which is a mean over `items`, and the model's outputs."""
        raise NotImplementedError

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        loss, outputs = self._loss(model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _method_settings(self) -> dict[str, Any]:
        return self._settings.model_dump(mode="json")

    def _join_rows(self) -> Callable[[Sequence[Row]], Any]:
        """What the data loader makes of a batch's rows."""
        return self._examples.collate

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator

    def _read_meters(self) -> dict[str, float]:
        logs = super()._read_meters()
        # Batches are never padded, and the loss is not the language model's.
        return {name: logs[name] for name in logs if name not in _SFT_LOGS} | self._means.read()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        in_training, self._means = self._means, Means(self.mesh)
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self._means = in_training


def _is_unset(rate: Any) -> bool:
    """Only the default is that very object. A rate that the user gives is another, even if it is equal."""
    return rate is TrainingArguments.learning_rate


def check_model_and_arguments(trainer: type, model: Any, args: Any) -> None:
    """For what TRL's trainers of the same names take."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Load it with from_pretrained, and pass the result.")
    if any(cls.__module__.partition(".")[0] == "trl" for cls in type(args).__mro__):
        raise ValueError(
            f"{trainer.__name__} would ignore the settings in TRL's {type(args).__name__}. Pass transformers' "
            "TrainingArguments, and the method's settings as keyword arguments: docs/rl.md."
        )


@dataclass(frozen=True)
class _Batcher:
    row: Callable[[Any], Row]
    join: Callable[[Sequence[Row]], Any]

    def __call__(self, records: Sequence[Any]) -> Any:
        return self.join([self.row(record) for record in records])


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

    def read(self) -> dict[str, float]:
        """Since the last reading. Every rank must make this call."""
        return from_last_stage(self._read_stage(), self._mesh)

    def _read_stage(self) -> dict[str, float]:
        named, self._sums = self._sums, {}
        if not named:
            return {}
        dist.all_reduce(sums := torch.stack(list(named.values())), group=self._mesh.stage_group)
        return {name: total / count for name, (total, count) in zip(named, sums.tolist(), strict=True) if count}


def document_numbers(batch: dict[str, Any]) -> Tensor:
    """[tokens]: the document of each token of a collated batch, which is one row."""
    positions = batch.get("position_ids", batch["input_ids"])[0]  # an empty batch has no positions
    return (positions == 0).cumsum(0) - 1


def document_count(batch: dict[str, Any]) -> int:
    return len(document_numbers(batch).unique_consecutive())


def document_sums(values: Tensor, numbers: Tensor) -> Tensor:
    """[1, tokens] -> [documents]. In fp64, because a document may have a million tokens."""
    count = int(numbers[-1]) + 1 if len(numbers) else 0
    return values.new_zeros(count, dtype=torch.float64).index_add(0, numbers, values[0].double())


def target_mask(batch: dict[str, Any]) -> Tensor:
    """[1, tokens], aligned with `log_probs`. The collator never labels a document's first token."""
    return compute_rolled_labels(None, batch["labels"], "torch") != IGNORE_INDEX
