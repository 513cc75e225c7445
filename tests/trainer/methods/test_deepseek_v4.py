"""DeepSeek-V4 in GRPO and in a recipe."""

import ast
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainingArguments

import seqshard
from seqshard.trainer.sharding.select import prepare_deepspeed
from tests.support.launchers import ZERO3, launched, launcher
from tests.support.methods import policy
from tests.support.models import HEAVY, SPARSE
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.trainer.methods.test_online import assert_online_run

pytestmark = pytest.mark.slow


def test_grpo_on_deepseek_v4(ranks, tmp_path):
    model = policy("deepseek_v4", num_hidden_layers=2, layer_types=[HEAVY, SPARSE])
    # The hyper-connections' scales move so little that fp32's last bit is over the limit.
    model.double().set_experts_implementation("eager")
    assert_online_run(ranks, tmp_path, "ddp", "GRPO", model, kl_coefficient=0.1)


@pytest.mark.parametrize("name", [ZERO3])
def test_a_recipe_loads_and_saves_every_weight(ranks, tmp_path, name):
    save_tiny(tmp_path, "deepseek_v4", num_hidden_layers=2, layer_types=[HEAVY, SPARSE])
    keys = ("pp=1", "lora.rank=null", "model.dtype=float32", "data.max_length=128", "data.overlong=truncate")
    keys += ("train.max_steps=1", "train.accumulation_steps=1", "train.learning_rate=1e-9")
    assert ranks(2).run(fine_tune, [recipe_in(tmp_path, "deepseek-v4-flash-lora", *keys)], launcher(name)) == [None] * 2
    start, end = (AutoModelForCausalLM.from_pretrained(tmp_path / folder).state_dict() for folder in ("model", "out"))
    torch.testing.assert_close(end, start)


def load_in_a_script(mesh, folder, environment, **options):
    """Gives the refusal, and the last norm's weight."""
    import deepspeed

    with launched(environment):
        prepare_deepspeed(args := TrainingArguments(folder / "out", use_cpu=mesh.device.type == "cpu"))
        model = AutoModelForCausalLM.from_pretrained(folder / "model", **options)
        assert args.deepspeed_plugin.zero_stage == 3 and model.model.norm.weight.numel() == 0
        with deepspeed.zero.GatheredParameters([model.model.norm.weight]):
            norm = model.model.norm.weight.detach().to("cpu", copy=True)
        try:
            seqshard.parallelize(model, mesh)
        except seqshard.UnsupportedModelError as error:
            return str(error), norm
        return None, norm


@pytest.mark.parametrize("name", [ZERO3])
def test_a_script_is_refused_if_zero3_has_lost_a_weight_and_the_remedy_works(ranks, tmp_path, name):
    save_tiny(tmp_path, "deepseek_v4", num_hidden_layers=2, layer_types=[HEAVY, SPARSE])
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model").model.norm.weight
    (error, norm), (other, _) = ranks(2).run(load_in_a_script, tmp_path, launcher(name))
    assert not torch.equal(norm, saved), "transformers now loads it, so the check and the key mapping can go"
    assert error == other and "has not loaded model.norm.weight" in error
    remedy = ast.literal_eval(re.search(r"key_mapping=({.*})", error)[1])
    for error, norm in ranks(2).run(load_in_a_script, tmp_path, launcher(name), key_mapping=remedy):
        assert error is None and torch.equal(norm, saved)
