"""A replica with no sequence, no target or one token hangs nothing, and its fillers count nowhere."""

import random
from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import seqshard
from seqshard.patches.experts import own_gradient_reduction
from seqshard.trainer.sharding.base import ShardingStrategy
from tests.support.batches import IDLE_REPLICAS, collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.experts import is_of_experts
from tests.support.models import HYBRID_TYPES, MOE_TYPES, model_of, tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, mean_loss
from tests.support.routed import assert_matches_with_routing, batches_of
from tests.support.samples import Image, sample
from tests.support.steps import both_backends, checkpointed, sharded_step
from tests.support.vision import ALL_VISION_TYPES, VISION_TYPES

TYPES = ("llama", *VISION_TYPES, *MOE_TYPES, *HYBRID_TYPES)


def busy_documents(model_type):
    if model_type in ALL_VISION_TYPES:
        return [sample(model_type, "a", Image(2, 3), "bc"), sample(model_type, "def")]
    return make_documents([7, 10])


def assert_idle_replicas_are_exact(ranks, model_type, idle, backend="torch"):
    """`idle` names a case for each replica, or is None for the one with work."""
    replicas = [(busy_documents(model_type), "packed") if case is None else IDLE_REPLICAS[case] for case in idle]
    documents, batches = [part for part, _ in replicas], [collate(*replica)[0] for replica in replicas]
    assert_matches_with_routing(ranks, model_of(model_type), *documents, batches=batches, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("case", IDLE_REPLICAS)
def test_an_idle_replica_of_a_model_with_an_encoder_experts_and_state_is_exact(ranks, case):
    assert_idle_replicas_are_exact(ranks(2, 2), "qwen3_5_moe", [case, None])


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize(
    ("sp", "idle"),
    [
        *((2, [case, None][:: (-1) ** index]) for index, case in enumerate(IDLE_REPLICAS)),
        (1, ["no row", None]),
        (1, ["no token", "one token", None, "no target"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.exhaustive
def test_every_kind_of_idle_replica_is_exact_in_every_family(ranks, model_type, sp, idle, backend):
    assert_idle_replicas_are_exact(ranks(sp, len(idle)), model_type, idle, backend)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(TYPES, "llama", "qwen3_vl", "gpt_oss", "qwen3_5_moe"))
def test_with_no_token_anywhere_the_loss_and_gradients_are_zero(ranks, model_type):
    for sp, dp in [(1, 1), (2, 2)]:
        results = ranks(sp, dp).run(sharded_step, model_of(model_type), batches_of([[]] * dp))
        assert [loss for loss, _, _ in results] == [0] * sp * dp
        assert not any(gradient.any() for gradient in results[0][1].values())


def test_a_filler_among_embeddings_counts_nowhere(ranks):
    model, documents = tiny("qwen3_next"), make_documents([3], masked=0)
    model.get_input_embeddings().requires_grad_(False)
    batch, _ = collate(documents)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    assert_matches_with_routing(ranks(sp=4), model, documents, batches=[batch])


STEPS, COMPARED_STEPS, LEARNING_RATE = 200, 5, 0.02


def drawn_steps():
    """For each step, two replicas' documents and their form. A third of the replicas are idle."""
    rng = random.Random(4)

    def draw():
        if rng.random() < 1 / 3:
            return IDLE_REPLICAS[rng.choice(list(IDLE_REPLICAS))]
        documents = make_documents([rng.randint(2, 24) for _ in range(rng.randint(1, 3))], seed=rng.randrange(8))
        if rng.random() < 0.3:
            documents.append(sample("qwen3_5_moe", "a", Image(rng.randint(1, 3), 2), "bc", seed=rng.randrange(8)))
        return documents, rng.choice(["packed", "left_padded"])

    return [[draw(), draw()] for _ in range(STEPS)]


def sgd_run(model, step_losses, clip=None):
    """Each step's loss, and the change in the weights over the first few steps."""
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer, history = torch.optim.SGD(model.parameters(), LEARNING_RATE), []
    for loss in step_losses:
        loss.backward()
        assert (clip or partial(torch.nn.utils.clip_grad_norm_, model.parameters()))(20).isfinite()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
        if len(history) == COMPARED_STEPS:
            change = {name: (weight.detach() - start[name]).cpu() for name, weight in model.named_parameters()}
    return history, change


def long_run(mesh, model, steps):
    wrapped = DistributedDataParallel(checkpointed(seqshard.parallelize(model.to(mesh.device), mesh), False))
    batches = [to_device(replicas[mesh.dp_rank], mesh.device) for replicas in steps]
    clip = ShardingStrategy(model, mesh, None).clip_gradients if mesh.ep_size > 1 else None
    with own_gradient_reduction(model):
        history, change = sgd_run(model, (wrapped(**batch).loss for batch in batches), clip)
    with torch.no_grad():
        return history, change, [model(**batch).loss.item() for batch in batches[:COMPARED_STEPS]]


@pytest.mark.slow
@pytest.mark.parametrize("taken", [20, pytest.param(STEPS, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("ep", [1, 2])
def test_many_steps_with_idle_replicas_stay_finite_and_start_as_one_process(ranks, taken, ep):
    model, steps = tiny("qwen3_5_moe"), drawn_steps()
    idle = [[any(replica is case for case in IDLE_REPLICAS.values()) for replica in step] for step in steps]
    assert sum(map(sum, idle)) == pytest.approx(2 * STEPS / 3, rel=0.1)
    assert any(map(all, idle[:taken])) and any(map(any, idle[:COMPARED_STEPS]))

    results = ranks(2, 2, ep=ep).run(
        long_run, model, [[collate(*replica)[0] for replica in step] for step in steps[:taken]]
    )
    history, change, first_steps_again = results[0]
    assert all(rank_history == history for rank_history, *_ in results)
    assert len(history) == taken and torch.tensor(history).isfinite().all()
    assert sum(first_steps_again) < 0.9 * sum(history[:COMPARED_STEPS])
    if taken == STEPS:
        assert sum(history[-40:]) < 0.8 * sum(history[:40])

    expected = sgd_run(model, (mean_loss(model, first + second) for (first, _), (second, _) in steps[:COMPARED_STEPS]))
    assert history[:COMPARED_STEPS] == pytest.approx(expected[0], abs=LOSS_TOLERANCE)
    for name in filter(is_of_experts, change):
        change[name] = torch.cat([changes[name] for _, changes, _ in results[:ep]])
    assert_same_gradients(change, expected[1])
