"""Recipes for models that take media only if the data has some: what is read, and which encoders train."""

import json
import random
import re
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor
from typer.testing import CliRunner

from seqshard.cli.main import app
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError, RecipeError
from seqshard.patches.families.base import FAMILIES
from seqshard.patches.families.text_only import TextOnly
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.architecture import read_architecture
from seqshard.recipe.media import RunMedia, run_media
from tests.data.vision.test_audio import write_encoded
from tests.support.cases import exhaustive_except
from tests.support.chats import turns
from tests.support.media import image, line, video, write_image
from tests.support.models import tiny
from tests.support.multimodal import (
    MEDIA,
    RECENT,
    image_samples,
    multimodal_batch,
    multimodal_config,
    multimodal_model,
    multimodal_processor,
    tone,
)
from tests.support.omni import write_tone
from tests.support.recipes import fine_tune, recipe_in
from tests.support.runs import launch, stop_after_three
from tests.support.vision import clip, picture, tiny_processor, tiny_vision_config

OMNI, QWEN = "qwen2_5_omni_thinker", "qwen3_vl"
LINES = {
    "text": line("Hello", "Hi"),
    "image": line([image("0.png"), "What?"], "Noise"),
    "video": line([video(["0.png", "0.png"]), "What?"], "Still"),
    "audio": line([{"type": "audio", "audio": "0.wav"}, "What?"], "A tone"),
}
TEXTS = [line(f"Count to {n}", "1234"[:n]) for n in range(1, 5)]
PICTURES = [line([image(f"{n}.png"), "Which?"], "abc"[n]) for n in range(3)] + TEXTS[:1]
OUTPUTS = "old", "out"
LORA = "lora.rank=2", "lora.merge=true"


def recipe_of(folder, lines, *overrides):
    """Four steps of SGD, with a weight decay that moves any weight which the optimizer holds."""
    if not (path := folder / "train.jsonl").exists() or path.read_text() != "\n".join(lines):
        path.write_text("\n".join(lines))
    data = f"data.train={path}", "data.eval=null", "data.max_length=1024", f"data.cache_dir={folder}/cache"
    steps = "train.max_steps=4", "train.accumulation_steps=1", "train.save_steps=1", "train.optimizer=sgd"
    return recipe_in(folder, "smollm2-135m", "sp=2", *data, *steps, "train.weight_decay=0.1", *overrides)


def save(folder, model_type):
    multimodal_model(model_type, max_position_embeddings=4096).save_pretrained(folder / "model")
    multimodal_processor(model_type).save_pretrained(folder / "model")
    for n in range(3):
        write_image(folder / f"{n}.png", picture(2 + n, 4 - n, seed=n))
    write_tone(folder / "0.wav", tone(0.3))


def found(folder, model_type, lines, *overrides):
    multimodal_config(model_type).save_pretrained(folder / "model")
    recipe = recipe_of(folder, lines, *overrides)
    return run_media(recipe, read_architecture(recipe).config)


def weights(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).state_dict()


def changed(folder, output="out"):
    before, after = weights(folder / "model"), weights(folder / output)
    assert before.keys() == after.keys() and all(weight.isfinite().all() for weight in after.values())
    return {name for name in before if not torch.equal(before[name], after[name])}


def outside_the_decoder(folder, names=None):
    model = AutoModelForImageTextToText.from_pretrained(folder / "model")
    text = {*model.get_decoder().parameters(), model.get_output_embeddings().weight}
    outside = {name for name, weight in model.named_parameters() if weight not in text}
    return outside if names is None else outside & names


@pytest.mark.parametrize("seed", range(8))
def test_the_encoders_that_train_are_those_of_the_training_data(tmp_path, seed):
    draw = random.Random(seed)
    train, held_out = (["text", *draw.sample(sorted(LINES), draw.randrange(3))] for _ in range(2))
    draw.shuffle(train)
    (tmp_path / "eval.jsonl").write_text("\n".join(map(LINES.get, held_out)))
    has_sound = seed % 2 == 1
    keys = f"data.eval={tmp_path}/eval.jsonl", f"vision.video_sound={has_sound}", f"data.streaming={seed % 4 == 0}"
    media = found(tmp_path, OMNI, list(map(LINES.get, train)), *keys)
    sees, hears = {"image", "video"} & set(train), "audio" in train or (has_sound and "video" in train)
    assert set(media.kinds) == {*["image", "video"] * bool(sees), *["audio"] * hears}
    assert media.has_processor == (set(train + held_out) != {"text"})


