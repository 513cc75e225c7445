"""Objectives on real ranks, against one process on full logits."""

import copy
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import seqshard
from seqshard.loss import Objective, PolicyObjective
from seqshard.loss.objectives import AGGREGATIONS
from tests.support.batches import IDLE_REPLICAS, collate, make_documents, to_device
from tests.support.models import model_of, tiny, with_lora
from tests.support.objectives import laid_out, objective_loss, policy_losses, responses_of, rollout_tensors, target_mask
from tests.support.reference import balance_coefficient, gradients_of, losses
from tests.support.sharding import SHARDINGS
from tests.support.steps import assert_same_step, averaged_gradients, ranks_of_tokens

TEMPERATURE = 0.8
ALL = ("advantages", "old_log_probs", "reference_log_probs")


def cispo(log_probs, entropy, advantages, old_log_probs):
    # CISPO's gradient. With the log-prob itself as the factor, a token-sum would have five times the ratios' rounding.
    log_ratios = log_probs - old_log_probs
    ratios = log_ratios.exp().detach()
    return -ratios.clamp(max=1.3) * advantages * log_ratios + 0.1 * entropy.sqrt(), {"ratio": ratios}


class Kind(NamedTuple):
    names: tuple
    settings: dict
    function: object = None
    one_advantage: bool = False


KINDS = {
    "ppo": Kind(ALL, {"clip_high": 0.28, "kl_coefficient": 0.3, "entropy_coefficient": 0.2}),
    "on-policy": Kind(ALL[::2], {"kl_coefficient": 0.3, "weighted_kl": True, "log_entropy": True}),
    "gspo": Kind(ALL, {"ratio": "sequence", "kl_coefficient": 0.3, "entropy_coefficient": 0.2}, one_advantage=True),
    "gspo-token": Kind(ALL[:2], {"ratio": "sequence"}),
    "on-policy gspo": Kind(ALL[:1], {"ratio": "sequence"}, one_advantage=True),
    "own": Kind(ALL[:2], {}, cispo),
}
# At sp=2 the second document of the first replica spans both ranks, and its third is an empty response.
REPLICAS = [
    [*make_documents([6, 17]), *make_documents([4], masked=1), *make_documents([2], masked=0, seed=1)],
    make_documents([9, 5, 1], seed=2),
]
LATER_REPLICAS = [make_documents([5], seed=3), make_documents([8, 12, 7], seed=4)]


class Case:
    """One optimizer step. `forwards` has, for each of its forwards, each replica's documents."""

    def __init__(self, model, forwards, kind="ppo", aggregation="token-mean"):
        self.model, self.forwards, self.kind = model, forwards, KINDS[kind]
        self.scaling = {"aggregation": aggregation, "length_norm": 11 if aggregation.endswith("norm") else None}
        self.documents = [document for replicas in forwards for replica in replicas for document in replica]
        self.tensors = {}
        for index, own in enumerate(rollout_tensors(model, self.documents, TEMPERATURE)):
            if self.kind.one_advantage:
                own["advantages"] = 0 * own["advantages"] + (-0.7, 1.2)[index % 2]
            self.tensors[id(self.documents[index])] = {name: own[name] for name in self.kind.names}

    def batch(self, documents, form, **arguments):
        batch, places = collate(documents, form)
        own = [self.tensors[id(document)] for document in documents]
        tensors = laid_out(own, places, batch["input_ids"].shape, self.kind.names)
        if self.kind.function is None:
            objective = PolicyObjective(**tensors, **self.kind.settings, **self.scaling)
        else:
            objective = Objective(self.kind.function, tensors, with_entropy=True, metrics=["ratio"], **self.scaling)
        return {**batch, "objective": objective, "temperature": TEMPERATURE, **arguments}

    def batches(self, forms=("packed", "left_padded"), **arguments):
        if len(self.forwards) > 1 and self.scaling["aggregation"] != "token-sum":
            counts = [int(target_mask(document).sum()) for document in self.documents]
            is_of_tokens = self.scaling["aggregation"] == "token-mean"
            arguments["num_items_in_batch"] = sum(counts) if is_of_tokens else sum(map(bool, counts))
        return [
            [self.batch(documents, form, **arguments) for documents, form in zip(replicas, forms, strict=False)]
            for replicas in self.forwards
        ]

    def expected(self, extra=lambda model: 0):
        model, function = copy.deepcopy(self.model), self.kind.function
        responses = responses_of(model, self.documents, self.tensors.values(), TEMPERATURE)
        token_losses = (lambda one: function(one.log_probs, one.entropy, **one.tensors)) if function else policy_losses
        loss, metrics = objective_loss(responses, token_losses, **self.scaling, **self.kind.settings)
        loss = loss + extra(model)
        loss.backward()
        return loss.item(), gradients_of(model), metrics


def accumulated_step(mesh, model, forwards, backend="torch"):
    model = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend)
    loss, metrics = 0, {}
    for batches in forwards:
        output = model(**to_device(batches[mesh.dp_rank], mesh.device))
        output.loss.backward()
        assert output.loss.dtype == torch.promote_types(model.dtype, torch.float32)
        assert not any(value.requires_grad for value in output.metrics.values())
        loss += output.loss.item()
        metrics = {name: metrics.get(name, 0) + value.item() for name, value in output.metrics.items()}
    gradients = averaged_gradients(model)
    return loss, gradients if dist.get_rank() == 0 else None, metrics


