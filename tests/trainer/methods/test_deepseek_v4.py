"""GRPO on DeepSeek-V4 takes the steps that one process takes on the same responses."""

import pytest

from tests.support.methods import policy
from tests.support.models import HEAVY, SPARSE
from tests.trainer.methods.test_online import assert_online_run

pytestmark = pytest.mark.slow


def test_grpo_on_deepseek_v4(ranks, tmp_path):
    model = policy("deepseek_v4", num_hidden_layers=2, layer_types=[HEAVY, SPARSE])
    assert_online_run(ranks, tmp_path, "ddp", "GRPO", model, kl_coefficient=0.1)
