"""Every family with experts or Gated DeltaNet gives the reference's losses and gradients."""

import copy
import pickle
from functools import cache, partial

import pytest
import torch

import seqshard
from tests.support.batches import FORMS, collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import HYBRID_TYPES, MOE_TYPES, auto_class, model_of, tiny, with_lora
from tests.support.reference import document_statistics, reference_step
from tests.support.routed import ALL_MESHES, assert_matches_with_routing, batches_of, over_replicas
from tests.support.samples import Image, mixed_samples, sample
from tests.support.sharding import SHARDINGS
from tests.support.steps import (
    assert_close,
    assert_matches_reference,
    assert_same_step,
    assert_within_bf16_limit,
    both_backends,
    both_exchanges,
    checkpointed,
    raised_by,
    sharded_step,
)
from tests.support.vision import RELATIVES

TYPES = (*MOE_TYPES, *HYBRID_TYPES)
every_family = pytest.mark.parametrize("model_type", TYPES)
both_mixers = pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "qwen3_next"])


@cache
def documents_of(model_type):
    """Three are shorter than the convolution. Without replicas, the longest spans three ranks at sp=3 and 4."""
    if model_type not in RELATIVES:
        return make_documents([9, 2, 1, 47, 3, 11])
    images, text, both, _ = mixed_samples(model_type)
    short = make_documents([2, 1, 3])
    return [images, *short[:2], sample(model_type, "a", Image(9, 9), "b" * 60), short[2], both, text]


@cache
def expected_step(model_type):
    return reference_step(model_of(model_type), documents_of(model_type))


def assert_exact(ranks, model_type, **options):
    replicas = over_replicas(documents_of(model_type), ranks.dp)
    assert_matches_with_routing(ranks, model_of(model_type), *replicas, expected=expected_step(model_type), **options)


@pytest.mark.slow
@every_family
def test_two_replicas_of_two_shards_are_exact(ranks, model_type):
    assert_exact(ranks(2, 2), model_type)


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("sp", "dp"), ALL_MESHES)
@every_family
@pytest.mark.exhaustive
def test_every_mesh_is_exact_packed_and_padded(ranks, model_type, sp, dp, padded, backend):
    side = "left_padded" if backend == "torch" else "right_padded"
    assert_exact(ranks(sp, dp), model_type, form=side if padded else "packed", backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [True, False])
@every_family
@pytest.mark.exhaustive
def test_both_kinds_of_checkpointing_are_exact(ranks, model_type, reentrant):
    for mesh in [(1, 1), (3, 1), (2, 2)]:
        assert_exact(ranks(*mesh), model_type, prepare=partial(checkpointed, reentrant=reentrant))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_batch_form_is_exact(ranks, form):
    assert_exact(ranks(sp=3), "qwen3_5_moe_text", form=form)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "lengths",
    [[15, 17], [16, 16], [17, 15], [6, 1, 1, 1, 2, 2, 1, 18], [3, 24, 2], [6], [3], [2, 2, 1], [70, 500, 30]],
    ids=str,
)
@both_mixers
@both_exchanges
def test_state_crosses_shard_edges_and_no_document_edge(ranks, model_type, lengths, exchange):
    assert_matches_with_routing(ranks(sp=4), model_of(model_type), make_documents(lengths, masked=0), exchange=exchange)


@both_mixers
def test_these_models_remember_past_an_entire_shard(model_type):
    model = tiny(model_type, layer_types=["linear_attention"] * 3)
    (document,) = make_documents([32], masked=0)
    other = copy.deepcopy(document)
    other.ids[:4] //= 2
    first, second = (document_statistics(model, one)[0][24:] for one in (document, other))
    assert (first - second).abs().max() > 1e-2


def test_an_expert_may_get_no_token_on_one_rank_or_on_all(ranks):
    model, (document,) = tiny("gpt_oss"), make_documents([6], masked=0)
    chosen = []
    model.model.layers[0].mlp.router.bias.data[0] = -20
    with model.model.layers[0].mlp.router.register_forward_hook(lambda _, __, result: chosen.append(result[2])):
        document_statistics(model, document)
    first, second = ({*shard.flatten().tolist()} for shard in chosen[0].chunk(2))
    assert first != second and 0 not in first | second
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)
        assert_matches_with_routing(ranks(sp=2), model, [document])


@pytest.mark.slow
@pytest.mark.parametrize("steps", SHARDINGS.values())
@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_5_moe", "qwen3_next"])
@pytest.mark.exhaustive
def test_sharded_weights_are_exact(ranks, model_type, steps):
    documents = documents_of(model_type)
    splits = [over_replicas(documents, 2), [[], documents], [documents[::-1], []]]
    for actual in ranks(2, 2).run(steps, model_of(model_type), [batches_of(split) for split in splits])[0]:
        assert_same_step(actual, expected_step(model_type))


@pytest.mark.extras
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["in_proj_qkv", "out_proj"], "target_parameters": ["experts.down_proj", "mlp.gate.weight"]},
        {"target_modules": ["in_proj_a"], "modules_to_save": ["mlp.gate"]},
    ],
    ids=["on experts and routers", "with routers trained in full"],
)
def test_lora_is_exact(ranks, settings):
    model, documents = with_lora(tiny("qwen3_5_moe_text"), **settings), documents_of("qwen3_5_moe_text")
    assert_matches_with_routing(ranks(2, 2), model, *over_replicas(documents, 2))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(["qwen3_5_text", "gpt_oss"], "qwen3_5_text"))
