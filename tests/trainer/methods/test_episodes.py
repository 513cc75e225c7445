"""A step on episodes of several turns is the step that one process takes on their sampled tokens."""

import copy

import pytest
import torch

from seqshard import RolloutError
from seqshard.rollout import VLLMEngine, generate
from tests.support.agents import (
    STOPS,
    OtherModel,
    calling_policy,
    calling_tokenizer,
    double,
    episode,
    results_of,
    spell,
)
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO3, launcher
from tests.support.methods import QUESTIONS, Judge, gae, prompts, steps_of, train_method, values_of
from tests.support.objectives import target_mask
from tests.support.reference import document_statistics
from tests.support.steps import precision_of
from tests.support.training import assert_same_run, sgd_step
from tests.support.vllm_server import serving
from tests.trainer.methods.test_online import add_value_head, saved_state

pytestmark = pytest.mark.slow

SAMPLES, LIMIT, KL = 3, 24, 0.2
PPO = {"gamma": 0.9, "gae_lambda": 0.7, "value_coefficient": 0.4, "value_clip": None}
TOOLS = {"tools": [double, spell]}


def train(mesh, environment, kind, model, *arguments, **options):
    with precision_of(model):
        return train_method(mesh, environment, kind, model, *arguments, gradient_accumulation_steps=1, **options)


def options_of(**more):
    own = {"train_dataset": prompts()[:5], "processing_class": calling_tokenizer(), "rewards": [Judge()]}
    return own | {"num_samples": SAMPLES, "max_new_tokens": LIMIT, "kl_coefficient": KL, **more}


def shown(results):
    """The (prompt's number, tokens) of each of the two steps."""
    every = sorted((one for _, calls in results for call in calls for one in call), key=lambda one: one[0])
    return every[: 4 * SAMPLES], every[4 * SAMPLES :]


def log_probs(model, documents):
    return [document_statistics(model, one)[0][target_mask(one)] for one in documents]


def plain_step(kind, model, reference, sampler, documents, rewards):
    new = log_probs(model, documents)
    with torch.no_grad():
        old, fixed, sampled = (log_probs(one, documents) for one in (model, reference, sampler or model))
    weights = (torch.cat(old) - torch.cat(sampled)).exp().clamp(max=2)
    assert sampler is None or (weights.min() < 0.7 and weights.max() == 2)
    if kind == "GRPO":
        groups = torch.tensor(rewards).view(-1, SAMPLES)
        each = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
        advantages = torch.cat([one.expand(len(own)) for one, own in zip(each, old, strict=True)])
        gap = torch.cat(fixed) - torch.cat(new)
        rest = KL * (gap.exp() - gap - 1).clamp(max=10)
    else:
        values, raw = [values_of(model, one) for one in documents], []
        for score, own, base, value in zip(rewards, old, fixed, values, strict=True):
            each = -KL * (own - base)
            each[-1] += score
            raw.append(gae(each, value.detach(), PPO["gamma"], PPO["gae_lambda"]))
        raw, values = torch.cat(raw), torch.cat(values)
        advantages = (raw - raw.mean()) / (raw.var() + 1e-8).sqrt()
        rest = PPO["value_coefficient"] * 0.5 * (values - (raw + values.detach())) ** 2
    return sgd_step(model, (-weights * advantages * (torch.cat(new) - torch.cat(old)).exp() + rest).mean())


def assert_plain_run(ranks, folder, name, kind, model, sampler=None, **options):
    options = options_of(**options, **(PPO if kind == "PPO" else {}))
    results = ranks(2, 2).run(train, launcher(name), f"{kind}Trainer", model, folder, options)
    saved, reference, start, logs = saved_state(folder, model), copy.deepcopy(model), copy.deepcopy(model), []
    if kind == "PPO":
        add_value_head(start)
    trained = copy.deepcopy(start)
    for responses in shown(results):
        documents = [episode(options["processing_class"], QUESTIONS[at], tokens, LIMIT) for at, tokens in responses]
        if not logs:
            assert sum(bool(target_mask(one).int().diff().eq(1).sum() > 1) for one in documents) > 2
        with precision_of(model):
            logs.append(
                plain_step(kind, trained, reference, sampler, documents, [Judge.score(*one) for one in responses])
            )
    assert_same_run([(steps_of(history), saved) for history, _ in results], start, (logs, trained.state_dict()))
    assert [bool(calls) for _, calls in results] == [True, False, True, False]
    return results


