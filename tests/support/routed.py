"""Steps of models with experts or recurrent layers, whose load-balancing loss and load are compared too."""

from functools import partial

import pytest
import torch

from tests.support.batches import collate
from tests.support.models import HYBRID_TYPES, MOE_TYPES
from tests.support.reference import LOSS_TOLERANCE, losses
from tests.support.steps import assert_matches_reference, sharded_step

ROUTED_TYPES = tuple(name for name in (*MOE_TYPES, *HYBRID_TYPES) if name not in ("qwen3_5", "qwen3_5_text"))
# With the replicas alone, so that a mistake in the sum over them cannot hide behind one in the SP group.
ALL_MESHES = [(2, 1), (3, 1), (4, 1), (1, 2), (1, 4), (2, 2)]


def _compare_routing(expected, model, arguments, output):
    if expected.load is None:
        assert output.aux_loss is None and output.expert_load is None
    else:
        assert output.aux_loss.item() == pytest.approx(expected.balance.item(), abs=LOSS_TOLERANCE)
        assert output.language_loss.item() == pytest.approx(
            expected.summed.item() / max(expected.targets, 1), abs=LOSS_TOLERANCE
        )
        assert output.expert_load.tolist() == expected.load.tolist()


def _routed_step(mesh, model, batches, routing, **options):
    model.register_forward_hook(partial(_compare_routing, routing))
    return sharded_step(mesh, model, batches, **options)


def assert_matches_with_routing(ranks, model, *replicas, **options):
    """The loss, the load-balancing loss, the load and every gradient."""
    with torch.no_grad():
        routing = losses(model, [document for part in replicas for document in part])
    assert_matches_reference(ranks, model, *replicas, step=_routed_step, routing=routing, **options)


def over_replicas(documents, dp):
    return [documents[replica::dp] for replica in range(dp)]


def batches_of(replicas):
    return [collate(documents)[0] for documents in replicas]
