"""Plans of models with recurrent, convolutional and sparse mixers: against real ranks, and at a million tokens."""

from dataclasses import replace

import pytest
import torch

from scripts.architectures import default_config
from seqshard.plan import fake_sparse
from seqshard.plan.choices import Choice, Cluster
from seqshard.plan.step_time import FLOPS
from tests.plan.configs import saved_config
from tests.plan.test_activations import CHECKPOINTED, MEMORY_OPTIONS, assert_planned
from tests.plan.test_traffic import assert_sent_as_planned, planner_of
from tests.support.cases import exhaustive_except
from tests.support.commands import ROOT
from tests.support.shrunk import shrunk_config

pytestmark = [pytest.mark.slow, pytest.mark.recent]
# With the chunks and budgets of longer runs, or the index tables, which a plan leaves out, would be much of the peak.
MODELS = {
    "nemotron_h": {},
    "kimi_linear": {},
    "lfm2": {},
    "qwen4_moe_text": {"indexer_budget": 32},
    "glm_moe_dsa": {"index_topk": 32},
    "minimax_m3_vl_text": {},
    "llama4_text": {"attention_chunk_size": 100},
}


@pytest.mark.parametrize("memory_options", exhaustive_except(["plain", "checkpointed", "all"], "checkpointed"))
@pytest.mark.parametrize("model_type", exhaustive_except(MODELS, "nemotron_h", "glm_moe_dsa"))
def test_the_planned_peak_is_within_a_tenth_of_the_real_one(ranks, tmp_path, model_type, memory_options):
    config = shrunk_config(model_type, **MODELS[model_type])
    assert_planned(ranks, tmp_path, config, 512, replace(MEMORY_OPTIONS[memory_options], sp=2))


@pytest.mark.parametrize("model_type", exhaustive_except(MODELS, "qwen4_moe_text"))
def test_the_fullest_rank_sends_the_planned_bytes(ranks, tmp_path, model_type):
    config = shrunk_config(model_type, **MODELS[model_type])
    planner = planner_of(tmp_path, config, Cluster.of(2, "80GB"), [], torch.cuda.is_available())
    assert_sent_as_planned(ranks, planner, config, 128, replace(CHECKPOINTED, sp=2))


SHIPPED = {
    "nemotron-3-nano": "nemotron-3-nano-lora.yaml",
    "glm-5": "glm-5-lora.yaml --gpus 64 --gpu-memory 141GB",
    "deepseek-v3": "deepseek-v3.yaml --gpus 128 --gpu-memory 141GB",
    "deepseek-v4-flash": "deepseek-v4-flash-lora.yaml --gpus 16 --gpu-memory 141GB",
    "qwen3-30b-a3b": "qwen3-30b-a3b.yaml",
    "qwen3.5-35b-a3b": "qwen3.5-35b-a3b.yaml --gpu-memory 141GB --media-share 0",
    "qwen4": "qwen4.yaml",
    "gemma-3-4b": "gemma-3-4b.yaml",
}


@pytest.mark.extras
@pytest.mark.parametrize("name", exhaustive_except(SHIPPED, "glm-5"))
def test_a_shipped_recipe_fits_the_gpus_that_it_names(plan, tmp_path, name):
    result = plan(f"'{ROOT}/recipes/'{SHIPPED[name]} --as-written model.name={saved_config(name, tmp_path)}")
    assert result.exit_code == 0, result.output


def test_an_indexer_costs_its_share_of_all_pairs_once_and_holds_no_scores(tmp_path):
    config, length, choice = default_config("glm_moe_dsa"), 2**20, Choice(sp=32, checkpointing=True)
    planner = planner_of(tmp_path, config, Cluster.of(32, "141GB"), ["model.dtype=bfloat16"], True)
    trace = planner.runs.trace(length, choice)
    with_indexer, sharing = trace.forward[0], trace.forward[1]

    mean = config.index_n_heads * config.index_head_dim * length**2 / choice.sp
    assert mean < with_indexer.indexer_flops < 1.15 * mean
    assert sharing.indexer_flops == trace.backward[0].indexer_flops == 0
    width = 2 * config.kv_lora_rank + config.qk_rope_head_dim
    attention = 2 * config.num_attention_heads * width * config.index_topk * trace.tokens
    assert [event for event in sharing.events if isinstance(event, int)] == [attention]
    # A byte for each of a rank's queries and each key would be more.
    assert with_indexer.peak < trace.tokens * length / 2
    indexers = config.indexer_types.count("full") * with_indexer.indexer_flops
    matmuls = 4 * sum(trace.forward[layer].matmul_flops + attention for layer in range(3))
    matmuls += 6 * trace.tokens * config.hidden_size * config.vocab_size
    assert planner.plan(length, choice).time.compute == pytest.approx((indexers + matmuls) / FLOPS, rel=0.02)


@pytest.mark.extras
def test_the_chunks_are_those_of_the_triton_kernels():
    from seqshard.mixers.sparse import triton_attention, triton_indexer

    assert fake_sparse.CHUNK_PAIRS == triton_attention.PROBABILITIES == triton_indexer.SCORES
