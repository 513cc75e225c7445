"""Whole runs of GRPO and PPO: they learn, resume, and stop on every rank when a reward fails."""

import asyncio
import importlib
import math
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainingArguments

import seqshard
from seqshard.trainer.methods.value_head import attach_value_head
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer
from tests.support.launchers import FSDP2, ZERO3, launched, launcher
from tests.support.methods import Judge, classifier, pairs, policy, prompts, sampled, steps_of, train_method
from tests.support.models import tiny, with_lora
from tests.support.steps import raised_by
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

LOOPS = {}


def options_for(*rewards, **more):
    sampling = {"num_samples": 3, "max_new_tokens": 5, "rewards": list(rewards) or [Judge()]}
    return {"train_dataset": prompts(), "processing_class": byte_tokenizer(), **sampling, **more}


def in_the_named_half(completion_ids, low):
    return [
        sum((token < 130) == want for token in ids) / len(ids) for ids, want in zip(completion_ids, low, strict=True)
    ]


@pytest.mark.parametrize("kind", ["GRPO", pytest.param("PPO", marks=pytest.mark.exhaustive)])
def test_a_reward_that_depends_on_the_prompt_rises(ranks, tmp_path, kind):
    """A policy that ignores the prompt gets 0.5."""
    records = [
        {"prompt": f"{number} {'low' if number % 2 else 'high'}", "low": bool(number % 2)} for number in range(8)
    ]
    data = {"train_dataset": records[:4], "eval_dataset": records[4:]}
    options = options_for(in_the_named_half, **data, num_samples=16, max_new_tokens=2)
    steps = {"optim": "adamw_torch", "learning_rate": 0.01, "num_train_epochs": 40}
    evaluations = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 40}
    model = tiny(vocab_size=259)
    (history, _), _ = ranks(sp=2).run(
        train_method, {}, f"{kind}Trainer", model, tmp_path, options, **steps, **evaluations
    )
    before, after = (entry["eval_reward"] for entry in history if "eval_reward" in entry)
    print(f"{kind}: the held-out reward rose from {before:.2f} to {after:.2f}")
    assert before < 0.65
    assert after > 0.85


def test_the_responses_do_not_depend_on_the_mesh_but_on_the_step(ranks, tmp_path):
    def responses(sp, dp, **arguments):
        arguments |= {"per_device_train_batch_size": 4 // dp, "learning_rate": 0}
        return ranks(sp, dp).run(train_method, {}, "GRPOTrainer", policy(), tmp_path, options_for(), **arguments)

    assert sampled(responses(1, 1)) == sampled(responses(2, 2))
    ((_, (first, _, again, _)),) = responses(1, 1, num_train_epochs=2)
    assert [number for number, _ in first] == [number for number, _ in again]
    assert sum(one != other for one, other in zip(first, again, strict=True)) > 18


def test_equal_prompts_get_responses_of_their_own_on_any_mesh(ranks, tmp_path):
    options = options_for(train_dataset=[{"prompt": "Tell a story", "number": n} for n in range(8)], num_samples=1)
    alone, spread = (
        sampled(mesh.run(train_method, {}, "PPOTrainer", policy(), tmp_path, options, per_device_train_batch_size=size))
        for mesh, size in ((ranks(), 4), (ranks(2, 2), 2))
    )
    assert alone == spread
    assert len({tuple(tokens) for _, tokens in alone[0]}) == 8


def weights_in(folder):
    return {name: values for path in folder.glob("*.safetensors") for name, values in load_file(path).items()}


def assert_same_end(folder, other):
    torch.testing.assert_close(weights_in(folder), weights_in(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "kind", "updates", "saved"),
    [
        pytest.param("ddp", "PPO", 2, 6, marks=pytest.mark.exhaustive),
        ("ddp", "GRPO", 1, 5),
        ("fsdp2", "PPO", 2, 6),
        pytest.param("zero3", "GRPO", 2, 6, marks=[*ZERO3.marks, pytest.mark.exhaustive]),
    ],
)
def test_a_resumed_run_ends_bit_for_bit_the_same(ranks, tmp_path, name, kind, updates, saved):
    """With two updates, the checkpoint that is due at step 5 waits for the second."""
    own = {"value_learning_rate": 0.03} if kind == "PPO" else {}
    options = options_for(updates=updates, kl_coefficient=0.1, **own)
    steps = {"optim": "adamw_torch", "learning_rate": 0.01, "train_sampling_strategy": "random", "max_steps": 8}
    run = (train_method, launcher(name), f"{kind}Trainer", policy())
    # An epoch has two batches of responses, so the checkpoint is in the middle of a later one.
    mesh, steps["per_device_train_batch_size"] = ranks(2), 4
    full = mesh.run(*run, tmp_path / "full", options, save_strategy="steps", save_steps=5, **steps)
    resumed = mesh.run(*run, tmp_path / "resumed", options, str(tmp_path / f"full/checkpoint-{saved}"), **steps)
    assert_same_end(tmp_path / "full", tmp_path / "resumed")
    assert resumed[0][1] == full[0][1][saved // updates :]


def test_the_value_head_has_its_own_rate_and_starts_another_run(ranks, tmp_path):
    def head_after_a_step(folder, **options):
        ranks().run(train_method, {}, "PPOTrainer", policy(), tmp_path / folder, options_for(**options), max_steps=1)
        return load_file(tmp_path / folder / "value_head.safetensors")

    usual, slower = head_after_a_step("usual"), head_after_a_step("slower", value_learning_rate=0.05)
    assert usual["weight"].abs().min() > 0
    torch.testing.assert_close({name: 10 * values for name, values in slower.items()}, usual)
    kept = head_after_a_step("kept", value_learning_rate=0, value_head=tmp_path / "usual/value_head.safetensors")
    torch.testing.assert_close(kept, usual)


class Failing(Judge):
    """Fails on the last prompt, which the first replica gets in the second step."""

    def __init__(self, fault):
        self.calls, self.fault = [], fault

    def __call__(self, prompts, completions, completion_ids, number):
        rewards = super().__call__(prompts, completions, completion_ids, number)
        if 8 not in number:
            return rewards
        if self.fault == "raises":
            raise KeyError("answer")
        return rewards[1:] if self.fault == "short" else [*rewards[1:], self.fault]


def failure(mesh, *args, **kwargs):
    return raised_by(train_method, mesh, *args, **kwargs)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"Failing raised KeyError: 'answer', at \S+test_runs.py:\d+"),
        (math.nan, "Failing gave nan for the response .* to .*last one"),
        (-math.inf, "gave -inf"),
        ("1.0", "gave '1.0'"),
        ("short", "for 3 responses"),
        (None, "Every reward function gave None for the response"),
    ],
)
def test_a_failing_reward_stops_every_rank(ranks, tmp_path, fault, message):
    for error in ranks(2, 2).run(failure, {}, "GRPOTrainer", policy(), tmp_path, options_for(Failing(fault))):
        assert re.match(f"RewardError: .*{message}", error)


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2], "ddp"))
def test_a_failing_reward_loses_no_step(ranks, tmp_path, name):
    run, saving = (launcher(name), "PPOTrainer", policy()), {"save_strategy": "steps", "save_steps": 100}
    errors = ranks(2, 2).run(failure, *run, tmp_path / "fixed", options_for(Failing("raises")), **saving)
    assert all(error.startswith("RewardError") for error in errors)
    (_, calls), *_ = ranks(2, 2).run(train_method, *run, tmp_path / "fixed", options_for(), True, **saving)
    assert len(calls) == 1
    ranks(2, 2).run(train_method, *run, tmp_path / "full", options_for())
    assert_same_end(tmp_path / "fixed", tmp_path / "full")


