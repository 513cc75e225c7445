"""The plan's weights, against those of the models that a run loads."""

import json
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from seqshard.recipe.schema import load_recipe
from tests.plan.real_runs import weights_size
from tests.support.recipes import save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.extras]
SIZES = {"hidden_size": 96, "intermediate_size": 256}


@pytest.fixture
def memory(plan, tmp_path):
    """The planned one, on one GPU. The folder `model` holds a model."""
    save_tiny(tmp_path, "llama", **SIZES)

    def planned(arguments):
        result = plan(f"{arguments} --gpus 1 --length 32 model.dtype=float32 --json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["found"]["memory"]

    return planned


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_4_bit_checkpoint_counts_as_packed_with_lora_and_else_as_dequantised(memory, is_nested):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_nested)
    packed = AutoModelForCausalLM.from_pretrained("model", quantization_config=settings, device_map="cpu")
    packed.config.save_pretrained("packed")
    with_lora = memory("packed --lora-rank 4")

    assert with_lora["weights"] - with_lora["gradients"] == weights_size(packed)
    assert memory("packed") == memory("model")


def test_an_fp8_checkpoint_counts_as_dequantised(memory):
    config = json.loads(Path("model/config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    Path("fp8").mkdir()
    Path("fp8/config.json").write_text(json.dumps(config))

    assert memory("fp8 --lora-rank 4") == memory("model --lora-rank 4")


def test_a_plan_needs_no_bitsandbytes(memory, monkeypatch):
    arguments = "model --lora-rank 64 model.quantization=nf4 train.arguments.optim=adamw_8bit"
    expected = memory(arguments)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setattr("peft.tuners.lora.model.is_bnb_available", lambda: False)
    monkeypatch.setattr("peft.tuners.lora.model.is_bnb_4bit_available", lambda: False)

    assert memory(arguments) == expected


def test_an_adapter_is_planned_on_its_base_and_is_its_own_reference(memory):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("model"), LoraConfig(r=6, target_modules=["up_proj"]))
    adapted.save_pretrained("adapter")
    trained = sum(weight.nbytes for weight in adapted.parameters() if weight.requires_grad)
    sft, dpo = memory("adapter"), memory("adapter method=dpo data.train=a.jsonl --write new.yaml")

    assert (sft["weights"], sft["gradients"]) == (weights_size(adapted), trained)
    assert dpo["weights"] == sft["weights"] + trained
    assert (load_recipe(Path("new.yaml")).model.name, load_recipe(Path("new.yaml")).lora.rank) == ("adapter", None)