def test_the_bf16_error_is_at_most_one_and_a_half_times_the_stock_models(ranks, model_type):
    # With every expert chosen, rounding flips no choice. A flip is a far larger error, in either model by chance.
    model = tiny(model_type, **({"num_experts_per_tok": 6} if model_type == "gpt_oss" else {}))
    assert_within_bf16_limit(ranks(sp=2), model, [make_documents([31, 90, 14], seed=seed) for seed in range(16)])


def test_a_text_only_qwen3_5_takes_multimodal_positions(ranks):
    model, documents = model_of("qwen3_5_text"), make_documents([9, 12])
    batch, _ = collate(documents)
    batch["position_ids"] = batch["position_ids"].expand(4, -1, -1)
    assert_matches_reference(ranks(sp=2), model, documents, batches=[batch])


def convenience_outputs(mesh, model, batch):
    stock = copy.deepcopy(model).to(mesh.device).eval()
    model = pickle.loads(pickle.dumps(seqshard.parallelize(model, mesh))).to(mesh.device).eval()
    ids, options = batch["input_ids"].to(mesh.device), {"max_new_tokens": 4, "do_sample": False}
    with torch.no_grad():
        assert_close(model(ids).logits, stock(ids).logits)
    assert model.generate(ids, **options).tolist() == stock.generate(ids, **options).tolist()
    seqshard.unparallelize(model)
    assert not any("forward" in vars(module) for module in model.modules())


@both_mixers
def test_logits_decoding_pickling_and_unparallelize_are_stock(ranks, model_type):
    model = tiny(model_type, output_router_logits=False)
    ranks(sp=2).run(convenience_outputs, model, collate(make_documents([11]))[0])


@pytest.mark.extras
def test_layers_that_peft_copies_after_parallelize_decode_as_stock(device):
    settings = {"target_modules": ["lm_head"], "modules_to_save": ["layers.1", "layers.2"]}
    ours, stock = seqshard.parallelize(tiny("qwen3_next"), seqshard.init_mesh()), tiny("qwen3_next")
    options = {"input_ids": torch.arange(3, 12, device=device)[None], "max_new_tokens": 4, "do_sample": False}
    assert_close(*(with_lora(model, **settings).to(device).eval().generate(**options) for model in (ours, stock)))


def refusal_after(mesh, model, change):
    batch = to_device(collate(make_documents([9]))[0], mesh.device)
    spare = copy.deepcopy(model.to(mesh.device).model.layers[0])
    layers = seqshard.parallelize(model, mesh).model.layers
    if change == "a mixer called alone":
        return raised_by(layers[0].linear_attn, torch.zeros(1, 3, 48, device=mesh.device))
    layers.append(spare)
    return raised_by(model, **batch)


@pytest.mark.parametrize(
    ("change", "message"), [("a mixer called alone", "not given the batch's layout"), ("a new layer", "added after")]
)
def test_a_mixer_never_runs_on_a_shard_unawares(ranks, change, message):
    assert all(message in error for error in ranks(sp=2).run(refusal_after, model_of("qwen3_5_text"), change))


def step_after_loading(mesh, model_type, batches, folder):
    load = auto_class(model_type).from_pretrained
    return sharded_step(mesh, load(folder), batches, prepare=lambda model: model.train().eval().train())


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_next", "gpt_oss"])
def test_a_loaded_model_stays_exact_when_its_mode_changes(ranks, tmp_path, model_type):
    """from_pretrained turns on the Hub's kernels, which set forwards anew in train() and eval()."""
    model, documents = model_of(model_type), make_documents([9, 14])
    model.save_pretrained(tmp_path)
    results = ranks(sp=2).run(step_after_loading, model_type, [collate(documents)[0]], tmp_path)
    assert_same_step(results[0], reference_step(model, documents))


@pytest.mark.parametrize("labelled", [True, False])
def test_a_recurrent_layer_that_lost_its_forward_is_refused(labelled):
    model = seqshard.parallelize(tiny("qwen3_next"), mesh := seqshard.init_mesh()).to(mesh.device)
    ids = torch.tensor([[3, 4, 5]], device=mesh.device)
    model(ids, labels=ids)
    del model.model.layers[0].linear_attn.forward
    with pytest.raises(seqshard.UnsupportedModelError, match=r"layers\.0\.linear_attn .* replaced after parallelize"):
        model(ids, labels=ids if labelled else None)


def _with_compiled_layers(model):
    def backend(graph, inputs):
        assert "c10d" not in graph.print_readable(print_output=False)
        return graph.forward

    for layer in model.get_decoder().layers:
        layer.compile(backend=backend)
    return model


@pytest.mark.slow
def test_compiled_layers_keep_the_load_balancing_gradient_and_trace_no_exchange(ranks):
    model = tiny("qwen3_5_moe_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    assert_matches_reference(ranks(sp=2), model, make_documents([29]), prepare=_with_compiled_layers)