def assert_matches(ranks, case, batches=None, expected=None, **options):
    results = ranks.run(accumulated_step, case.model, batches or case.batches(), **options)
    expected = expected or case.expected()
    assert all(result[::2] == results[0][::2] for result in results), "the ranks agree to the bit"
    assert_same_step(results[0], expected)
    assert results[0][2] == pytest.approx(expected[2], rel=1e-5)
    return expected[2]


every_aggregation = pytest.mark.parametrize("aggregation", AGGREGATIONS)


@pytest.mark.slow
@pytest.mark.exhaustive
@every_aggregation
@pytest.mark.parametrize("kind", KINDS)
def test_each_objective_and_aggregation_is_exact(ranks, kind, aggregation):
    metrics = assert_matches(ranks(2, 2), Case(model_of(), [REPLICAS], kind, aggregation))
    if "old_log_probs" in KINDS[kind].names and kind != "own":
        assert 0 < metrics["clipped"] < metrics["targets"]


@pytest.mark.slow
@pytest.mark.exhaustive
@every_aggregation
@pytest.mark.parametrize("kind", KINDS)
def test_the_triton_backend_is_exact(ranks, kind, aggregation):
    assert_matches(ranks(2, 2), Case(model_of(), [REPLICAS], kind, aggregation), backend="triton")


@pytest.mark.exhaustive
@every_aggregation
@pytest.mark.parametrize("kind", ["ppo", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gspo", "own"))])
def test_accumulation_is_exact_also_past_an_empty_forward(ranks, kind, aggregation):
    case = Case(model_of(), [REPLICAS, [[], []], LATER_REPLICAS], kind, aggregation)
    assert_matches(ranks(2, 2), case, case.batches(("packed_rows_padded", "right_padded")))


@pytest.mark.slow
@pytest.mark.exhaustive
@every_aggregation
@pytest.mark.parametrize("kind", ["ppo", "gspo", "own"])
@pytest.mark.parametrize("idle", IDLE_REPLICAS)
def test_an_idle_replica_counts_nowhere(ranks, idle, kind, aggregation):
    documents, form = IDLE_REPLICAS[idle]
    case = Case(model_of(), [[documents, REPLICAS[0]]], kind, aggregation)
    assert_matches(ranks(2, 2), case, case.batches((form, "shift_labels")))


@pytest.mark.parametrize("kind", ["ppo", "gspo"])
def test_without_any_target_the_loss_gradients_and_metrics_are_zero(ranks, kind):
    case = Case(model_of(), [[make_documents([7], masked=1), []]], kind, "seq-mean-token-mean")
    loss, gradients, metrics = ranks(2, 2).run(accumulated_step, case.model, case.batches())[0]
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())
    assert metrics == {"targets": 0, "clipped": 0, "kl": 0, "entropy": 0}


@pytest.mark.parametrize("sp", [1, 4])
def test_a_sequence_may_span_all_ranks_and_leave_one_without_a_target(ranks, sp):
    documents = make_documents([3, 26, 3], masked=0)
    holders = ranks_of_tokens([3, 26, 3], 4)
    assert len(holders[3:29].unique()) == 4
    for document, own in zip(documents, holders.split([3, 26, 3]), strict=True):
        document.labels[1:][own[:-1] == 1] = -100
    assert_matches(ranks(sp), Case(model_of(), [[documents]], "gspo", "seq-mean-token-mean"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "gspo-token", "own"])
def test_per_token_outputs_may_come_along(ranks, kind):
    case = Case(model_of(), [REPLICAS], kind, "seq-mean-token-mean")
    assert_matches(ranks(2, 2), case, case.batches(output_log_probs=True, output_entropy=kind == "gspo-token"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("aggregation", "steps", "shares"),
    [("token-sum", 2, (1 / 2, 1 / 2)), ("token-mean", 2, (1 / 2, 1 / 2)), ("seq-mean-token-sum", None, (5 / 9, 4 / 9))],
)
def test_the_load_balancing_loss_is_added(ranks, aggregation, steps, shares):
    case = Case(model_of("mixtral"), [REPLICAS, LATER_REPLICAS], aggregation=aggregation)

    def balance(model):
        parts = [losses(model, [*first, *second]).balance for first, second in case.forwards]
        return balance_coefficient(model) * sum(share * part for share, part in zip(shares, parts, strict=True))

    assert_matches(ranks(2, 2), case, case.batches(accumulation_steps=steps), case.expected(balance))


@pytest.mark.slow
@pytest.mark.extras
def test_it_passes_through_peft_with_an_adapter_on_the_head(ranks):
    assert_matches(ranks(2, 2), Case(with_lora(tiny("phi"), target_modules=["k_proj", "lm_head"]), [REPLICAS]))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["ppo", "gspo"])
@pytest.mark.parametrize("step", [SHARDINGS[name] for name in ("ddp", "fsdp2", "zero3")])
def test_it_passes_through_the_wrappers(ranks, step, kind):
    case = Case(model_of(), [[REPLICAS[0], []]], kind, "seq-mean-token-mean")
    assert_same_step(ranks(2, 2).run(step, case.model, case.batches(("packed", "packed")) * 3)[0][-1], case.expected())
