"""A check fails when seqshard is made wrong on purpose."""

from dataclasses import replace

import pytest
import torch

from seqshard.parallel.layout import Layout, Spans
from seqshard.patches import batch, head
from seqshard.patches.families.base import Family
from seqshard.recipe.schema import ModelSection
from seqshard.verification.compare import compare
from seqshard.verification.subject import Subject
from seqshard.verification.tiny import shrink
from tests.support.models import tiny_config

PACKED = {"packed", "packed at an edge", "padded"}
WITH_TARGETS = PACKED | {"shard without targets"}


def labels_rolled_within_the_shard(patch):
    def targets(ids, labels, backend, *, layout, shift_labels):
        return torch.nn.functional.pad(layout.shard(labels, -100)[1:], (0, 1), value=-100)

    patch.setattr(batch, "compute_rolled_labels", targets)


def attention_across_documents(patch):
    cut = Layout.cut

    def as_one_document(documents, mesh, device):
        layout = cut(documents, mesh, device)
        return replace(layout, spans=Spans.of([sum(layout.spans.lengths)], device))

    patch.setattr(Layout, "cut", as_one_document)


def one_target_too_many(patch):
    patch.setattr(head, "loss_divisor", lambda count, given: count + 1)


def scale_gradients(patch, factor):
    total = head.sum_over_ranks

    def scaled(local, mesh):
        return total(local.detach() + factor * (local - local.detach()), mesh)

    patch.setattr(head, "sum_over_ranks", scaled)


def gradients_averaged_over_shards(patch):
    scale_gradients(patch, 0.5)


def gradients_off_by_as_little_as_rounding(patch):
    scale_gradients(patch, 1.001)


def a_small_fault_in_a_kernel(patch):
    """The run in fp64 uses the torch backend, and does not have it."""
    total = head.sum_over_ranks

    def scaled(local, mesh):
        return total(local + (local.dtype != torch.float64) * 1e-3 * (local - local.detach()), mesh)

    patch.setattr(head, "sum_over_ranks", scaled)


def no_aux_loss(patch):
    patch.setattr(Family, "balance_coefficient", lambda self, model: 0.0)


def nan_without_a_target(patch):
    summed = head.summed_loss
    patch.setattr(
        head,
        "summed_loss",
        lambda parts, targets, settings: summed(parts, targets, settings) * (1 if (targets >= 0).any() else torch.nan),
    )


def verdict_with(mesh, fault, model_type):
    with pytest.MonkeyPatch.context() as patch:
        if fault is not None:
            fault(patch)
        return compare(mesh, Subject(tiny_config(model_type), ModelSection(name=model_type), 48))


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen2_vl"])
def test_without_a_fault_every_batch_passes(ranks, model_type):
    first, second = ranks(sp=2).run(verdict_with, None, model_type)
    assert first == second and first.status == "exact"
    images = {"images"} if model_type == "qwen2_vl" else set()
    assert {one.batch for one in first.comparisons} == WITH_TARGETS | {"empty shard"} | images


def test_one_rank_can_be_checked(ranks):
    assert ranks().run(verdict_with, None, "llama")[0].status == "exact"


def test_dynamic_rope_acts_in_a_tiny_model(ranks):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = shrink(tiny_config("llama", rope_parameters=rope, max_position_embeddings=4096))
    assert config.max_position_embeddings == 16
    assert ranks(sp=2).run(compare, Subject(config, ModelSection(name="llama"), 48))[0].status == "exact"


@pytest.mark.parametrize(
    ("fault", "model_type", "failing"),
    [
        (labels_rolled_within_the_shard, "llama", PACKED),
        (attention_across_documents, "llama", PACKED),
        (one_target_too_many, "llama", WITH_TARGETS),
        (gradients_averaged_over_shards, "llama", WITH_TARGETS),
        (gradients_off_by_as_little_as_rounding, "llama", WITH_TARGETS),
        (a_small_fault_in_a_kernel, "llama", WITH_TARGETS),
        (no_aux_loss, "mixtral", WITH_TARGETS | {"empty shard"}),
        (nan_without_a_target, "llama", {"shard without targets", "empty shard"}),
    ],
)
def test_a_planted_fault_is_a_mismatch(ranks, fault, model_type, failing):
    verdict = ranks(sp=2).run(verdict_with, fault, model_type)[0]
    assert verdict.status == "mismatch" and not verdict
    assert {one.batch for one in verdict.comparisons if not one.passed} == failing
    rows = [line for line in str(verdict).splitlines() if "MISMATCH" in line and "again" not in line]
    worst = [one.parameter for one in verdict.comparisons if not one.passed]
    assert all(row.endswith(name) for row, name in zip(rows, worst, strict=True))
