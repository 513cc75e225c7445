"""A recipe that names a published Qwen-Omni trains its thinker, and saves the full model."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoProcessor

from tests.support.cases import exhaustive_except
from tests.support.omni import OMNI_CLASSES, save_omni
from tests.support.runs import launch, small_recipe

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
CASES = {
    "full": (),
    "fsdp2": ("sharding=fsdp2",),
    "scaled": ("model.rope_scaling=linear", "data.max_length=8192"),
    "lora": ("lora.rank=2", "lora.merge=true"),
}
QLORA = pytest.param("qlora", marks=pytest.mark.extras)


@pytest.mark.parametrize("model_type", OMNI_CLASSES)
@pytest.mark.parametrize("case", exhaustive_except([*CASES, QLORA], "full", "lora"))
def test_the_output_loads_as_the_full_model_in_which_only_the_thinker_has_changed(ranks, tmp_path, model_type, case):
    save_omni(source := tmp_path / "omni", model_type)
    recipe = small_recipe(tmp_path)(
        f"model.name={source}", *CASES.get(case, (*CASES["lora"], "model.quantization=nf4"))
    )
    assert launch(ranks(sp=2), recipe, stops=True) == "stopped"
    assert launch(ranks(sp=2), recipe) is None

    folder = tmp_path / ("out/merged" if recipe.lora.merge else "out")
    start, end = (OMNI_CLASSES[model_type].from_pretrained(one) for one in (source, folder))
    before, after = start.state_dict(), end.state_dict()
    assert before.keys() == after.keys() and any(name.startswith("talker.") for name in after)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    text = {start.thinker.lm_head.weight, *start.thinker.get_decoder().parameters()}
    trained = {name for name, weight in start.named_parameters() if weight in text}
    assert changed <= trained and any("q_proj" in name for name in changed)
    assert recipe.lora.merge or changed == trained
    assert all((before[name] - after[name]).norm() < 0.5 * before[name].norm() for name in changed)  # and not new
    assert getattr(end, "speaker_map", None) == getattr(start, "speaker_map", None)
    assert end.config.talker_config.to_dict() == start.config.talker_config.to_dict()
    assert end.config.get_text_config().max_position_embeddings == (8192 if case == "scaled" else 4096)
    assert type(AutoProcessor.from_pretrained(folder)) is type(AutoProcessor.from_pretrained(source))

    alone = type(start.thinker).from_pretrained(folder)
    torch.testing.assert_close(alone.state_dict(), end.thinker.state_dict())
    if case == "lora":
        merged = PeftModel.from_pretrained(start.thinker, tmp_path / "out").merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), alone.state_dict())
