"""Llama 4's chunks and temperature count from each document's start, wherever its tokens are."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.quantizers.base import SequentialLlama4TextExperts

import seqshard
from seqshard.mixers.attention.chunked import cut_into_chunks
from seqshard.parallel.branches import Branches
from seqshard.parallel.prefix_tree import NO_PARENT
from seqshard.patches.state import patch_of
from tests.rollout.common import assert_stock_log_probs, roll_out_on_ranks
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.memory_options import with_memory_options
from tests.support.models import randomise, tiny
from tests.support.reference import reference_step, stock_step
from tests.support.steps import assert_same_step, averaged_gradients
from tests.support.trees import forest

pytestmark = pytest.mark.slow

DOCUMENTS = make_documents([6, 1, 7, 83, 12, 5])
SCHEMES = ["auto", "all_to_all", "keys travel", "split by heads"]


def llama4(chunk=6, top_k=2):
    experts = {"num_local_experts": 4, "num_experts_per_tok": top_k, "intermediate_size_mlp": 32, "moe_layers": [0, 1]}
    layers = {"num_hidden_layers": 3, "no_rope_layers": [1, 0, 1], "attention_chunk_size": chunk}
    return tiny("llama4_text", floor_scale=4, attn_scale=0.5, **layers, **experts)


def step(mesh, model, batch, scheme="auto", **memory_options):
    model = model.to(mesh.device)
    model = with_memory_options(model, mesh, **memory_options) if memory_options else seqshard.parallelize(model, mesh)
    patch_of(model).exchange = scheme
    (loss := model(**to_device(batch, mesh.device), output_router_logits=True).loss).backward()
    return loss.item(), averaged_gradients(model)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 50])
def test_a_token_of_the_cut_tree_descends_from_just_those_of_its_chunk(size):
    paths = Branches([9, 5, 2, 6, 1, 4], [NO_PARENT, 5, 11, 2, 2, NO_PARENT])
    cut, pieces = cut_into_chunks(paths, size)
    tokens = [token for piece in pieces for token in piece]
    assert sorted(tokens) == list(range(27))
    for place, token in enumerate(tokens):
        expected = {one for part in paths.path(token, paths.token_depths[token] % size) for one in part}
        assert {tokens[one] for part in cut.path(place, 27) for one in part} == expected
        descendants = {later for later in range(27) if any(place in part for part in cut.path(later, 27))}
        assert descendants == set(range(place + 1, cut.token_ends[place]))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("documents", [DOCUMENTS, forest()], ids=["documents", "tree"])
@pytest.mark.parametrize("sp", exhaustive_except([1, 2, 3, 4], 3))
def test_chunks_are_exact_with_every_exchange(ranks, sp, documents, scheme):
    model = llama4(chunk={1: 6, 2: 23, 3: 6, 4: 32}[sp])
    assert_same_step(ranks(sp).run(step, model, collate(documents)[0], scheme)[0], reference_step(model, documents))


@pytest.mark.parametrize("keep_attention", exhaustive_except([False, True], True))
def test_a_tree_is_exact_in_head_groups_and_tiles(ranks, keep_attention):
    model, run = llama4(), partial(step, tile_tokens=5, offload_activations=True, keep_attention=keep_attention)
    assert_same_step(ranks(sp=2).run(run, model, collate(forest())[0])[0], reference_step(model, forest()))


def test_chunks_and_the_temperature_count_holes_and_not_position_ids(ranks):
    model, batch = llama4(), collate(make_documents([29]))[0]
    mask = torch.ones(1, 29, dtype=torch.long).index_fill(1, torch.tensor([3, 14]), 0)
    batch |= {"attention_mask": mask, "position_ids": torch.arange(2, 31)[None]}
    assert_same_step(ranks(sp=2).run(step, model, batch)[0], stock_step(model, batch))


def test_decoding_crosses_chunks(ranks):
    model = llama4()
    samples, _ = ranks(sp=2).run(roll_out_on_ranks, model, DOCUMENTS, num_samples=2, max_new_tokens=14)[0]
    assert_stock_log_probs(model, DOCUMENTS, samples)


def step_and_expert_flops(mesh, model):
    result = step(mesh, model, batch := collate(DOCUMENTS)[0])
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(**to_device(batch, mesh.device))
    counts = counter.get_flop_counts().items()
    return result, sum(sum(flops.values()) for name, flops in counts if name.endswith("0.feed_forward.experts"))


def test_a_list_of_experts_is_exact_and_runs_only_the_chosen_ones(ranks):
    """A quantised model has such a list."""
    model = llama4(top_k=1)
    model.model.layers[0].feed_forward.experts = randomise(SequentialLlama4TextExperts(model.config))
    actual, flops = ranks().run(step_and_expert_flops, model)[0]
    assert_same_step(actual, reference_step(model, DOCUMENTS))
    assert flops == 3 * 2 * 48 * 40 * sum(map(len, DOCUMENTS))


def stock_calls(mesh, model, ids):
    model = seqshard.parallelize(model.to(mesh.device).eval(), mesh, tile_tokens=3)
    patched = model.generate(ids.to(mesh.device), max_new_tokens=8, do_sample=False)
    return patched.cpu(), [
        name for name, one in seqshard.unparallelize(model).named_modules() if "forward" in vars(one)
    ]


def test_generate_is_the_stock_models_and_unparallelize_leaves_no_forward(ranks):
    model, ids = llama4().eval(), DOCUMENTS[4].ids[None]
    generated, left = ranks().run(stock_calls, model, ids)[0]
    assert torch.equal(generated, model.generate(ids, max_new_tokens=8, do_sample=False))
    assert not left
