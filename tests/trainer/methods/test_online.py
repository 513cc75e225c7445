"""GRPO and PPO take the steps that one process takes on the same responses."""

import copy
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from seqshard.loss.objectives import AGGREGATIONS
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO2, ZERO3, launched, launcher
from tests.support.methods import (
    Judge,
    answered,
    classifier,
    document,
    grpo_steps,
    policy,
    ppo_steps,
    processor_of,
    prompts,
    sampled,
    scores,
    steps_of,
    train_method,
    without_adapter,
)
from tests.support.models import auto_class, with_lora
from tests.support.steps import precision_of
from tests.support.training import LEARNING_RATE, MAX_NORM, assert_same_run

pytestmark = pytest.mark.slow

SAMPLING = {"num_samples": 3, "max_new_tokens": 6}
EVERYTHING = {"updates": 2, "kl_coefficient": 0.2, "entropy_coefficient": 0.03, "temperature": 0.8, "clip_high": 0.3}


def train_online(ranks, folder, name, kind, model, records, settings, rewards=(), train=train_method, **arguments):
    processor = processor_of(model.config.model_type)
    options = {"train_dataset": records, "processing_class": processor, "rewards": [Judge(), *rewards], **settings}
    return ranks.run(train, launcher(name) if name else {}, f"{kind}Trainer", model, folder, options, **arguments)


def saved_state(folder, model):
    if hasattr(model, "peft_config"):
        from peft import PeftModel

        saved = PeftModel.from_pretrained(without_adapter(model), folder)
    else:
        saved, report = auto_class(model.config.model_type).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    if model.dtype == torch.float64:  # transformers loads some weights in fp32 even so
        saved.double().load_state_dict(load_file(folder / "model.safetensors"), strict=False)
    if (folder / "value_head.safetensors").exists():
        add_value_head(saved).load_state_dict(load_file(folder / "value_head.safetensors"))
    return saved.state_dict()


def add_value_head(model):
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    inner.value_head = torch.nn.Linear(inner.config.get_text_config().hidden_size, 1)
    for weight in inner.value_head.parameters():
        torch.nn.init.zeros_(weight)
    return inner.value_head


def train_in_own_precision(mesh, environment, kind, model, *arguments):
    with precision_of(model):
        return train_method(mesh, environment, kind, model, *arguments)


def assert_online_run(ranks, folder, name, kind, model, records=None, judge=None, **settings):
    """`judge` is a reward model, which counts half."""
    records, settings, processor = records or prompts(), SAMPLING | settings, processor_of(model.config.model_type)
    more = {"reward_weights": [1, 0.5]} if judge else {}
    rewards = [(judge, processor_of("llama"))] if judge else []
    results = train_online(
        ranks(2, 2), folder, name, kind, model, records, settings | more, rewards, train_in_own_precision
    )
    saved, reference, logs = saved_state(folder, model), copy.deepcopy(model), []
    start = copy.deepcopy(model)
    if kind == "PPO":
        add_value_head(start)
    trained = copy.deepcopy(start)
    for responses in sampled(results):
        documents = [document(processor, records[number], tokens) for number, tokens in responses]
        rewards = [Judge.score(*one) for one in responses]
        for place, (number, tokens) in enumerate(responses if judge else ()):
            text = processor.decode(tokens, skip_special_tokens=True)
            response = text if isinstance(records[number]["prompt"], str) else [{"content": text}]
            rewards[place] += 0.5 * scores(judge, [answered(processor, records[number], response)]).item()
        with precision_of(model):
            logs += (grpo_steps if kind == "GRPO" else ppo_steps)(trained, reference, documents, rewards, settings)
        last = steps_of(results[0][0])[len(logs) - settings.get("updates", 1)]
        assert last["reward"] == pytest.approx(sum(rewards) / len(rewards), abs=1e-5)
    assert_same_run([(steps_of(history), saved) for history, _ in results], start, (logs, trained.state_dict()))
    return results


@pytest.mark.parametrize("kind", ["GRPO", "PPO"])
def test_the_defaults_with_equal_rewards_empty_responses_and_an_empty_replica(ranks, tmp_path, kind):
    results = assert_online_run(ranks, tmp_path, "ddp", kind, policy())
    first, second = sampled(results)
    assert [number for number, _ in first + second] == [number for number in range(9) for _ in range(3)]
    lengths = [len(tokens) for _, tokens in first]
    assert {1, 6} <= set(lengths)
    log = steps_of(results[-1][0])[0]
    assert log["response_length"] == pytest.approx(sum(lengths) / 24)
    assert log["equal_rewards"] >= 1 / 8
    assert log["stopped"] == pytest.approx(sum(tokens[-1] in (2, *range(200, 243)) for _, tokens in first) / 24)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", exhaustive_except([True, False], False))
