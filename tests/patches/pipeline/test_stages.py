"""A model that is split over ranks holds only its own layers, and scores batches as the unsplit one does."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch

import seqshard
from seqshard.patches.state import patch_of
from tests.support.batches import collate, make_documents, to_device
from tests.support.cases import exhaustive_except
from tests.support.models import CORE_TYPES, auto_class, tiny, with_lora
from tests.support.reference import LOSS_TOLERANCE, document_statistics, mean_loss
from tests.support.steps import assert_close, raised_by

pytestmark = pytest.mark.slow

DOCUMENTS = make_documents([9, 4])
BATCH = collate(DOCUMENTS)[0]


@torch.no_grad()
def score(mesh, model, requests, **arguments):
    """Each request has a batch for each replica."""
    seqshard.parallelize(model, mesh).to(mesh.device)
    outputs = [model(**to_device(batches[mesh.dp_rank], mesh.device), **arguments) for batches in requests]
    return [{name: tensor.cpu() for name, tensor in output.items()} for output in outputs]


@pytest.mark.parametrize(
    "model_type",
    exhaustive_except(CORE_TYPES, "gemma3", "gpt2", "gpt_oss", "glm4v", "olmo2", "qwen3_vl", "qwen3_5_moe"),
)
def test_every_family_gives_the_full_models_loss(ranks, model_type):
    model, documents = tiny(model_type, **({"num_hidden_layers": 3} if "3_vl" in model_type else {})), DOCUMENTS
    for (output,) in ranks(pp=2).run(score, model, [[BATCH]]):
        assert output["loss"].item() == pytest.approx(mean_loss(model, documents).item(), abs=LOSS_TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("sp", "dp"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("model_type", ["deepseek_v4", "llama"])
def test_successive_requests_of_different_lengths_match_the_unsplit_model(ranks, model_type, sp, dp):
    model = tiny(model_type)
    lengths = [[5, 2], [40, 1], [1, 17], [5, 2], [23, 60]]
    requests = [make_documents(pair[:dp], seed=seed) for seed, pair in enumerate(lengths)]
    batches = [[collate([one])[0] for one in documents] for documents in requests]
    for rank, outputs in enumerate(ranks(sp, dp, pp=2).run(score, model, batches, output_log_probs=True)):
        for documents, output in zip(requests, outputs, strict=True):
            assert_close(output["log_probs"][0], document_statistics(model, documents[rank // sp % dp])[0])
            assert output["loss"].item() == pytest.approx(mean_loss(model, documents).item(), abs=LOSS_TOLERANCE)


def test_logits_and_embeddings_work_as_in_the_stock_model(ranks):
    model = tiny("opt")  # it projects its embeddings, and learns its positions
    inputs = {"inputs_embeds": model.get_input_embeddings()(BATCH["input_ids"]).detach()}
    for (output,) in ranks(2, pp=2).run(score, model, [[inputs]]):
        assert_close(output["logits"], model(**inputs).logits)


def held(mesh, model, ranges=None):
    weights = [weakref.ref(weight) for weight in model.parameters()]
    seqshard.parallelize(model, mesh, layer_ranges=ranges)
    gc.collect()
    alive = sum(weight().numel() for weight in weights if weight() is not None)
    assert alive == sum(weight.numel() for weight in model.parameters())
    return alive, list(model.state_dict())


@pytest.mark.parametrize(("model_type", "tied"), [("deepseek_v4", False), ("llama", False), ("llama", True)])
def test_at_pp_2_a_rank_holds_at_most_six_tenths_of_the_weights(ranks, model_type, tied):
    model = tiny(model_type, tie_word_embeddings=tied)
    (first, early), (last, late) = ranks(pp=2).run(held, model)
    assert max(first, last) <= 0.6 * model.num_parameters()
    assert sorted(early + late) == sorted(model.state_dict())
    assert all(name.startswith(("model.embed_tokens.", "model.layers.")) for name in early)


def test_given_ranges_are_kept(ranks):
    results = ranks(pp=2).run(held, tiny("deepseek_v4"), [(0, 3), (3, 4)])
    layers = [{name.split(".")[2] for name in names if ".layers." in name} for _, names in results]
    assert layers == [{"0", "1", "2"}, {"3"}]


def load_and_score(mesh, folder, model_type):
    model = seqshard.load_stage(auto_class(model_type).from_pretrained, folder, mesh=mesh)
    read = {name for name, weight in model.state_dict().items() if not weight.is_meta}
    assert "leave layer_ranges out" in raised_by(seqshard.parallelize, model, seqshard.init_mesh())
    (output,) = score(mesh, model, [[BATCH]])
    return read - model.state_dict().keys(), output["loss"].item()


@pytest.mark.parametrize(("model_type", "tied"), [("deepseek_v4", False), ("qwen3_5_moe", True), ("gpt2", True)])
def test_load_stage_reads_only_this_ranks_weights(ranks, tmp_path, model_type, tied):
    model = tiny(model_type, tie_word_embeddings=tied, num_hidden_layers=4 if model_type == "deepseek_v4" else 3)
    model.save_pretrained(tmp_path)
    ends = {name for name, weight in model.state_dict(keep_vars=True).items() if weight is model.lm_head.weight}
    for rank, (extra, loss) in enumerate(ranks(pp=3).run(load_and_score, tmp_path, model_type)):
        assert extra < ends if len(ends) == 2 and rank != 1 else not extra
        assert loss == pytest.approx(mean_loss(model, DOCUMENTS).item(), abs=LOSS_TOLERANCE)


@pytest.mark.parametrize("change", [0, 0.1])
def test_load_stage_ties_a_weight_that_is_stored_twice_only_if_both_are_equal(ranks, tmp_path, change):
    model = tiny(num_hidden_layers=3)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data * (1 + change)
    model.save_pretrained(tmp_path)
    tiny(num_hidden_layers=3, tie_word_embeddings=True).config.save_pretrained(tmp_path)
    for _, loss in ranks(pp=3).run(load_and_score, tmp_path, "llama"):
        assert loss == pytest.approx(mean_loss(model, DOCUMENTS).item(), abs=LOSS_TOLERANCE)


@torch.no_grad()
def draw_after_a_forward(mesh, model):
    torch.manual_seed(0)
    score(mesh, model.train(), [[BATCH]])
    return torch.rand(()).item()


def test_dropout_in_one_stage_leaves_all_ranks_the_same_random_stream(ranks):
    model = tiny()
    model.model.layers[0].self_attn.attention_dropout = 0.5
    assert len(set(ranks(pp=2).run(draw_after_a_forward, model))) == 1


@seqshard.token_wise
def collapse(module, inputs, streams):
    return streams.mean(2)


@torch.no_grad()
def spoil_then_score(mesh, model, fault):
    """The error, and the next request's loss."""
    seqshard.parallelize(model, mesh, layer_ranges=[(0, 2), (2, 4)]).to(mesh.device)
    call, stage = partial(model, **to_device(BATCH, mesh.device)), patch_of(model).stage
    is_at_fault = mesh.pp_rank == mesh.sp_rank == 0
    with model.model.layers[1].register_forward_hook(
        collapse if is_at_fault and fault == "collapsed" else lambda *_: None
    ):
        stage.steps -= is_at_fault and fault == "stale"
        error = raised_by(call)
    stage.steps = 1
    return error, call().loss.item()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("collapsed", "residual streams were collapsed too early"), ("stale", "stale: it is of step 0, micro-batch 0")],
)
def test_a_bad_boundary_on_one_rank_raises_on_all_and_leaves_them_in_step(ranks, fault, message):
    model = tiny("deepseek_v4")
    for error, loss in ranks(2, pp=2).run(spoil_then_score, model, fault):
        assert error.startswith("BoundaryError") and message in error
        assert loss == pytest.approx(mean_loss(model, DOCUMENTS).item(), abs=LOSS_TOLERANCE)


