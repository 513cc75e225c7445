"""Recipes on models with recurrent, convolutional and sparse mixers, from loading to saving."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from seqshard.patches.parallelize import freeze_unreached
from tests.support.cases import exhaustive_except
from tests.support.launchers import launcher
from tests.support.recipes import fine_tune, recipe_in
from tests.support.shrunk import save_model

pytestmark = [pytest.mark.slow, pytest.mark.recent]
TYPES = (
    *("nemotron_h", "glm_moe_dsa", "qwen4_moe_text", "kimi_linear", "lfm2_moe", "mamba2", "falcon_h1", "zamba2"),
    *("granitemoehybrid", "llama4_text", "hy_v4", "minimax", "falcon"),
)
ONE_STEP = "sp=2", "train.max_steps=1", "data.packing=false"


def trained(ranks, folder, way, *overrides):
    recipe = recipe_in(folder, "nemotron-3-nano-lora", *ONE_STEP, *overrides)
    assert ranks(sp=2).run(fine_tune, [recipe], launcher(way)) == [None, None]
    return recipe.output_dir


def changed_weights(start, folder):
    end, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert all(weight.isfinite().all() for weight in end.parameters())
    before = start.state_dict()
    return {name for name, weight in end.named_parameters() if not torch.equal(weight, before[name].to(weight))}


def loaded(folder):
    """In bf16, with the weights that transformers keeps in fp32."""
    return AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.bfloat16)


@pytest.mark.parametrize("model_type", exhaustive_except(TYPES, "zamba2"))
def test_fsdp2_trains_all_weights_that_a_loss_reaches_and_decays_no_others(ranks, tmp_path, model_type):
    save_model(tmp_path, model_type)
    output = trained(ranks, tmp_path, "fsdp2", "lora.rank=null", "train.weight_decay=0.5")

    freeze_unreached(start := loaded(tmp_path))
    assert changed_weights(start, output) == {name for name, one in start.named_parameters() if one.requires_grad}


@pytest.mark.extras
@pytest.mark.parametrize("model_type", exhaustive_except(TYPES, "glm_moe_dsa", "falcon"))
def test_an_adapter_on_all_linear_layers_is_continued_and_merged(ranks, tmp_path, model_type):
    save_model(tmp_path, model_type)
    adapter = trained(ranks, tmp_path, "ddp", "lora.target_modules=[all-linear]")
    again = f"model.name={adapter}", f"output_dir={tmp_path}/again", "lora.target_modules=[all-linear]"
    output = trained(ranks, tmp_path, "fsdp2", *again, "lora.merge=true")

    changed = changed_weights(loaded(tmp_path), output / "merged")
    assert any(name.endswith(("in_proj.weight", "o_proj.weight", "dense.weight")) for name in changed)
    assert not any(".indexer." in name or name.endswith(("mixer.out_proj.weight", "conv1d.weight")) for name in changed)


@pytest.mark.extras
@pytest.mark.parametrize(
    "model_type", exhaustive_except([*TYPES[:-1], "ergo", "jamba", "gemma3n_text"], "zamba2", "ergo")
)
def test_qlora_trains_and_merges(ranks, tmp_path, model_type):
    save_model(tmp_path, model_type)
    output = trained(ranks, tmp_path, "cpu", "sharding=ddp", "model.quantization=nf4", "lora.merge=true")
    assert changed_weights(loaded(tmp_path), output / "merged")


@pytest.mark.extras
@pytest.mark.parametrize(
    ("model_type", "keys", "words"),
    [
        ("zamba2", ["lora.target_modules=[q_proj]", "lora.merge=true"], "q_proj shares its weight with other layers"),
        ("falcon", ["model.quantization=nf4"], "has no frozen layer that transformers can quantise"),
    ],
)
def test_what_would_be_merged_twice_or_not_be_quantised_is_refused(ranks, tmp_path, model_type, keys, words):
    save_model(tmp_path, model_type)
    recipe = recipe_in(tmp_path, "nemotron-3-nano-lora", *ONE_STEP, "sharding=ddp", *keys)
    assert all(words in error for error in ranks(sp=2).run(fine_tune, [recipe]))
