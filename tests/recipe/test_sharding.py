"""A recipe's `sharding` needs no accelerate config, and its saved model has the source's dtypes."""

import json
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import DeepSpeedPlugin
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from seqshard import init_mesh
from seqshard.errors import RecipeError
from seqshard.recipe.run import FineTuning
from seqshard.recipe.sharding import sharding_environment
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO1, ZERO2, ZERO3, launched, launcher, scale_down
from tests.support.recipes import fine_tune
from tests.support.reference import assert_same_gradients
from tests.support.runs import launch, small_recipe
from tests.support.simulated_cuda import nccl
from tests.trainer.sharding.test_hsdp import hsdp

pytestmark = pytest.mark.slow

BF16 = "model.dtype=bfloat16"
SHORT = "train.max_steps=2", "train.save_steps=0"
HSDP = "sharding=hsdp", "shard_size=2"


def run(mesh, recipe, environment=None):
    with launched(environment or {}):
        before = dict(os.environ)
        job = FineTuning(recipe, mesh)
        scale_down(job.trainer)
        job.run()
        assert not any("FSDP" in name or "DEEPSPEED" in name for name in os.environ.keys() - before.keys())
        return str(job.trainer.sharding)


def weights(folder):
    return load_file(folder / "model.safetensors")


def changes(folder, name):
    start = weights(folder / "model")
    return {key: weight - start[key] for key, weight in weights(folder / name).items()}


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, "hsdp", ZERO1, ZERO2, ZERO3], "fsdp2", "zero3"))
def test_the_key_alone_shards_the_run_and_keeps_its_steps(ranks, tmp_path, name):
    recipe, pool = small_recipe(tmp_path), ranks(2, 2) if name == "hsdp" else ranks(2)
    pool.run(run, recipe(*SHORT, "sharding=ddp", f"output_dir={tmp_path}/ddp"))
    (said,) = set(pool.run(run, recipe(*SHORT, *(HSDP if name == "hsdp" else [f"sharding={name}"]))))
    assert said.lower().replace("-", "").startswith(name)
    assert_same_gradients(changes(tmp_path, "out"), changes(tmp_path, "ddp"))


def run_without_launcher(mesh, recipe):
    with patch.dict(os.environ):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        return run(mesh, recipe)


@pytest.mark.parametrize("name", exhaustive_except([FSDP2, "hsdp", ZERO3], "fsdp2"))
def test_one_plain_process_shards_too_and_so_can_offload(ranks, tmp_path, name):
    recipe = small_recipe(tmp_path)
    ranks().run(run_without_launcher, recipe(*SHORT, "sp=1", f"output_dir={tmp_path}/ddp"))
    keys = "sp=1", f"sharding={name}", "train.offload_optimizer=true"
    assert ranks().run(run_without_launcher, recipe(*SHORT, *keys)) == ["ZeRO-3" if name == "zero3" else "FSDP2"]
    assert_same_gradients(changes(tmp_path, "out"), changes(tmp_path, "ddp"))


def settings(mesh, recipe, environment, machines=None, hidden=None):
    """What accelerate then reads, or the refusal."""
    machine = {"GROUP_RANK": machines[dist.get_rank()]} if machines else {}
    with launched(environment | machine), patch.dict("sys.modules", {hidden: None} if hidden else {}):
        try:
            with sharding_environment(recipe):
                found = {"precision": os.environ.get("ACCELERATE_MIXED_PRECISION")}
                found["shard_size"] = os.environ.get("PARALLELISM_CONFIG_DP_SHARD_SIZE")
                if "ACCELERATE_USE_DEEPSPEED" in os.environ:
                    plugin = DeepSpeedPlugin()
                    return found | {"stage": plugin.zero_stage, "shards_as_it_loads": plugin.zero3_init_flag}
                plugin = FullyShardedDataParallelPlugin()
                names = "fsdp_version", "auto_wrap_policy", "reshard_after_forward", "cpu_ram_efficient_loading"
                return found | {name: getattr(plugin, name) for name in names} | {"offloads": bool(plugin.cpu_offload)}
        except RecipeError as error:
            return str(error)


