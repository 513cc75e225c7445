"""The bias update and routing replay under CUDA's and NCCL's rules."""

from functools import partial

import pytest
import torch
import transformers

from tests.cuda.common import logged, saved_weights, small_recipe, train
from tests.cuda.test_budgets import syncs_of_a_step
from tests.support.cases import exhaustive_except
from tests.support.forced import is_bias
from tests.support.launchers import launcher
from tests.support.recipes import save_tiny

pytestmark = pytest.mark.slow
UPDATING = ("moe.bias_update_rate=0.01", "model.loss_backend=torch")


def bias_steps(folder):
    start, end = (saved_weights(folder / name) for name in ("model", "out"))
    return set((torch.cat([end[name] - start[name] for name in filter(is_bias, start)]) / 0.01).round().tolist())


@pytest.mark.parametrize("way", exhaustive_except(["ddp", "fsdp2"], "fsdp2"))
def test_grpo_replays_and_updates_the_biases_in_bf16_and_saves_them(cuda_ranks, tmp_path, way):
    save_tiny(tmp_path, "deepseek_v3")
    keys = "lora.rank=null", "rl.replay_routing=true", "rl.updates=2", "train.max_steps=4", "train.save_steps=2"
    train(cuda_ranks, small_recipe(tmp_path, "smollm2-135m-grpo", way, *UPDATING, *keys), way)
    assert len(logged(tmp_path / "out")) == 4 and {-4, 4} & bias_steps(tmp_path)


def test_the_update_makes_the_host_wait_for_nothing(cuda_ranks, tmp_path):
    save_tiny(tmp_path, "deepseek_v3")

    def syncs(rate):
        keys = *UPDATING, "train.max_steps=3", f"moe.bias_update_rate={rate}", f"output_dir={tmp_path}/{rate}"
        recipe = small_recipe(tmp_path, "qwen3-1.7b", "ddp", *keys)
        return [one.total() for one in cuda_ranks(sp=2).run(syncs_of_a_step, recipe, launcher("ddp"))]

    assert syncs(0.01) == syncs(0)


class FirstStepOverflows(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer
        trainer.add_callback(self)

    def on_step_begin(self, args, state, control, **_):
        scaler = self.trainer.accelerator.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": 1.0 if state.global_step else 2.0**100})


def test_a_step_that_overflows_in_fp16_leaves_the_biases(cuda_ranks, tmp_path):
    save_tiny(tmp_path, "deepseek_v3")
    recipe = small_recipe(tmp_path, "qwen3-1.7b", "ddp", *UPDATING, "train.mixed_precision=fp16", "train.max_steps=2")
    train(partial(cuda_ranks, capability=(7, 5)), recipe, "ddp", FirstStepOverflows)
    assert {-1, 1} <= bias_steps(tmp_path) <= {-1, 0, 1}
