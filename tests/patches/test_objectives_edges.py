"""Around the objective: errors on one replica, mixed precision, the count of matmuls, and the value head."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import seqshard
from seqshard.loss import Objective, PolicyObjective
from tests.patches.test_objectives import REPLICAS, Case
from tests.support.batches import collate, make_documents, to_device
from tests.support.models import model_of, randomise, tiny
from tests.support.reference import assert_same_gradients
from tests.support.steps import assert_close, averaged_gradients, raised_by, ranks_of_tokens

BATCH = collate(make_documents([7, 9], masked=0))[0]
ONES = torch.ones(1, 16)
TARGETS = torch.tensor([at for at in range(15) if at != 6])
HOLDERS = ranks_of_tokens([7, 9], 2)[TARGETS]
LAST = torch.arange(16)[None] == TARGETS[HOLDERS == 1][-1]
"""The last target of an SP group's second rank."""


def picky(log_probs, entropy, marks):
    if (marks == 1).any():
        raise ZeroDivisionError("no such luck")
    if (marks == 2).any():
        return log_probs.sum()
    # Changing the result of `exp` fails only in backward.
    return log_probs.exp().neg_() if (marks == 3).any() else -log_probs


def own(mark):
    return {"objective": Objective(picky, {"marks": mark * LAST})}


def policy(advantages=ONES, **settings):
    return {"objective": PolicyObjective(advantages, **settings)}


def wrap(mesh, model, wrapper, **precision):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    everyone = init_device_mesh(mesh.device.type, (mesh.world_size,))
    for module in (*model.model.layers, model.lm_head, *filter(None, [getattr(model, "value_head", None)]), model):
        fully_shard(module, mesh=everyone, mp_policy=MixedPrecisionPolicy(**precision))
    return model


def error_between_steps(mesh, model, good, bad, wrapper):
    model = wrap(mesh, seqshard.parallelize(model.to(mesh.device), mesh), wrapper)
    batch = to_device(BATCH, mesh.device)

    def step():
        model.zero_grad()
        model(**batch, **good).loss.backward()
        gradients = [weight.grad if wrapper == "ddp" else weight.grad.full_tensor() for weight in model.parameters()]
        return [gradient.clone() for gradient in gradients]

    before = step()
    if not (can_reset := hasattr(model, "reset_iter_state")):
        model.zero_grad()  # after an error, FSDP2 would hide the shards from it
    error = raised_by(model, **{**batch, **(bad if mesh.dp_rank else good)})
    if can_reset:
        model.reset_iter_state()
    assert_close(step(), before)
    return error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("good", "bad", "message", "wrapper"),
    [
        (policy(), policy(ONES[:, 1:]), "advantages has shape [1, 15]", "ddp"),
        (policy(), policy(ONES.masked_fill(LAST, torch.nan)), "advantages holds nan", "ddp"),
        (policy(), policy(aggregation="mean"), "no aggregation 'mean'", "ddp"),
        (policy(), policy(aggregation="token-sum"), "objectives that differ", "ddp"),
        (policy(), policy(clip_high=0.3), "objectives that differ", "ddp"),
        (policy(), policy(reference_log_probs=ONES), "objectives that differ", "ddp"),
        (policy(), {}, "some were given none", "ddp"),
        (policy(), {**policy(), "labels": None}, "Pass labels", "ddp"),
        (policy(), {**policy(), "output_values": True}, "needs a value head", "ddp"),
        (own(0), own(1), "no such luck", "ddp"),
        (own(0), own(1), "no such luck", "fsdp2"),
        (own(0), own(2), "its losses with shape []", "ddp"),
        (own(0), own(3), "modified by an inplace operation", "ddp"),
    ],
)
def test_a_bad_objective_on_one_replica_raises_on_all_ranks_and_training_goes_on(ranks, good, bad, message, wrapper):
    errors = ranks(2, 2).run(error_between_steps, model_of(), good, bad, wrapper)
    assert all(message in error for error in errors)
    assert all(error.startswith("BatchError") for error in errors[:3])
    if message == "no such luck":
        assert errors[0] == "BatchError: The objective failed on rank 3: no such luck"
        assert errors[3].startswith("ZeroDivisionError")


def refusal(mesh, model, by_rank):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    return raised_by(model, **{**to_device(BATCH, mesh.device), **by_rank[mesh.sp_rank]})


