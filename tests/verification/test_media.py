"""A check covers the media that a model takes, and fails when seqshard treats them wrongly."""

import json

import pytest
import torch
import yaml
from transformers import AutoConfig

import seqshard
from scripts.architectures import default_config, listed_rows, variants
from seqshard.patches.families.base import FAMILIES, VisionFamily
from seqshard.patches.families.gemma3 import Gemma3
from seqshard.patches.families.gemma4 import Gemma4WithVision
from seqshard.patches.families.llava import LLaVA
from seqshard.patches.vision.anyres import FrameEncoder
from seqshard.patches.vision.generic import GenericEncoder
from seqshard.recipe.architecture import encoders_of
from seqshard.recipe.schema import ModelSection, make_recipe
from seqshard.verification import verify as entry
from seqshard.verification.compare import compare
from seqshard.verification.subject import Subject
from seqshard.verification.tiny import shrink
from tests.support.cases import exhaustive_except
from tests.support.multimodal import MEDIA, multimodal_config, multimodal_model

pytestmark = pytest.mark.slow


def verdict_with(mesh, fault, config, recipe=None, **settings):
    options = recipe.model if recipe else ModelSection(name=config.name_or_path or "model")
    with pytest.MonkeyPatch.context() as patch:
        if fault is not None:
            fault(patch)
        return compare(mesh, Subject(config, options, 16, recipe=recipe, **settings))


def recipe_with(*overrides):
    return make_recipe({"output_dir": "out", "model": {"name": "m"}, "data": {"train": "a"}}, overrides, "recipe")


def causal_images(patch):
    patch.setattr(Gemma3, "block_attention", lambda self, attention: None)
    patch.setattr(Gemma4WithVision, "block_attention", lambda self, attention: None)


def no_window_within_an_image(patch):
    patch.setattr(Gemma3, "block_attention", lambda self, attention: "whole")


def a_class_token_too_many(patch):
    patch.setattr(LLaVA, "image_tokens", lambda self, config, patches: patches + 1)


def frames_not_pooled(patch):
    patch.setattr(FrameEncoder, "pooled", lambda self, side: side)


def a_frozen_block(patch):
    unreached = GenericEncoder.unreached
    patch.setattr(
        GenericEncoder, "unreached", lambda self, host: [*unreached(self, host), host.vision_tower.encoder.layers[0]]
    )


def nothing_frozen(patch):
    patch.setattr(GenericEncoder, "unreached", lambda self, host: [])


def tiny_config(name):
    model_type, _, variant = name.partition(", ")
    config = default_config(model_type)
    return shrink(variants(config)[variant] if variant else config)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        (causal_images, "gemma3"),
        pytest.param(no_window_within_an_image, "gemma3", marks=pytest.mark.exhaustive),
        pytest.param(causal_images, "gemma4, bidirectional images", marks=pytest.mark.exhaustive),
    ],
)
def test_a_wrong_mask_within_an_image_fails_just_the_batches_with_media(ranks, fault, name):
    verdict = ranks(sp=2).run(verdict_with, fault, tiny_config(name))[0]
    with_media = {one.batch for one in verdict.comparisons if "images" in one.batch or "video" in one.batch}
    assert verdict.status == "mismatch" and {"images (keys travel)", "forks with images"} <= with_media
    assert {one.batch for one in verdict.comparisons if not one.passed} == with_media


@pytest.mark.parametrize(
    ("fault", "model_type", "overrides", "words"),
    [
        (a_class_token_too_many, "llava", None, "LLaVA counts 10 tokens for a random image, and the model's encoder"),
        (frames_not_pooled, "llava_next_video", None, "counts 32 tokens for a random video"),
        (a_frozen_block, "llava", None, "has a gradient in the stock model, but seqshard has frozen it"),
        pytest.param(a_frozen_block, "llava", ["lora.rank=2"], "seqshard has frozen it", marks=pytest.mark.extras),
        (nothing_frozen, "llava", None, "is left to train, but has no gradient"),
    ],
)
def test_a_mismatch_names_its_cause(ranks, fault, model_type, overrides, words):
    recipe = overrides and recipe_with(*overrides)
    first, second = ranks(sp=2).run(verdict_with, fault, multimodal_config(model_type), recipe)
    assert first == second and first.status == "mismatch" and words in first.reason, str(first)


@pytest.mark.parametrize("model_type", exhaustive_except(["gemma3", "qwen2_5_omni_thinker", "llava_next"], "gemma3"))
def test_a_folders_own_encoders_are_checked(ranks, model_type, tmp_path):
    multimodal_model(model_type).save_pretrained(tmp_path)
    verdict = ranks(sp=2).run(verdict_with, None, AutoConfig.from_pretrained(tmp_path), has_weights=True)[0]
    assert verdict.passed and verdict.media == MEDIA[model_type], str(verdict)


class UsersOwn(seqshard.ImageTextFamily):
    def image_tokens(self, config, patches):
        return patches // config.downsample_factor**2


def test_a_users_family_needs_only_to_count_an_images_tokens(monkeypatch):
    monkeypatch.delitem(FAMILIES, "cohere2_vision")
    config = default_config("cohere2_vision")
    assert seqshard.verify(config).status == "refused"
    seqshard.register("cohere2_vision")(UsersOwn)
    verdict = seqshard.verify(config)
    assert verdict.passed and verdict.media == ("image",), str(verdict)


@pytest.mark.parametrize(
    ("part", "media"),
    [({"type": "text", "text": "Hi"}, ()), ({"type": "image", "image": "a.png"}, ("image", "video")), (0, None)],
)
def test_a_recipe_is_checked_with_its_datas_media_or_with_all_if_the_files_are_elsewhere(
    monkeypatch, tmp_path, part, media
):
    multimodal_config("qwen2_5_omni_thinker").save_pretrained(tmp_path)
    if part:
        messages = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "Yes"}]
        (tmp_path / "train.jsonl").write_text(json.dumps({"messages": messages}))
    data = {"train": str(tmp_path / "train.jsonl"), "cache_dir": str(tmp_path / "cache")}
    recipe = {"version": 1, "sp": 2, "output_dir": "out", "model": {"name": str(tmp_path)}, "data": data}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    monkeypatch.setattr(entry, "check", lambda subject, ranks: subject)
    assert seqshard.verify(path, tiny=True).media == media


def test_a_run_on_text_is_checked_with_frozen_encoders_and_no_media(ranks):
    config, recipe = multimodal_config("llava_next"), recipe_with()
    model = Subject(config, recipe.model, 16, recipe=recipe, media=()).stock_model(torch.device("cpu"), torch.float32)
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained and all("language_model" in name or "lm_head" in name for name in trained)
    verdict = ranks(sp=2).run(verdict_with, None, config, recipe, media=())[0]
    assert verdict.passed and not verdict.media and "on text only" in verdict.reason


@pytest.mark.recent  # the table is of the newest transformers
def test_the_table_has_the_media_that_each_type_takes():
    rows = {name: row.media for name, row in listed_rows().items() if row.status == "exact"}
    takers = [name for name in rows if issubclass(FAMILIES[name], VisionFamily)]
    taken = {name: tuple(kind for own in encoders_of(default_config(name)) for kind in own) for name in takers}
    assert {name: media for name, media in rows.items() if media} == taken
    assert len(taken) >= 35