@pytest.mark.parametrize("name", [FSDP2, ZERO1, ZERO2, ZERO3])
def test_the_key_has_the_settings_of_the_shipped_config(ranks, tmp_path, name):
    recipe = small_recipe(tmp_path)
    shipped = ranks(2).run(settings, recipe(), launcher(name))
    assert ranks(2).run(settings, recipe(f"sharding={name}"), launcher("cpu")) == shipped


def test_a_config_keeps_its_details_unless_it_asks_for_another_sharding(ranks, tmp_path):
    recipe, pool = small_recipe(tmp_path), ranks(2, 2)
    offloading = launcher("fsdp2", "--fsdp_offload_params=true", precision="fp16")
    for found in pool.run(settings, recipe(*HSDP), offloading):
        assert (found["offloads"], found["precision"], found["shard_size"]) == (True, "fp16", "2")
    for keys, environment, message in [
        (["sharding=ddp"], offloading, "sharding is ddp, but the accelerate config asks for fsdp2"),
        (["sharding=fsdp2"], hsdp(), "asks for hsdp"),
        (["sharding=zero3"], launcher("zero2"), "asks for zero2"),
        (["sharding=hsdp", "shard_size=4"], hsdp(), "has dp_shard_size 2"),
    ]:
        assert all(message in error for error in pool.run(settings, recipe(*keys), environment))
    errors = pool.run(settings, recipe("sharding=zero2"), {}, hidden="deepspeed")
    assert all("pip install deepspeed" in error for error in errors)


def test_hsdp_shards_within_each_machine(ranks, tmp_path):
    recipe, pool = small_recipe(tmp_path)("sharding=hsdp"), ranks(2, 2)
    assert {found["shard_size"] for found in pool.run(settings, recipe, {}, "0011")} == {"2"}
    for machines in ("0001", "0101"):
        assert all("set shard_size" in error for error in pool.run(settings, recipe, {}, machines))


def test_auto_precision_is_bf16_on_gpus_once_the_recipe_chooses_the_sharding(cuda_ranks, tmp_path):
    recipe = small_recipe(tmp_path)
    for keys, precision in ((["sharding=fsdp2"], "bf16"), ([], None)):
        found = cuda_ranks(2).run(settings, recipe(*keys), {"FSDP_VERSION": "2"})
        assert {one["precision"] for one in found} == {precision}


def run_averaging(mesh, recipe):
    """gloo averages in a thread of its own, where the simulated device's tensors must look like the host's."""
    with patch.object(nccl, "_ON_DEVICE_TENSORS", set(nccl._ON_DEVICE_TENSORS) - {"allreduce_"}):
        return run(mesh, recipe)


@pytest.mark.parametrize("size", exhaustive_except([1, 4], 1))
def test_gpus_train_by_the_key_alone(cuda_ranks, tmp_path, size):
    recipe, _ = recipe_with_source_in(tmp_path, torch.bfloat16)
    if size == 1:
        said = cuda_ranks().run(run_without_launcher, recipe(*SHORT, "sp=1", "sharding=fsdp2"))
    else:
        said = cuda_ranks(2, 2).run(run_averaging, recipe(*SHORT, *HSDP))
    assert said[0].startswith("FSDP2" if size == 1 else "HSDP")
    assert saved_dtype(tmp_path / "out") == "bfloat16"
    assert all(change.any() for change in changes(tmp_path, "out").values() if change.ndim == 2)


def recipe_with_source_in(folder, dtype):
    """Its last norm stays in fp32."""
    recipe = small_recipe(folder)
    stored = {
        name: one if name == "model.norm.weight" else one.to(dtype) for name, one in weights(folder / "model").items()
    }
    save_file(stored, folder / "model/model.safetensors", {"format": "pt"})
    return recipe, stored