def other_model():
    model = calling_policy().eval()
    model.lm_head.weight.data *= 0.6
    return model


@pytest.mark.parametrize("kind", ["GRPO", "PPO"])
def test_outside_log_probs_and_masked_tool_output(ranks, tmp_path, kind):
    sampler = other_model()
    assert_plain_run(ranks, tmp_path, "ddp", kind, calling_policy(), sampler, engine=OtherModel(sampler), **TOOLS)


@pytest.mark.parametrize(
    ("name", "kind", "model_type"),
    [pytest.param("ddp", "PPO", "llama", marks=pytest.mark.exhaustive), ("fsdp2", "GRPO", "qwen3_5")],
)
def test_the_built_in_engine_also_with_recurrent_layers(ranks, tmp_path, name, kind, model_type):
    results = assert_plain_run(ranks, tmp_path, name, kind, calling_policy(model_type), **TOOLS)
    # A turn that the limit cuts off calls nothing.
    turns = [
        tokens[: max(at for at, one in enumerate([STOPS[0], *tokens]) if one in STOPS)]
        for _, tokens in shown(results)[0]
    ]
    log = steps_of(results[-1][0])[0]
    assert log["tools/call_frequency"] == pytest.approx(sum(len(results_of(one)) for one in turns) / len(turns))
    assert log["tools/failure_frequency"] == 0


def own_loop(prompts, trainer):
    """A request for each turn, so the replicas make unequally many. In the second step, one has no prompt."""
    tokenizer = trainer.processing_class
    with pytest.raises(ValueError, match="temperature"):
        trainer.generate([[5]], temperature=-1)
    starts = tokenizer.apply_chat_template(prompts, [double, spell], add_generation_prompt=True)["input_ids"]
    tokens, scores, masks = ([[] for _ in prompts] for _ in range(3))
    active = range(len(prompts))
    while active:
        groups, going_on = trainer.generate([starts[at] + tokens[at] for at in active]), []
        for at, (sample,) in zip(active, groups, strict=True):
            new = sample.tokens[: LIMIT - len(tokens[at])]
            text = "".join(f"<|start|>t{one}<|end|>" for one in results_of(new))
            inserted = tokenizer.encode(f"{text}<|start|>a", add_special_tokens=False)
            inserted *= bool(text) and new[-1] in STOPS and len(tokens[at] + new + inserted) < LIMIT
            tokens[at] += new + inserted
            scores[at] += sample.log_probs[: len(new)] + [None] * len(inserted)
            masks[at] += [1] * len(new) + [0] * len(inserted)
            going_on += [at] * bool(inserted)
        active = going_on
    return {"prompt_ids": starts, "completion_ids": tokens, "logprobs": scores, "env_mask": masks}


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO3], "fsdp2"))
def test_a_rollout_func_samples_as_often_as_it_likes(ranks, tmp_path, name):
    results = assert_plain_run(ranks, tmp_path, name, "GRPO", calling_policy(), rollout_func=own_loop)
    assert len({tuple(tokens) for number, tokens in shown(results)[0] if number == 0}) == SAMPLES


def by_itself(prompts, trainer):
    """As functions for TRL do."""
    ids = torch.tensor([[5, 6, 7]] * len(prompts), device=trainer.model.device)
    new = trainer.model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=True, pad_token_id=0)[:, 3:]
    assert trainer.model(ids).logits.shape[:2] == ids.shape
    return {"prompt_ids": ids, "completion_ids": new, "logprobs": None}


def on_all_ranks(prompts, trainer):
    generate(trainer.model, [[5]], max_new_tokens=1)


def short_on_one_replica(prompts, trainer):
    samples = trainer.generate([[5, 6]] * len(prompts), max_new_tokens=1)[trainer.mesh.dp_rank :]
    return {
        "prompt_ids": [[5, 6]] * len(samples),
        "completion_ids": [one.tokens for (one,) in samples],
        "logprobs": None,
    }


