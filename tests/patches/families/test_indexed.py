"""Attention with an indexer: its absorbed up-projection, and layers that reuse an earlier one's choice or latent."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import seqshard
from seqshard.mixers.sparse.indexer import best_blocks
from seqshard.patches.families.base import registered_family
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.indexed import glm5, glm5_next, minimax_m3, mistral_large4
from tests.support.memory_options import LiveActivations
from tests.support.models import with_lora
from tests.support.quantized import stock_quantized
from tests.support.reference import reference_step, stock_step
from tests.support.stages import assert_trains_as_one_process
from tests.support.steps import (
    assert_matches_reference,
    assert_same_step,
    checkpointed,
    raised_by,
    refusal_of_forward,
    sharded_step,
)

pytestmark = pytest.mark.slow

DOCUMENTS = make_documents([9, 1, 25, 3])
BATCH = collate(DOCUMENTS)[0]
SOURCES_AND_ROTATIONS = {
    "replaced": ([0, 0, 2, 2], [1] * 4),
    "replaced before its use": ([0, 1, 0, 1], [1] * 4),
    "with and without rotation": ([0, 1, 0, 1], [1, 0, 1, 0]),
}


def seeded(model):
    torch.manual_seed(0)
    return model


@pytest.mark.extras
def test_loras_dropout_in_the_up_projection_drops_each_tokens_own_channels(ranks):
    """One rank draws the stock model's mask."""
    model, documents = with_lora(glm5(), target_modules=["kv_b_proj"], lora_dropout=0.4), DOCUMENTS[2:3]
    expected = reference_step(seeded(model), documents)
    assert abs(expected[0] - reference_step(model, documents)[0]) > 1e-3
    assert_matches_reference(ranks(), model, documents, expected=expected, prepare=seeded)


@pytest.mark.extras
def test_dora_in_the_up_projection_is_exact(ranks):
    assert_matches_reference(ranks(sp=2), with_lora(glm5(), target_modules=["kv_b_proj"], use_dora=True), DOCUMENTS)


def quantized(folder, kind):
    return with_lora(stock_quantized(folder, kind), target_modules=["kv_b_proj", "q_a_proj"])


def quantized_step(mesh, folder, batches):
    return sharded_step(mesh, quantized(folder, "nf4"), batches)


def int8_refusal(mesh, folder):
    return raised_by(seqshard.parallelize, quantized(folder, "int8"), mesh)


@pytest.mark.extras
def test_a_quantised_up_projection_is_exact_unless_it_rounds_its_input(ranks, tmp_path):
    glm5(kv_lora_rank=64, q_lora_rank=64, hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    expected = reference_step(quantized(tmp_path, "nf4"), DOCUMENTS)
    assert_same_step(ranks(sp=2).run(quantized_step, tmp_path, [BATCH])[0], expected)
    assert "kv_b_proj is a Linear8bitLt, which may round its input" in ranks(sp=2).run(int8_refusal, tmp_path)[0]


def squashed(module, inputs, output):
    return output.tanh()


@pytest.mark.extras
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_an_up_projection_that_is_no_linear_map_is_refused(ranks):
    hooked, adapted = glm5(), partial(with_lora, target_modules=["kv_b_proj"])
    hooked.model.layers[1].self_attn.kv_b_proj.register_forward_hook(seqshard.token_wise(squashed))
    for words, model in {
        "a hook or a forward of your own": hooked,
        "nor DoRA without dropout": adapted(glm5(), use_dora=True, lora_dropout=0.1),
        "an adapter with a bias": adapted(glm5(), lora_bias=True),
    }.items():
        assert all(words in error for error in ranks(sp=2).run(refusal_of_forward, model, BATCH))


def step_with_small_units(mesh, model):
    seqshard.parallelize(model.to(mesh.device), mesh)
    for module in reversed(list(model.get_decoder().layers.modules())):
        if isinstance(module, nn.Linear) or type(module).__name__.endswith(("Indexer", "Attention")):
            fully_shard(module)
    (loss := fully_shard(model)(**to_device(BATCH, mesh.device)).loss).backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return loss.item(), {name: weight.grad.full_tensor().cpu() for name, weight in trained.items()}


@pytest.mark.recent
def test_each_weight_is_read_within_its_own_modules_call(ranks):
    model = glm5_next(index_kpool=2)
    assert_same_step(ranks(sp=2).run(step_with_small_units, model)[0], reference_step(model, DOCUMENTS))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_layer_takes_the_choice_of_its_own_indexer_layer(ranks, reentrant):
    model = glm5("full", "shared", "shared", "full", "shared")
    assert_matches_reference(ranks(sp=3), model, DOCUMENTS, prepare=partial(checkpointed, reentrant=reentrant))


@pytest.mark.recent
@pytest.mark.parametrize("case", exhaustive_except(SOURCES_AND_ROTATIONS, "replaced"))
def test_a_recomputed_layer_takes_the_latent_that_it_took_in_forward(ranks, case):
    sources, rotates = SOURCES_AND_ROTATIONS[case]
    model = mistral_large4(sources, no_rope_layers=rotates)
    assert_matches_reference(ranks(sp=2), model, DOCUMENTS, prepare=partial(checkpointed, reentrant=False))


def refusal_when_reentrant(mesh, model, by_wrapper):
    if not by_wrapper:
        return refusal_of_forward(mesh, checkpointed(model, reentrant=True), BATCH)
    seqshard.parallelize(model.to(mesh.device), mesh)
    wrap = partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.REENTRANT)
    apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__.endswith("DecoderLayer"))
    return raised_by(model, **to_device(BATCH, mesh.device))