def test_the_data_is_searched_once_and_again_when_it_changes(tmp_path):
    lines = [LINES["text"]] * 3
    assert not found(tmp_path, "gemma3", lines).has_processor
    with patch.object(Schema, "example", side_effect=AssertionError):
        assert not found(tmp_path, "gemma3", lines).has_processor
    assert found(tmp_path, "gemma3", [*lines, LINES["image"]]).kinds == ("image",)


def test_a_sound_beside_plain_text_is_refused_only_for_a_model_that_could_hear_it(tmp_path):
    lines = [json.dumps({"prompt": "Transcribe", "completion": "A", "audio": "a.webm"})]
    with pytest.raises(DataError, match=r"line 1: it has a sound, but goes through no chat template"):
        found(tmp_path, "qwen2_5_omni_thinker", lines)
    assert not found(tmp_path, "qwen2_5_omni_thinker", lines, "data.columns={audio: source}").kinds
    assert not found(tmp_path, "gemma3", lines).kinds


def test_a_column_that_names_a_container_is_no_image(tmp_path):
    keys = "method=grpo", "data.packing=null", "rl.reward_functions=recipes.rewards:brief", "rl.max_new_tokens=4"
    prompts = [json.dumps({"prompt": turns("Fix it"), "image": name}) for name in ("ubuntu:24.04", "0.png")]
    assert not found(tmp_path, "gemma3", prompts[:1], *keys).has_processor
    assert found(tmp_path, "gemma3", prompts[1:], *keys).has_processor


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("vision.video_sound=true", "vision.video_sound is set, but seqshard trains a gemma3 model on no audio"),
        ("vision.media=image,audio", "vision.media has audio, but the media of a gemma3 model are: image"),
    ],
)
def test_keys_for_media_that_the_model_does_not_take_are_refused(tmp_path, key, message):
    with pytest.raises(RecipeError, match=message):
        found(tmp_path, "gemma3", TEXTS, key)


def test_inspect_reads_media_as_training_does(tmp_path):
    save(tmp_path, OMNI)

    def inspect(lines, *keys):
        (tmp_path / "data.jsonl").write_text("\n".join(lines))
        return CliRunner().invoke(app, ["inspect", f"{tmp_path}/data.jsonl", "--model", f"{tmp_path}/model", *keys])

    shown = inspect([LINES["audio"], LINES["image"], LINES["audio"]]).stdout
    assert "Images: 1\nAudio clips: 2\n" in shown and re.search(r"\[audio: \d+ tokens\]What\?", shown)
    for start in ("text", "image"):
        lines = [LINES[start], *[LINES["text"]] * 1000, LINES["audio"]]
        late = inspect(lines, "data.streaming=true", "data.skip_invalid=true")
        assert late.exit_code == 2 and re.search(r"line 1002: .*audio.* vision\.media=", late.output)
    assert "Audio clips: 1" in inspect(lines, "data.streaming=true", "vision.media=audio").stdout


def as_text_only(mesh, recipe, **options):
    """As before the model's family took media."""
    with patch.dict(FAMILIES, gemma3=TextOnly):
        return fine_tune(mesh, [recipe], **options)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), pytest.param(("lora.rank=2",), marks=pytest.mark.exhaustive)])
