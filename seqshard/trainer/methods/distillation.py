"""Distillation over the full vocabulary, on a dataset or on the student's own samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.data.in_memory import Examples
from seqshard.loss.backends.select import check_distils
from seqshard.loss.distillation import Divergence
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.distillation import STUDENT_ARGUMENT
from seqshard.patches.experts import routed_experts
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.prefixes import shares_prefixes
from seqshard.patches.structure import transformers_model
from seqshard.trainer.methods.batching import in_forwards
from seqshard.trainer.methods.online import EXPERIENCE, Experience, OnlineTrainer
from seqshard.trainer.methods.responses import Response, collated
from seqshard.trainer.methods.settings import POLICY_GRADIENT_SETTINGS, DistillSettings, OnlineSettings, take_settings
from seqshard.trainer.methods.shared import (
    RecordCollator,
    check_trainer_arguments,
    own_arguments,
    set_default_learning_rate,
)
from seqshard.trainer.methods.teacher import Teacher
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.trainer import Trainer

_SAMPLING_ARGUMENTS = ("engine", "tools", "environment_factory", "rollout_func", "disable_dropout")


class DistillationTrainer(Trainer):
    """Takes `Trainer`'s arguments, and the settings in docs/distillation.md.

    The datasets hold records in the formats of SFT, or whatever a `data_collator` takes. With `on_policy=True` they
    hold prompts, which the student answers as in GRPO. `teacher_tokenizer` defaults to the one saved with the teacher.
    """

    _is_supervised = False

    def __init__(
        self, model: nn.Module, args: Any = None, *, teacher: nn.Module, teacher_tokenizer: Any = None, **options: Any
    ) -> None:
        self._settings = settings = take_settings(DistillSettings, options)
        for mistake in settings.mistakes():
            raise ValueError(mistake)
        if not isinstance(teacher, nn.Module):
            raise ValueError(f"teacher is a {type(teacher).__name__}. Load it with from_pretrained, and pass that.")
        with full_structure(inner := transformers_model(teacher)):
            self._has_frozen_experts = bool(routed_experts(inner))
        if settings.on_policy:
            self.__class__ = _sampling(type(self))
        else:
            self._read_dataset(model, args, options)
        super().__init__(model, own_arguments(args), **options)
        set_default_learning_rate(self, "distill")
        check_distils(self._patch.loss_backend)
        divergence = Divergence(settings.resolved_beta, settings.temperature, settings.cross_entropy_weight)
        self._teacher = Teacher(teacher, teacher_tokenizer, self, divergence)
        if isinstance(self, OnlineTrainer):
            self._sampler.suppress(self._teacher.unreadable)

    def _read_dataset(self, model: nn.Module, args: Any, options: dict[str, Any]) -> None:
        if given := sorted(options.keys() & {*OnlineSettings.model_fields, *_SAMPLING_ARGUMENTS}):
            raise ValueError(f"{given[0]} is for a student that samples. Pass on_policy=True, or leave it out.")
        self._reads_records = options.get("data_collator") is None
        check_trainer_arguments(type(self), model, args, options, reads_records=self._reads_records)
        if self._reads_records:
            examples = Examples(options["processing_class"], "samples")
            options["data_collator"] = RecordCollator(examples.row, examples.collate)

    def _before_stages(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        return [{**batch, STUDENT_ARGUMENT: one} for batch, one in zip(batches, self._teacher(batches), strict=True)]

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inputs = {name: value for name, value in inputs.items() if name != EXPERIENCE}
        if STUDENT_ARGUMENT not in inputs:
            (inputs,) = self._before_stages([inputs])
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _method_settings(self) -> dict[str, Any]:
        own = self._settings.model_dump(mode="json") | {"beta": self._settings.resolved_beta}
        return super()._method_settings() | own


class _OnPolicy(OnlineTrainer):
    """No gradient flows through the sampling, so whichever engine or weights sampled, no target is weighted."""

    _method = "distill"
    _is_rewarded = False

    def __init__(self, model: nn.Module, args: Any = None, **options: Any) -> None:
        if given := sorted(options.keys() & {*POLICY_GRADIENT_SETTINGS, "rewards", "reference_model"}):
            raise ValueError(
                f"{given[0]} is for GRPO and PPO. Distillation's only loss is the teacher's. Leave it out."
            )
        super().__init__(model, args, **{"num_samples": 1, "temperature": self._settings.temperature, **options})

    def _experience(self, batches: list[Batch], signals: list[Tensor]) -> list[Experience]:
        """Empty. There is no ratio, and the teacher runs just before each forward, to hold only its hidden states."""
        return [Experience(torch.zeros(1, 0), old_log_probs=torch.zeros(1, 0)) for _ in batches]

    def _score(self, responses: list[Response], is_training: bool) -> Tensor:
        if not is_training:
            self._add_loss([one for one in responses if one.stopped or not self._online.mask_truncated])
        return super()._score(responses, is_training)

    def _add_loss(self, responses: list[Response]) -> None:
        sizes = self._batching(is_training=False).sizes(responses, shares_prefixes(transformers_model(self.model)))
        parts = in_forwards(responses, sizes, max(from_all_ranks(len(sizes))))
        for drawn in self._draw(collated(some, self._examples) for some in parts):
            loss, _ = self._batch_loss(iter([drawn.items]), self._without_aux_loss(drawn.batch))
            self._means.add_sum("loss", loss.double() * drawn.items, drawn.items)


def _sampling(cls: type) -> type:
    """`cls`, which may be a script's subclass, on the loop of `OnlineTrainer`."""
    return type(cls.__name__, (cls, _OnPolicy), {"__module__": cls.__module__})