@pytest.mark.parametrize(
    ("by_rank", "message"),
    [
        ([policy(), policy(ONES + LAST)], "different batches"),
        ([policy(), {**policy(), "output_log_probs": True}], "different batches"),
        ([{**policy(aggregation="token-sum"), "num_items_in_batch": 14}] * 2, "token-sum divides by nothing"),
        ([{**policy(), "accumulation_steps": 2}] * 2, "Pass both, or neither"),
        ([{**policy(aggregation="seq-mean-token-sum"), "num_items_in_batch": 0}] * 2, "alone has 4 sequences"),
        ([{"labels": None, "output_values": True}] * 2, "output_values does not go with logits"),
    ],
)
def test_arguments_that_do_not_fit_together_are_refused(ranks, by_rank, message):
    assert all(message in error for error in ranks(2, 2).run(refusal, model_of(), by_rank))


def loss_in_bf16(mesh, model, arguments):
    model = wrap(mesh, seqshard.parallelize(model.to(mesh.device), mesh), "fsdp2", param_dtype=torch.bfloat16)
    return model(**to_device(BATCH, mesh.device), **arguments).loss.item()


def test_fsdp2_does_not_round_the_objectives_tensors(ranks):
    losses = ranks(2, 2).run(loss_in_bf16, model_of(), policy(1.001 * ONES))
    assert losses == pytest.approx([-1.001] * 4, abs=1e-6)


def matmuls_of_the_head(mesh, model, arguments):
    model, batch = seqshard.parallelize(model.to(mesh.device), mesh), to_device(BATCH, mesh.device)
    model(**batch)  # checks the head
    vocabulary, flops = len(model.lm_head.weight), []

    def count(left, right, **_):
        flops.append(2 * left.numel() * right[1] * (vocabulary in (*left, *right)))
        return 0

    mapping = {torch.ops.aten.mm: count, torch.ops.aten.addmm_: lambda _, *shapes, **__: count(*shapes)}
    with FlopCounterMode(display=False, custom_mapping=mapping):
        model(**batch, **arguments).loss.backward()
    return sum(flops) / (2 * model.lm_head.weight.numel())


@pytest.mark.parametrize(("ratio", "matmuls"), [("token", 3), ("sequence", 4)])
def test_a_models_head_takes_as_few_matmuls_as_designed(ranks, ratio, matmuls):
    arguments = policy(old_log_probs=-4 * ONES, entropy_coefficient=0.1, ratio=ratio)
    assert ranks(2, 2).run(matmuls_of_the_head, model_of(), arguments) == (matmuls * HOLDERS.bincount()).tolist() * 2


def with_value_head(model):
    model.value_head = nn.Linear(model.config.get_text_config().hidden_size, 1)
    return randomise(model, only="value_head")


def step_with_values(mesh, model, batches, wrapper):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    output = wrap(mesh, model, wrapper)(**to_device(batches[mesh.dp_rank], mesh.device))
    assert output.token_values._base is None
    (output.loss + output.token_values.square().sum()).backward()
    if wrapper == "ddp":
        return output.token_values.detach().cpu(), averaged_gradients(model)
    return output.token_values.detach().cpu(), {n: w.grad.full_tensor().cpu() for n, w in model.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("second", [REPLICAS[1], []], ids=["full", "empty"])
def test_values_are_gathered_and_their_gradients_exact(ranks, second, wrapper):
    case = Case(with_value_head(tiny()), [[REPLICAS[0], second]])
    results = ranks(2, 2).run(step_with_values, case.model, case.batches(output_values=True)[0], wrapper)

    def values(model, document):
        return model.value_head(model.model(document.ids[None]).last_hidden_state)[0, :, 0]

    for rank, (actual, _) in enumerate(results):
        documents = case.forwards[0][rank // 2]
        expected = torch.zeros_like(actual)
        for document, (row, column) in zip(
            documents, collate(documents, ("packed", "left_padded")[rank // 2])[1], strict=True
        ):
            expected[row, column : column + len(document)] = values(case.model, document).detach()
        assert_close(actual, expected)
    _, gradients, _ = case.expected(lambda model: sum(values(model, one).square().sum() for one in case.documents) / 2)
    assert_same_gradients(results[0][1], gradients)


def values_of(mesh, model):
    model = seqshard.parallelize(model.to(mesh.device), mesh)
    return (
        model(BATCH["input_ids"].to(mesh.device), output_log_probs=True, output_values=True).token_values.detach().cpu()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_of_a_bf16_model_are_fp32_and_need_no_labels(ranks, dtype):
    model = with_value_head(tiny())
    half = copy.deepcopy(model).bfloat16()
    half.value_head.to(dtype)
    expected = model.value_head(model.model(BATCH["input_ids"]).last_hidden_state)[..., 0]
    torch.testing.assert_close(ranks(2, 2).run(values_of, half)[0], expected, atol=0.15, rtol=0)
