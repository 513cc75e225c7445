"""A merged model is PEFT's own, and its base is never in memory all at once."""

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from seqshard.recipe.merge import save_merged
from tests.recipe.test_quantization import needs_bitsandbytes
from tests.support.cases import exhaustive_except
from tests.support.live_bytes import LiveBytes
from tests.support.models import with_lora
from tests.support.recipes import recipe_in, save_tiny
from tests.trainer.export.test_weight_files import FILE_BYTES, assert_stored_as_stock, small_files

pytestmark = [pytest.mark.slow, pytest.mark.extras]

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
CASES = {
    "experts": ("qwen3_moe", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
    "biases": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "ends": ("llama", {"target_modules": ["embed_tokens", "lm_head", "up_proj"], "modules_to_save": ["norm"]}),
}


def peak_of_merging(folder, model_type, settings, *keys):
    """Gives the base model's bytes too."""
    layers = {"layer_types": ["full_attention"] * 12} if model_type in ("gpt_oss", "qwen2") else {}
    save_tiny(folder, model_type, num_hidden_layers=12, **layers)
    base = AutoModelForCausalLM.from_pretrained(folder / "model")
    size = base.get_memory_footprint()
    with_lora(base, **settings).save_pretrained(folder / "out")
    recipe = recipe_in(folder, "smollm2-135m-qlora", "model.quantization=null", *keys)
    with small_files(), LiveBytes() as live:
        save_merged(AutoModelForCausalLM, recipe, folder / "out", folder / "merged")
    # PEFT makes an adapter, and then reads the saved one.
    return live.peak - 2 * (folder / "out/adapter_model.safetensors").stat().st_size, size


@pytest.mark.parametrize("case", exhaustive_except(CASES, "experts", "biases"))
def test_a_merge_file_by_file_is_pefts(tmp_path, case):
    peak, size = peak_of_merging(tmp_path, *CASES[case])
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "out")
    stock.merge_and_unload().save_pretrained(tmp_path / "stock", max_shard_size=FILE_BYTES)
    assert_stored_as_stock(tmp_path / "merged", tmp_path / "stock")
    assert peak < size / 2


@needs_bitsandbytes
def test_a_base_that_trained_in_4_bits_is_rounded_a_layer_at_a_time(tmp_path):
    """tests/recipe/test_quantization.py compares its values."""
    peak, size = peak_of_merging(tmp_path, "llama", {"target_modules": ["q_proj"]}, "model.quantization=nf4")
    assert peak < size / 2
