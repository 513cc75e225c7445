"""Training on pairs of a chosen and a rejected response: DPO, and reward models."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.trainer_utils import align_special_tokens

from seqshard.data.in_memory import Examples, Kind
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import CountedBatch
from seqshard.patches.dropout import Disabled, Dropout
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.routers import add_aux_loss
from seqshard.patches.state import patch_of
from seqshard.patches.structure import head_of, is_saved_classifier, transformers_model
from seqshard.trainer.methods.frozen import reference_for
from seqshard.trainer.methods.reference_cache import Forwards, ReferenceCache
from seqshard.trainer.methods.rewards import check_one_score, classifier_inputs
from seqshard.trainer.methods.settings import DPOSettings, RewardSettings, take_settings
from seqshard.trainer.methods.shared import (
    IS_REJECTED,
    ExampleSource,
    Means,
    RecordCollator,
    check_trainer_arguments,
    collate_pairs,
    own_arguments,
    response_numbers,
    response_sums,
    set_default_learning_rate,
    target_mask,
    without_sft_logs,
)
from seqshard.trainer.metrics import Mean
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.trainer import Trainer

_REFERENCE = "seqshard_reference"


class PairTrainer(Trainer):
    """In a batch, each chosen response is followed by its rejected one. The loss is the mean over a step's pairs."""

    _reads_records = True
    _is_supervised = False
    _method: ClassVar[str]
    _records: ClassVar[Kind] = "pairs"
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
        check_trainer_arguments(type(self), model, args, options)
        examples = _examples or Examples(options["processing_class"], self._records)
        options["data_collator"] = RecordCollator(examples.row, partial(collate_pairs, examples.collate))
        super().__init__(model, own_arguments(args), **options)
        set_default_learning_rate(self, self._method)
        self._dropout, self._means = Dropout(self.model, disable_dropout), Means(self.mesh)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._dropout = self._dropout.renewed(self.model, self._method)
        return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], int]:
        with self._dropout.off():  # as in the forwards, for what a batch shares depends on it
            return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._dropout.off():
            return super().training_step(*args, **kwargs)

    def _count_items(self, batch: Any, sync: BatchSync) -> CountedBatch:
        counted = super()._count_items(batch, sync)
        sync.targets = len(response_numbers(batch).unique_consecutive()) // 2 if self.mesh.sp_rank == 0 else 0
        return counted

    def _mean(self, losses: Tensor, rewards: Tensor, pair_count: Tensor | int | None) -> Tensor:
        """This replica's part, such that the mean over replicas is the step's. `rewards` is [pairs, 2]."""
        chosen, rejected = rewards.unbind(1)
        self._means.add(
            accuracy=chosen > rejected, margin=chosen - rejected, chosen_reward=chosen, rejected_reward=rejected
        )
        scale = 1 / max(len(losses), 1) if pair_count is None else self.mesh.dp_size / max(int(pair_count), 1)
        return (losses.sum() * scale).float()

    def _evaluate_batches(self, dataloader: Any) -> dict[str, Mean]:
        with self._means.apart():
            return {"loss": self._mean_loss(dataloader), **self._means.take()}

    def _read_meters(self) -> dict[str, float]:
        return without_sft_logs(super()._read_meters()) | self._means.read()

    def _method_settings(self) -> dict[str, Any]:
        return self._settings.model_dump(mode="json")