async def only_for_odd(number, **others):
    assert LOOPS.setdefault("first", asyncio.get_running_loop()) is asyncio.get_running_loop()
    assert others.keys() - {"bonus"} == {
        *("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
    }
    assert [messages[0]["role"] for messages in (others["prompts"][0], others["completions"][0])] == [
        "user",
        "assistant",
    ]
    return [4 if one % 2 else None for one in number]


def numbers(number, bonus):
    return torch.tensor(number) + torch.tensor([one or 0 for one in bonus])


def test_rewards_add_up_by_their_weights_where_they_apply(ranks, tmp_path):
    options = options_for(f"{__name__}:only_for_odd", numbers, reward_weights=[0.5, -1])
    options["train_dataset"][0]["bonus"] = 8  # a column that the second replica never sees
    (history, _), *_ = ranks(2, 2).run(train_method, {}, "GRPOTrainer", policy(), tmp_path, options)
    log = steps_of(history)[0]
    assert [log[name] for name in ("reward", "reward_only_for_odd", "reward_numbers")] == [1 - 4.5, 4, 4.5]
    assert (log["equal_rewards"], log["loss"], log["grad_norm"]) == (1, 0, 0)


def refusal(mesh, folder, kind, model, options):
    with launched({}):
        return raised_by(make_trainer, mesh, model, folder, {"data_collator": None, **options}, getattr(seqshard, kind))


def after_ppo():
    attach_value_head(model := policy(), None)
    return model


def with_plain_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig())


PAIRS = {"train_dataset": pairs(), "processing_class": byte_tokenizer()}


