"""Families whose stock modules are built a little otherwise than Llama's."""

import pytest
import torch

import seqshard
from tests.support.batches import collate, make_documents
from tests.support.models import tiny
from tests.support.steps import assert_within_bf16_limit, raised_by

pytestmark = [pytest.mark.slow, pytest.mark.recent]


def test_a_head_that_gives_fp32_logits_trains_in_bf16(ranks):
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = tiny("ergo", shared_expert_intermediate_size=16, **experts)
    assert_within_bf16_limit(ranks(sp=2), model, [make_documents([31, 14], seed=seed) for seed in range(3)])


def refusal(mesh, model):
    return raised_by(seqshard.parallelize, model, mesh)


def test_falcon_with_alibi_is_refused(ranks):
    assert "ALiBi" in ranks().run(refusal, tiny("falcon", alibi=True))[0]
