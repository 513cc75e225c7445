"""With the mixin, TRL's trainers take the steps of stock TRL in one process, and log what it logs."""

from dataclasses import replace

import pytest
import torch
from transformers import TrainerCallback

from tests.support.cases import exhaustive_except
from tests.support.trl_runs import (
    Run,
    assert_same_logs,
    assert_same_weights,
    assert_trains_as_stock,
    refusal,
    train_mixed,
)

pytestmark = [pytest.mark.slow, pytest.mark.extras]

# In the first step both rewards are 0, and in other batches rounding would decide which of them wins.
PRECOMPUTED = {"precompute_ref_log_probs": True, "train_sampling_strategy": "sequential"}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
RUNS = {
    # These losses depend on which samples share a micro-batch.
    "dpo": ("ddp", Run("DPO", {"loss_type": ["aot", "sft"], "loss_weights": [1.0, 0.1]}, given_reference=True)),
    "kto": ("fsdp2", Run("KTO", {"undesirable_weight": 1.3}, given_reference=True)),
    "reward": ("ddp", Run("Reward", {"center_rewards_coefficient": 0.1})),
    "grpo": ("ddp", Run("GRPO", {"beta": 0.1, "loss_type": "bnpo"})),
    "rloo": ("fsdp2", Run("RLOO", {"normalize_advantages": True}, adapter="new")),
    "dpo-softcap-wpo": ("fsdp2", Run("DPO", {"use_weighting": True, "ld_alpha": 0.5, **EVALUATED}, "gemma2")),
    "dpo-lora": ("fsdp2", Run("DPO", PRECOMPUTED, adapter="new")),
    "dpo-trained-lora": ("ddp", Run("DPO", {"num_train_epochs": 2}, adapter="trained")),
    "dpo-trained-lora-fsdp2": ("fsdp2", Run("DPO", adapter="trained")),
    "dpo-precomputed": ("fsdp2", Run("DPO", PRECOMPUTED, eval_parts=True)),
    "dpo-synced": ("fsdp2", Run("DPO", SYNCED | EVALUATED)),
    "dpo-zero3": ("zero3", Run("DPO", SYNCED)),
    "dpo-zero3-precomputed": ("zero3", Run("DPO", PRECOMPUTED)),
    "dpo-experts": ("ddp", Run("DPO", {"router_aux_loss_coef": 0.3}, "qwen3_moe")),
    "dpo-stream": ("ddp", Run("DPO", {"max_steps": 2, "max_length": 20, "pad_to_multiple_of": 8}, streams=True)),
    "dpo-divergence": ("ddp", Run("DPO", {"f_divergence_type": "js_divergence"})),
    "kto-lora": ("ddp", Run("KTO", EVALUATED, adapter="new")),
    "kto-lora-fsdp2": ("fsdp2", Run("KTO", adapter="new")),
    "kto-precomputed": ("ddp", Run("KTO", PRECOMPUTED, given_reference=True)),
    "kto-apo": ("zero2", Run("KTO", {"loss_type": "apo_zero_unpaired", **PRECOMPUTED})),
    "reward-lora": ("fsdp2", Run("Reward", EVALUATED, adapter="new", eval_parts=True)),
    "reward-zero3": ("zero3", Run("Reward")),
    "grpo-off-policy": ("fsdp2", Run("GRPO", {"steps_per_generation": 4, "num_iterations": 2, "max_steps": 5})),
    "grpo-reward-model": ("fsdp2", Run("GRPO", {"beta": 0.1, "scale_rewards": "batch"}, reward_model=True)),
    # A prompt's completions tie in their first token's entropy, so at the quantile rounding would decide.
    "grpo-quantile": ("ddp", Run("GRPO", {"top_entropy_quantile": 0.6, "num_generations_eval": 1})),
    "grpo-greedy": ("ddp", Run("GRPO", {"top_k": 1, "entropy_coef": 1.0})),
    "grpo-zero3": ("zero3", Run("GRPO", {"beta": 0.1, "mask_truncated_completions": True, "log_completions": True})),
    "grpo-epochs": ("ddp", Run("GRPO", {"max_steps": 4, "entropy_coef": 0.1, "top_k": 50}, "qwen3_moe", samples=4)),
    "rloo-reference": ("ddp", Run("RLOO", {"num_iterations": 2, **SYNCED}, reward_model=True, streams=True)),
}


@pytest.mark.parametrize("name", exhaustive_except(RUNS, "dpo", "kto-precomputed", "reward", "grpo"))
def test_a_run_equals_stock_trls_in_one_process(ranks, tmp_path, name):
    way, run = RUNS[name]
    assert_trains_as_stock(ranks(2, 2), run, tmp_path, way)


@pytest.mark.parametrize("name", exhaustive_except(["rloo", "dpo-experts"], "rloo"))
def test_other_meshes_take_those_steps_too(ranks, tmp_path, name):
    way, run = RUNS[name]
    if name == "rloo":
        run = Run(run.kind, run.settings | {"num_generations": 2}, adapter=run.adapter)
    assert_trains_as_stock(ranks(2) if name == "rloo" else ranks(2, ep=2), run, tmp_path, way)


