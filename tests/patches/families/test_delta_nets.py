"""What is special about the families of the delta rule. test_long_context.py has what all families must do."""

import pytest
import torch

from scripts.architectures import default_config
from seqshard.verification.subject import without_noise
from seqshard.verification.tiny import random_model, shrink
from tests.patches.families.test_hybrids_on_trees import RESPONSES, on
from tests.support.cases import exhaustive_except
from tests.support.reference import stock_step
from tests.support.steps import assert_same_step
from tests.support.trees import assert_shared_step_matches_reference

pytestmark = [pytest.mark.slow, pytest.mark.recent]


def model_of(model_type):
    return random_model(shrink(without_noise(default_config(model_type)))).train()


@pytest.mark.parametrize(
    "model_type", exhaustive_except(["kimi_linear", "bailing_hybrid", "olmo_hybrid", "lara_mini"], "kimi_linear")
)
def test_a_state_decays_through_holes_at_a_shard_edge_as_the_stock_one_does(ranks, model_type):
    model, ids = model_of(model_type), torch.arange(12, 12 + 26)[None]
    mask = torch.ones_like(ids)
    mask[:, 5] = mask[:, 12:15] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    assert_same_step(ranks(2).run(on("torch"), model, [batch])[0][:2], stock_step(model, batch))


@pytest.mark.parametrize("model_type", exhaustive_except(["kimi_linear", "olmo_hybrid"], "kimi_linear"))
def test_flash_linear_attentions_interface_takes_channel_decays_and_negative_eigenvalues(ranks, model_type):
    assert_shared_step_matches_reference(ranks(2), model_of(model_type), RESPONSES, step=on("fla"))
