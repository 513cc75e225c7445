"""Mini-batches, masking, RLOO, dynamic sampling and greedy evaluation, against one process on the same responses."""

import copy
import random
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch

import seqshard
from seqshard.data.document import Document
from seqshard.rollout import VLLMEngine, generate
from seqshard.trainer.methods.mini_batches import mini_batch_of
from seqshard.trainer.methods.prompt_order import earlier_copies, places_in_step
from seqshard.trainer.methods.settings import OnlineSettings
from tests.support.cases import exhaustive_except
from tests.support.methods import (
    END,
    Judge,
    document,
    gae,
    policy,
    processor_of,
    prompts,
    sampled,
    steps_of,
    values_of,
)
from tests.support.objectives import objective_loss, responses_of, target_mask
from tests.support.reference import document_statistics
from tests.support.training import assert_same_run, make_trainer, sgd_step
from tests.trainer.methods.test_online import SAMPLING, add_value_head, saved_state, train_online

STOPS, TOKENIZER = {END, *range(200, 243)}, processor_of("llama")
MINI_BATCHES = [{0, 3, 5, 6}, {1, 2, 4, 7}]


def documents_of(responses, records):
    return [document(TOKENIZER, records[number], tokens) for number, tokens in responses]


def rewards_of(responses):
    return torch.tensor([Judge.score(*one) for one in responses], dtype=torch.float64).view(-1, 3)


@torch.no_grad()
def log_probs_of(model, documents):
    return [document_statistics(model, one)[0] for one in documents]


def assert_run(results, folder, model, logs, trained, start=None):
    saved = saved_state(folder, model)
    histories = [(steps_of(history), saved) for history, _ in results]
    assert_same_run(histories, start or model, (logs, trained.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "aggregation"),
    [("ddp", "token-mean"), pytest.param("fsdp2", "seq-mean-token-mean", marks=pytest.mark.exhaustive)],
)
def test_rloo_in_mini_batches_without_truncated_responses(ranks, tmp_path, name, aggregation):
    model, records = policy(), prompts()[:8]
    terms = {"max_ratio": 1.3, "kl_coefficient": 0.2, "kl_estimator": "k2", "aggregation": aggregation}
    settings = {**SAMPLING, **terms, "advantages": "rloo", "mini_batches": 2, "updates": 2, "mask_truncated": True}
    results = train_online(ranks(2, 2), tmp_path, name, "GRPO", model, records, settings)

    responses = sampled(results)[0]
    documents, rewards = documents_of(responses, records), rewards_of(responses)
    advantages = (rewards - (rewards.sum(1, keepdim=True) - rewards) / 2).flatten()
    tensors = [
        {"advantages": torch.full_like(old, advantage), "old_log_probs": old, "reference_log_probs": old}
        for advantage, old in zip(advantages, log_probs_of(model, documents), strict=True)
    ]
    trained, logs = copy.deepcopy(model), []
    for own in MINI_BATCHES * 2:
        kept = [at for at, (number, tokens) in enumerate(responses) if number in own and tokens[-1] in STOPS]
        assert 0 < len(kept) < 12
        loss, _ = objective_loss(
            responses_of(trained, *([part[at] for at in kept] for part in (documents, tensors))), **terms
        )
        logs.append(sgd_step(trained, loss if aggregation == "token-mean" else loss * len(kept) / 12))
    assert_run(results, tmp_path, model, logs, trained)
    first, second, *_ = steps_of(results[0][0])
    assert first["clipped"] == 0 < second["clipped"]
    assert all(first[f"{phase}_seconds"] > 0 for phase in ("sampling", "reward", "experience", "update"))
    assert "sampling_seconds" not in second


@pytest.mark.slow
def test_ppo_whitens_over_the_rollout_and_averages_over_a_mini_batch(ranks, tmp_path):
    model, records, reference = policy(), prompts()[:8], policy(initializer_range=0.1)
    reference.lm_head.weight.data *= 0.8
    settings = {**SAMPLING, "mini_batches": 2, "kl_coefficient": 0.3, "kl_estimator": "k2", "value_clip": None}
    results = train_online(
        ranks(2, 2), tmp_path, "ddp", "PPO", model, records, settings | {"reference_model": reference}
    )

    responses, start = sampled(results)[0], copy.deepcopy(model)
    documents, raw = documents_of(responses, records), []
    add_value_head(start)
    olds = log_probs_of(model, documents)
    for one, response, old, base in zip(documents, responses, olds, log_probs_of(reference, documents), strict=True):
        each = -0.3 * (old - base)[target_mask(one)] ** 2 / 2
        each[-1] += Judge.score(*response)
        raw.append(gae(each, torch.zeros_like(each), 1, 0.95))
    whitened = [(own - torch.cat(raw).mean()) / (torch.cat(raw).var() + 1e-8).sqrt() for own in raw]
    tensors = [
        {"advantages": torch.zeros_like(old).masked_scatter(target_mask(one), own), "old_log_probs": old}
        for one, own, old in zip(documents, whitened, olds, strict=True)
    ]
    trained, logs = copy.deepcopy(start), []
    for own in MINI_BATCHES:
        kept = [at for at, (number, _) in enumerate(responses) if number in own]
        loss, _ = objective_loss(responses_of(trained, *([part[at] for at in kept] for part in (documents, tensors))))
        errors = torch.cat([values_of(trained, documents[at]) - raw[at] for at in kept])
        logs.append(sgd_step(trained, loss + 0.1 * (errors**2 / 2).mean()))
    assert_run(results, tmp_path, model, logs, trained, start)