def test_a_run_without_media_is_that_of_a_model_which_takes_none(ranks, tmp_path, keys):
    save(tmp_path, "gemma3")
    (tmp_path / "model/processor_config.json").unlink()
    recipe = partial(recipe_of, tmp_path, TEXTS, "data.packing=false", *keys)
    assert ranks(sp=2).run(as_text_only, recipe(f"output_dir={tmp_path}/old")) == [None] * 2
    assert launch(ranks(sp=2), recipe()) is None
    old, new = (json.loads((tmp_path / one / "checkpoint-3/seqshard_checkpoint.json").read_text()) for one in OUTPUTS)
    assert all(old[key] == new[key] for key in ("run", "shapes", "models"))
    torch.testing.assert_close(*(weights(tmp_path / one) for one in OUTPUTS), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("streams", exhaustive_except([False, True], True))
def test_a_run_that_skipped_its_images_goes_on_skipping_them(ranks, tmp_path, streams):
    save(tmp_path, "gemma3")
    keys = "data.packing=false", "data.skip_invalid=true", f"data.streaming={streams}"
    recipe = partial(recipe_of, tmp_path, [*TEXTS, *PICTURES], *keys)
    assert ranks(sp=2).run(as_text_only, recipe(f"output_dir={tmp_path}/old")) == [None] * 2
    assert ranks(sp=2).run(as_text_only, recipe(), prepare=stop_after_three) == ["stopped"] * 2
    assert "the run to resume began without" in launch(ranks(sp=2), recipe("vision.media=image"))
    assert launch(ranks(sp=2), recipe()) is None
    torch.testing.assert_close(*(weights(tmp_path / one) for one in OUTPUTS), rtol=0, atol=0)


def as_now(mesh, recipe, **options):
    return fine_tune(mesh, [recipe], **options)


def as_with_all_media(mesh, recipe, **options):
    """As when Qwen's runs trained the encoder whatever the data, and their checkpoints said nothing of it."""
    with patch("seqshard.recipe.media._is_users_own", return_value=True):
        return fine_tune(mesh, [recipe], **options)


def save_qwen(folder):
    tiny(QWEN, max_position_embeddings=4096).save_pretrained(folder / "model")
    tiny_processor(QWEN).save_pretrained(folder / "model")


@pytest.mark.slow
@pytest.mark.parametrize("keys", [(), pytest.param(("lora.rank=2",), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("began_trained", [False, True])
def test_qwen_on_text_freezes_its_encoder_unless_the_run_began_with_it_trained(ranks, tmp_path, began_trained, keys):
    save_qwen(tmp_path)
    recipe = partial(recipe_of, tmp_path, TEXTS, "data.packing=false", *keys, *LORA[1:] * bool(keys))
    begin = as_with_all_media if began_trained else as_now
    assert ranks(sp=2).run(begin, recipe(f"output_dir={tmp_path}/old")) == [None] * 2
    assert ranks(sp=2).run(begin, recipe(), prepare=stop_after_three) == ["stopped"] * 2
    manifest = json.loads(max(tmp_path.glob("out/checkpoint-*/seqshard_checkpoint.json")).read_text())
    assert any("visual" in name for name in manifest["shapes"]) == began_trained
    assert launch(ranks(sp=2), recipe()) is None
    torch.testing.assert_close(*(weights(tmp_path / one) for one in OUTPUTS), rtol=0, atol=0)
    if keys:
        assert any("visual" in name for name in load_file(tmp_path / "out/adapter_model.safetensors")) == began_trained
    else:
        assert (names := changed(tmp_path)) and not outside_the_decoder(tmp_path, names)


def test_qwen_trains_its_encoder_on_all_that_its_processor_reads_as_media_and_on_any_stream(tmp_path):
    def media(lines, *keys):
        return run_media(recipe_of(tmp_path, lines, *keys), tiny_vision_config(QWEN))

    assert media(TEXTS) == RunMedia(has_processor=True)
    unnamed = json.dumps({"messages": turns("<image>Which?", "This"), "image": "scan"})
    for lines, *keys in ([PICTURES], [[unnamed]], [TEXTS, "data.streaming=true"], [TEXTS, "vision.media=video"]):
        assert media(lines, *keys) == RunMedia(True, ("image", "video"))


@pytest.mark.slow
def test_a_stream_whose_images_come_late_names_the_key_that_trains_on_them(ranks, tmp_path):
    save(tmp_path, "gemma3")
    keys = "data.streaming=true", "data.skip_invalid=true", "train.max_steps=1"
    recipe = partial(recipe_of, tmp_path, [*TEXTS * 250, *PICTURES * 20], *keys)
    assert re.search(r"line 1001: .* vision\.media=image,", launch(ranks(sp=2), recipe()))
    assert launch(ranks(sp=2), recipe("vision.media=image")) is None
    assert outside_the_decoder(tmp_path, changed(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", exhaustive_except(["ddp", "fsdp2"], "ddp"))
def test_a_run_on_images_trains_the_encoder_and_resumes_exactly(ranks, tmp_path, sharding):
    save(tmp_path, "gemma3")
    recipe = partial(recipe_of, tmp_path, PICTURES, "data.packing=false", f"sharding={sharding}")
    assert launch(ranks(sp=2), recipe(f"output_dir={tmp_path}/old")) is None
    assert launch(ranks(sp=2), recipe(), stops=True) == "stopped"
    assert launch(ranks(sp=2), recipe()) is None
    torch.testing.assert_close(*(weights(tmp_path / one) for one in OUTPUTS), rtol=0, atol=0)
    assert changed(tmp_path) >= {
        name for name in outside_the_decoder(tmp_path) if not re.search(r"\.head\.|bias", name)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "key", "trained"),
    [
        ("audio", "vision.freeze_tower=false", {"audio_tower"}),
        ("image", "vision.freeze_tower=false", {"visual"}),
        pytest.param("audio", "vision.freeze_tower=true", set(), marks=pytest.mark.exhaustive),
    ],
)
def test_an_encoder_for_which_the_data_has_nothing_is_frozen(ranks, tmp_path, kind, key, trained):
    save(tmp_path, OMNI)
    assert launch(ranks(sp=2), recipe_of(tmp_path, [LINES[kind], *TEXTS], key, "train.max_steps=2")) is None
    assert {
        name.removeprefix("model.").split(".")[0] for name in outside_the_decoder(tmp_path, changed(tmp_path))
    } == trained


@pytest.mark.slow
@pytest.mark.parametrize("has_sound", exhaustive_except([False, True], True))
def test_a_videos_sound_trains_the_audio_encoder_if_the_recipe_asks_for_it(ranks, tmp_path, has_sound):
    save(tmp_path, OMNI)
    write_encoded(tmp_path / "0.mov", "pcm_s16le", tone(2), frames=clip(20, 2, 2))
    lines = [line([video("0.mov"), "What?"], "A tone"), *TEXTS]
    keys = f"vision.video_sound={has_sound}", "vision.frame_pixels=256", "train.max_steps=1", "train.weight_decay=0"
    assert launch(ranks(sp=2), recipe_of(tmp_path, lines, *keys)) is None
    names = changed(tmp_path)
    assert any("visual" in name for name in names) and any("audio_tower" in name for name in names) == has_sound


def every_type(*usual):
    cases = [pytest.param(one, marks=[pytest.mark.recent] * (one in RECENT)) for one in sorted(MEDIA)]
    return exhaustive_except(cases, *usual)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", every_type("gemma4", "llava"))
def test_lora_reaches_the_encoder_and_every_adapter_learns_and_is_merged(ranks, tmp_path, model_type):
    save(tmp_path, model_type)
    lines = PICTURES + [LINES["audio"]] * ("audio" in MEDIA[model_type])
    recipe = recipe_of(tmp_path, lines, *LORA, "train.max_steps=2", "data.max_length=4096")
    assert launch(ranks(sp=2), recipe) is None
    adapter, expected = load_file(tmp_path / "out/adapter_model.safetensors"), weights(tmp_path / "model")
    for name in (name for name in adapter if ".lora_B" in name):
        assert adapter[name].any(), name
        update = 2 * adapter[name] @ adapter[name.replace("lora_B", "lora_A")]
        expected[name.removeprefix("base_model.model.").replace(".lora_B", "")] += update
    torch.testing.assert_close(weights(tmp_path / "out/merged"), expected, rtol=0, atol=1e-6)
    assert outside_the_decoder(tmp_path, changed(tmp_path, "out/merged"))
    saved, stock = (AutoProcessor.from_pretrained(tmp_path / one) for one in ("out/merged", "model"))
    assert (type(saved), saved.image_processor.to_dict()) == (type(stock), stock.image_processor.to_dict())


@pytest.mark.parametrize(("model_type", "ending"), [("gemma4", "q_proj"), ("aria", "out_proj")])
def test_a_named_lora_target_is_the_linear_layer_that_the_encoder_calls(tmp_path, model_type, ending):
    recipe = recipe_of(tmp_path, PICTURES, "lora.rank=2", f"lora.target_modules={ending}")
    adapted = freeze_and_adapt(multimodal_model(model_type), recipe)
    adapted(**multimodal_batch(model_type, image_samples(model_type)[:1], "right_padded")).loss.backward()
    gradients = {name: weight.grad for name, weight in adapted.named_parameters() if "lora_B" in name}
    assert any("vision_tower" in name for name in gradients)
    assert all(gradient is not None and gradient.any() for gradient in gradients.values())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", every_type("llava_next"))
def test_a_frozen_encoder_and_its_projector_stay_as_they_were(ranks, tmp_path, model_type):
    save(tmp_path, model_type)
    recipe = recipe_of(tmp_path, PICTURES, "vision.freeze_tower=true", "train.max_steps=1", "data.max_length=4096")
    assert launch(ranks(sp=2), recipe) is None
    assert (names := changed(tmp_path)) and not outside_the_decoder(tmp_path, names)


def by_first_token(completion_ids):
    return [tokens[0] / 100 for tokens in completion_ids]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["gemma3", "idefics3"])
@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_other_methods_train_the_encoder_too(ranks, tmp_path, method, model_type):
    save(tmp_path, model_type)
    sides = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    lines = [json.dumps({"prompt": turns([image(f"{n}.png"), "Which?"]), **sides}) for n in range(3)]
    rollouts = f"rl.reward_functions={__name__}:by_first_token", "rl.max_new_tokens=4", "rl.num_samples=2"
    keys = f"method={method}", "data.packing=null", "train.max_steps=2", "train.weight_decay=0"
    assert launch(ranks(sp=2), recipe_of(tmp_path, lines, *keys, *rollouts * (method == "grpo"))) is None
    assert any("patch_embedding" in name for name in changed(tmp_path))
