"""A dict of evaluation sets gives each one's metrics, and those that they would have as one set."""

import logging
from unittest.mock import patch

import pytest
from transformers import EarlyStoppingCallback

import seqshard
from tests.support.chats import byte_tokenizer
from tests.support.methods import Judge, pairs, policy, prompts
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, mean_loss, token_accuracy
from tests.support.steps import raised_by
from tests.support.training import DOCUMENTS, SAMPLES, make_trainer

pytestmark = pytest.mark.slow
PARTS = {"few": slice(3), "many": slice(3, None)}


def stop_early(mesh, model, folder):
    """Nothing is learned, so the second evaluation is no better than the first."""
    options = {"eval_dataset": {name: SAMPLES[part] for name, part in PARTS.items()}}
    options["callbacks"] = [EarlyStoppingCallback(1)]
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
    trainer, forwards = make_trainer(mesh, model, folder, options, learning_rate=0.0, **steps, **best), []
    with patch.object(logging.getLogger("transformers.trainer_callback"), "warning") as warning:
        trainer.train()
    warning.assert_not_called()
    logs = [entry for entry in trainer.state.log_history if "eval_runtime" in entry or "eval_few_loss" in entry]
    with model.model.layers[0].register_forward_pre_hook(lambda *_: forwards.append(None)):
        metrics = trainer.evaluate()
    return logs, metrics, trainer.state.best_metric, len(forwards)


def test_the_overall_loss_is_over_all_targets_and_steers_the_run(ranks, tmp_path):
    model, expected = tiny(), {}
    for prefix, part in {"eval": slice(None), **{f"eval_{name}": part for name, part in PARTS.items()}}.items():
        loss = mean_loss(model, DOCUMENTS[part])
        expected |= {f"{prefix}_loss": loss.item(), f"{prefix}_perplexity": loss.exp().item()}
        expected[f"{prefix}_token_accuracy"] = token_accuracy(model, DOCUMENTS[part])
    for logs, metrics, best, forwards in ranks(dp=2).run(stop_early, model, tmp_path):
        assert [entry["step"] for entry in logs] == [1, 2]
        for found in (*logs, metrics):
            assert {name: found[name] for name in expected} == pytest.approx(expected, rel=LOSS_TOLERANCE)
        assert best == metrics["eval_loss"]
        assert forwards == 1 + 2, "each part is read once"


def method_trainer(mesh, folder, kind, options=None, **arguments):
    options = {"train_dataset": None, "data_collator": None, "processing_class": byte_tokenizer(), **(options or {})}
    return make_trainer(mesh, policy(), folder, options, getattr(seqshard, kind), **arguments)


def in_parts(mesh, folder, kind, records, options):
    trainer = method_trainer(mesh, folder, kind, {"train_dataset": records, **options})
    return trainer.evaluate({name: records[part] for name, part in PARTS.items()}, metric_key_prefix="test")


@pytest.mark.parametrize(("kind", "name"), [("DPOTrainer", "loss"), ("GRPOTrainer", "reward")])
def test_pairs_and_responses_are_weighted_by_their_number(ranks, tmp_path, kind, name):
    if kind == "DPOTrainer":
        records, options = pairs()[:5], {"reference_model": policy("qwen2")}
    else:
        records, options = prompts()[:5], {"rewards": [Judge()], "num_samples": 2, "max_new_tokens": 3}
    for metrics in ranks(dp=2).run(in_parts, tmp_path, kind, records, options):
        few, many = (metrics[f"test_{part}_{name}"] for part in PARTS)
        assert few != pytest.approx(many)
        assert metrics[f"test_{name}"] == pytest.approx((3 * few + 2 * many) / 5)


def refusals_of_dpo(mesh, folder):
    make = mesh, folder, "DPOTrainer"
    return {
        "NEFTune would add noise": raised_by(method_trainer, *make, neftune_noise_alpha=5),
        "loss_type chooses a supervised loss": raised_by(method_trainer, *make, {"loss_type": "ipo"}),
        "Leave compute_metrics": raised_by(method_trainer, *make, {"compute_metrics": print}),
        "predicts no tokens": raised_by(method_trainer(*make).predict, pairs()),
    }


def test_a_trainer_of_pairs_refuses_what_is_for_supervised_training(ranks, tmp_path):
    for cause, error in ranks().run(refusals_of_dpo, tmp_path)[0].items():
        assert cause in error
