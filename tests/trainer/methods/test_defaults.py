"""Each method's learning rate, and the objective's bounds and aggregation, where the user names none."""

import copy
import json

import pytest
import torch
from transformers import TrainingArguments

import seqshard
from seqshard.loss import PolicyObjective
from seqshard.recipe.schema import make_recipe
from tests.support.batches import collate, make_documents, to_device
from tests.support.chats import byte_tokenizer
from tests.support.launchers import launched
from tests.support.methods import Judge, classifier, pairs, policy, prompts, steps_of
from tests.support.models import tiny, with_lora
from tests.support.objectives import laid_out, responses_of, rollout_tensors, target_mask
from tests.support.recipes import save_tiny
from tests.support.reference import assert_same_gradients, gradients_of
from tests.support.seen import numbered_recipe, run_steps
from tests.support.steps import averaged_gradients
from tests.trainer.methods.test_online import assert_online_run

RATES = {"sft": (2e-5, 2e-5), "reward": (1e-4, 1e-4), "dpo": (1e-6, 1e-5), "grpo": (1e-6, 1e-5), "ppo": (3e-6, 3e-5)}


@pytest.mark.parametrize("method", RATES)
def test_a_recipes_rate_follows_its_method_and_adapter_unless_it_is_set(method):
    def rate(*overrides):
        settings = {"method": method, "output_dir": "out", "model": {"name": "model"}, "data": {"train": "data"}}
        online = ["rl.reward_functions=a:b"] if method in ("grpo", "ppo") else []
        return make_recipe(settings, [*online, *overrides], "recipe").train.learning_rate

    assert (rate(), rate("lora.rank=2"), rate("train.learning_rate=2e-5")) == (*RATES[method], 2e-5)


@pytest.mark.extras
def test_the_rates_are_those_of_trl():
    import trl

    theirs = {"sft": trl.SFTConfig, "reward": trl.RewardConfig, "dpo": trl.DPOConfig, "grpo": trl.GRPOConfig}
    assert {name: config.learning_rate for name, config in theirs.items()} == {name: RATES[name][0] for name in theirs}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_a_recipe_steps_at_its_methods_rate(ranks, tmp_path, method):
    save_tiny(tmp_path, "llama")
    (step,) = run_steps(ranks(2), numbered_recipe(tmp_path, method, 8, {}, "sp=2"))
    assert step["rate"] == 1e-6


def first_rate(mesh, folder, kind, model, **arguments):
    online = {"rewards": [Judge()], "max_new_tokens": 1} if kind in ("GRPO", "PPO") else {}
    options = {"train_dataset": prompts() if online else pairs(), "processing_class": byte_tokenizer(), **online}
    with launched({}):
        steps = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        args = TrainingArguments(str(folder), use_cpu=mesh.device.type == "cpu", **steps, **arguments)
        trainer = getattr(seqshard, f"{kind}Trainer")(model, args, mesh=mesh, **options)
        trainer.train()
    return steps_of(trainer.state.log_history)[0]["learning_rate"], args.learning_rate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "arguments", "rate"),
    [
        ("DPO", policy, {}, 1e-6),
        ("DPO", policy, {"learning_rate": 5e-5}, 5e-5),
        ("GRPO", lambda: with_lora(policy()), {}, 1e-5),
        ("PPO", policy, {}, 3e-6),
        ("Reward", classifier, {}, 1e-4),
    ],
)
def test_so_does_a_script_whose_arguments_name_none(ranks, tmp_path, kind, model, arguments, rate):
    assert ranks(2).run(first_rate, tmp_path, kind, model(), **arguments) == [(rate, 5e-5)] * 2


@pytest.mark.slow
@pytest.mark.extras
def test_so_does_an_optimizer_of_deepspeed_whose_rate_is_auto(ranks, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    config = {"optimizer": optimizer, "zero_optimization": {"stage": 1}, "train_micro_batch_size_per_gpu": "auto"}
    (tmp_path / "zero.json").write_text(json.dumps(config))
    results = ranks(2).run(
        first_rate, tmp_path, "DPO", policy(), deepspeed=str(tmp_path / "zero.json"), lr_scheduler_type="constant"
    )
    assert [rate for rate, _ in results] == [1e-6] * 2


@pytest.mark.slow
def test_a_sequence_ratio_alone_is_gspo(ranks, tmp_path):
    assert_online_run(ranks, tmp_path, "ddp", "GRPO", policy(), ratio="sequence", updates=2)


def bounded_loss(responses, ratio):
    """verl's losses with a KL penalty of 0.5, less its dual clip."""
    each = []
    for one in responses:
        advantages, old, reference = one.tensors.values()
        log_ratios = one.log_probs - old
        if ratio == "sequence":
            log_ratios = (one.log_probs - one.log_probs.detach() + log_ratios.mean().detach()).clamp(max=10)
        ratios, gap = log_ratios.clamp(-20, 20).exp(), (reference - one.log_probs).clamp(-20, 20)
        clipped = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(0.8, 1.2))
        each.append(clipped + 0.5 * (gap.exp() - gap - 1).clamp(-10, 10))
    return torch.cat(each).mean() if ratio == "token" else torch.stack([one.mean() for one in each]).mean()


def objective_step(mesh, model, batch, backend):
    loss = seqshard.parallelize(model.to(mesh.device), mesh, loss_backend=backend)(**to_device(batch, mesh.device)).loss
    loss.backward()
    return loss.item(), averaged_gradients(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ratio", "recomputes"),
    [
        ("torch", "token", False),
        ("torch", "token", True),
        ("torch", "sequence", False),
        ("triton", "token", False),
        pytest.param("liger", "token", False, marks=pytest.mark.extras),
    ],
)
@pytest.mark.parametrize(
    ("name", "nats"), [("reference_log_probs", 8), ("reference_log_probs", 200), ("old_log_probs", -900)]
)
def test_one_token_that_is_far_off_has_the_gradient_that_verl_gives_it(ranks, backend, ratio, recomputes, name, nats):
    model, documents = tiny(), make_documents([9, 14])
    tensors = rollout_tensors(model, documents)
    tensors[1][name][target_mask(documents[1]).nonzero()[0]] += nats
    tensors[1]["advantages"] = 0 * tensors[1]["advantages"] - (1e-8 if name == "old_log_probs" else 1)
    batch, places = collate(documents)
    of_batch = laid_out(tensors, places, batch["input_ids"].shape, list(tensors[0]))
    batch |= {"objective": PolicyObjective(**of_batch, kl_coefficient=0.5, ratio=ratio), "output_log_probs": recomputes}
    (loss, gradients), _ = ranks(2).run(objective_step, model, batch, backend)
    expected = bounded_loss(responses_of(stock := copy.deepcopy(model), documents, tensors), ratio)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(gradients, gradients_of(stock))
