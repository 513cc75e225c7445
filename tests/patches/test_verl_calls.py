"""verl's way of calling a model: a temperature for each token, and `cu_seqlens`."""

import copy
import random
from itertools import accumulate

import pytest
import torch

import seqshard
from seqshard.errors import BatchError
from seqshard.loss import PolicyObjective, linear_log_probs
from seqshard.parallel.documents import find_documents
from tests.loss.test_fused import full_logits, make_head
from tests.properties.draws import draw_forks, naming, seeds
from tests.support import objectives
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import tiny
from tests.support.reference import document_statistics, gradients_of
from tests.support.simulated_cuda import counted
from tests.support.steps import assert_close, assert_same_step, averaged_gradients, raised_by
from tests.support.trees import branching, distinct_tokens, forest

DOCUMENTS = make_documents([9, 1, 14, 5])


def temperatures_of(documents, seed=0):
    """Two values, so that documents agree at some shared tokens and differ at others."""
    generator = torch.Generator().manual_seed(seed)
    return [0.6 + torch.randint(2, (len(one),), generator=generator) * 0.9 for one in documents]


def verl_batch(documents, temperatures):
    """As its FSDP engine packs a batch. The last label of each document is the next one's first."""
    batch, offsets = collate(documents)[0], torch.tensor([0, *accumulate(map(len, documents))])
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": None,
        "position_ids": batch["position_ids"],
        "cu_seqlens": offsets,
        "cu_seqlens_cpu": offsets,
        "shift_labels": batch["labels"].roll(-1, 1),
        "temperature": torch.cat(temperatures)[None],
        "return_dict": True,
        "use_cache": False,
    }


def stock_statistics(model, documents, temperatures):
    parts = [document_statistics(model, one, own[:, None]) for one, own in zip(documents, temperatures, strict=True)]
    return [torch.cat([part[index] for part in parts]) for index in range(2)]


def weighted(log_probs, entropy):
    return ((log_probs + 0.5 * entropy) * torch.arange(len(entropy), device=entropy.device).cos()).mean()


def scored_step(mesh, model, batch, backend):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend)
    held = []
    model.get_decoder().register_forward_hook(lambda _, __, output: held.append(output[0].shape[1]))
    output = model(**to_device(batch, mesh.device), output_log_probs=True, output_entropy=True)
    (loss := weighted(output.log_probs[0], output.entropy[0])).backward()
    return loss.item(), averaged_gradients(model), output.log_probs[0].detach().cpu(), held[0]


