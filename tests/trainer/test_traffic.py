"""The log's `sp_bytes_per_step`, against bytes that are counted without seqshard's counter."""

from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist
import transformers

import seqshard
from tests.support.batches import make_documents
from tests.support.experts import tiny_moe
from tests.support.methods import QUESTIONS, Judge, policy, processor_of
from tests.support.models import tiny
from tests.support.stages import staged_trainer
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

KEY = "sp_bytes_per_step"
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}


def logged(trainer):
    return [entry[KEY] for entry in trainer.state.log_history if KEY in entry]


def logs_of_ulysses(mesh, model, folder, documents):
    seqshard.parallelize(model, mesh, exchange="all_to_all")
    options = {"trainer": {"eval_dataset": range(4)}, "logging_steps": 2, **EVALUATING}
    trainer = staged_trainer(mesh, model, folder, documents, **options)
    trainer.train()
    return logged(trainer)


@pytest.mark.parametrize(
    ("sp", "dp", "pp"), [(2, 2, 1), (2, 1, 2), pytest.param(1, 2, 1, marks=pytest.mark.exhaustive)]
)
def test_it_is_the_mean_over_ranks_and_steps_of_what_ulysses_sends_in_training(ranks, tmp_path, sp, dp, pp):
    """Each log covers two steps of two forwards, with an evaluation between them."""
    model, lengths = tiny(), range(2, 2 + 16 * dp)
    config = model.config
    # Queries, outputs, keys and values, and their gradients, in fp32.
    of_token = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim * 2 * 4
    sent = np.reshape(lengths, (2, -1)).sum(1) * config.num_hidden_layers * of_token * (sp - 1) / sp
    results = ranks(sp, dp, pp=pp).run(logs_of_ulysses, model, tmp_path, make_documents(lengths))
    assert results == [(sent / (2 * sp * dp * pp)).tolist()] * len(results)


class Arrivals(transformers.TrainerCallback):
    """Counts at the receiving end, and drops what came between a step's end and its evaluation's."""

    def __init__(self):
        self.total, self.at_step_ends, self._all_to_all = 0, [0], dist.all_to_all_single

    def all_to_all(self, output, rows, received=None, sent=None, group=None, **options):
        if received is not None:  # not the dispatch's exchange of counts
            self.total += output[received[dist.get_rank(group)] :].nbytes
        return self._all_to_all(output, rows, received, sent, group=group, **options)

    def on_step_end(self, *_, **__):
        self.at_step_ends.append(self.total)

    def on_evaluate(self, *_, **__):
        assert self.total > self.at_step_ends[-1]
        self.total = self.at_step_ends[-1]


def logs_of_dispatch(mesh, model, folder):
    trainer = staged_trainer(mesh, model, folder)
    trainer.add_callback(arrivals := Arrivals())
    with patch.object(dist, "all_to_all_single", arrivals.all_to_all):
        trainer.train()
    return trainer.state.log_history[:-1], np.diff(arrivals.at_step_ends)


def test_the_experts_dispatch_is_logged_apart(ranks, tmp_path):
    (logs, first), (_, second) = ranks(dp=2, ep=2).run(logs_of_dispatch, tiny_moe(), tmp_path)
    assert [entry[KEY] for entry in logs] == [0, 0]
    assert [entry["ep_bytes_per_step"] for entry in logs] == np.mean([first, second], 0).tolist()


def logs_of_grpo(mesh, model, folder):
    records = [{"prompt": question, "number": number} for number, question in enumerate(QUESTIONS[:8])]
    options = {"train_dataset": records, "eval_dataset": records[:2], "data_collator": None, "rewards": Judge()}
    options |= {"processing_class": processor_of("llama"), "num_samples": 2, "max_new_tokens": 4}
    options |= {"updates": 2, "kl_coefficient": 0.1}
    trainer = make_trainer(mesh, model, folder, options, seqshard.GRPOTrainer, num_train_epochs=1, **EVALUATING)
    trainer.add_callback(arrivals := Arrivals())
    with patch.object(dist, "all_to_all_single", arrivals.all_to_all):
        trainer.train()
    return logged(trainer), [after - before for before, after in pairwise(arrivals.at_step_ends)]


def test_an_rl_step_counts_its_rollout_and_its_reference_model(ranks, tmp_path):
    (logs, first), (same_logs, second) = ranks(sp=2).run(logs_of_grpo, policy("llama"), tmp_path)
    assert logs == same_logs == np.mean([first, second], 0).tolist()
    assert len(logs) == 4 and logs[0] > logs[1] > 0  # the second update samples nothing
