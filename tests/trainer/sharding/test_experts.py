"""With the routed experts split over ranks, Trainer takes one process's steps."""

import pytest

from tests.support.experts import assert_split_run, tiny_moe
from tests.support.launchers import OFFLOAD, launcher
from tests.support.models import with_lora
from tests.support.samples import Image, sample
from tests.support.training import DOCUMENTS
from tests.support.trees import forest
from tests.trainer.sharding.test_hsdp import hsdp

pytestmark = pytest.mark.slow

TYPES = ("qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "qwen3_vl_moe")
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def documents_for(model_type):
    if model_type != "qwen3_vl_moe":
        return DOCUMENTS
    return [sample(model_type, "a", Image(3, 2), "bc"), *DOCUMENTS[:5], sample(model_type, Image(1, 2), "d", seed=1)]


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.parametrize("sp", [1, 2, 4])
@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.exhaustive
def test_steps_with_clipping_and_their_logs_equal_one_process(ranks, tmp_path, name, ep, sp, model_type):
    model, documents = tiny_moe(model_type), documents_for(model_type)
    assert_split_run(ranks(sp, 4 // sp, ep=ep), launcher(name), model, tmp_path, documents)


@pytest.mark.parametrize("case", ["hsdp", "one expert group to a copy", "offloaded"])
def test_other_settings_of_fsdp2_keep_the_steps(ranks, tmp_path, case):
    environments = {"hsdp": hsdp(2, 2), "one expert group to a copy": hsdp(1, 4)}
    environment = environments.get(case) or launcher("fsdp2", *OFFLOAD["fsdp2"])
    assert_split_run(ranks(2, 2, ep=2), environment, tiny_moe(), tmp_path)


@pytest.mark.parametrize(("sp", "dp"), [(2, 1), (1, 2)])
def test_each_stage_of_a_pipeline_splits_its_own_experts(ranks, tmp_path, sp, dp):
    assert_split_run(ranks(sp, dp, 2, ep=2), {}, tiny_moe("deepseek_v3", tie_word_embeddings=True), tmp_path)


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize("tile_tokens", [None, 3])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@pytest.mark.exhaustive
def test_lora_on_the_experts_trains_as_in_one_process(ranks, tmp_path, model_type, tile_tokens, name):
    model, options = with_lora(tiny_moe(model_type), **ON_EXPERTS), {"tile_tokens": tile_tokens}
    assert_split_run(ranks(2, 2, ep=2), launcher(name), model, tmp_path, options=options, gradient_checkpointing=True)


@pytest.mark.parametrize("name", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("options", "reentrant"),
    [
        ({"tile_tokens": 2}, None),
        ({"tile_tokens": 3}, True),
        ({}, False),
        ({"tile_tokens": 2, "offload_activations": True, "keep_attention": True}, False),
    ],
    ids=["tiled", "tiled and reentrant", "checkpointed", "all"],
)
@pytest.mark.exhaustive
def test_ranks_with_different_numbers_of_tiles_stay_in_step(ranks, tmp_path, name, options, reentrant):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    settings = {} if reentrant is None else settings
    assert_split_run(ranks(2, 2, ep=4), launcher(name), tiny_moe(), tmp_path, options=options, **settings)


def test_a_shared_prefix_goes_to_its_experts_once_and_counts_for_each_document(ranks, tmp_path):
    assert_split_run(ranks(2, 2, ep=4), launcher("fsdp2"), tiny_moe(), tmp_path, forest())