def misuse(mesh, model, folder):
    full, batch = copy.deepcopy(model), to_device(BATCH, mesh.device)
    errors = {"gap": raised_by(seqshard.parallelize, full, mesh, layer_ranges=[(0, 1), (2, 3)])}
    assert full.state_dict().keys() == model.state_dict().keys() and "forward" not in vars(full)
    seqshard.parallelize(model, mesh, layer_ranges=[(0, 1), (1, 3)]).to(mesh.device)
    ids = batch["input_ids"]
    errors["training goes through seqshard.Trainer"] = raised_by(model, **batch)
    with torch.no_grad():
        errors["Decoding needs the full model"] = raised_by(model.generate, ids, max_new_tokens=1)
        errors["A rollout needs the full model"] = raised_by(
            seqshard.rollout.generate, model, [[1, 2]], max_new_tokens=1
        )
        errors["direct call of the decoder"] = raised_by(model.model, ids, output_router_logits=False)
        errors["output_hidden_states asks"] = raised_by(model, **batch, output_hidden_states=True)
        errors["output_router_logits asks"] = raised_by(model, ids)
        errors["cannot honour the argument colour"] = raised_by(model, **batch, colour=1)
        errors["outside the model's vocabulary"] = raised_by(model, ids + 999 * mesh.pp_rank, labels=ids)
    errors["unparallelize needs"] = raised_by(seqshard.unparallelize, model)
    errors["Another split"] = raised_by(seqshard.parallelize, model, mesh, layer_ranges=[(0, 2), (2, 3)])
    errors["Another split of"] = raised_by(seqshard.parallelize, model, seqshard.init_mesh(sp=2))
    errors["save_pretrained needs"] = raised_by(model.save_pretrained, folder)
    errors["resize_token_embeddings needs"] = raised_by(model.resize_token_embeddings, 999)
    return errors


def test_what_needs_the_full_model_is_refused_on_every_rank(ranks, tmp_path):
    for errors in ranks(pp=2).run(misuse, tiny("qwen3_moe"), tmp_path):
        assert {words: error for words, error in errors.items() if words not in error} == {}


def split(mesh, model, ranges=None):
    return raised_by(seqshard.parallelize, model, mesh, layer_ranges=ranges)


def test_a_split_that_cannot_be_exact_is_refused(ranks):
    shared = tiny(num_hidden_layers=3)
    shared.model.layers[1].mlp = shared.model.layers[0].mlp
    assert "are one weight" in ranks(pp=3).run(split, shared)[0]
    assert "pp=3 needs at least 3 layers, but the model has 2" in ranks(pp=3).run(split, tiny())[0]
    assert "adds image features" in ranks(pp=2).run(split, tiny("qwen3_vl", num_hidden_layers=3), [(0, 1), (1, 3)])[0]


def misuse_adapters(mesh, folder):
    tied = with_lora(tiny(tie_word_embeddings=True), target_modules=["embed_tokens"], ensure_weight_tying=True)
    plain = seqshard.parallelize(with_lora(tiny(), target_modules=["q_proj"]), mesh)
    return split(mesh, tied), raised_by(plain.save_pretrained, folder)


@pytest.mark.extras
def test_an_adapter_that_would_be_untied_or_saved_in_part_is_refused(ranks, tmp_path):
    for untied, saved in ranks(pp=2).run(misuse_adapters, tmp_path):
        assert "share their storage" in untied and "save_pretrained needs" in saved
