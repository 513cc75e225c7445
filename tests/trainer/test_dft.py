"""`loss_type="dft"` weights each target's cross-entropy by its detached probability."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, document_statistics, mean_loss
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, SAMPLES, assert_same_run, collected, make_trainer, packed, sgd_step

pytestmark = pytest.mark.slow
# This loss has so small a gradient that, at the usual rate, fp32 would round the weights' change by the limit.
RATE = 8.0


def dft_loss(model, documents):
    log_probs, _, targets = zip(*(document_statistics(model, one) for one in documents), strict=True)
    log_probs = torch.cat(log_probs)
    return -(log_probs.exp().detach() * log_probs).sum() / sum(targets)


def train_by_dft(mesh, model, folder):
    settings = {"max_steps": 2, "learning_rate": RATE, "train_sampling_strategy": "sequential", "save_steps": 2}
    settings |= {"per_device_train_batch_size": 2 // mesh.dp_size, "save_strategy": "steps"}
    stock = copy.deepcopy(model)
    trainer = make_trainer(mesh, model, folder, {"loss_type": "dft"}, **settings)
    metrics = trainer.evaluate(SAMPLES)
    trainer.train()
    history, weights = [one for one in trainer.state.log_history if "loss" in one], collected(trainer)
    refusal = raised_by(make_trainer(mesh, stock, folder, **settings).train, True)
    return history, weights or model.cpu().state_dict(), metrics, refusal


@pytest.mark.parametrize("axis", ["sp", "dp", "pp"])
def test_steps_and_evaluation_equal_one_process_and_a_resumed_run_keeps_the_loss(ranks, tmp_path, axis):
    model = tiny()
    (history, weights, metrics, refusal), _ = ranks(**{axis: 2}).run(train_by_dft, model, tmp_path)
    expected = copy.deepcopy(model)
    logs = [sgd_step(expected, dft_loss(expected, DOCUMENTS[start : start + 4]), RATE) for start in (0, 4)]
    assert_same_run([(history, weights)], model, (logs, expected.state_dict()))
    assert metrics["eval_loss"] == pytest.approx(dft_loss(model, DOCUMENTS).item(), abs=LOSS_TOLERANCE)
    assert metrics["eval_perplexity"] == pytest.approx(mean_loss(model, DOCUMENTS).exp().item(), rel=LOSS_TOLERANCE)
    assert "loss_type was dft, and is now nll" in refusal


def flops_of_a_step(mesh, folder, loss_type):
    trainer = make_trainer(mesh, tiny(), folder, {"loss_type": loss_type})
    with FlopCounterMode(display=False) as counter:
        trainer.compute_loss(trainer.model, trainer._prepare_inputs(packed(DOCUMENTS))).backward()
    return counter.get_total_flops()


def test_it_takes_the_matmuls_of_cross_entropy_and_no_fourth(ranks, tmp_path):
    assert ranks().run(flops_of_a_step, tmp_path, "dft") == ranks().run(flops_of_a_step, tmp_path, "nll")