def assert_scores_as_stock(ranks, model, documents, temperatures, backend="torch"):
    results = ranks.run(scored_step, model, verl_batch(documents, temperatures), backend)
    log_probs, entropy = stock_statistics(model := copy.deepcopy(model), documents, temperatures)
    (loss := weighted(log_probs, entropy)).backward()
    assert_same_step(results[0], (loss.item(), gradients_of(model)))
    for *_, actual, held in results:
        assert_close(actual, log_probs)
        assert held <= -(-distinct_tokens(documents) // ranks.sp)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "backend"), [("gemma2", "torch"), ("phi", "triton")])
def test_each_token_is_scored_at_its_own_temperature(ranks, model_type, backend):
    assert_scores_as_stock(ranks(sp=2), tiny(model_type), DOCUMENTS, temperatures_of(DOCUMENTS), backend)


@pytest.mark.slow
@seeds(2, 100)
def test_documents_that_differ_in_temperature_still_share_their_prefix(ranks, seed):
    rng = random.Random(seed)
    documents, sp = branching(*draw_forks(rng), seed=seed), rng.choice([2, 4])
    with naming(seed=seed, sp=sp):
        assert_scores_as_stock(ranks(sp=sp), tiny(), documents, temperatures_of(documents, seed))


@pytest.mark.parametrize("backend", ["torch", "triton", pytest.param("liger", marks=pytest.mark.extras)])
@pytest.mark.parametrize("transform", [{}, {"logit_scale": 1.9, "softcap": 3.0}])
def test_every_backend_takes_a_temperature_for_each_row(device, backend, transform):
    (hidden, weight, bias), targets = make_head(device)
    temperature, leaves = torch.linspace(0.4, 2, len(targets), device=device), (hidden, weight, bias)
    options = {"bias": bias, "entropy": True, "backend": backend, "chunk_rows": 4, **transform}
    actual = linear_log_probs(hidden, weight, targets, temperature=temperature, **options)
    expected = full_logits(*leaves, targets, temperature=temperature[:, None], **transform)
    gradients = [torch.autograd.grad(weighted(*parts), leaves) for parts in (actual, expected)]
    for one, other in zip((*actual, *gradients[0]), (*expected, *gradients[1]), strict=True):
        assert_close(one, other.float())


def objective_step(mesh, model, batches):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    (loss := model(**to_device(batches[mesh.dp_rank], mesh.device)).loss).backward()
    return loss.item(), averaged_gradients(model)


@pytest.mark.slow
def test_an_objective_takes_a_temperature_for_each_row_of_a_padded_batch(ranks):
    model, replicas, batches, responses = tiny(), [forest(), DOCUMENTS], [], []
    reference = copy.deepcopy(model)
    for documents in replicas:
        temperature, (batch, places) = torch.linspace(0.5, 1.5, len(documents)), collate(documents, "left_padded")
        tensors = objectives.rollout_tensors(model, documents)
        given = objectives.laid_out(tensors, places, batch["labels"].shape, ["advantages", "old_log_probs"])
        batches.append(batch | {"temperature": temperature, "objective": PolicyObjective(**given)})
        for document, own, value in zip(documents, tensors, temperature, strict=True):
            responses += objectives.responses_of(reference, [document], [{name: own[name] for name in given}], value)
    (loss := objectives.objective_loss(responses)[0]).backward()
    assert_same_step(ranks(2, 2).run(objective_step, model, batches)[0], (loss.item(), gradients_of(reference)))


@torch.no_grad()
def score(mesh, model, batches):
    """One batch for each rank."""
    seqshard.parallelize(model, mesh).to(mesh.device)
    batch = to_device(batches[torch.distributed.get_rank()], mesh.device)
    return model(**batch, output_log_probs=True).log_probs[0].cpu()


def refusal(mesh, model, batches):
    return raised_by(score, mesh, model, batches)


@pytest.mark.slow
def test_the_stages_of_a_pipeline_take_the_same_call(ranks):
    model, documents = tiny(), forest()
    temperatures = temperatures_of(documents)
    for log_probs in ranks(pp=2).run(score, model, [verl_batch(documents, temperatures)] * 2):
        assert_close(log_probs, stock_statistics(model, documents, temperatures)[0])


BATCH = verl_batch(DOCUMENTS, temperatures_of(DOCUMENTS))
MISTAKES = {
    "differ in their temperature": [{}, {"temperature": BATCH["temperature"] * 2}],
    "ranks 0 and 1 differ in their temperature": [{"temperature": 0.7}, {"temperature": 0.8}],
    "temperature is 0.0 at row 0, position": [{}, {"temperature": BATCH["temperature"] * 0}],
    "temperature has shape [1, 3], but the batch is [1, 29]": [{"temperature": torch.ones(1, 3)}] * 2,
    "cu_seqlens_cpu differs from cu_seqlens": [{"cu_seqlens_cpu": torch.tensor([0, 29])}] * 2,
    "cu_seqlens contradicts position_ids": [{}, {"position_ids": torch.arange(29)[None]}],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_on_all_ranks(ranks, message):
    for error in ranks(sp=2).run(refusal, tiny(), [BATCH | change for change in MISTAKES[message]]):
        assert error.startswith("BatchError") and message in error, error


@pytest.mark.parametrize("axes", [(), (3,), (4,)])
def test_cu_seqlens_must_name_the_documents_of_position_ids(axes):
    def lengths(*offsets):
        positions = torch.tensor([[0, 1, 2, 0, 1]]).expand(*axes, 1, 5)
        return find_documents((1, 5), None, positions, cu_seqlens=torch.tensor(offsets), multimodal=True).lengths

    assert lengths(0, 3, 5) == find_documents((1, 5), cu_seqlens=torch.tensor([0, 3, 5])).lengths == [3, 2]
    for offsets, place in (((0, 5), 3), ((0, 1, 3, 5), 1)):
        with pytest.raises(BatchError, match=f"contradicts position_ids: .* row 0, position {place}"):
            lengths(*offsets)


def syncs_of(mesh, model, batches):
    model, totals = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend="torch"), []
    for batch in batches:
        batch = to_device(batch, mesh.device) | {name: batch[name] for name in batch if name.endswith("_cpu")}
        with counted() as counts:
            model(**batch).loss.backward()
        totals.append(counts.syncs.total())
    return totals


@pytest.mark.slow
def test_neither_makes_the_host_wait_for_the_device_once_more(cuda_ranks):
    plain = {name: BATCH[name] for name in ("input_ids", "position_ids", "shift_labels")}
    for _, without, with_both in cuda_ranks(sp=2).run(syncs_of, tiny(), [plain, plain, BATCH]):
        assert 0 < with_both == without
