"""DeepSeek-V4's windows and blocks reach back through the forks of a prefix tree."""

import copy
import random
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers.models.deepseek_v4 import modeling_deepseek_v4

import seqshard
from seqshard.mixers.sparse import balance
from tests.properties.draws import seeds
from tests.properties.test_trees import draw_text
from tests.support.batches import collate, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import HEAVY, SLIDING, SPARSE, V4_WITHOUT_CHOICES, model_of, tiny
from tests.support.reference import gradients_of, reference_step
from tests.support.routed import assert_matches_with_routing, batches_of
from tests.support.simulated_cuda import counted
from tests.support.steps import (
    MESHES,
    assert_same_step,
    assert_within_bf16_limit,
    checkpointed,
    in_own_precision,
    precision_of,
    sharded_step,
)
from tests.support.trees import assert_shared_step_matches_reference, branching, distinct_tokens, forest, group

V4 = "deepseek_v4"
# Blocks have 2 and 6 tokens. Three forks lie within the block from 18 to 24, which only two branches finish.
NESTED = branching((0, 0, 31), (0, 19, 3), (1, 20, 1), (1, 21, 9), (0, 24, 5), (0, 17, 0))
pytestmark = pytest.mark.slow


@cache
def expected_step():
    return reference_step(model_of(V4), NESTED)


def assert_exact(ranks, *replicas, **options):
    results = ranks.run(sharded_step, model_of(V4), batches_of(replicas), **options)
    assert_same_step(results[0], expected_step())
    assert results[0][2] == [-(-distinct_tokens(NESTED) // ranks.sp)]


@pytest.mark.parametrize("mesh", exhaustive_except(MESHES, (4, 1)), ids=str)
def test_a_forest_is_exact_with_its_load_balancing_loss(ranks, mesh):
    assert_matches_with_routing(ranks(*mesh), model_of(V4), *(forest(seed) for seed in range(mesh[1])))


@seeds(1, 40)
def test_a_drawn_tree_is_exact_on_every_mesh(ranks, seed):
    """In fp64, as the gradient of a hyper-connection's scale may cancel until fp32's rounding is above the limit."""
    rng, (sp, dp) = random.Random(seed), MESHES[(seed + 1) % len(MESHES)]
    rates = {SPARSE: rng.randint(2, 4), HEAVY: rng.randint(5, 19)}
    model = tiny(V4, compress_rates=rates, sliding_window=rng.randint(2, 20), index_topk=rng.randint(2, 9)).double()
    model.set_experts_implementation("eager")
    with precision_of(model):
        assert_shared_step_matches_reference(
            ranks(sp, dp), model, *(draw_text(rng, sp)[0] for _ in range(dp)), step=in_own_precision
        )


def test_forks_within_a_block_are_exact_beside_a_replica_of_fillers(ranks):
    assert_exact(ranks(2, 2), NESTED, [])


@pytest.mark.parametrize("reentrant", exhaustive_except([True, False], False))
def test_both_kinds_of_checkpointing_are_exact(ranks, reentrant):
    assert_exact(ranks(sp=3), NESTED, prepare=partial(checkpointed, reentrant=reentrant))


VARIANTS = {
    "blocks longer than a shard": {"compress_rates": {SPARSE: 4, HEAVY: 19}, "sliding_window": 2},
    "a window longer than a shard": {"sliding_window": 30},
    "most blocks chosen": {"index_topk": 9},
}


@pytest.mark.parametrize("variant", exhaustive_except(VARIANTS, "blocks longer than a shard"))
def test_other_settings_are_exact(ranks, variant):
    assert_shared_step_matches_reference(ranks(sp=4), tiny(V4, **VARIANTS[variant]), NESTED)


@pytest.mark.parametrize("first", [0, 3])
def test_positions_that_run_ahead_share_nothing_where_they_let_a_token_see_later_blocks(ranks, first):
    model, documents = tiny(V4, output_router_logits=False, num_hidden_layers=2), group(19, [7, 7], seed=1)
    ids = torch.stack([document.ids for document in documents])
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(first, first + 26).expand(2, -1)}
    loss = (stock := copy.deepcopy(model))(**batch).loss
    loss.backward()
    actual = ranks(sp=2).run(sharded_step, model, [batch])[0]
    assert_same_step(actual, (loss.item(), gradients_of(stock)))
    sees_ahead = first > 0 and not hasattr(modeling_deepseek_v4, "create_compression_mask")
    assert actual[2] == [26 if sees_ahead else 17]


def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks):
    batches = [group(17, [5] * 3, seed=seed) for seed in range(12)]
    assert_within_bf16_limit(ranks(sp=2), tiny(V4, **V4_WITHOUT_CHOICES), batches)


def rows_received(mesh, model, batch):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    with (
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy,
        patch.object(balance, "MOST_WORK", mesh.sp_size),
    ):
        model(**to_device(batch, mesh.device))
    return [call.args[2][0] for call in spy.call_args_list]


def test_a_rank_gets_a_prompts_window_and_blocks_once_for_all_its_responses(ranks):
    model = tiny(V4, num_hidden_layers=3, layer_types=[SLIDING, SPARSE, HEAVY])
    # No query moves. The first rank holds the prompt and one response, of which the second needs nothing.
    *received, _head_rows = ranks(sp=2).run(rows_received, model, collate(group(63, [7] * 11))[0])[1]
    # The window. The tokens to pool, the index's keys, the window and the blocks. The same without an index.
    assert received == [4, *(3, 63 // 2, 4, 63 // 2), *(5, 4, 63 // 6)]


def counted_step(mesh, *args):
    with counted() as counts:
        return sharded_step(mesh, *args), counts.syncs


def test_on_a_gpu_a_tree_is_exact_and_no_mixer_waits_for_the_device(cuda_ranks):
    results = cuda_ranks(sp=2).run(counted_step, model_of(V4), batches_of([NESTED]))
    assert_same_step(results[0][0], expected_step())
    for _, syncs in results:
        assert syncs and not [place for place in syncs if "seqshard/mixers/" in place]
