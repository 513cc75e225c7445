"""`seqshard.Trainer` averages the load-balancing loss over a step's forwards, and logs it apart."""

import copy

import pytest

import seqshard
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, losses
from tests.support.training import (
    DOCUMENTS,
    SAMPLES,
    Collator,
    OwnLoss,
    Stream,
    assert_same_run,
    make_trainer,
    sgd_step,
    train,
)

IN_ORDER = {"train_sampling_strategy": "sequential", "num_train_epochs": 1}


def one_process(model, forward_size, coefficient=0.7, by_targets=False):
    """SGD with two forwards to a step. Gives what `assert_same_run` takes, and the router logs of each step."""
    model, logs, router_logs = copy.deepcopy(model), [], []
    forwards = [DOCUMENTS[start : start + forward_size] for start in range(0, len(DOCUMENTS), forward_size)]
    for start in range(0, len(forwards), 2):
        summed, targets, balances, loads = zip(
            *(losses(model, part) for part in forwards[start : start + 2]), strict=True
        )
        language, balance = sum(summed) / max(sum(targets), 1), sum(balances) / len(balances)
        if by_targets:
            balance = sum(part * count for part, count in zip(balances, targets, strict=True)) / sum(targets)
        loss = language + coefficient * balance
        logs.append(sgd_step(model, loss))
        load = sum(loads) / sum(loads).float().mean(1, keepdim=True)
        entry = {"language_loss": language, "expert_load_max": load.max(), "expert_load_min": load.min()}
        router_logs.append({name: value.item() for name, value in entry.items()})
        if coefficient:
            router_logs[-1]["balance_loss"] = balance.item()
    return (logs, model.state_dict()), router_logs


def assert_same_routed_run(results, model, forward_size, coefficient=0.7):
    run, router_logs = one_process(model, forward_size, coefficient)
    assert_same_run(results, model, run)
    for entry, expected in zip(results[0][0], router_logs, strict=True):
        assert ("balance_loss" in entry) == bool(coefficient)
        assert {name: entry[name] for name in expected} == pytest.approx(expected, abs=LOSS_TOLERANCE)


@pytest.mark.parametrize(
    ("model_type", "sp", "dp", "reentrant"),
    [("qwen3_moe", 2, 2, True), ("qwen3_next", 2, 2, False), ("gpt_oss", 1, 4, False), ("mixtral", 1, 1, True)],
)
@pytest.mark.slow
def test_steps_and_logs_equal_one_process_to_an_epochs_uneven_end(ranks, tmp_path, model_type, sp, dp, reentrant):
    model = tiny(model_type)
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_same_routed_run(ranks(sp, dp).run(train, model, tmp_path, **IN_ORDER, **options), model, 2 * dp)


def test_the_empty_forward_that_ends_a_stream_does_not_thin_out_the_aux_loss(ranks, tmp_path):
    model = tiny("mixtral")
    assert_same_routed_run(ranks(2, 2).run(train, model, tmp_path, {"train_dataset": Stream()}, max_steps=2), model, 4)


def with_the_flag(samples):
    return {**Collator("packed")(samples), "output_router_logits": True}


def test_a_collator_may_ask_for_the_aux_loss_though_empty_batches_do_not(ranks, tmp_path):
    model = tiny("mixtral", output_router_logits=False)
    assert_same_routed_run(
        ranks(1, 4).run(train, model, tmp_path, {"data_collator": with_the_flag}, **IN_ORDER), model, 8
    )


def test_the_load_is_logged_without_a_aux_loss(ranks, tmp_path):
    model = tiny("deepseek_v3", output_router_logits=False)
    assert_same_routed_run(ranks(2, 2).run(train, model, tmp_path, **IN_ORDER), model, 4, coefficient=0)


class OwnLossWithBalance(seqshard.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        out = model(**inputs, output_log_probs=True, num_items_in_batch=num_items_in_batch)
        return -out.log_probs.sum() * self.mesh.dp_size / max(num_items_in_batch, 1) + out.loss - out.language_loss


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "flag"), [(OwnLoss, True), (OwnLossWithBalance, True), (OwnLossWithBalance, False)])
def test_a_loss_of_ones_own_has_the_aux_loss_only_if_it_adds_it(ranks, tmp_path, kind, flag):
    model = tiny("mixtral", output_router_logits=flag)
    expected, _ = one_process(model, 4, 0.7 * (flag and kind is OwnLossWithBalance), by_targets=True)
    assert_same_run(ranks(2, 2).run(train, model, tmp_path, kind=kind, **IN_ORDER), model, expected)


def logs_of_several_steps(mesh, model, folder):
    trainer = make_trainer(mesh, model, folder, **{**IN_ORDER, "num_train_epochs": 2, "logging_steps": 4})
    metrics = trainer.evaluate(SAMPLES)
    trainer.train()
    return metrics["eval_loss"], next(entry for entry in trainer.state.log_history if "loss" in entry)


@pytest.mark.slow
def test_a_log_averages_its_steps_and_evaluation_leaves_the_aux_loss_out(ranks, tmp_path):
    model = tiny("mixtral")
    eval_loss, entry = ranks(2, 2).run(logs_of_several_steps, model, tmp_path)[0]
    expected = losses(model, DOCUMENTS)
    assert eval_loss == pytest.approx(expected.summed.item() / expected.targets, abs=LOSS_TOLERANCE)
    assert entry["loss"] == pytest.approx(entry["language_loss"] + 0.7 * entry["balance_loss"], abs=LOSS_TOLERANCE)
