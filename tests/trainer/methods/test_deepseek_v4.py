"""DeepSeek-V4 in GRPO and in a recipe."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.launchers import ZERO3, launcher
from tests.support.methods import policy
from tests.support.models import HEAVY, SPARSE
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.trainer.methods.test_online import assert_online_run

pytestmark = pytest.mark.slow


def test_grpo_on_deepseek_v4(ranks, tmp_path):
    model = policy("deepseek_v4", num_hidden_layers=2, layer_types=[HEAVY, SPARSE])
    assert_online_run(ranks, tmp_path, "ddp", "GRPO", model, kl_coefficient=0.1)


@pytest.mark.parametrize("name", [ZERO3])
def test_a_recipe_loads_and_saves_every_weight(ranks, tmp_path, name):
    save_tiny(tmp_path, "deepseek_v4", num_hidden_layers=2, layer_types=[HEAVY, SPARSE])
    keys = ("pp=1", "lora.rank=null", "model.dtype=float32", "data.max_length=128", "data.overlong=truncate")
    keys += ("train.max_steps=1", "train.accumulation_steps=1", "train.learning_rate=1e-9")
    assert ranks(2).run(fine_tune, [recipe_in(tmp_path, "deepseek-v4-flash-lora", *keys)], launcher(name)) == [None] * 2
    start, end = (AutoModelForCausalLM.from_pretrained(tmp_path / folder).state_dict() for folder in ("model", "out"))
    torch.testing.assert_close(end, start)
