"""A check fails when seqshard is made wrong on purpose."""

from dataclasses import replace
from itertools import chain

import pytest
import torch

from seqshard.loss.targets import TreeRows
from seqshard.parallel.layout import Layout, Spans
from seqshard.patches import batch, head
from seqshard.patches.families.base import Family
from seqshard.patches.vision import identity
from seqshard.recipe.schema import ModelSection
from seqshard.verification import tiny
from seqshard.verification.compare import compare
from seqshard.verification.subject import Subject
from seqshard.verification.tiny import randomise, shrink
from tests.support.models import tiny_config


def in_each_scheme(name):
    return {name, f"{name} (keys travel)", f"{name} (split by heads)"}


PACKED = in_each_scheme("packed") | {"packed at an edge", "one token over an edge", "padded"}
FORKS = in_each_scheme("forks")
WITH_TARGETS = PACKED | FORKS | {"shard without targets"}


def labels_rolled_within_the_shard(patch):
    def targets(ids, labels, backend, *, layout, shift_labels):
        return torch.nn.functional.pad(layout.shard(labels, -100)[1:], (0, 1), value=-100)

    patch.setattr(batch, "compute_rolled_labels", targets)


def attention_across_documents(patch):
    cut = Layout.cut

    def as_one_document(documents, mesh, device, tree, freedom):
        layout = cut(documents, mesh, device, None, freedom)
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


def a_family_that_ignores_the_fork(patch):
    """It numbers a branch's tokens as if the branch were a document."""
    shard_inputs = Family.shard_inputs

    def from_each_span(self, inputs, layout):
        positions = layout.spans.places[1][None, [*chain(*layout.shards[layout.mesh.sp_rank])]]
        return shard_inputs(self, inputs, layout) | {"position_ids": positions}

    patch.setattr(Family, "shard_inputs", from_each_span)


def a_family_that_takes_a_shard_for_contiguous(patch):
    """It counts the positions on from the shard's first, up to the next document or fork."""
    shard_inputs = Family.shard_inputs

    def counted_on(self, inputs, layout):
        shards = shard_inputs(self, inputs, layout)
        spans = layout.spans.places[0][[*chain(*layout.shards[layout.mesh.sp_rank])]]
        firsts = torch.searchsorted(spans, spans)
        places = torch.arange(len(spans), device=spans.device)
        return shards | {"position_ids": shards["position_ids"][..., firsts] + places - firsts}

    patch.setattr(Family, "shard_inputs", counted_on)


def a_family_that_takes_the_batchs_order(patch):
    """It slices the positions as if no document had moved."""
    shard_inputs = Family.shard_inputs

    def sliced(self, inputs, layout):
        unmoved = replace(layout, sources=layout.tree and layout.tree.sources)
        positions = shard_inputs(self, inputs, unmoved)["position_ids"]
        return shard_inputs(self, inputs, layout) | {"position_ids": positions}

    patch.setattr(Family, "shard_inputs", sliced)


def one_label_for_equal_tokens(patch):
    rows_of = TreeRows.of

    def with_the_largest_label(nodes, sources, targets):
        """Wrong only where equal tokens have two labels."""
        following = nodes.roll(-1)
        labels = torch.zeros_like(sources).scatter_reduce(0, following, targets, "amax")
        return rows_of(nodes, sources, torch.where(targets < 0, targets, labels[following]))

    patch.setattr(TreeRows, "of", with_the_largest_label)


def images_taken_for_equal(patch):
    """Only their shapes are compared."""
    patch.setattr(identity, "_in_memory", lambda item: [])


def a_rate_that_no_config_sets(patch):
    patch.setattr(tiny, "randomise", lambda model: setattr(model.model, "drop_rate", 0.1) or randomise(model))


def verdict_with(mesh, fault, model_type, length=48, sizes=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        if fault is not None:
            fault(patch)
        config = tiny_config(model_type, **(sizes or {}))
        return compare(mesh, Subject(config, ModelSection(name=model_type, **options), length))


def shared_in(verdict):
    return {one.batch: one.shared for one in verdict.comparisons if one.shared}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "qwen2_vl"])
def test_without_a_fault_every_batch_passes(ranks, model_type):
    first, second = ranks(sp=2).run(verdict_with, None, model_type)
    assert first == second and first.status == "exact"
    images = {"images", "forks with images", "video", "forks with video"} if model_type == "qwen2_vl" else set()
    assert {one.batch for one in first.comparisons} == WITH_TARGETS | {"empty shard"} | images
    # Two forks, a copy and a beginning. Then the text before another image, and that text with the same image.
    shared = dict.fromkeys(FORKS, 17 + 34 + 38 + 34)
    assert shared_in(first) == shared | ({"forks with images": 17 + 25, "forks with video": 17 + 31} if images else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "model_type", "length", "sizes"),
    [
        pytest.param(None, "gpt2", 16, {"n_positions": 20}, id="few positions"),
        pytest.param(a_rate_that_no_config_sets, "llama", 16, None, id="dropout"),
    ],
)
def test_the_forks_are_shared_in_spite_of(ranks, fault, model_type, length, sizes):
    verdict = ranks(sp=2).run(verdict_with, fault, model_type, length, sizes)[0]
    assert verdict.status == "exact" and set(shared_in(verdict)) == FORKS, str(verdict)


@pytest.mark.slow
def test_a_recipe_that_shares_nothing_is_checked_so(ranks):
    verdict = ranks(sp=2).run(verdict_with, a_family_that_ignores_the_fork, "llama", share_prefixes=False)[0]
    assert verdict.status == "exact" and not shared_in(verdict)


def test_one_rank_can_be_checked(ranks):
    assert ranks().run(verdict_with, None, "llama")[0].status == "exact"


def test_dynamic_rope_acts_in_a_tiny_model(ranks):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = shrink(tiny_config("llama", rope_parameters=rope, max_position_embeddings=4096))
    assert config.max_position_embeddings == 16
    assert ranks(sp=2).run(compare, Subject(config, ModelSection(name="llama"), 48))[0].status == "exact"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "model_type", "failing"),
    [
        (labels_rolled_within_the_shard, "llama", PACKED | {"shard without targets"}),
        (attention_across_documents, "llama", PACKED | FORKS),
        (a_family_that_ignores_the_fork, "llama", FORKS),
        (one_label_for_equal_tokens, "llama", FORKS),
        (images_taken_for_equal, "qwen2_vl", {"forks with images", "forks with video"}),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "model_type"),
    [
        (a_family_that_takes_a_shard_for_contiguous, "llama"),
        pytest.param(a_family_that_takes_the_batchs_order, "llama", marks=pytest.mark.exhaustive),
        (a_family_that_takes_the_batchs_order, "qwen3_5_text"),
    ],
)
def test_a_fault_that_only_other_shards_reveal_is_a_mismatch_unless_the_recipe_has_none(ranks, fault, model_type):
    verdict = ranks(sp=2).run(verdict_with, fault, model_type)[0]
    assert {one.batch for one in verdict.comparisons if not one.passed} >= in_each_scheme("packed"), str(verdict)
    verdict = ranks(sp=2).run(verdict_with, fault, model_type, exchange="all_to_all")[0]
    assert verdict.status == "exact" and not any("(" in one.batch for one in verdict.comparisons), str(verdict)