@pytest.mark.recent
@pytest.mark.parametrize("by_wrapper", [False, True])
def test_a_shared_latent_refuses_reentrant_checkpointing(ranks, by_wrapper):
    errors = ranks(sp=2).run(refusal_when_reentrant, mistral_large4([0, 0], no_rope_layers=[1, 1]), by_wrapper)
    assert all("reentrant checkpointing loses" in error for error in errors)


def growth_during_backward(mesh, model):
    model, held = checkpointed(seqshard.parallelize(model.to(mesh.device), mesh), reentrant=False), []
    live = LiveActivations(smallest=200 * model.config.get_text_config().hidden_size * 4)
    for layer in model.get_decoder().layers:
        layer.input_layernorm.weight.register_hook(lambda _: held.append(live.now))
    with live:
        model(**to_device(collate(make_documents([200]))[0], mesh.device)).loss.backward()
    return held[-1] - held[1]


@pytest.mark.recent
def test_a_recomputed_latent_is_freed_with_its_layer(ranks):
    model = mistral_large4([0, 0, 2, 2, 4, 4], no_rope_layers=[1] * 6)
    assert ranks().run(growth_during_backward, model)[0] < 0


def selectively_checkpointed(model):
    """The routers' top-k is the same operator as the indexer's."""
    context = partial(create_selective_checkpoint_contexts, [torch.ops.aten.topk.default])
    return checkpointed(model, reentrant=False, context_fn=context)


def refusal_when_selective(mesh, model):
    seqshard.parallelize(model.to(mesh.device), mesh, keep_attention=True)
    return raised_by(selectively_checkpointed(model), **to_device(BATCH, mesh.device))


def test_selective_checkpointing_sees_the_same_operators_in_both_runs(ranks):
    assert_matches_reference(ranks(sp=2), glm5(), DOCUMENTS, prepare=selectively_checkpointed)
    assert all("context_fn" in error for error in ranks(sp=2).run(refusal_when_selective, glm5()))


def test_index_scores_that_overflow_still_choose_keys(ranks):
    model = glm5("full")
    model.model.layers[0].self_attn.indexer.weights_proj.weight.data[0, 0] = torch.inf
    assert np.isfinite(ranks(sp=2).run(sharded_step, model, [BATCH])[0][0])
    is_masked = torch.tensor([True, True, False, True, False, True])
    assert sorted(best_blocks(torch.full((6,), -torch.inf), is_masked, 2).tolist()) == [2, 4]


def test_a_layer_with_no_choice_to_take_is_refused(ranks):
    errors = ranks(sp=2).run(refusal_of_forward, glm5("shared", "full"), BATCH)
    assert all("Layer 0 has no indexer" in error for error in errors)


def test_stages_start_at_layers_with_an_indexer(ranks, tmp_path):
    results = assert_trains_as_one_process(ranks(pp=2), glm5("full", "shared", "shared", "full").double(), tmp_path)
    assert {name.split(".")[2] for name in results[1][1] if ".layers." in name} == {"3"}


def refusal_of_split(mesh, model, ranges=None):
    return raised_by(seqshard.parallelize, model, mesh, layer_ranges=ranges)


def test_a_cut_within_the_layers_that_share_a_choice_is_refused(ranks):
    model = glm5("full", "shared", "full")
    for error in ranks(pp=2).run(refusal_of_split, model, [(0, 1), (1, 3)]):
        assert "No stage can start at layer 1" in error and "among [2]" in error
    assert all("at most 2. Lower pp" in error for error in ranks(pp=3).run(refusal_of_split, model))


def test_a_jump_in_the_positions_means_what_it_means_to_the_stock_model(ranks):
    model, (document,) = glm5(), make_documents([20], masked=0)
    document.labels[8] = -100
    batch = {"input_ids": document.ids[None], "labels": document.labels[None], "use_cache": False}
    batch["position_ids"] = torch.cat([torch.arange(8), torch.arange(50, 62)])[None]
    assert_same_step(ranks(sp=2).run(sharded_step, model, [batch])[0], stock_step(model, batch))


@pytest.mark.recent
@pytest.mark.parametrize(
    ("build", "words"),
    [
        (partial(glm5_next, index_kpool=2, index_kpool_always_select_tail=False), "attend to no key"),
        (partial(minimax_m3, index_local_blocks=0), "Set index_local_blocks"),
        (partial(minimax_m3, index_n_heads=1), "Set index_n_heads"),
    ],
)
def test_a_choice_that_the_mixer_cannot_make_is_refused(ranks, build, words):
    assert words in ranks().run(refusal_of_forward, build(), BATCH)[0]


@pytest.mark.recent
@pytest.mark.parametrize(
    ("build", "width"),
    [(glm5, 6 + 4 + 10), (partial(glm5_next, index_kpool=2), 6 + 10), (partial(minimax_m3, index_local_blocks=2), 16)],
)
def test_flops_count_the_pairs_that_the_stock_model_attends_to(build, width):
    model, weights = build(), []
    attention = model.get_decoder().layers[0].self_attn
    attention.register_forward_hook(lambda _, __, output: weights.append(output[1]))
    model(input_ids=DOCUMENTS[2].ids[None], use_cache=False)
    flops = registered_family(model).mixer_flops(attention, np.array([25.0]))
    assert flops == 2 * width * weights[0].count_nonzero()