def saved_dtype(folder):
    return json.loads((folder / "config.json").read_text())["dtype"]


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO2, ZERO3, "pp"], "ddp", "fsdp2"))
def test_the_model_is_saved_in_the_sources_dtypes_unless_the_recipe_names_one(ranks, tmp_path, name):
    recipe, stored = recipe_with_source_in(tmp_path, torch.bfloat16)
    pool, keys = (ranks(pp=2), ["sp=1", "pp=2"]) if name == "pp" else (ranks(2), [f"sharding={name}"])
    pool.run(run, recipe(*SHORT, *keys))
    pool.run(run, recipe(*SHORT, *keys, "model.dtype=float32", f"output_dir={tmp_path}/full"))
    saved, full = weights(tmp_path / "out"), weights(tmp_path / "full")
    assert {key: one.dtype for key, one in saved.items()} == {key: one.dtype for key, one in stored.items()}
    assert {one.dtype for one in full.values()} == {torch.float32}
    assert all(((saved[key] - one).abs() <= one.abs() * 2**-7).all() for key, one in full.items())  # a neighbour
    assert (saved_dtype(tmp_path / "out"), saved_dtype(tmp_path / "full")) == ("bfloat16", "float32")


@pytest.mark.parametrize("keys", [[], ["lora.rank=8", "lora.merge=true"], ["lora.rank=8", "lora.merge=true", BF16]])
def test_steps_below_the_spacing_of_bf16_are_not_lost_in_the_saved_model(tmp_path, keys):
    recipe, stored = recipe_with_source_in(tmp_path, torch.bfloat16)
    slow = "sp=1", "train.max_steps=1", "train.optimizer=adamw", f"train.learning_rate={3e-4 if keys else 5e-5}"
    assert fine_tune(init_mesh(), [recipe(*slow, *keys)]) is None
    if keys:
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
        exact = PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload().state_dict()
    else:
        assert fine_tune(init_mesh(), [recipe(*slow, "model.dtype=float32", f"output_dir={tmp_path}/full")]) is None
        exact = weights(tmp_path / "full")
    saved = weights(tmp_path / ("out/merged" if keys else "out"))

    def change(state):
        return torch.cat([(state[key].float() - one).flatten() for key, one in stored.items() if "proj.w" in key])

    def share_kept(state):
        return (change(state) @ change(exact) / change(exact).square().sum()).item()

    assert share_kept({key: one.bfloat16() for key, one in exact.items()}) < 0.7
    assert share_kept(saved) == pytest.approx(1, abs=0.1)


def test_checkpoints_keep_full_precision_and_so_resume_bit_for_bit(ranks, tmp_path):
    recipe, _ = recipe_with_source_in(tmp_path, torch.bfloat16)
    assert launch(ranks(2), recipe(), stops=True) == "stopped"
    assert {one.dtype for one in weights(tmp_path / "out/checkpoint-3").values()} == {torch.float32}
    assert launch(ranks(2), recipe()) is launch(ranks(2), recipe(f"output_dir={tmp_path}/unbroken")) is None
    unbroken = weights(tmp_path / "unbroken")
    assert all(torch.equal(one, unbroken[name]) for name, one in weights(tmp_path / "out").items())


def test_a_weight_that_outgrows_fp16_keeps_the_model_in_fp32(ranks, tmp_path):
    recipe, _ = recipe_with_source_in(tmp_path, torch.float16)
    ranks(2).run(run, recipe("train.max_steps=1", "train.learning_rate=1e8"))
    saved = weights(tmp_path / "out")
    assert max(one.abs().max() for one in saved.values()) > torch.finfo(torch.float16).max
    assert all(one.isfinite().all() for one in saved.values()) and saved_dtype(tmp_path / "out") == "float32"
