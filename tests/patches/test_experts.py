"""A model whose experts are split scores, decodes and rounds as the stock one, and refuses what needs them all."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import seqshard
from seqshard.patches.experts import average_expert_gradients, own_gradient_reduction
from tests.rollout.common import assert_stock_log_probs, mixed_prompts, roll_out_on_ranks, stock_greedy, tokens_of
from tests.support.batches import collate, make_documents, to_device
from tests.support.experts import ON_EXPERTS, is_of_experts, tiny_moe
from tests.support.models import with_lora
from tests.support.reference import document_statistics, mean_loss, reference_step, relative_error
from tests.support.steps import assert_close, raised_by

DOCUMENTS = make_documents([9, 14, 1, 6])


def split(mesh, model):
    return seqshard.parallelize(model.to(mesh.device), mesh)


@torch.no_grad()
def log_probs(mesh, model, replicas, prepare=None):
    model = split(mesh, model)
    batch = to_device(collate(replicas[mesh.dp_rank])[0], mesh.device)
    return (prepare(model) if prepare else model)(**batch, output_log_probs=True).log_probs[0].cpu()


def assert_stock_scores(results, model, replicas, sp):
    for rank, scores in enumerate(results):
        assert_close(scores, torch.cat([document_statistics(model, one)[0] for one in replicas[rank // sp]]).detach())


def test_replicas_score_their_own_batches_also_within_ddp(ranks):
    model, replicas = tiny_moe(), [DOCUMENTS[:2], DOCUMENTS[2:]]
    assert_stock_scores(ranks(2, 2, ep=4).run(log_probs, model, replicas, DistributedDataParallel), model, replicas, 2)


@pytest.mark.slow
def test_an_ep_group_may_cut_across_the_sp_groups(ranks):
    model = tiny_moe(num_experts=6)
    replicas = [DOCUMENTS[:1], DOCUMENTS[1:2], DOCUMENTS[2:]]
    assert_stock_scores(ranks(2, 3, ep=3).run(log_probs, model, replicas), model, replicas, 2)


def merged(model):
    return model.merge_and_unload()


def with_both_adapters(model):
    model.base_model.set_adapter(["default", "other"])
    return model


@pytest.mark.parametrize("prepare", [merged, with_both_adapters])
def test_adapters_on_split_experts_merge_and_add_up(ranks, prepare):
    model = with_lora(tiny_moe(), **ON_EXPERTS)
    model.add_adapter("other", LoraConfig(r=2, init_lora_weights=False, **ON_EXPERTS))
    results = ranks(2, ep=2).run(log_probs, model, [DOCUMENTS], prepare)
    assert_stock_scores(results, prepare(model), [DOCUMENTS], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "ep", "drafts"), [("qwen3_moe", 4, 2), ("qwen3_5_moe", 2, 0)])
def test_a_rollout_gives_the_stock_samples_though_a_replica_has_no_prompt(ranks, model_type, ep, drafts):
    model, prompts = tiny_moe(model_type), mixed_prompts(model_type)
    results = ranks(2, 2, ep=ep).run(roll_out_on_ranks, model, prompts, [], temperature=0, speculative_tokens=drafts)
    assert tokens_of(results[0][0]) == [[stock_greedy(model, one)] for one in prompts]
    assert_stock_log_probs(model, prompts, results[0][0])
    assert results[-1][0] == []


def generated(mesh, model):
    ids = DOCUMENTS[mesh.dp_rank].ids[None].to(mesh.device)
    options = {"max_new_tokens": 2 + 4 * mesh.dp_rank, "do_sample": False, "eos_token_id": None}
    return split(mesh, model).eval().generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()


def test_generate_goes_on_serving_the_experts_after_a_rank_has_finished(ranks):
    model = tiny_moe()
    for one, count, ids in zip(DOCUMENTS[:2], (2, 6), ranks(dp=2, ep=2).run(generated, model), strict=True):
        assert ids == [*one.ids.tolist(), *stock_greedy(model, one, count)]


def gradients_in_bf16(mesh, model, batch):
    model = split(mesh, model)
    with own_gradient_reduction(model):
        (loss := model(**to_device(batch, mesh.device)).loss).backward()
    average_expert_gradients(model)
    gradients = {"loss": loss.detach().float().cpu()}
    for name, weight in model.named_parameters():
        dist.all_gather(parts := [torch.empty_like(weight) for _ in range(mesh.ep_size)], weight.grad)
        gradients[name] = (torch.cat(parts) if is_of_experts(name) else torch.stack(parts).float().mean(0)).cpu()
    return gradients


@pytest.mark.slow
def test_in_bf16_the_error_is_within_half_again_the_stock_models(ranks):
    """A token takes all experts, or rounding would flip a choice, in either model by chance."""
    model = tiny_moe(num_experts=4, num_experts_per_tok=4)
    half, runs = copy.deepcopy(model).bfloat16(), []
    for documents in (make_documents([19, 30, 7], seed=seed) for seed in range(6)):
        steps = (reference_step(one, documents) for one in (half, model))
        stock = [{"loss": torch.tensor(loss), **gradients} for loss, gradients in steps]
        runs.append([ranks(2, ep=2).run(gradients_in_bf16, half, collate(documents)[0])[0], *stock])
    for name in runs[0][0]:
        ours, stock, exact = (torch.stack([run[who][name] for run in runs]) for who in range(3))
        assert relative_error(ours, exact) <= 1.5 * relative_error(stock, exact), name


def refusal(mesh, model, case, folder):
    batch = to_device(collate(DOCUMENTS)[0], mesh.device)

    @torch.no_grad()
    def score(scored, **arguments):
        return scored(**{**batch, **arguments}, output_log_probs=True)

    attempts = {
        "own loop": lambda: model(**batch),
        "save_pretrained": lambda: model.save_pretrained(folder),
        "unparallelize": lambda: seqshard.unparallelize(model),
        "another ep": lambda: seqshard.parallelize(model, seqshard.init_mesh(mesh.sp_size)),
        "late adapter": lambda: score(get_peft_model(model, LoraConfig(**ON_EXPERTS))),
        "own fully_shard": lambda: score(fully_shard(model)),
        "one bad batch": lambda: score(model, labels=None, **{"unknown": 1} if mesh.dp_rank else {}),
    }
    split(mesh, model)
    message = raised_by(attempts[case])
    if case not in ("late adapter", "own fully_shard"):
        with torch.no_grad():
            return message, model(**batch).loss.item()
    return message, None


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("own loop", "training goes through seqshard.Trainer"),
        ("save_pretrained", "holds only its own experts"),
        ("unparallelize", "holds only its own experts"),
        ("another ep", "holds only its own experts"),
        ("late adapter", "apply PEFT before parallelize"),
        ("own fully_shard", "Let seqshard.Trainer shard it"),
        ("one bad batch", "unknown"),
    ],
)
def test_what_needs_all_experts_is_refused_on_every_rank_and_nothing_is_lost(ranks, tmp_path, case, cause):
    model = tiny_moe()
    for message, loss in ranks(dp=2, ep=2).run(refusal, model, case, tmp_path):
        assert cause in message
        assert loss in (None, pytest.approx(mean_loss(model, DOCUMENTS).item(), abs=1e-5))
    assert not list(tmp_path.iterdir())


def first_ranks_copy(model):
    dist.broadcast_object_list(sent := [model], 0)
    return sent[0]


def score_with_a_copy(mesh, model):
    return raised_by(log_probs, mesh, model, [DOCUMENTS], first_ranks_copy)


def test_a_model_that_another_rank_has_pickled_is_refused(ranks):
    for message in ranks(2, ep=2).run(score_with_a_copy, tiny_moe()):
        assert "holds the experts of ep rank 0" in message


def uneven_split(mesh, model):
    return raised_by(split, mesh, model), model.model.layers[0].mlp.experts.down_proj.shape[0]


def test_an_ep_that_does_not_divide_the_experts_is_refused_with_those_that_do(ranks):
    for message, experts in ranks(4, ep=4).run(uneven_split, tiny_moe(num_experts=6)):
        assert "ep=4 does not divide the model's 6 experts. Choose an ep among [1, 2]" in message
        assert experts == 6


def bad_meshes(mesh):
    return [raised_by(seqshard.init_mesh, **sizes) for sizes in ({"ep": 3}, {"pp": 2, "ep": 4}, {"ep": 0})]


def test_an_ep_that_does_not_divide_a_stage_is_refused(ranks):
    for odd, across_stages, none in ranks(4).run(bad_meshes):
        assert "ep=3 does not divide the 4 ranks" in odd
        assert "ep=4 does not divide the 2 ranks" in across_stages and "launch a multiple of 8" in across_stages
        assert "whole number" in none
