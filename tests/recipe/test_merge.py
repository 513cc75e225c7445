"""A merged model is PEFT's own, and its base is never in memory all at once."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from seqshard.patches import lazy_weights
from seqshard.recipe.merge import save_merged
from tests.recipe.test_quantization import needs_bitsandbytes
from tests.support.cases import exhaustive_except
from tests.support.live_bytes import LiveBytes
from tests.support.models import with_lora
from tests.support.recipes import recipe_in, save_tiny
from tests.trainer.export.test_weight_files import FILE_BYTES, assert_stored_as_stock, small_files, stored

pytestmark = pytest.mark.slow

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
def test_a_merge_file_by_file_is_pefts(tmp_path, monkeypatch, case):
    monkeypatch.setattr(lazy_weights, "PIECE_BYTES", 25_000)  # several experts, but not all
    peak, size = peak_of_merging(tmp_path, *CASES[case])
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "out")
    stock.merge_and_unload().save_pretrained(tmp_path / "stock", max_shard_size=FILE_BYTES)
    assert_stored_as_stock(tmp_path / "merged", tmp_path / "stock")
    assert peak < size / 2


def test_an_update_below_the_spacing_of_bf16_experts_is_kept_on_average(tmp_path):
    save_tiny(tmp_path, "qwen3_moe")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.bfloat16).float()
    base.save_pretrained(tmp_path / "before")
    adapted = with_lora(base, **EXPERTS)
    for name, weight in adapted.named_parameters():
        weight.data *= 0.01 if "lora_" in name else 1
    adapted.save_pretrained(tmp_path / "out")
    adapted.merge_and_unload().save_pretrained(tmp_path / "exact")
    recipe = recipe_in(tmp_path, "smollm2-135m-qlora", "model.quantization=null", "model.dtype=bfloat16")
    save_merged(AutoModelForCausalLM, recipe, tmp_path / "out", tmp_path / "merged")
    before, exact, merged = (
        torch.cat([one.flatten() for name, one in sorted(stored(tmp_path / folder).items()) if ".experts." in name])
        for folder in ("before", "exact", "merged")
    )
    wanted = exact - before
    assert ((merged - before) @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.15)


@needs_bitsandbytes
def test_a_base_that_trained_in_4_bits_is_rounded_a_layer_at_a_time(tmp_path):
    """tests/recipe/test_quantization.py compares its values."""
    peak, size = peak_of_merging(tmp_path, "llama", {"target_modules": ["q_proj"]}, "model.quantization=nf4")
    assert peak < size / 2
