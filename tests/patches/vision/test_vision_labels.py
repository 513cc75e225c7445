"""Labels are rolled before they are sliced, for every vision family and backend, and the check for it can fail."""

from unittest import mock

import pytest
import torch

from seqshard import compute_rolled_labels
from tests.support.batches import collate
from tests.support.models import tiny
from tests.support.reference import reference_step
from tests.support.samples import Image, Video, sample
from tests.support.steps import assert_same_step, both_backends, both_exchanges, ranks_of_tokens, sharded_step
from tests.support.vision import VISION_TYPES

SP = 3


def unsliced(input_ids, labels, backend_name, *, layout, shift_labels):
    return compute_rolled_labels(input_ids, labels, backend_name)[0]


def first_slice_on_every_rank(input_ids, labels, backend_name, *, layout, shift_labels):
    """Unsliced labels, under a head that reads only as many as it has rows."""
    return compute_rolled_labels(input_ids, labels, backend_name)[0, : len(layout.shard(labels))]


def rolled_after_slicing(input_ids, labels, backend_name, *, layout, shift_labels):
    return compute_rolled_labels(None, layout.shard(labels)[None], backend_name)[0]


def step_with(mesh, roll, *arguments, **options):
    with mock.patch("seqshard.patches.batch.compute_rolled_labels", roll):
        try:
            return sharded_step(mesh, *arguments, **options)
        except IndexError as error:
            return str(error)


def edge_case(model_type, exchange):
    """All targets but two are labels that another rank holds than the one that predicts them."""
    document = sample(model_type, "ab", Image(2, 3), "cd", Video(2, 2, 2), "efg")
    edges = 1 + ranks_of_tokens([len(document)], SP, exchange).diff().nonzero()[:, 0]
    kept = torch.tensor([1, *edges, len(document) - 1])
    document.labels = torch.full_like(document.ids, -100).index_copy(0, kept, document.ids[kept])
    return tiny(model_type), document


@pytest.mark.exhaustive
@both_backends
@both_exchanges
@pytest.mark.parametrize("model_type", VISION_TYPES)
@pytest.mark.slow
def test_targets_across_shard_edges_are_kept(ranks, model_type, exchange, backend):
    model, document = edge_case(model_type, exchange)
    actual = ranks(sp=SP).run(sharded_step, model, [collate([document])[0]], backend, exchange=exchange)[0]
    assert_same_step(actual, reference_step(model, [document]))


@pytest.mark.slow
@pytest.mark.exhaustive
@both_backends
@both_exchanges
@pytest.mark.parametrize("fault", [unsliced, first_slice_on_every_rank, rolled_after_slicing])
@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_that_test_fails_for_labels_that_are_unsliced_or_rolled_late(ranks, model_type, fault, exchange, backend):
    model, document = edge_case(model_type, exchange)
    actual = ranks(sp=SP).run(step_with, fault, model, [collate([document])[0]], backend, exchange=exchange)[0]
    if isinstance(actual, str):  # not if the targets are as many as a rank's rows, which the head then takes unread
        assert fault is unsliced and "index out of range" in actual
    else:
        with pytest.raises(AssertionError):
            assert_same_step(actual, reference_step(model, [document]))