@pytest.mark.parametrize(
    ("kind", "model", "options", "message"),
    [
        ("GRPOTrainer", policy, options_for(num_samples=1), "GRPO compares the responses"),
        ("GRPOTrainer", policy, options_for(temperature=0), "temperature is 0, but should be greater than 0"),
        ("GRPOTrainer", policy, options_for(reward_weights=[1, 2]), "2 numbers for 1 rewards"),
        ("GRPOTrainer", policy, options_for(rewards=[]), "rewards is empty"),
        ("GRPOTrainer", policy, options_for(gamma=0.9), "unexpected keyword argument 'gamma'"),
        ("GRPOTrainer", policy, options_for("json:no_such"), "cannot be imported"),
        ("GRPOTrainer", policy, options_for("print('x')"), "is no import path"),
        ("GRPOTrainer", policy, options_for(classifier()), "as (model, tokenizer)"),
        ("GRPOTrainer", policy, options_for((policy(), byte_tokenizer())), "does not give one score"),
        ("GRPOTrainer", policy, options_for(reference_model=policy()), "Set kl_coefficient"),
        ("PPOTrainer", policy, options_for(value_head=__file__), "is not a saved value head"),
        ("PPOTrainer", classifier, options_for(), "predicts no tokens"),
        ("DPOTrainer", policy, {**PAIRS, "processing_class": None}, "Pass the tokenizer"),
        ("DPOTrainer", policy, {**PAIRS, "data_collator": list}, "forms its own batches"),
        ("DPOTrainer", policy, {**PAIRS, "reference_model": tiny()}, "Pass one with its vocabulary"),
        ("DPOTrainer", lambda: with_lora(policy("qwen2"), bias="all"), PAIRS, "is trained outside the adapter"),
        ("RewardTrainer", policy, PAIRS, "AutoModelForSequenceClassification and num_labels=1"),
        ("Trainer", classifier, {}, "seqshard.RewardTrainer"),
        ("Trainer", after_ppo, {}, "del model.value_head"),
        ("PPOTrainer", lambda: "a/name", options_for(), "Load it with from_pretrained"),
        ("RewardTrainer", lambda: with_plain_lora(classifier()), PAIRS, 'task_type="SEQ_CLS"'),
    ],
)
def test_a_mistake_is_named(ranks, tmp_path, kind, model, options, message):
    (error,) = ranks().run(refusal, tmp_path, kind, model(), options)
    assert message in error


@pytest.mark.parametrize(("kind", "options"), [("DPOTrainer", PAIRS), ("GRPOTrainer", options_for())])
def test_a_bad_record_on_one_replica_stops_every_rank(ranks, tmp_path, kind, options):
    records = [*options["train_dataset"][:3], {"question": "?"}]
    for error in ranks(2, 2).run(failure, {}, kind, policy(), tmp_path, {**options, "train_dataset": records}):
        assert 'it has "question", but needs' in error


@pytest.mark.parametrize("name", ["ddp", FSDP2])
@pytest.mark.parametrize("limited", ["policy", "judge"])
def test_a_prompt_that_is_too_long_for_a_model_on_one_replica_stops_every_rank(ranks, tmp_path, name, limited):
    rewards = [(classifier("gpt2"), byte_tokenizer())] if limited == "judge" else []
    options = options_for(*rewards, train_dataset=[*prompts()[:3], {"prompt": "long " * 30, "number": 3}])
    model = policy("gpt2" if limited == "policy" else "llama")
    for error in ranks(2, 2).run(failure, launcher(name), "GRPOTrainer", model, tmp_path, options):
        assert "has learned only 128" in error


def test_a_reward_that_fails_in_an_evaluation_loses_no_step(ranks, tmp_path):
    options = options_for(Failing("raises"), train_dataset=prompts()[:8], eval_dataset=prompts()[8:])
    steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 100}
    errors = ranks(2).run(failure, {}, "GRPOTrainer", policy(), tmp_path, options, **steps)
    assert all(error.startswith("RewardError") for error in errors)
    assert (tmp_path / "checkpoint-2/seqshard_checkpoint.json").exists()


def with_the_first_ranks_generation_config(mesh, folder):
    model = policy()
    if mesh.dp_rank or mesh.sp_rank:  # as in a model that was built on the meta device
        model.generation_config.eos_token_id = 2
    environment = launcher("fsdp2", "--fsdp_transformer_layer_cls_to_wrap=LlamaDecoderLayer")
    options = options_for(Judge(), (classifier("qwen2"), byte_tokenizer()))
    return train_method(mesh, environment, "GRPOTrainer", model, folder, options, learning_rate=0)


def test_under_fsdp2_all_ranks_stop_as_the_first_does_and_a_judge_may_have_other_layers(ranks, tmp_path):
    expected = ranks(2, 2).run(train_method, {}, "GRPOTrainer", policy(), tmp_path, options_for(), learning_rate=0)
    assert sampled(ranks(2, 2).run(with_the_first_ranks_generation_config, tmp_path)) == sampled(expected)


def test_beside_fp32_adapters_the_value_head_is_in_fp32():
    attach_value_head(model := with_lora(policy().bfloat16()), None)
    assert model.value_head.weight.dtype == torch.float32


def arguments_refusal(mesh, folder, by_trl):
    with launched({}):
        kind = importlib.import_module("trl").GRPOConfig if by_trl else TrainingArguments
        args = kind(str(folder), use_cpu=mesh.device.type == "cpu", bf16=False, metric_for_best_model="loss")
        return raised_by(seqshard.GRPOTrainer, policy(), args, **options_for())


@pytest.mark.parametrize(
    ("by_trl", "message"),
    [(False, 'metric_for_best_model="reward"'), pytest.param(True, "TRL's GRPOConfig", marks=pytest.mark.extras)],
)
def test_arguments_that_would_mislead_are_refused(ranks, tmp_path, by_trl, message):
    assert message in ranks().run(arguments_refusal, tmp_path, by_trl)[0]