@pytest.mark.parametrize("kind", exhaustive_except(["PPO", "GRPO"], "PPO"))
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO2, ZERO3], "zero3"))
def test_several_updates_with_a_reference_and_a_reward_model(ranks, tmp_path, name, kind, lora):
    model = with_lora(policy(), target_modules=["q_proj", "up_proj"]) if lora else policy(tie_word_embeddings=True)
    own = {"gamma": 0.9, "gae_lambda": 0.7, "value_coefficient": 0.4, "value_clip": 0.05} if kind == "PPO" else {}
    records, judge = prompts(chat=lora), classifier("qwen2")
    results = assert_online_run(
        ranks, tmp_path, name, kind, model, records, judge, samples_per_forward=4, **EVERYTHING, **own
    )
    assert any(log["clipped"] for log in steps_of(results[0][0]))


@pytest.mark.parametrize(
    ("aggregation", "scale"), [*zip(AGGREGATIONS[1:], ["none", "batch", "none", "group"], strict=True)]
)
def test_aggregations_scales_and_sequence_ratios(ranks, tmp_path, aggregation, scale):
    settings = {"ratio": "sequence", "updates": 2} if scale == "group" else {}
    assert_online_run(
        ranks, tmp_path, "ddp", "GRPO", policy(), aggregation=aggregation, scale_rewards=scale, **settings
    )


@pytest.mark.parametrize(
    ("name", "model_type"),
    [
        ("ddp", "qwen3_moe"),
        ("fsdp2", "qwen3_5"),
        pytest.param("zero3", "qwen2_5_vl", marks=[*ZERO3.marks, pytest.mark.exhaustive]),
    ],
)
def test_grpo_with_experts_and_with_images(ranks, tmp_path, name, model_type):
    model, records = policy(model_type), prompts(images=model_type != "qwen3_moe")
    if model_type == "qwen2_5_vl":  # near 1, fp32 would round its gains' small change by more than the limit
        for weight_name, weight in model.named_parameters():
            weight.data *= 0.5 if "visual" in weight_name and "norm" in weight_name else 1
    assert_online_run(ranks, tmp_path, name, "GRPO", model, records, kl_coefficient=0.1)


def grpo_by_trl(mesh, model, folder, responses, settings):
    import trl
    from datasets import Dataset

    records, tokenizer = prompts(chat=False)[:8], processor_of("llama")

    def replay(prompts, trainer):
        ids = [tokenizer(records[number]["prompt"]).input_ids for number, _ in responses]
        return {"prompt_ids": ids, "completion_ids": [tokens for _, tokens in responses], "logprobs": None}

    def judge(number, completion_ids, **_):
        return [Judge.score(*one) for one in zip(number, completion_ids, strict=True)]

    with launched({"TRL_EXPERIMENTAL_SILENCE": "1"}):
        steps = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "logging_steps": 1}
        batches = {"per_device_train_batch_size": 24, "num_train_epochs": 1, "shuffle_dataset": False}
        options = {"use_cpu": mesh.device.type == "cpu", "bf16": False, "max_grad_norm": MAX_NORM, "disable_tqdm": True}
        own = {"num_generations": 3, "max_completion_length": 6, "num_iterations": 2, "beta": 0.2, "temperature": 0.8}
        own |= {"epsilon_high": 0.3, "use_bias_correction_kl": settings["loss_type"] == "dapo", "save_strategy": "no"}
        model.save_pretrained(folder)  # TRL loads the reference from here
        args = trl.GRPOConfig(str(folder), **steps, **batches, **options, **own, **settings)
        data = Dataset.from_list(records)
        trainer = trl.GRPOTrainer(str(folder), judge, args, data, processing_class=tokenizer, rollout_func=replay)
        trainer.train()
    logs = [(one["loss"], one["grad_norm"]) for one in steps_of(trainer.state.log_history)]
    return logs, trainer.model.cpu().state_dict()


def train_with_unbounded_k3(*args, **kwargs):
    """TRL lacks verl's bound, which these large steps reach."""
    with patch("seqshard.loss.policy._MAX_K3", torch.inf):
        return train_method(*args, **kwargs)


@pytest.mark.extras
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"weighted_kl": True}, {"loss_type": "dapo"}),
        (
            {"aggregation": "seq-mean-token-sum-norm", "scale_rewards": "none"},
            {"loss_type": "dr_grpo", "scale_rewards": "none"},
        ),
        (
            {"aggregation": "seq-mean-token-mean", "scale_rewards": "batch"},
            {"loss_type": "grpo", "scale_rewards": "batch"},
        ),
        (
            {"aggregation": "seq-mean-token-mean", "ratio": "sequence"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
    ],
)
def test_grpo_takes_the_steps_of_trl_on_the_same_responses(ranks, tmp_path, ours, theirs):
    model, settings = policy(), {**SAMPLING, **EVERYTHING, "entropy_coefficient": 0, **ours}
    records = prompts(chat=False)[:8]
    results = train_online(ranks(2, 2), tmp_path, None, "GRPO", model, records, settings, train=train_with_unbounded_k3)
    (expected,) = ranks().run(grpo_by_trl, model, tmp_path / "trl", sampled(results)[0], theirs)
    assert_same_run([(steps_of(history), saved_state(tmp_path, model)) for history, _ in results], model, expected)
