"""With `replay_routing`, GRPO and PPO take the steps of a stock model whose routers are held to the rollout's."""

import copy
import json

import pytest
import torch

import seqshard
from seqshard.errors import UnsupportedModelError
from seqshard.rollout import RoutedExperts
from seqshard.trainer.methods.batching import Batching
from seqshard.trainer.methods.responses import Response
from tests.support.forced import BalancedByHand, forced_by_hand, stock_choices
from tests.support.launchers import EXTRAS
from tests.support.methods import (
    Judge,
    document,
    grpo_steps,
    policy,
    ppo_steps,
    processor_of,
    prompts,
    sampled,
    steps_of,
    train_method,
)
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.training import assert_same_run
from tests.trainer.methods.test_batching import groups
from tests.trainer.methods.test_online import SAMPLING, add_value_head, saved_state, train_online

SETTINGS = SAMPLING | {"replay_routing": True, "updates": 2, "kl_coefficient": 0.2}


def one_process(model, kind, results, settings):
    """The start, and what `assert_same_run` expects."""
    reference, start, logs = copy.deepcopy(model), copy.deepcopy(model), []
    if kind == "PPO":
        add_value_head(start)
    trained, processor, records, changed = copy.deepcopy(start), processor_of(""), prompts(), 0
    balancer = BalancedByHand(trained, rate) if (rate := settings.get("bias_update_rate")) else None
    for responses in sampled(results):
        documents = [document(processor, records[number], tokens) for number, tokens in responses]
        experts = {tuple(one.ids.tolist()): stock_choices(trained, one) for one in documents}
        for own in experts.values():
            own[-1] = -1
        rewards = [Judge.score(*one) for one in responses]
        steps = (grpo_steps if kind == "GRPO" else ppo_steps)(trained, reference, documents, rewards, settings)
        for update in range(settings["updates"]):
            for one in documents if update else ():
                changed += (stock_choices(trained, one) != experts[tuple(one.ids.tolist())])[:-1].any(2).sum()
            with forced_by_hand(trained, experts.get):
                logs.append(next(steps))
            if balancer:
                balancer.step()
    assert changed > 50, "or there was nothing to replay"
    return start, (logs, trained.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model_type", "name", "ep", "settings"),
    [
        ("GRPO", "deepseek_v3", "fsdp2", 2, {"bias_update_rate": 0.05, "kl_coefficient": 0}),
        ("PPO", "mixtral", "ddp", 1, {"samples_per_forward": 2}),
        pytest.param("GRPO", "gpt_oss", "ddp", 2, {}, marks=pytest.mark.exhaustive),
        pytest.param(
            "GRPO", "deepseek_v3", "zero3", 1, {"bias_update_rate": 0.05}, marks=[*EXTRAS, pytest.mark.exhaustive]
        ),
        pytest.param("PPO", "qwen3_moe", "fsdp2", 2, {}, marks=pytest.mark.exhaustive),
        pytest.param("PPO", "qwen3_moe", "zero2", 1, {}, marks=[*EXTRAS, pytest.mark.exhaustive]),
    ],
    ids=str,
)
def test_later_updates_use_the_rollouts_experts_and_the_reference_its_own(
    ranks, tmp_path, kind, model_type, name, ep, settings
):
    model, settings = policy(model_type, output_router_logits=False), SETTINGS | settings
    results = train_online(
        ranks(2, 2, ep=ep), tmp_path, name, kind, model, prompts(), settings, gradient_checkpointing=True
    )
    assert steps_of(results[0][0])[0]["tokens_saved"] > 0.2
    saved = saved_state(tmp_path, model)
    assert_same_run(
        [(steps_of(history), saved) for history, _ in results], *one_process(model, kind, results, settings)
    )


def test_a_forwards_bound_counts_tokens_that_differ_only_in_their_experts():
    def response(document, first_expert):
        experts = torch.zeros(len(document), 1, 1, dtype=torch.long).index_fill(0, torch.tensor(0), first_expert)
        return Response(document, [], "", False, routed_experts=RoutedExperts.of(experts))

    one = groups(1)[0]
    batching = Batching(group_size=1, groups=2, tokens=len(one))
    assert batching.sizes([response(one, 0), response(one, 0)], shares_prefixes=True) == [2]
    assert batching.sizes([response(one, 0), response(one, 1)], shares_prefixes=True) == [1, 1]


def test_a_model_without_routers_is_refused_before_training(tmp_path):
    options = {"train_dataset": prompts(), "processing_class": processor_of(""), "rewards": [Judge()], **SETTINGS}
    with pytest.raises(UnsupportedModelError, match="no routing to replay"):
        train_method(seqshard.init_mesh(), {}, "GRPOTrainer", policy(), tmp_path, options)


@pytest.mark.slow
def test_the_recipe_key_holds_the_load_through_a_rollouts_updates(ranks, tmp_path):
    save_tiny(tmp_path, "mixtral")

    def loads(replays):
        keys = "train.max_steps=2", "rl.updates=2", "data.eval=null", "lora.rank=null", "rl.max_new_tokens=2"
        recipe = recipe_in(
            tmp_path, "smollm2-135m-grpo", *keys, f"rl.replay_routing={replays}", "overwrite=true", "resume=false"
        )
        assert ranks(sp=2).run(fine_tune, [recipe]) == [None] * 2
        history = json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"]
        return [entry["expert_load_max"] for entry in steps_of(history)]

    (first, replayed), (_, free) = loads(True), loads(False)
    assert abs(replayed - first) < 0.05 < abs(free - first) / 2  # only a sample's last token is routed anew