class DPOTrainer(PairTrainer):
    """Direct preference optimisation. Takes `Trainer`'s arguments, and the settings in docs/rl.md."""

    _method = "dpo"

    def __init__(
        self, model: nn.Module, args: Any = None, *, reference_model: nn.Module | None = None, **options: Any
    ) -> None:
        self._settings = take_settings(DPOSettings, options)
        super().__init__(model, args, **options)
        self._reference = reference_for(self, reference_model)
        # Apart, so that no step depends on whether an evaluation has run.
        self._trained_pairs, self._evaluated_pairs = (ReferenceCache(self._reference, self.sharding) for _ in range(2))
        self.checkpointer.method_state = self._trained_pairs

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._reference.settle()
        return super().evaluate(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs, beta = dict(inputs), self._settings.beta
        if _REFERENCE in inputs:
            reference = inputs.pop(_REFERENCE)
        else:
            (reference,) = self._reference_sums([inputs], lambda batches: list(map(self._run_reference, batches)))
        outputs, numbers = model(**_for_log_probs(inputs), return_dict=True), response_numbers(inputs)
        log_ratios = (response_sums(outputs.log_probs, numbers) - send_ahead(reference, numbers.device)).view(-1, 2)
        margins = log_ratios[:, 0] - log_ratios[:, 1]
        if self._settings.loss == "sigmoid":
            losses = -F.logsigmoid(beta * margins)
        elif self._settings.loss == "hinge":
            losses = F.relu(1 - beta * margins)
        else:
            per_token = log_ratios / response_sums(target_mask(inputs), numbers).view(-1, 2)
            losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)).square()
        loss = self._mean(losses, beta * log_ratios, num_items_in_batch)
        if self._router_log is not None and self.model.training:
            self._router_log.add(outputs, self._forwards_with_tokens)
        loss = add_aux_loss(loss, outputs.aux_loss, transformers_model(self.model), 1 / self._forwards_with_tokens)
        return (loss, outputs) if return_outputs else loss

    def _before_stages(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        forwards = partial(self.sharding.run_forwards, self._reference.model, compute=self._run_reference)
        found = self._reference_sums(batches, forwards)
        return [{**batch, _REFERENCE: sums} for batch, sums in zip(batches, found, strict=True)]

    def _reference_sums(self, batches: Sequence[Batch], forwards: Forwards) -> Sequence[Any]:
        # Dynamic RoPE and LongRoPE follow a batch's longest document, so there a pair's sums depend on the others.
        follows_batch = patch_of(transformers_model(self._reference.model)).length_dependent_rotaries
        if follows_batch or (self.model.training and self.state.num_train_epochs <= 1):
            return forwards(batches)
        return (self._trained_pairs if self.model.training else self._evaluated_pairs)(batches, forwards)

    def _run_reference(self, batch: Batch) -> Tensor:
        inputs = self._inference_inputs(batch)
        return response_sums(self._reference(_for_log_probs(inputs)).log_probs, response_numbers(inputs))


def _for_log_probs(batch: Batch) -> Batch:
    return {name: values for name, values in batch.items() if name != IS_REJECTED} | {"output_log_probs": True}


class RewardTrainer(PairTrainer):
    """Trains a sequence classifier with one label by the Bradley-Terry loss. See docs/rl.md."""

    _method = "reward"
    _records = "scored pairs"
    _trains_classifier = True

    def __init__(self, model: nn.Module, args: Any = None, **options: Any) -> None:
        self._settings = take_settings(RewardSettings, options)
        super().__init__(model, args, **options)
        check_one_score(self.model)
        inner = transformers_model(self.model)
        with full_structure(inner):
            is_kept = is_saved_classifier(inner.config) or hasattr(head_of(inner), "modules_to_save")
        if hasattr(self.model, "peft_config") and not is_kept:
            raise ValueError(
                "The model's score head is new and random, but the adapter would be saved without it. "
                'Pass task_type="SEQ_CLS" in the LoraConfig.'
            )
        # train() does this too. The pad token decides where a document is scored, also in an evaluation before it.
        align_special_tokens(self.model, self.processing_class)
        self._router_log = None

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**classifier_inputs(inputs), return_dict=True)
        rewards = outputs.logits.float().view(-1, 2)
        losses = -F.logsigmoid(rewards[:, 0] - rewards[:, 1])
        losses = losses + self._settings.center_coefficient * rewards.sum(1).square()
        loss = self._mean(losses, rewards, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss
