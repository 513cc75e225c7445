"""The two heads of distillation. A batch goes through the teacher, and then through the student:

    distillation = Distillation(divergence)
    teacher(**tokens, **{TEACHER_ARGUMENT: distillation})
    student(**tokens, labels=labels, **{STUDENT_ARGUMENT: distillation}).loss

The teacher builds no logits. It leaves what they are computed from, and the student's fused head takes that over.
"""

import zlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from seqshard.errors import BatchError
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.distillation import Divergence, TeacherLogits, summed_divergence
from seqshard.loss.router_aux import RouterStats
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype
from seqshard.parallel.sync import BatchSync
from seqshard.patches.arguments import DECODER_ARGUMENTS, LABELS
from seqshard.patches.batch import Shard
from seqshard.patches.device_map import to_module
from seqshard.patches.head import Decoded, FusedHead, FusedOutput, Head, head_settings, run_in_head

TEACHER_ARGUMENT, STUDENT_ARGUMENT = "seqshard_teacher", "seqshard_student"


# Not a dataclass or a dict: DDP and FSDP2 rebuild those.
class Distillation:
    """Of one batch. `copies_head` is for a teacher whose weights are gathered only during its call."""

    def __init__(self, divergence: Divergence, copies_head: bool = False) -> None:
        self.divergence, self.copies_head = divergence, copies_head
        self.is_causal = True
        """Whether the teacher gives equal logits after equal prefixes."""
        self.taught: tuple[TeacherLogits, Layout] | None = None
        """For this rank's tokens in the teacher's layout. At pp > 1, only the last stage has it."""


class TeacherHead(Head):
    known_arguments = DECODER_ARGUMENTS | {TEACHER_ARGUMENT}
    takes_router_flag = False
    runs_on_shard = is_fused = spans_replicas = True

    def __init__(self, model: PreTrainedModel, arguments: dict[str, Any]) -> None:
        super().__init__(model, arguments)
        self._distillation: Distillation = arguments[TEACHER_ARGUMENT]

    def prepare(self, shard: Shard, sync: BatchSync) -> None:
        super().prepare(shard, sync)
        self._distillation.is_causal = self._patch.family.is_causal(shard.layout.documents)

    def start(self, sync: BatchSync) -> RouterStats | None:
        return None

    def on_shard(self, decoded: Decoded) -> None:
        module = self.model.get_output_embeddings()
        run_in_head(module, to_module(decoded.hidden, module), self._keep)

    def _keep(self, projection: Projection) -> Tensor:
        features, dtype = projection.terms[0].features, matmul_dtype(*projection.terms[0])

        def kept(weight: Tensor) -> Tensor:
            return weight.detach().to(dtype, copy=True) if self._distillation.copies_head else weight.detach()

        terms = [Term(term.features.detach().to(dtype), kept(term.weight)) for term in projection.terms]
        own = Projection(terms, None if projection.bias is None else kept(projection.bias))
        transform = head_settings(self.model, features.device).transform
        self._distillation.taught = TeacherLogits(own, transform, dtype), self.layout
        return features.new_zeros(())

    def output(self, decoded: Decoded) -> FusedOutput:
        return FusedOutput()


class StudentHead(FusedHead):
    known_arguments = DECODER_ARGUMENTS | {STUDENT_ARGUMENT, *LABELS, "num_items_in_batch", "accumulation_steps"}

    def check(self) -> None:
        """The model's own loss is not used."""

    def prepare(self, shard: Shard, sync: BatchSync) -> None:
        super().prepare(shard, sync)
        self._distillation: Distillation = self.arguments[STUDENT_ARGUMENT]
        if shard.layout.tree is not None and not self._distillation.is_causal:
            raise BatchError(
                "With these position_ids the teacher's tokens see later ones, so documents that begin alike do not "
                "have the same targets there. Start each document's positions at 0, or set share_prefixes=False."
            )
        sync.objective = 1 + zlib.crc32(repr(self._distillation.divergence).encode())

    def on_shard(self, decoded: Decoded) -> Tensor:
        targets, module = self._targets, self._module
        rows = targets.rows_of(to_module(decoded.hidden, module))
        compute = partial(
            summed_divergence,
            teacher=self._teacher_for_rows(rows.device),
            targets=targets.ids,
            settings=self._settings,
            divergence=self._distillation.divergence,
        )
        self._local_sum = run_in_head(module, rows, compute)
        return self._local_sum

    def _teacher_for_rows(self, device: torch.device) -> TeacherLogits:
        # Let go of here, because a trainer may hold the batch until its step ends.
        taught, self._distillation.taught = self._distillation.taught, None
        assert taught is not None
        (teacher, layout), bias = taught, taught[0].projection.bias
        terms = [
            Term(self._targets.rows_from(layout, features.to(device)), weight.to(device))
            for features, weight in teacher.projection.terms
        ]
        return teacher._replace(projection=Projection(terms, None if bias is None else bias.to(device)))
