"""An adapter that has a base of its own loads to what was trained, whatever else is saved beside it."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from seqshard.trainer.checkpoints.folders import complete_checkpoints
from tests.support.models import VOCABULARY, tiny, with_lora
from tests.support.runs import outcome

pytestmark = [pytest.mark.slow, pytest.mark.extras]

IDS = torch.arange(VOCABULARY)[None]


@pytest.fixture
def scaled(tmp_path):
    tiny().save_pretrained(tmp_path / "model")

    def load(factor):
        rope = {"rope_type": "linear", "factor": factor, "rope_theta": 1e4}
        return AutoModelForCausalLM.from_pretrained(tmp_path / "model", rope_parameters=rope)

    return load


def assert_loads_on(adapter, base):
    from peft import PeftModel

    expected = PeftModel.from_pretrained(base, adapter)(IDS).logits
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(adapter)(IDS).logits, expected)


def test_a_copy_does_not_take_the_base_of_the_next_run_in_its_folder(ranks, tmp_path, scaled):
    out = tmp_path / "out"
    assert outcome(ranks(sp=2), with_lora(scaled(2.0)), out, max_steps=1) is None
    first = shutil.copytree(out, tmp_path / "first", symlinks=True)
    assert outcome(ranks(sp=2), with_lora(scaled(8.0)), out, max_steps=1) is None
    assert_loads_on(first, scaled(2.0))
    assert_loads_on(out, scaled(8.0))
    with pytest.raises(OSError, match="_base"):
        AutoModelForCausalLM.from_pretrained(next(out.glob("checkpoint-1-of-run-*")))


def test_an_adapter_that_has_a_name_is_saved(ranks, tmp_path, scaled):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(scaled(2.0), LoraConfig(task_type="CAUSAL_LM"), adapter_name="mine")
    assert outcome(ranks(sp=2), model, tmp_path / "out", max_steps=1) is None
    assert_loads_on(tmp_path / "out/mine", scaled(2.0))


def test_an_adapter_that_is_trained_further_outlives_the_one_that_it_began_as(ranks, tmp_path, scaled):
    from peft import AutoPeftModelForCausalLM

    out = tmp_path / "out"
    assert outcome(ranks(sp=2), with_lora(scaled(2.0)), out, max_steps=1, saves=False) is None
    model = AutoPeftModelForCausalLM.from_pretrained(out / "checkpoint-1", is_trainable=True)
    assert outcome(ranks(sp=2), model, out, True, max_steps=2) is None
    shutil.rmtree(out / "checkpoint-1")
    assert_loads_on(out, scaled(2.0))


def test_the_sources_weights_are_no_part_of_a_checkpoint(ranks, tmp_path, scaled):
    out = tmp_path / "out"
    assert outcome(ranks(sp=2), with_lora(scaled(2.0)), out, max_steps=1, save_only_model=True) is None
    assert_loads_on(out / "checkpoint-1", scaled(2.0))
    (tmp_path / "model").rename(tmp_path / "moved")
    assert [one.path.name for one in complete_checkpoints(out)] == ["checkpoint-1"]
