"""Every shipped recipe on the simulated device, with a tiny model in the place of the named one."""

import shutil
from collections import Counter
from functools import partial

import pytest
import torch

from seqshard.recipe.schema import load_recipe
from tests.cuda.common import MESHES, SHIPPED, logged, saved_weights, small_recipe, train
from tests.support.cases import exhaustive_except
from tests.support.commands import ROOT
from tests.support.recipes import save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients
from tests.support.shrunk import save_model

FUSED_ATTENTION = {"_flash_attention_backward", "_efficient_attention_backward"}


def cases(*usual, recent=()):
    """Each recipe in each way that it allows. By default only the `usual` ones run."""
    every = [(name, way) for name in SHIPPED for way in MESHES if way != "pp" or not name.endswith(("grpo", "ppo"))]
    assert set(usual) <= set(every)

    recent = [*recent, "glm-5-lora", "nemotron-3-nano-lora", "qwen4"]

    def marks(case):
        return [pytest.mark.exhaustive] * (case not in usual) + [pytest.mark.recent] * (case[0] in recent)

    return pytest.mark.parametrize(("name", "way"), [pytest.param(*case, marks=marks(case)) for case in every])


def test_every_shipped_recipe_is_tried_here():
    """One that needs a server is tried in test_weight_sync.py."""
    assert {path.stem for path in ROOT.glob("recipes/*.yaml") if load_recipe(path).vllm.url is None} == SHIPPED.keys()


def assert_same_weights(first, second):
    first, second = saved_weights(first), saved_weights(second)
    assert first and first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@pytest.mark.slow
@cases(
    ("deepseek-v3", "fsdp2"),
    ("gemma-3-4b", "fsdp2"),
    ("qwen2.5-72b-lora", "fsdp2"),
    ("qwen2.5-omni-7b", "pp"),
    ("qwen3-1.7b", "pp"),
    ("smollm2-135m-ppo", "ddp"),
    ("smollm2-135m-reward", "pp"),
    recent=["deepseek-v4-flash-lora"],  # in transformers 5.17 the stock model's bf16 needs autocast
)
def test_a_recipe_trains_saves_and_resumes_to_the_same_weights(cuda_ranks, tmp_path, name, way):
    """In the recipe's own precision, with its own optimizer."""
    save_model(tmp_path, SHIPPED[name])
    steps = "train.max_steps=2", "train.save_steps=1", "train.learning_rate=0.003"
    unbroken, resumed = tmp_path / "out", tmp_path / "resumed"
    recipe = small_recipe(tmp_path, name, way, *steps)
    launches = sum((counts.launches for counts in train(cuda_ranks, recipe, way)), Counter())
    assert launches["gradient_kernel"] or recipe.method == "reward"
    # Sparse attention has kernels of its own.
    assert launches.keys() & FUSED_ATTENTION or SHIPPED[name] in ("deepseek_v4", "glm_moe_dsa", "qwen4")

    shutil.copytree(unbroken / "checkpoint-1", resumed / "checkpoint-1")
    again = train(cuda_ranks, small_recipe(tmp_path, name, way, *steps, f"output_dir={resumed}"), way)
    assert 2 * sum(counts.launches["_fused_adamw_"] for counts in again) == launches["_fused_adamw_"] > 0
    assert logged(resumed) == logged(unbroken) and all(logged(unbroken, "grad_norm"))
    assert_same_weights(resumed, unbroken)


def first_step(ranks, folder, name, way, *overrides):
    """The loss of a step of SGD in fp32, and the weights after it.

    The step is large, or the last bit of a norm's weight near 1 would alone be over the limit for its change.
    """
    exact = "model.dtype=float32", "train.mixed_precision=none", "train.optimizer=sgd", "train.max_steps=1"
    recipe = small_recipe(folder, name, way, *exact, "train.learning_rate=16", "overwrite=true", *overrides)
    train(ranks, recipe, way)
    return logged(recipe.output_dir), saved_weights(recipe.output_dir)


def assert_same_step(actual, expected, start):
    assert actual[0] == pytest.approx(expected[0], abs=LOSS_TOLERANCE)
    changes = [{name: weights[name] - start[name] for name in start} for _, weights in (actual, expected)]
    assert any(change.any() for change in changes[1].values())
    assert_same_gradients(*changes)


@pytest.mark.slow
@cases(
    ("deepseek-v4-flash-lora", "ddp"),
    ("glm-4.1v-9b", "fsdp2"),
    ("nemotron-3-nano-lora", "fsdp2"),
    ("qwen3-30b-a3b", "fsdp2"),
    ("qwen3.5-9b", "ddp"),
    ("smollm2-135m-dpo", "pp"),
    ("smollm2-135m-grpo", "ddp"),
    ("smollm2-135m-ppo", "fsdp2"),
    ("smollm2-135m-reward", "ddp"),
)
def test_a_step_changes_the_weights_as_it_does_on_a_cpu(cuda_ranks, ranks, tmp_path, name, way):
    save_model(tmp_path, SHIPPED[name])
    still = "train.learning_rate=0", *["ppo.value_learning_rate=0"] * name.endswith("ppo")
    _, start = first_step(ranks, tmp_path, name, way, *still)  # with any adapter or new head
    assert_same_step(*(first_step(pool, tmp_path, name, way) for pool in (cuda_ranks, ranks)), start)


@pytest.mark.slow
@pytest.mark.parametrize("way", exhaustive_except(MESHES, "ddp"))
def test_the_memory_options_change_no_result(cuda_ranks, tmp_path, way):
    """With dropout, which each second run of a layer must draw again from the device's generator.

    Tiles draw attention's masks for one group of heads at a time, so both runs have them.
    """
    save_tiny(tmp_path, "qwen3", attention_dropout=0.1)
    tiled = partial(first_step, cuda_ranks, tmp_path, "qwen3-1.7b", way, "model.tile_tokens=24")
    plain = tiled("model.activation_checkpointing=false")
    saving = tiled("model.offload_activations=true", "model.keep_attention=true")
    assert_same_step(saving, plain, saved_weights(tmp_path / "model"))


@pytest.mark.slow
def test_fp16_trains_with_a_loss_scale_before_ampere(cuda_ranks, tmp_path):
    save_tiny(tmp_path, "qwen3")
    recipe = small_recipe(tmp_path, "qwen3-1.7b", "ddp", "train.mixed_precision=fp16", "train.max_steps=2")
    counts, _ = train(partial(cuda_ranks, capability=(7, 5)), recipe, "ddp")
    assert counts.launches["_efficient_attention_backward"] and counts.launches["_amp_update_scale_"] == 2
    start, end = (saved_weights(tmp_path / folder) for folder in ("model", "out"))
    assert all(end[name].isfinite().all() and not torch.equal(end[name], start[name]) for name in start)