def refusal(mesh, *arguments):
    try:
        train(mesh, *arguments, max_steps=1)
    except RolloutError as error:
        return str(error)


@pytest.mark.parametrize(
    ("name", "function", "words"),
    [
        pytest.param("ddp", by_itself, None, marks=pytest.mark.exhaustive),
        ("fsdp2", by_itself, "the weights are sharded"),
        pytest.param("ddp", on_all_ranks, "call trainer.generate", marks=pytest.mark.exhaustive),
        ("fsdp2", short_on_one_replica, "given 6 prompts, and the prompt_ids that it returned has 5"),
    ],
)
def test_a_rollout_func_leaves_no_rank_waiting(ranks, tmp_path, name, function, words):
    options = options_of(rollout_func=function, kl_coefficient=0)
    (message,) = set(ranks(2, 2).run(refusal, launcher(name), "GRPOTrainer", calling_policy(), tmp_path, options))
    assert words in message if words else message is None, message


class Dice:
    """What it adds to a prompt differs within some groups."""

    def __init__(self):
        assert torch.distributed.get_rank() % 2 == 0

    def reset(self, number, **_):
        return str(int(torch.randint(3, ()))) if number % 2 else None

    def get_reward(self):
        return 1.0


@pytest.mark.parametrize("sampling", exhaustive_except(["environment", "rollout_func"], "environment"))
def test_a_vllm_server_samples_episodes_ahead_of_training(ranks, tmp_path, sampling):
    own = {"environment_factory": Dice, **TOOLS} if sampling == "environment" else {"rollout_func": own_loop}
    with serving(model := calling_policy(), tmp_path) as server:
        options = options_of(engine=VLLMEngine(server.url), overlap_steps=1, kl_coefficient=0, **own)
        (history, _), _ = ranks(2).run(train, {}, "GRPOTrainer", model, tmp_path / "out", options)
    first, *later = steps_of(history)
    assert first["sampler_mismatch"] < 1e-4 < min(log["sampler_mismatch"] for log in later)
    assert sampling != "environment" or (first["tools/call_frequency"] > 0 and later[-1]["reward_Dice"] == 1)


class Numbered:
    def reset(self, number, **_):
        return str(number)


def seldom(completion_ids):
    return [float(sum(tokens) % 5 == 0) for tokens in completion_ids]


def history_of(mesh, folder, options):
    size = {"max_steps": 4, "per_device_train_batch_size": 4 // mesh.dp_size}
    return steps_of(train(mesh, {}, "GRPOTrainer", calling_policy(), folder, options, **size)[0])


@pytest.mark.exhaustive
def test_dynamic_sampling_of_episodes_does_not_depend_on_the_mesh(ranks, tmp_path):
    options = options_of(environment_factory=Numbered, rewards=[seldom], stop_strings=["3"], **TOOLS)
    options |= {"dynamic_sampling": True, "max_sampling_rounds": 3, "mini_batches": 2, "mask_truncated": True}
    alone, spread = (ranks(sp, sp).run(history_of, tmp_path / str(sp), options)[0] for sp in (1, 2))
    assert alone[0]["sampling_rounds"] > 1 and alone[0]["grad_norm"] > 0
    for name in ("loss", "grad_norm"):
        assert [log[name] for log in spread] == pytest.approx([log[name] for log in alone], rel=1e-5, abs=1e-5)


def test_an_evaluation_and_a_resumed_run_with_an_environment(ranks, tmp_path):
    def run(folder, **arguments):
        options = options_of(environment_factory=Dice, eval_dataset=prompts()[:2], kl_coefficient=0, **TOOLS)
        steps = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 2}
        results = ranks(2, 2).run(train, {}, "GRPOTrainer", calling_policy(), folder, options, **steps, **arguments)
        return results[0][0], saved_state(folder, calling_policy())

    history, weights = run(tmp_path / "a")
    _, resumed = run(tmp_path / "b", resume=str(tmp_path / "a/checkpoint-1"))
    assert all(torch.equal(weights[name], resumed[name]) for name in weights)
    (evaluation,) = (one for one in history if "eval_reward" in one)
    assert evaluation["eval_reward_Dice"] == 1 and evaluation["eval_tools/call_frequency"] > 0