def places_and_copies(mesh):
    """Tasks for an environment have equal prompts, which a recipe gives to the replicas in turns."""
    tasks = [
        Document(np.ones(3, np.int32), np.zeros(3, bool), fields={"prompt": "", "task": at})
        for at in range(mesh.dp_rank, 6, mesh.dp_size)
    ]
    numbers = places_in_step([tasks], mesh, True), earlier_copies([tasks], Counter(), mesh, True)
    return [(one.fields["task"], *own) for one, *own in zip(tasks, *numbers, strict=True)]


def test_equal_prompts_of_a_recipe_get_the_same_mini_batch_and_seed_on_any_mesh(ranks):
    (alone,), both = ranks(1, 1).run(places_and_copies), ranks(2, 2).run(places_and_copies)
    assert sorted(both[0] + both[2]) == alone
    assert sorted(copies for _, _, copies in alone) == list(range(6))


def test_mini_batches_are_even_for_every_replica():
    rng = random.Random(0)
    for _ in range(200):
        count, replicas, batch = (2 ** rng.randrange(4) for _ in range(3))
        places = range(replicas * batch * count * rng.randint(1, 3))
        shares = Counter((place // batch % replicas, mini_batch_of(place, count)) for place in places)
        assert len(shares) == replicas * count and len(set(shares.values())) == 1
        count, total = rng.randint(1, 7), rng.randint(1, 99)
        sizes = Counter(mini_batch_of(place, count) for place in range(total))
        assert len(sizes) == min(count, total) and max(sizes.values()) - min(sizes.values()) <= 1


def hard_prompts():
    """The judge gives all responses to number 3 the same reward."""
    return [{**one, "number": 3 if at % 3 else at + 10, "place": at} for at, one in enumerate(prompts()[:8])]


def train_dynamically(mesh, model, folder, settings, resume=None, **arguments):
    groups = []

    def judge(place, number, completion_ids):
        groups.append(list(zip(place, completion_ids, strict=True)))
        return [Judge.score(*one) for one in zip(number, completion_ids, strict=True)]

    options = {"train_dataset": hard_prompts(), "processing_class": TOKENIZER, "data_collator": None, "rewards": judge}
    options |= {**SAMPLING, "dynamic_sampling": True, **settings}
    arguments = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 4 // mesh.dp_size, **arguments}
    trainer = make_trainer(mesh, model, folder, options, seqshard.GRPOTrainer, **arguments)
    trainer.train(resume)
    return steps_of(trainer.state.log_history), trainer.model.cpu().state_dict(), groups


@pytest.mark.slow
@pytest.mark.parametrize("rounds", exhaustive_except([2, 10], 2))
def test_dynamic_sampling_fills_the_step_with_groups_that_differ(ranks, tmp_path, rounds):
    model, records, settings = policy(), hard_prompts(), {"max_sampling_rounds": rounds}
    ((history, _, calls),) = ranks(1, 1).run(train_dynamically, model, tmp_path / "one", settings, num_train_epochs=1)

    def has_signal(group):
        return len({Judge.score(records[place]["number"], tokens) for place, tokens in group}) > 1

    kept, missing = [], 8
    for call in calls:
        groups = [call[start : start + 3] for start in range(0, len(call), 3)]
        tries = len(groups) // missing
        found = (next(filter(has_signal, groups[at : at + tries]), None) for at in range(0, len(groups), tries))
        kept += filter(None, found)
        missing = 8 - len(kept)
    (log,) = history
    assert log["equal_rewards"] >= 0.5 and len(kept) > 8 * (1 - log["equal_rewards"])
    assert (log["sampling_rounds"], log["missing_groups"]) == (len(calls), missing / 8)
    assert (len(calls) == 2 and missing) if rounds == 2 else not missing

    responses = [one for group in kept for one in group]
    rewards = rewards_of([(records[place]["number"], tokens) for place, tokens in responses])
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    documents, trained = documents_of(responses, records), copy.deepcopy(model)
    tensors = [
        {"advantages": torch.full((len(one),), float(own))} for one, own in zip(documents, advantages, strict=True)
    ]
    logs = [sgd_step(trained, objective_loss(responses_of(trained, documents, tensors))[0])]
    results = ranks(2, 2).run(train_dynamically, model, tmp_path / "four", settings, num_train_epochs=1)
    assert_same_run([result[:2] for result in results], model, (logs, trained.state_dict()))


@pytest.mark.slow
def test_dynamic_sampling_and_mini_batches_resume_on_another_mesh(ranks, tmp_path):
    model, settings, arguments = policy(), {"mini_batches": 2}, {"save_strategy": "steps", "save_steps": 1}
    ((history, weights, _),) = ranks(1, 1).run(train_dynamically, model, tmp_path, settings, **arguments)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    resume = str(tmp_path / "checkpoint-2")
    results = ranks(2, 2).run(train_dynamically, model, tmp_path / "resumed", settings, resume, **arguments)
    logs = [(one["loss"], one["grad_norm"]) for one in history]
    assert_same_run([result[:2] for result in results], model, (logs, weights))


def evaluate(mesh, model, folder, settings):
    options = {"train_dataset": prompts(), "processing_class": TOKENIZER, "data_collator": None, **SAMPLING, **settings}
    trainer = make_trainer(mesh, model, folder, options | {"rewards": (judge := Judge())}, seqshard.GRPOTrainer)
    return trainer.evaluate(prompts()), judge.calls


@pytest.mark.slow
def test_greedy_evaluation_scores_what_stock_generate_gives(ranks, tmp_path):
    model, expected = policy().eval(), []
    for number, record in enumerate(prompts()):
        ids = document(TOKENIZER, record, []).ids[None]
        stock = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=6)
        expected.append((number, stock[0, ids.shape[1] :].tolist()))
    results = ranks(2, 2).run(evaluate, model, tmp_path, {"eval_temperature": 0})
    assert sorted(one for _, calls in results for call in calls for one in call) == expected
    assert results[-1][0]["eval_reward"] == pytest.approx(sum(Judge.score(*one) for one in expected) / 9)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (["\n\n", " "], ["\n\n", " "]),
        ('["\\n", "a, b"]', ["\n", "a, b"]),
        ("[</a>, b]", ["</a>", "b"]),
        ("\\b", ["\\b"]),
    ],
)
def test_stop_strings_are_taken_as_they_are_written(given, meant):
    assert OnlineSettings(stop_strings=given).stop_strings == meant


