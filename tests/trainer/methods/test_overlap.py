"""An engine that samples ahead of training: how stale its weights are, and the samples' importance weights."""

import copy
import json
import threading
import time

import pytest
import torch
from transformers import TrainerCallback

import seqshard
from seqshard.rollout import Sample
from tests.support.cases import exhaustive_except
from tests.support.methods import Judge, policy, prompts, steps_of
from tests.support.objectives import objective_loss, responses_of, target_mask
from tests.support.training import assert_same_run, make_trainer, sgd_step
from tests.trainer.methods.test_online import SAMPLING
from tests.trainer.methods.test_step_options import TOKENIZER, documents_of, rewards_of

RECORDS = prompts()[:6]
NUMBERS = {tuple(one.ids.tolist()): at for at, one in enumerate(documents_of([(at, []) for at in range(6)], RECORDS))}


class FolderEngine:
    """Samples from a stock model with the newest weights in `folder`, and notes there what it gave."""

    def __init__(self, model, folder, failing=None):
        self.model, self.folder, self.failing = model, folder, failing

    def update_weights(self, weights, version):
        torch.save((version, dict(weights)), self.folder / "new")
        (self.folder / "new").replace(self.folder / "weights")

    @torch.no_grad()
    def generate(self, prompts, *, seed, num_samples, max_new_tokens, stop_tokens, **_):
        (version, state), model, groups = torch.load(self.folder / "weights"), copy.deepcopy(self.model), []
        model.load_state_dict(state)
        for prompt in prompts:
            if (number := NUMBERS[tuple(prompt)]) == self.failing:
                raise seqshard.EngineError("The engine is gone.")
            generator, samples = torch.Generator().manual_seed(number), [([], []) for _ in range(num_samples)]
            for tokens, log_probs in samples:
                while len(tokens) < max_new_tokens and not set(tokens) & set(stop_tokens):
                    scores = model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(0)
                    tokens.append(int(torch.multinomial(scores.exp(), 1, generator=generator)))
                    log_probs.append(float(scores[tokens[-1]]))
            is_ahead = threading.current_thread() is not threading.main_thread()
            (self.folder / f"{number}.new").write_text(json.dumps([version, is_ahead, samples]))
            (self.folder / f"{number}.new").replace(self.folder / f"{number}.json")
            groups.append([Sample(*one, one[0][-1] in stop_tokens) for one in samples])
        return groups


class AwaitsNextRollout(TrainerCallback):
    """The first step cannot end unless the second one's responses come meanwhile."""

    def __init__(self, folder):
        self.path = folder / "2.json"

    def on_pre_optimizer_step(self, *_, **__):
        deadline = time.monotonic() + 60
        while not self.path.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)


def train_ahead(mesh, model, folder, ahead, failing=None, resume=None):
    options = {"train_dataset": RECORDS, "processing_class": TOKENIZER, "data_collator": None, "rewards": Judge()}
    options |= {**SAMPLING, "engine": FolderEngine(copy.deepcopy(model), folder, failing), "overlap_steps": ahead}
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    arguments |= {"save_strategy": "steps", "save_steps": 100}
    options["callbacks"] = [AwaitsNextRollout(folder)] if ahead else []
    trainer = make_trainer(
        mesh, model, folder / "run", options, seqshard.GRPOTrainer, train_sampling_strategy="sequential", **arguments
    )
    try:
        trainer.train(resume)
    except seqshard.EngineError as error:
        return str(error)
    return steps_of(trainer.state.log_history), trainer.model.cpu().state_dict()


def assert_weighted_steps(results, model, folder):
    """Gives the version of the weights that sampled each prompt, and whether that was in the background."""
    notes = [json.loads((folder / f"{number}.json").read_text()) for number in range(6)]
    trained, logs = copy.deepcopy(model), []
    for step, log in enumerate(results[0][0]):
        samples = [(number, *one) for number in (2 * step, 2 * step + 1) for one in notes[number][2]]
        responses = [one[:2] for one in samples]
        documents, rewards = documents_of(responses, RECORDS), rewards_of(responses)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        tensors = [
            {
                "advantages": torch.full((len(one),), float(advantage)),
                "sampler_log_probs": torch.zeros(len(one)).masked_scatter(target_mask(one), torch.tensor(log_probs)),
            }
            for one, advantage, (*_, log_probs) in zip(documents, advantages, samples, strict=True)
        ]
        loss, sums = objective_loss(responses_of(trained, documents, tensors))
        logs.append(sgd_step(trained, loss))
        if (rewards != rewards[:, :1]).any(1).all():  # a group that ties is in no forward
            assert log["sampler_mismatch"] == pytest.approx(sums["sampler_mismatch"] / sums["targets"], abs=1e-5)
    assert_same_run(results, model, (logs, trained.state_dict()))
    return [note[0] for note in notes], [note[1] for note in notes]


@pytest.mark.slow
@pytest.mark.parametrize("ahead", exhaustive_except([0, 1, 2], 1))
def test_stale_samples_are_weighted_as_in_one_process(ranks, tmp_path, ahead):
    results = ranks(2, 2).run(train_ahead, model := policy(), tmp_path, ahead)
    versions, in_background = assert_weighted_steps(results, model, tmp_path)
    assert in_background == [False] * 2 + [ahead > 0] * 4
    assert versions == [max(number // 2 - ahead, 0) for number in range(6)]
    first, _, last = results[0][0]
    assert first["sampler_mismatch"] < 1e-5 and (last["truncated_weights"] > 0) == (ahead > 0)
    assert first["weight_sync_seconds"] > 0


@pytest.mark.slow
def test_a_failure_in_the_background_saves_the_steps_and_no_prompt_is_lost_on_resuming(ranks, tmp_path):
    model = policy()
    assert ranks(2, 2).run(train_ahead, model, tmp_path, 1, failing=5) == ["The engine is gone."] * 4
    results = ranks(2, 2).run(train_ahead, model, tmp_path, 1, resume=str(tmp_path / "run" / "checkpoint-2"))
    assert assert_weighted_steps(results, model, tmp_path)[0] == [0, 0, 0, 0, 2, 2]