@pytest.mark.parametrize("way", exhaustive_except(["ddp", "fsdp2"], "ddp"))
def test_in_trls_default_bf16_the_reference_rounds_as_the_policy_does(ranks, tmp_path, way):
    (run := Run("DPO", {"bf16": True, "max_steps": 1})).save_model(tmp_path)
    (first, *_), *_ = ranks(2).run(train_mixed, run, tmp_path, way)[0]
    assert first["rewards/chosen"] == first["rewards/rejected"] == 0 < first["grad_norm"]


RESUMED = {
    "grpo": ("ddp", Run("GRPO", {"num_iterations": 2, "max_steps": 4})),
    "dpo": ("fsdp2", Run("DPO", PRECOMPUTED)),
    "kto": ("ddp", Run("KTO", adapter="new")),
    "reward": ("ddp", Run("Reward")),
}


@pytest.mark.parametrize("name", exhaustive_except(RESUMED, "grpo"))
def test_a_run_resumes_on_another_mesh(ranks, tmp_path, name):
    way, run = RESUMED[name]
    run.save_model(tmp_path)
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    unbroken, *_ = ranks(2).run(train_mixed, run, tmp_path, way, save_strategy="steps", save_steps=1, **sizes)[0]
    steps = {path.name for path in (tmp_path / "mixed").glob("checkpoint-*")}
    assert steps == {f"checkpoint-{step}" for step in ((2, 4) if name == "grpo" else (1, 2))}
    checkpoint = tmp_path / "mixed" / min(steps)
    resumed, *_ = ranks(1, 2).run(train_mixed, run, tmp_path, way, "resumed", str(checkpoint))[0]
    names = ("loss", "grad_norm", "eval_loss")
    assert_same_logs(resumed, [{key: entry[key] for key in names if key in entry} for entry in unbroken])
    assert_same_weights(checkpoint, tmp_path / "resumed", tmp_path / "mixed")
    if name == "kto":
        for change, message in (({"beta": 0.2}, "beta was 0.1"), (SYNCED, "With sync_ref_model")):
            changed = replace(run, settings=change, adapter=None if change is SYNCED else run.adapter)
            assert all(message in error for error in ranks(1, 2).run(refusal, changed, tmp_path, str(checkpoint)))


class StopAndSave(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = True


def test_a_callback_that_stops_grpo_within_a_generation_gets_its_checkpoint(ranks, tmp_path):
    run = Run("GRPO", {"num_iterations": 2, "max_steps": 4}, options={"callbacks": [StopAndSave()]})
    run.save_model(tmp_path)
    ranks(1, 2).run(train_mixed, run, tmp_path, "ddp")
    assert [path.name for path in (tmp_path / "mixed").glob("checkpoint-*")] == ["checkpoint-1"]


def broken_reward(**_):
    raise RuntimeError("The judge is away.")


def random_collator(samples):
    ids = torch.randint(
        3, 99, (2 * len(samples), 5), generator=torch.Generator().manual_seed(torch.distributed.get_rank())
    )
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def collator_with_pixels(samples):
    ids = torch.ones(2 * len(samples), 5, dtype=torch.long)
    return {"input_ids": ids, "attention_mask": ids, "pixel_values": torch.zeros(1)}


ONE_REWARD = {"reward_funcs": broken_reward, "reward_processing_classes": None}
REFUSALS = {
    "its engine has no min_p": Run("GRPO", {"min_p": 0.1}),
    "has no generation_kwargs' num_beams": Run("RLOO", {"generation_kwargs": {"num_beams": 2}}),
    "Unset use_vllm": Run("RLOO", {"use_vllm": True}),
    "Pass them to seqshard.GRPOTrainer": Run("GRPO", options={"rollout_func": print}),
    "num_generations=8 does not divide": Run("GRPO", {"num_generations": 8}),
    "would split a prompt's 4 completions": Run("GRPO", {"eval_strategy": "epoch"}),
    "Set a fixed entropy_coef": Run("GRPO", {"use_adaptive_entropy": True}),
    "The judge is away": Run("GRPO", options=ONE_REWARD),
    "Leave train_sampler out": Run("KTO", options={"train_sampler": range(9)}),
    "Leave compute_metrics": Run("DPO", options={"compute_metrics": print}),
    "The ranks have different batches": Run("Reward", options={"data_collator": random_collator}),
    "The batch has pixel_values": Run("Reward", options={"data_collator": collator_with_pixels}),
}


@pytest.mark.parametrize("message", exhaustive_except(REFUSALS, "The judge is away", "Unset use_vllm"))
def test_what_cannot_be_exact_is_refused_on_all_ranks(ranks, tmp_path, message):
    REFUSALS[message].save_model(tmp_path)
    for error in ranks(2).run(refusal, REFUSALS[message], tmp_path):
        assert message in error, error


def test_a_pipeline_is_refused(ranks, tmp_path):
    for error in ranks(pp=2).run(refusal, Run("DPO"), tmp_path):
        assert "Use pp=1" in error, error
