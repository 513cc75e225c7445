"""DeepSeek-V4 gives the reference's losses and gradients, with every kind of layer."""

import copy
from functools import cache, partial

import pytest
import torch

from tests.support.batches import IDLE_REPLICAS, collate, make_documents
from tests.support.cases import exhaustive_except
from tests.support.models import HEAVY, SLIDING, SPARSE, V4_WITHOUT_CHOICES, auto_class, model_of, tiny, with_lora
from tests.support.reference import document_statistics, gradients_of, mean_loss, reference_step, relative_error
from tests.support.routed import assert_matches_with_routing, batches_of, over_replicas
from tests.support.sharding import SHARDINGS, ddp_steps, fsdp_steps
from tests.support.steps import (
    assert_matches_reference,
    assert_same_step,
    assert_within_bf16_limit,
    both_exchanges,
    checkpointed,
    in_own_precision,
    precision_of,
    sharded_step,
)

V4 = "deepseek_v4"
# Without replicas, the longest spans three ranks at sp=3 and 4. Three have no heavily compressed block, one no block.
DOCUMENTS = make_documents([9, 2, 1, 47, 3, 12])
pytestmark = pytest.mark.slow


@cache
def expected_step():
    return reference_step(model_of(V4), DOCUMENTS)


def assert_exact(ranks, **options):
    assert_matches_with_routing(
        ranks, model_of(V4), *over_replicas(DOCUMENTS, ranks.dp), expected=expected_step(), **options
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["packed", "left_padded", "right_padded"])
@pytest.mark.parametrize(("sp", "dp"), [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2)])
def test_every_mesh_is_exact_packed_and_padded(ranks, sp, dp, form):
    assert_exact(ranks(sp, dp), form=form)


@pytest.mark.parametrize("form", ["left_padded_with_positions", "packed_with_cache", "numbered_mask"])
def test_other_batch_forms_are_exact(ranks, form):
    assert_exact(ranks(sp=2), form=form)


@pytest.mark.parametrize("idle", IDLE_REPLICAS)
def test_a_replica_may_be_empty(ranks, idle):
    documents, form = IDLE_REPLICAS[idle]
    batches = [collate(documents, form)[0], collate(DOCUMENTS[:4])[0]]
    assert_matches_with_routing(ranks(2, 2), model_of(V4), documents, DOCUMENTS[:4], batches=batches)


@pytest.mark.parametrize(
    "lengths", [[15, 17], [16, 16], [17, 15], [6, 1, 1, 1, 2, 2, 1, 18], [7], [3], [1, 1], [70, 300, 30]], ids=str
)
@both_exchanges
@pytest.mark.exhaustive
def test_blocks_and_windows_cross_shard_edges_and_no_document_edge(ranks, lengths, exchange):
    assert_matches_with_routing(ranks(sp=4), model_of(V4), make_documents(lengths, masked=0), exchange=exchange)


YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8}
VARIANTS = {
    "yarn": {"rope_parameters": YARN},
    "blocks longer than the window": {"compress_rates": {SPARSE: 4, HEAVY: 19}, "sliding_window": 2},
    "a window longer than a shard": {"sliding_window": 30},
    "no compression": {"layer_types": [SLIDING] * 4},
    "no hash routing": {"mlp_layer_types": ["moe"] * 4, "layer_types": [SPARSE, HEAVY] * 2},
    "only hash routing": {"mlp_layer_types": ["hash_moe"] * 4, "output_router_logits": False},
    "tied embeddings": {"tie_word_embeddings": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings_are_exact(ranks, variant):
    assert_matches_with_routing(ranks(sp=3), tiny(V4, **VARIANTS[variant]), DOCUMENTS)


@pytest.mark.parametrize(
    "part", ["index_topk", "sliding_window", "sinks", "compressor.position_bias", "indexer.position_bias", "tid2eid"]
)
def test_each_part_of_the_tiny_model_bites(part):
    other = tiny(V4, **({part: getattr(model_of(V4).config, part) + 1} if part.startswith(("index_", "sl")) else {}))
    for name, values in other.state_dict().items():
        if name.endswith(part):
            values.copy_(values.flip(0))
    with torch.no_grad():
        first, second = (document_statistics(model, DOCUMENTS[3])[0] for model in (model_of(V4), other))
    assert (first - second).abs().max() > 1e-2


def test_positions_that_do_not_start_at_0_are_taken_as_the_stock_model_takes_them(ranks):
    # hc_scale's gradient nearly cancels here, so that in fp32 the stock model's rounding takes half of the tolerance.
    model, documents = tiny(V4, output_router_logits=False).double(), make_documents([14, 27], masked=0)
    model.set_experts_implementation("eager")
    batch, _ = collate(documents, "cu_seq_lens")
    batch["position_ids"] = torch.arange(3, 44)[None]
    stock = copy.deepcopy(model)
    parts = zip(*(batch[name].split([14, 27], 1) for name in ("input_ids", "position_ids")), strict=True)
    with precision_of(stock):
        loss = sum(stock(ids, position_ids=at, labels=ids, num_items_in_batch=39).loss for ids, at in parts)
        loss.backward()
    assert abs(loss - mean_loss(model, documents)) > 1e-3
    assert_matches_reference(
        ranks(sp=3),
        model,
        documents,
        batches=[batch],
        expected=(loss.item(), gradients_of(stock)),
        step=in_own_precision,
    )


@pytest.mark.parametrize("reentrant", [True, False])
def test_both_kinds_of_checkpointing_are_exact(ranks, reentrant):
    assert_exact(ranks(sp=3), prepare=partial(checkpointed, reentrant=reentrant))


def _seeded_step(mesh, *args, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return sharded_step(mesh, *args, **options)


def test_attention_dropout_drops_the_same_scores_when_a_layer_is_recomputed(ranks):
    run = partial(ranks(sp=2).run, _seeded_step, tiny(V4, attention_dropout=0.3), batches_of([DOCUMENTS]))
    plain = run()[0]
    assert abs(plain[0] - expected_step()[0]) > 1e-3
    assert_same_step(run(prepare=partial(checkpointed, reentrant=False))[0], plain)


def test_evaluation_drops_no_scores(ranks):
    assert_matches_reference(ranks(sp=2), tiny(V4, attention_dropout=0.3).eval(), DOCUMENTS, expected=expected_step())


def _with_compiled_attention(model):
    def backend(graph, inputs):
        assert not any(name in graph.print_readable(print_output=False) for name in ("cumsum", "topk"))
        return graph.forward

    model.get_decoder().layers[1].self_attn.compile(backend=backend)
    return model


def test_compiled_attention_is_exact_and_traces_no_tables_or_choices(ranks):
    assert_exact(ranks(sp=2), prepare=_with_compiled_attention)


@pytest.mark.parametrize(
    "steps", exhaustive_except([SHARDINGS[name] for name in ("ddp", "fsdp2", "zero3")], ddp_steps, fsdp_steps)
)
def test_sharded_weights_are_exact(ranks, steps):
    splits = [over_replicas(DOCUMENTS, 2), [[], DOCUMENTS], [DOCUMENTS[::-1], []]]
    for actual in ranks(2, 2).run(steps, model_of(V4), [batches_of(split) for split in splits])[0]:
        assert_same_step(actual, expected_step())


LORA = {"target_modules": ["q_b_proj", "kv_proj", "gate_proj", "weights_proj", "o_b_proj"]}


@pytest.mark.extras
@pytest.mark.parametrize("after_parallelize", [False, True])
def test_lora_is_exact_and_adapters_in_the_indexer_keep_no_rank_waiting(ranks, after_parallelize):
    expected = reference_step(adapted := with_lora(tiny(V4), **LORA), DOCUMENTS)
    model, prepare = (model_of(V4), partial(with_lora, **LORA)) if after_parallelize else (adapted, None)
    actual = ranks(sp=2).run(sharded_step, model, batches_of([DOCUMENTS]), prepare=prepare)[0]
    assert_same_step(actual, expected)
    assert any(".indexer." in name for name in actual[1]) == after_parallelize


def half_batches():
    return [make_documents([45], seed=seed) for seed in range(16)]


def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks):
    assert_within_bf16_limit(ranks(sp=2), tiny(V4, **V4_WITHOUT_CHOICES), half_batches())


def _with_autocast(model):
    model.forward = torch.autocast(model.device.type, torch.bfloat16)(model.forward)
    return model


def _loaded_steps(mesh, folder, dtype, batches, prepare):
    model = auto_class(V4).from_pretrained(folder, dtype=dtype).train()
    return [sharded_step(mesh, copy.deepcopy(model), [batch], prepare=prepare)[:2] for batch in batches]


def test_a_loaded_model_is_exact(ranks, tmp_path):
    model_of(V4).save_pretrained(tmp_path)
    results = ranks(sp=2).run(_loaded_steps, tmp_path, torch.float32, batches_of([DOCUMENTS]), None)
    assert_same_step(results[0][0], expected_step())


@pytest.mark.parametrize("dtype", exhaustive_except([torch.float32, torch.bfloat16], torch.float32), ids=str)
def test_under_autocast_the_error_is_at_most_one_and_a_half_times_the_stock_models(ranks, tmp_path, dtype):
    """Loaded in bf16, the model keeps its norms, sinks, biases and hyper-connections in fp32."""
    (model := tiny(V4, **V4_WITHOUT_CHOICES)).save_pretrained(tmp_path)
    loaded, batches = auto_class(V4).from_pretrained(tmp_path, dtype=dtype).train(), half_batches()
    assert loaded.model.layers[0].self_attn.sinks.dtype == torch.float32
    ours = ranks(sp=2).run(_loaded_steps, tmp_path, dtype, batches_of(batches), _with_autocast)[0]
    stock = []
    for documents in batches:
        loaded.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = mean_loss(loaded, documents)
        loss.backward()
        stock.append((loss.item(), gradients_of(loaded)))
    exact = [reference_step(model, documents) for documents in batches]
    for name in ("loss", *ours[0][1]):
        runs = [[{"loss": torch.tensor(loss), **rest}[name] for loss, rest in steps] for steps in (ours, stock, exact)]
        *approximations, truth = map(torch.stack, runs)
        assert relative_error(approximations[0], truth) <= 1.5 * relative_error(approximations[1], truth), name
