"""A plan counts a rollout's KV cache and gathered weights by the rules that `generate` follows."""

from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from seqshard.plan.choices import GB, Choice, Cluster
from seqshard.plan.rollouts import rollout_of
from seqshard.rollout import footprint
from tests.plan.configs import SHAPES, saved_config
from tests.plan.test_traffic import planner_of
from tests.rollout.common import parallel, roll_out
from tests.support.batches import make_documents
from tests.support.live_bytes import LiveBytes
from tests.support.models import tiny

GRPO = ["method=grpo", "rl.reward_functions=a:b"]


def _peak(mesh, model, documents, limit, options):
    model = parallel(mesh, model)
    roll_out(model, make_documents([4]), max_new_tokens=1)  # for the checks that run once
    with mock.patch.object(footprint, "LARGEST_UNSHARDED", limit), LiveBytes() as live:
        roll_out(model, documents, **options)
    return live.peak


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, pytest.param(2**40, marks=pytest.mark.exhaustive)])
def test_the_planned_peak_of_a_rollout_is_close_to_the_real_one(ranks, tmp_path, limit):
    model = tiny(num_hidden_layers=12, hidden_size=96, intermediate_size=336, head_dim=16, max_position_embeddings=2048)
    options, documents = {"num_samples": 2, "max_new_tokens": 2}, make_documents([2046])
    keys = [*GRPO, "model.dtype=float32", *(f"rl.{name}={value}" for name, value in options.items())]
    planner = planner_of(tmp_path, model.config, Cluster.of(2, "80GB"), keys, torch.cuda.is_available())
    with mock.patch.object(footprint, "LARGEST_UNSHARDED", limit):
        planned = rollout_of(planner.runs, 2048, Choice(sp=2, checkpointing=True))
    assert planned.shards_cache == (limit == 0)
    assert 0.9 < planned.peak / max(ranks(sp=2).run(_peak, model, documents, limit, options)) < 1.15


@pytest.mark.slow
def test_a_million_tokens_have_a_sharded_cache_and_gathered_weights_if_there_is_room(tmp_path):
    config = AutoConfig.for_model("llama", **SHAPES["llama-8b"][1])
    choice = Choice(sp=8, sharding="fsdp2", checkpointing=True, tile_tokens=4096)
    keys = [*GRPO, "model.dtype=bfloat16", "rl.max_new_tokens=256"]
    roomy, tight = (
        planner_of(tmp_path, config, Cluster.of(8, size), keys, True).plan(2**20, choice) for size in ("80GB", "50GB")
    )
    assert roomy.rollout.prompt_cache == 32 * 2 * 8 * 128 * 2 * (2**20 - 256) and roomy.rollout.shards_cache
    assert roomy.rollout.prompt_cache / 8 < roomy.rollout.peak < roomy.memory.rollout < 50 * GB
    served = planner_of(tmp_path, config, Cluster.of(8, "80GB"), [*keys, "vllm.url=http://127.0.0.1:8000"], True)
    assert rollout_of(served.runs, 2**20, choice) is None
    assert 14 * GB < roomy.memory.gathered < 17 * GB and not tight.memory.gathered
    fixed = [*keys, "rl.gather_weights=false", "rl.decode_batch_size=1"]
    frugal = planner_of(tmp_path, config, Cluster.of(8, "80GB"), fixed, True).plan(2**20, choice)
    assert not frugal.memory.gathered and frugal.rollout.peak <= roomy.rollout.peak


@pytest.mark.slow
def test_a_cache_that_does_not_fit_shortens_the_rows(plan, tmp_path):
    question = f"{saved_config('llama-8b', tmp_path)} --gpus 8 --gpu-memory 80GB --sp 1 {' '.join(GRPO)}"
    question += " --sharding fsdp2 rl.num_samples=64 rl.samples_per_forward=1 model.activation_checkpointing=true"
    short, long = (plan(f"{question} data.max_length=32768 rl.max_new_tokens={new}").output for new in (256, 16384))
    assert "Rows of 32,768 tokens fit" in short and "The weights are gathered once" in short
    assert "Rows of 32,768 tokens do not fit" in long
