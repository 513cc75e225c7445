"""Weights that are sharded within groups of ranks, and replicated across them, take one process's steps."""

from collections import Counter

import pytest
import torch
from accelerate import ParallelismConfig
from safetensors.torch import load_file

import seqshard
from tests.support.cases import exhaustive_except
from tests.support.launchers import OFFLOAD, launched, launcher
from tests.support.methods import classifier, policy
from tests.support.models import tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, mean_loss
from tests.support.training import DOCUMENTS, SHUFFLED, make_trainer, one_process
from tests.trainer.methods import test_online
from tests.trainer.sharding.test_sharded_weights import assert_saved_run, refusal, saved_in, train_sharded

pytestmark = pytest.mark.slow


def hsdp(copies=2, shard_size=2, *flags):
    sizes = f"--parallelism_config_dp_replicate_size={copies}", f"--parallelism_config_dp_shard_size={shard_size}"
    return launcher("hsdp", *sizes, *flags)


def train_tiled(mesh, environment, model, folder):
    return train_sharded(mesh, environment, seqshard.parallelize(model, mesh, tile_tokens=4), folder, evaluates=True)


@pytest.mark.parametrize("case", exhaustive_except(["plain", "tied, tiled and offloaded", "unsharded"], "plain"))
def test_hsdp_steps_and_evaluates_as_in_one_process(ranks, tmp_path, case):
    model = tiny(tie_word_embeddings="tied" in case)
    if "tiled" in case:
        results = ranks(2, 2).run(train_tiled, hsdp(2, 2, *OFFLOAD["fsdp2"]), model, tmp_path)
    else:
        environment = hsdp() if case == "plain" else hsdp(4, 1)
        results = ranks(2, 2).run(train_sharded, environment, model, tmp_path, evaluates=True)
    saved = saved_in(tmp_path)
    assert_saved_run(results, model, saved, one_process(model, SHUFFLED, 8))
    expected = pytest.approx([mean_loss(one, DOCUMENTS).item() for one in (model, saved)], abs=LOSS_TOLERANCE)
    assert all([metrics["eval_loss"] for metrics in both] == expected for _, both in results)


def test_rollouts_a_reference_and_a_reward_model_run_on_the_groups(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(test_online, "launcher", lambda name: hsdp())
    test_online.assert_online_run(
        ranks, tmp_path, "hsdp", "PPO", policy(), judge=classifier("qwen2"), kl_coefficient=0.2
    )


def train_with_momentum(mesh, sharding, folder, resume=None):
    """Its rate is small, so that the steps do not amplify what the order of a sum rounds."""
    arguments = {"fsdp": sharding != "ddp", "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    if sharding == "hsdp":
        arguments["parallelism_config"] = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
    arguments["per_device_train_batch_size"] = 2 // mesh.dp_size
    optimizer = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9})}
    with launched({}):
        trainer = make_trainer(mesh, tiny(), folder, optimizer, **arguments)
        trainer.train(resume and str(resume))
        trainer.save_model()
    return str(trainer.sharding)


def test_each_shard_is_saved_once_and_resumes_with_any_sharding(ranks, tmp_path):
    def changes(name):
        end = load_file(tmp_path / name / "model.safetensors")
        return {name: end[name] - start for name, start in tiny().state_dict().items()}

    assert set(ranks(2, 2).run(train_with_momentum, "hsdp", tmp_path / "all")) == {"HSDP (2 copies, each on 2 ranks)"}
    first, saved = tmp_path / "all/checkpoint-1", Counter()
    for path in first.glob("state-*"):
        sizes = [(key.split("|"), piece.numel()) for key, piece in load_file(path).items()]
        own = Counter({key[0]: size for key, size in sizes if key[1] == "momentum_buffer"})
        assert own, "every rank writes a part"
        saved += own
    assert saved == {name: weight.numel() for name, weight in tiny().named_parameters()}

    ranks(2, 2).run(train_with_momentum, "hsdp", tmp_path / "same", first)
    assert all(torch.equal(change, changes("all")[name]) for name, change in changes("same").items())
    ranks(4).run(train_with_momentum, "ddp", tmp_path / "ddp", first)
    ranks(4).run(train_with_momentum, "hsdp", tmp_path / "back", tmp_path / "ddp/checkpoint-2")
    ranks(2, 2).run(train_with_momentum, "fsdp2", tmp_path / "fsdp2", tmp_path / "all/checkpoint-2")
    for name in ("ddp", "back", "fsdp2"):
        assert_same_gradients(changes(name), changes("all"))


def test_sizes_that_do_not_make_up_the_ranks_are_refused(ranks, tmp_path):
    assert all("but there are 4 ranks" in error for error in ranks(2, 2).run(refusal, hsdp(2, 8), tmp_path, {}))
