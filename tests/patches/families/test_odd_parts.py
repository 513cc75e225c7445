"""Families whose stock modules are built a little otherwise than Llama's."""

import pytest
from transformers import AutoModelForCausalLM

import seqshard
from seqshard.patches.parallelize import freeze_unreached
from seqshard.verification.subject import without_noise
from seqshard.verification.tiny import random_model
from tests.support.batches import make_documents
from tests.support.models import tiny
from tests.support.shrunk import shrunk_config
from tests.support.steps import assert_matches_reference, assert_within_bf16_limit, raised_by

pytestmark = [pytest.mark.slow, pytest.mark.recent]


def test_a_head_that_gives_fp32_logits_trains_in_bf16(ranks):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny("ergo", shared_expert_intermediate_size=16, **experts)
    assert_within_bf16_limit(ranks(sp=2), model, [make_documents([31, 14], seed=seed) for seed in range(3)])


@pytest.mark.parametrize("model_type", ["emu3", "mllama"])
def test_the_decoder_that_is_loaded_alone_from_an_image_text_model_is_exact(ranks, tmp_path, model_type):
    random_model(without_noise(shrunk_config(model_type))).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").train()
    assert model.config.model_type == f"{model_type}_text_model"
    freeze_unreached(model)
    assert_matches_reference(ranks(sp=2), model, make_documents([9, 1, 25]))


def refusal(mesh, model):
    return raised_by(seqshard.parallelize, model, mesh)


def test_falcon_with_alibi_is_refused(ranks):
    assert "ALiBi" in ranks().run(refusal, tiny("falcon", alibi=True))[0]
