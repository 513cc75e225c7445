"""Recipes for vision-language models, on real ranks, with a tiny model in the place of the named one."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from seqshard import init_mesh
from seqshard.errors import DataError, RecipeError
from seqshard.recipe.run import FineTuning
from seqshard.recipe.schema import load_recipe
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer
from tests.support.commands import ROOT
from tests.support.media import image, line, write_image
from tests.support.models import tiny
from tests.support.multimodal import multimodal_model, multimodal_processor
from tests.support.omni import OMNI_CLASSES, save_omni
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.shrunk import save_model
from tests.support.vision import picture, tiny_processor

SHIPPED = {
    "glm-4.1v-9b": "glm4v",
    "qwen2-vl-2b": "qwen2_vl",
    "qwen2.5-vl-7b-sp2": "qwen2_5_vl",
    "qwen2.5-vl-7b-sp4": "qwen2_5_vl",
    "qwen3-vl-2b": "qwen3_vl",
    "qwen3.5-35b-a3b": "qwen3_5_moe",
    "qwen3.5-9b": "qwen3_5",
    "qwen4": "qwen4",
}
OTHERS = ("gemma-3-4b", "qwen2.5-omni-7b")


def test_every_shipped_vision_recipe_is_tried_here():
    recipes = {path.stem: load_recipe(path) for path in ROOT.glob("recipes/*.yaml")}
    assert {name for name, recipe in recipes.items() if "vision" in recipe.model_fields_set} == {*SHIPPED, *OTHERS}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *exhaustive_except(sorted(SHIPPED.keys() - {"qwen4"}), "glm-4.1v-9b", "qwen2.5-vl-7b-sp4", "qwen3.5-35b-a3b"),
        pytest.param("qwen4", marks=[pytest.mark.exhaustive, pytest.mark.recent]),
    ],
)
def test_a_shipped_recipe_trains_a_step_and_moves_the_vision_encoder_unless_it_is_frozen(ranks, tmp_path, name):
    save_model(tmp_path, SHIPPED[name])
    recipe = recipe_in(tmp_path, name, "data.workers=0")
    recipe = recipe.model_copy(update={"sp": min(recipe.sp, 4)})
    assert ranks(sp=recipe.sp, dp=4 // recipe.sp).run(fine_tune, [recipe] * 2) == [None] * 4

    start, end = (
        AutoModelForImageTextToText.from_pretrained(tmp_path / folder, dtype=recipe.model.dtype).state_dict()
        for folder in ("model", "out")
    )
    assert all(weight.isfinite().all() for weight in end.values())
    unchanged = {name for name in start if torch.equal(start[name], end[name])}
    frozen = {".visual.": recipe.vision.freeze_tower, ".experts.": recipe.moe.freeze_experts, ".indexer.": True}
    assert unchanged == {name for name in start for part in frozen if frozen[part] and part in name}
    saved, stock = (AutoProcessor.from_pretrained(tmp_path / folder) for folder in ("out", "model"))
    assert (type(saved), saved.chat_template) == (type(stock), stock.chat_template)
    assert (saved.image_processor.size == stock.image_processor.size) == (recipe.vision.image_pixels is None)
    assert (saved.video_processor.size == stock.video_processor.size) == (recipe.vision.frame_pixels is None)


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_except(OTHERS, "qwen2.5-omni-7b"))
def test_a_shipped_recipe_for_another_family_trains_the_encoder_of_its_data(ranks, tmp_path, name):
    if name == "gemma-3-4b":
        multimodal_model("gemma3").save_pretrained(tmp_path / "model")
        multimodal_processor("gemma3").save_pretrained(tmp_path / "model")
        auto_class, encoder = AutoModelForImageTextToText, ".vision_tower."
    else:
        save_omni(tmp_path / "model", "qwen2_5_omni")
        auto_class, encoder = OMNI_CLASSES["qwen2_5_omni"], ".audio_tower."
    assert ranks(sp=4).run(fine_tune, [recipe_in(tmp_path, name, "data.workers=0", "sharding=fsdp2")]) == [None] * 4
    start, end = (auto_class.from_pretrained(tmp_path / folder).state_dict() for folder in ("model", "out"))
    moved = [name for name in start if not torch.equal(start[name], end[name])]
    assert any(encoder in name for name in moved) and not any(".visual." in name for name in moved)


@pytest.mark.slow
def test_bf16_weights_move_as_far_as_fp32_ones_in_steps_too_small_for_them(ranks, tmp_path):
    tiny("qwen2_5_vl").bfloat16().save_pretrained(tmp_path / "model")
    tiny_processor("qwen2_5_vl").save_pretrained(tmp_path / "model")
    start, moved = AutoModelForImageTextToText.from_pretrained(tmp_path / "model").lm_head.weight.float(), []
    for dtype in ("float32", "bfloat16"):
        settings = f"model.dtype={dtype}", "train.learning_rate=1e-4", "train.epochs=12", "train.schedule=constant"
        recipe = recipe_in(tmp_path, "qwen2.5-vl-7b-sp2", *settings, "data.workers=0", "overwrite=true")
        ranks(sp=2).run(fine_tune, [recipe])
        end = AutoModelForImageTextToText.from_pretrained(tmp_path / "out").lm_head.weight
        moved.append((end.bfloat16().float() - start).abs().mean().item())
    assert moved[1] == pytest.approx(moved[0], rel=0.05)


@pytest.mark.slow
def test_ranks_that_skipped_different_samples_all_stop(ranks, tmp_path):
    save_tiny(tmp_path, "qwen2_vl")
    recipes = []
    for machine in (tmp_path / "first", tmp_path / "second"):
        machine.mkdir()
        (machine / "train.jsonl").write_text(line("a", "b") + "\n" + line([image("a.png")], "b"))
        overrides = f"data.train={machine}/train.jsonl", "data.skip_invalid=true", "data.packing=false"
        recipes.append(recipe_in(tmp_path, "qwen2-vl-2b", *overrides))
    write_image(tmp_path / "first/a.png", picture(1, 1))
    for message in ranks(dp=2).run(fine_tune, recipes):
        assert "Ranks 0 and 1 loaded different samples" in message


def test_a_model_that_is_trained_on_text_refuses_vision_keys_and_images(tmp_path):
    tiny("gemma3_text").config.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    with pytest.raises(RecipeError, match=r"vision\.freeze_tower is set, but .* gemma3_text model on text only"):
        FineTuning(recipe_in(tmp_path, "smollm2-135m", "vision.freeze_tower=false"), init_mesh())
    with pytest.raises(DataError, match=r"sample\.jsonl, line 1: .* text only"):
        FineTuning(
            recipe_in(tmp_path, "smollm2-135m", f"data.train={ROOT}/recipes/data/vision/sample.jsonl"), init_mesh()
        )
