"""What a plan takes a run's media to be, and its count of the encoders against real ranks."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import seqshard
from seqshard.parallel import devices
from seqshard.parallel.balance import distribute_by_cost
from seqshard.plan.batch import Batch
from seqshard.plan.choices import Choice, Groups
from seqshard.plan.dry_run import DryRuns, set_checkpointing
from seqshard.plan.encoding import fullest_share
from seqshard.plan.memory import step_memory
from seqshard.plan.meta_model import MetaModel
from seqshard.plan.traffic import sp_bytes
from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.architecture import read_architecture
from seqshard.recipe.schema import make_recipe
from tests.plan.real_runs import SentBytes
from tests.plan.test_command import assert_refused
from tests.support.cases import exhaustive_except
from tests.support.memory_options import LiveActivations
from tests.support.models import tiny_config
from tests.support.multimodal import (
    MEDIA,
    RECENT,
    Audio,
    multimodal_batch,
    multimodal_config,
    multimodal_processor,
    multimodal_sample,
)
from tests.support.samples import Image
from tests.support.vision import TOKEN

pytestmark = [pytest.mark.slow, pytest.mark.extras]
# The first is Qwen3-VL under another name.
QWEN, OMNI = "cosmos3_omni", "qwen2_5_omni_thinker"
# Square images, as a plan takes them, and enough of them to fill a row of about a thousand tokens.
ROWS = {
    QWEN: ([Image(4, 4)] * 60, [f"vision.image_pixels={16 * TOKEN**2}", f"vision.frame_pixels={16 * TOKEN**2}"]),
    "gemma3": ([Image(4, 4)] * 80, []),
    "llava_next": ([Image(8, 8)] * 24, []),
    "mistral3": ([Image(8, 8)] * 16, []),
    OMNI: ([Audio(2.0)] * 20, []),
}
WAYS = {
    "plain": (Choice(), []),
    "checkpointed": (Choice(checkpointing=True), []),
    "frozen": (Choice(checkpointing=True), ["vision.freeze_tower=true"]),
    "autocast": (Choice(checkpointing=True), ["train.mixed_precision=bf16"]),
    "frozen decoder": (Choice(), ["model.freeze=[language_model]"]),
}
TEXT = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}'
PICTURE = TEXT.replace('"a"', '[{"type": "image", "image": "absent.png"}]')
SOUND = TEXT.replace('"a"', '[{"type": "audio", "audio": "absent.wav"}]')


def save(folder, model_type, with_processor=True):
    """Its encoders are wide enough to outweigh its decoder."""
    config = multimodal_config(model_type) if model_type in MEDIA else tiny_config(model_type)
    for encoder in (config.vision_config, getattr(config, "audio_config", None)) if model_type in ROWS else ():
        for name in {"intermediate_size", "encoder_ffn_dim"} & set(encoder.to_dict() if encoder else ()):
            setattr(encoder, name, 512)
    config.save_pretrained(folder)
    if with_processor:
        multimodal_processor(model_type).save_pretrained(folder)
    return config


def recipe_of(folder, *keys, record=PICTURE):
    (folder / "data.jsonl").write_text(record)
    data = {"train": str(folder / "data.jsonl"), "cache_dir": str(folder / "cache")}
    settings = {"output_dir": "-", "model": {"name": str(folder)}, "data": data}
    return make_recipe(settings, ["train.mixed_precision=none", *keys], "test")


def real_step(mesh, recipe, kinds, batch, choice):
    """The peak of its memory, and what it sends within the SP group."""
    auto_class, config, _ = read_architecture(recipe)
    model = auto_class.from_config(config, dtype=torch.float32)
    seqshard.parallelize(freeze_and_adapt(model.train(), recipe, kinds=kinds).to(mesh.device), mesh)
    set_checkpointing(model, choice.checkpointing)
    batch = seqshard.to_device(batch, mesh)

    def step():
        with torch.autocast(mesh.device.type, torch.bfloat16, enabled=recipe.train.mixed_precision == "bf16"):
            loss = model(**batch).loss
        loss.backward()

    with SentBytes() as counter:
        step()  # the gradients are counted apart
    devices._slots.clear()
    with LiveActivations(smallest=0) as live:
        step()
    dist.barrier()
    return live.peak, counter.sent["sp"]


def planned_and_real(ranks, folder, model_type, choice, keys):
    config, (parts, sizes) = save(folder, model_type), ROWS[model_type]
    recipe = recipe_of(folder, *sizes, *keys, record=SOUND if model_type == OMNI else PICTURE)
    batch = multimodal_batch(model_type, [multimodal_sample(model_type, *parts)])
    is_medium = batch["input_ids"] == (config.audio_token_id if model_type == OMNI else config.image_token_id)
    length, on_gpu = is_medium.numel(), torch.cuda.is_available()
    runs = DryRuns(meta_model := MetaModel(recipe, float(is_medium.float().mean())), on_gpu)
    sent = sp_bytes(meta_model, meta_model.stages(1)[0], trace := runs.trace(length, choice)).within
    real = ranks(sp=choice.sp).run(real_step, recipe, meta_model.media.trained, batch, choice)
    text = step_memory(DryRuns(MetaModel(recipe, 0), on_gpu), length, choice).peak
    return (step_memory(runs, length, choice).peak, sent), (max(real)[0], real[trace.sp_rank][1]), text


CASES = {
    f"{name}-{way}-{sp}": (name, way, sp)
    for name in ROWS
    for way in WAYS
    for sp in (1, 2)
    if (name, way) != (OMNI, "frozen decoder")
}
IN_CI = (f"{QWEN}-checkpointed-2", "gemma3-plain-2", "llava_next-frozen-2", "mistral3-plain-2", f"{OMNI}-plain-2")


@pytest.mark.parametrize("case", exhaustive_except(CASES, *IN_CI))
def test_the_planned_peak_is_close_to_that_of_a_real_row_of_media(ranks, tmp_path, case):
    model_type, way, sp = CASES[case]
    choice, keys = WAYS[way]
    planned, real, text = planned_and_real(ranks, tmp_path, model_type, replace(choice, sp=sp), keys)

    assert 0.95 * real[0] < planned[0] < 1.15 * real[0]
    assert planned[1] == pytest.approx(real[1], rel=0.15)
    assert text < 0.9 * real[0]


def test_no_media_give_a_rank_more_than_the_planned_share():
    draw = random.Random(0)
    for _ in range(500):
        ranks, largest = draw.randint(1, 8), draw.choice([1, 7, 100, 1000])
        sizes = [draw.choice([largest, draw.randint(1, largest)]) for _ in range(draw.randint(1, 30))]
        owners = torch.tensor(distribute_by_cost(sizes, ranks))
        most = int(owners.bincount(torch.tensor(sizes).double()).max())
        assert most <= fullest_share(sum(sizes), largest, ranks) <= sum(sizes) / ranks + largest


def test_an_encoders_activations_fall_with_sp_until_a_rank_has_one_image(tmp_path):
    save(tmp_path, QWEN)
    runs = DryRuns(MetaModel(recipe_of(tmp_path, f"vision.image_pixels={256 * TOKEN**2}", ROWS[QWEN][1][1])))
    kept = {sp: runs.trace(4096, Choice(sp=sp)).encoding for sp in (1, 2, 4, 64)}

    assert [one.tokens for one in kept.values()] == [4096, 2048 + 128, 1024 + 192, 256]
    for one in kept.values():
        assert one.forward.kept == pytest.approx(kept[1].forward.kept * one.tokens / 4096, rel=0.02)


def test_the_encoders_flops_are_those_of_the_stock_one(tmp_path):
    config = save(tmp_path, "gemma3")
    recipe = recipe_of(tmp_path)
    model = read_architecture(recipe).auto_class.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model.get_image_features(torch.ones(40, 3, *[config.vision_config.image_size] * 2))
    stock = sum(flops for name, flops in counter.get_flop_counts()["Global"].items() if "conv" not in str(name))

    encoding = DryRuns(MetaModel(recipe)).trace(40 * config.mm_tokens_per_image, Choice()).encoding
    assert encoding.forward.matmul_flops == pytest.approx(stock, rel=0.01)


def test_gemmas_images_add_the_scores_within_each(tmp_path):
    config, length = save(tmp_path, "gemma3"), 90
    text, size = config.text_config, config.mm_tokens_per_image
    full = text.layer_types.index("full_attention")
    traces = (DryRuns(MetaModel(recipe_of(tmp_path), share)).trace(length, Choice()) for share in (0, 1))
    without, with_images = (trace.forward[full].events[0] for trace in traces)

    pairs = length // size * size * (size - 1) // 2
    assert with_images - without == 4 * text.num_attention_heads * text.head_dim * pairs


def test_only_a_shared_prompt_holds_media_and_it_counts_once():
    batch = Batch.fullest(Groups(2, 3, response=10), 100)

    assert (batch.media_tokens(1), batch.media_tokens(0.5)) == (180, 90)
    assert batch.blocks(40, 1)[:4].tolist() == [[0, 40], [40, 80], [100, 140], [140, 180]]


def found(plan, arguments):
    result = plan(f"{arguments} --gpus 2 --sp 2 --pp 1 --sharding ddp data.cache_dir=cache --length 512 --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["found"]


EVERY_TYPE = exhaustive_except(
    [pytest.param(name, marks=[pytest.mark.recent] * (name in RECENT)) for name in MEDIA], "gemma4", "smolvlm"
)


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_every_kind_of_medium_of_every_model_is_planned(plan, tmp_path, model_type):
    save(tmp_path / "model", model_type)
    save(tmp_path / "config", model_type, with_processor=False)
    text, media, guessed = (found(plan, one) for one in ("model", "model --media-share 1", "config --media-share 1"))

    assert text["media"] is None and "The rows are text" in str(text["notes"])
    assert media["media"]["trained"] and 256 <= media["media"]["encoded_tokens"] <= 512
    assert media["memory"]["activations"] > text["memory"]["activations"] < guessed["memory"]["activations"]
    assert media["estimated_seconds"]["compute"] > text["estimated_seconds"]["compute"]
    assert "guess" not in str(media["notes"])


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_vl"])
def test_the_data_tells_whether_rows_have_media_unless_it_is_elsewhere(plan, tmp_path, model_type):
    save(tmp_path / "model", model_type, with_processor=False)
    Path("text.jsonl").write_text(TEXT)
    Path("images.jsonl").write_text(f"{TEXT}\n{PICTURE}")
    text, images, absent = (found(plan, f"model data.train={name}.jsonl") for name in ("text", "images", "absent"))

    assert text["media"] is None and "the data has no media" in str(text["notes"])
    assert text["memory"] == found(plan, "model data.train=absent.jsonl --media-share 0")["memory"]
    assert text["memory"]["gradients"] < images["memory"]["gradients"]
    assert images["media"] == absent["media"] and images["media"]["share"] == 1
    assert "not searched" in str(absent["notes"]) and "not searched" not in str(images["notes"])
    assert "a guess from the config" in str(images["notes"])
    assert found(plan, "model data.train=images.jsonl --media-share 0.25")["media"]["encoded_tokens"] <= 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gemma --media-share 25", "--media-share is 25. Give a number from 0 to 1"),
        ("gemma --media-share nan", "Give a number from 0 to 1"),
        ("llama --media-share 0.5", "trains a llama model on text only"),
        ("gemma vision.image_pixels=10000", "cannot apply vision.image_pixels"),
    ],
)
def test_media_that_cannot_be_are_refused(plan, tmp_path, arguments, message):
    save(tmp_path / "gemma", "gemma3")
    tiny_config("llama").save_pretrained(tmp_path / "llama")
    assert_refused(plan(arguments), message)