def rollout_arguments(mesh, folder, settings):
    with patch("seqshard.trainer.methods.responses.generate", wraps=generate) as spy:
        evaluate(mesh, policy(), folder, settings)
    return [spy.call_args.kwargs[name] for name in ("max_batch_size", "gather_weights")]


def test_a_run_can_fix_what_its_rollouts_would_choose_by_the_free_memory(ranks, tmp_path):
    assert ranks(1, 1).run(rollout_arguments, tmp_path, {}) == [[None, None]]
    assert ranks(1, 1).run(rollout_arguments, tmp_path, {"decode_batch_size": 2, "gather_weights": False}) == [
        [2, False]
    ]


class PromptStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(prompts())


def refusal(mesh, folder, settings):
    options = {"train_dataset": prompts(), "processing_class": TOKENIZER, "data_collator": None, "rewards": Judge()}
    with pytest.raises(ValueError) as caught:
        make_trainer(mesh, policy(), folder, options | settings, seqshard.GRPOTrainer, max_steps=1).train()
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mini_batches": 5}, "a rollout has only 4 prompts"),
        ({"overlap_steps": 1}, "overlap_steps needs an engine"),
        ({"engine": VLLMEngine("http://127.0.0.1:8000"), "decode_batch_size": 8}, "for the built-in engine"),
        ({"engine": "vllm"}, "engine is a str"),
        ({"max_importance_weight": 5}, "corrects for another sampler"),
        ({"max_ratio": 1.1}, "below 1 + clip_high"),
        ({"kl_estimator": "k1"}, "Set kl_coefficient"),
        ({"eval_temperature": 0, "eval_samples": 2}, "greedy responses are all equal"),
        ({"stop_strings": ["a", ""]}, "an empty text"),
        ({"max_sampling_rounds": 3}, "Set dynamic_sampling"),
        ({"dynamic_sampling": True, "train_dataset": PromptStream()}, "which a stream cannot give"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(ranks, tmp_path, settings, cause):
    assert cause in ranks(1, 1).run(refusal, tmp_path, settings)[0]
