"""What a parallelized DeepSeek-V4 returns beside a loss, what it costs, and what it refuses."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import seqshard
from tests.support.batches import collate, make_documents, to_device
from tests.support.memory_options import LargestTensor
from tests.support.models import HEAVY, SLIDING, SPARSE, model_of, tiny, with_lora
from tests.support.reference import reference_step
from tests.support.steps import assert_close, assert_matches_reference, assert_same_step, raised_by

V4 = "deepseek_v4"
DOCUMENTS = make_documents([8, 3, 21])


def full_outputs(mesh):
    # Built here, because transformers records no hidden states for a model that was unpickled.
    stock = tiny(V4).to(mesh.device)
    model = seqshard.parallelize(tiny(V4).to(mesh.device), mesh)
    batch = to_device({**collate(DOCUMENTS)[0], "labels": None}, mesh.device)
    outputs = [stock(one.ids[None].to(mesh.device), output_hidden_states=True) for one in DOCUMENTS]
    actual = model(**batch, output_hidden_states=True)
    assert actual.hidden_states[1].shape == (1, 32, 3, 48)
    assert_close(actual.logits, torch.cat([output.logits for output in outputs], 1))
    for name, axis in (("hidden_states", 1), ("router_logits", 0)):
        layers = zip(*(output[name] for output in outputs), strict=True)
        assert_close(actual[name], [torch.cat(parts, axis) for parts in layers])


@pytest.mark.slow
def test_logits_router_logits_and_every_stream_come_back_in_full(ranks):
    ranks(sp=3).run(full_outputs)


def decode_and_undo(mesh, model):
    stock = copy.deepcopy(model).to(mesh.device).eval()
    model = pickle.loads(pickle.dumps(seqshard.parallelize(model, mesh))).to(mesh.device).eval()
    assert all(weight.requires_grad != (".indexer." in name) for name, weight in model.named_parameters())
    ids, options = DOCUMENTS[2].ids[None].to(mesh.device), {"max_new_tokens": 4, "do_sample": False}
    assert model.generate(ids, **options).tolist() == stock.generate(ids, **options).tolist()
    seqshard.unparallelize(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.slow
def test_decoding_pickling_and_unparallelize_are_stock(ranks):
    ranks(sp=2).run(decode_and_undo, tiny(V4, output_router_logits=False))


def step_with_small_units(mesh, model, batch):
    seqshard.parallelize(model.to(mesh.device), mesh)
    for module in [*model.modules()][::-1]:
        if type(module).__name__.endswith(("Indexer", "Compressor", "Attention", "DecoderLayer", "CausalLM")):
            fully_shard(module)
    loss = model(**to_device(batch, mesh.device)).loss
    loss.backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    return loss.item(), {name: weight.grad.full_tensor().cpu() for name, weight in trained.items()}


@pytest.mark.slow
def test_compressors_and_indexers_may_be_fsdp2_units(ranks):
    actual = ranks(sp=2).run(step_with_small_units, model_of(V4), collate(DOCUMENTS)[0])[0]
    assert_same_step(actual, reference_step(model_of(V4), DOCUMENTS))


def costs(mesh, model, batch):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    with LargestTensor() as largest, patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        loss = model(**to_device(batch, mesh.device)).loss
        sent = [len(call.args[1]) for call in spy.call_args_list]
        loss.backward()
    return largest.elements, sent, spy.call_count


@pytest.mark.slow
def test_a_layer_sends_only_what_is_seen_and_holds_no_scores_of_all_blocks(ranks):
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, SPARSE, HEAVY], "index_n_heads": 1}
    first, last = ranks(sp=2).run(costs, tiny(V4, **layers), collate(make_documents([2400]))[0])
    # Rows, from each rank. The last hands on 252 queries of the indexer and 234 of the heavily compressed layer.
    sliding = {"window": (4, 0)}
    indexer = {"pooled": (3, 0), "keys": (600, 594), "queries": (0, 252), "weights": (0, 252), "choice": (252, 0)}
    sparse = {"window": (4, 0), "blocks": (600, 0)}
    heavy = {"pooled": (5, 0), "window": (4, 238), "blocks": (200, 198), "queries": (0, 234), "output": (234, 0)}
    sent = [rows for layer in (sliding, indexer, sparse, heavy) for rows in layer.values()]
    assert list(zip(first[1], last[1], strict=True)) == sent
    assert first[2] == last[2] == 2 * len(sent) - len(indexer) + 1
    # The last rank has 1,200 queries, and the fewest blocks that a layer has is 400. A GPU's tiles are larger.
    assert last[0] < 1200 * 400 * (4 if torch.cuda.is_available() else 1)


def embeds_step(mesh, model, batch):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    batch = to_device(batch, mesh.device)
    if mesh.dp_rank == 0:
        batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    return raised_by(model, **batch)


def test_hash_routing_refuses_inputs_embeds_on_every_rank(ranks):
    for error in ranks(dp=2).run(embeds_step, model_of(V4), collate(DOCUMENTS)[0]):
        assert "BatchError" in error and "Pass input_ids" in error


@pytest.mark.slow
def test_without_hash_routing_inputs_embeds_are_exact(ranks):
    model, (batch, _) = tiny(V4, mlp_layer_types=["moe"] * 4), collate(DOCUMENTS)
    batch["inputs_embeds"] = model.get_input_embeddings().requires_grad_(False)(batch.pop("input_ids"))
    assert_matches_reference(ranks(sp=2), model, DOCUMENTS, batches=[batch])


def step_with_adapters_everywhere(mesh, model, batch):
    model = with_lora(seqshard.parallelize(model.to(mesh.device), mesh), target_modules="all-linear")
    return raised_by(model, **to_device(batch, mesh.device))


@pytest.mark.slow
@pytest.mark.extras
def test_a_plain_adapter_on_the_grouped_projection_is_refused_and_the_remedies_are_exact(ranks):
    with pytest.raises(seqshard.UnsupportedModelError, match="o_a_proj has a LoRA adapter"):
        seqshard.parallelize(with_lora(tiny(V4), target_modules=["o_a_proj"]), seqshard.init_mesh())
    for error in ranks(sp=2).run(step_with_adapters_everywhere, model_of(V4), collate(DOCUMENTS)[0]):
        assert "UnsupportedModelError: self_attn.o_a_proj" in error
    for remedy in (
        {"target_modules": "all-linear", "exclude_modules": ["o_a_proj"]},
        {"target_modules": ["q_a_proj"], "target_parameters": ["o_a_proj.weight"]},
    ):
        assert_matches_reference(ranks(sp=2), with_lora(tiny(V4), **remedy), DOCUMENTS)


@pytest.mark.parametrize("path", ["", "compressor", "compressor.indexer"])
def test_a_mixer_never_runs_on_a_shard_unawares(path):
    attention = seqshard.parallelize(tiny(V4), seqshard.init_mesh()).model.layers[1].self_attn
    with pytest.raises(seqshard.UnsupportedModelError, match="not given the batch's layout"):
        attention.get_submodule(path)(torch.zeros(1, 3, 48))


def test_frequencies_that_follow_the_length_are_refused():
    model = tiny(V4, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(seqshard.UnsupportedModelError, match=r"compressor\.rotary_emb .* static rope_type"):
        seqshard.parallelize(model, seqshard.init_mesh())


def test_norms_that_widen_their_output_need_autocast():
    """transformers 5.17's do, in a model that was loaded in bf16."""
    mesh = seqshard.init_mesh()
    model, batch = tiny(V4).to(mesh.device, torch.bfloat16), to_device(collate(DOCUMENTS)[0], mesh.device)
    model.model.layers[0].input_layernorm.register_forward_hook(
        seqshard.token_wise(lambda _, __, output: output.float())
    )
    seqshard.parallelize(model, mesh)
    with pytest.raises(seqshard.UnsupportedModelError, match="Upgrade transformers, or use autocast"):
        model(**batch)
    with torch.autocast(mesh.device.type, torch.bfloat16):
        assert model(**batch).loss.isfinite()
