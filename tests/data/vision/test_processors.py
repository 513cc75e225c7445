"""Every model's documents and batches are those that its own processor gives."""

import json
import pickle
import random
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from seqshard.data.in_memory import Examples
from seqshard.data.vision.media import Budget, Medium, sized_processor
from seqshard.errors import DataError
from tests.data.vision.stock import assert_same_as_stock, stock_inputs
from tests.support import multimodal
from tests.support.chats import turns
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.multimodal import MEDIA, RECENT, RECENT_VIDEO, multimodal_model
from tests.support.multimodal_types import PAN_AND_SCAN
from tests.support.vision import TOKEN, clip, picture

WITH_VIDEO = [name for name in MEDIA if "video" in MEDIA[name]]
TWO = (["Look:", image("a.png"), image("b.png"), "and"], "One.", "More?", "Two.")
ONE = ([image("a.png"), "What?"], "That.")


def multimodal_processor(model_type):
    processor = multimodal.multimodal_processor(model_type)
    if model_type == "smolvlm":  # it takes this template for any chat with a video
        processor.chat_template = DEFAULT_CHAT_TEMPLATE
    return processor


processor_of = cache(multimodal_processor)


def cases(names, *in_ci, recent=RECENT):
    """Without `in_ci`, all are."""
    marks = {name: [pytest.mark.recent] * (name in recent) for name in names}
    for name in marks.keys() - set(in_ci or names):
        marks[name].append(pytest.mark.exhaustive)
    return [pytest.param(name, marks=marks[name]) for name in names]


def video_cases(*in_ci, names=WITH_VIDEO):
    return cases(names, *in_ci, recent={*RECENT, *RECENT_VIDEO})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_image(folder / "a.png", picture(3, 5)[:-3, :-5])
    write_image(folder / "b.png", picture(2, 1)[:, :7])
    write_image(folder / "large.png", picture(12, 12))
    write_video(folder / "clip.mp4", clip(37, 2, 3))
    write_video(folder / "uneven.mp4", clip(37, 3, 4)[:, :-2, :-6])
    write_video(folder / "large.mp4", clip(60, 8, 8) // 64)
    return folder


def media_of(loader, *contents):
    (document,) = loader.corpus(line(*contents), max_length=10**6).documents
    return document, [placed.medium for placed in document.media]


def stored(document):
    """As it comes back from the token cache."""
    media = [
        replace(one, medium=Medium.from_json(json.loads(json.dumps(one.medium.to_json())))) for one in document.media
    ]
    return replace(document, media=tuple(media))


@pytest.mark.parametrize("model_type", cases(MEDIA))
def test_images_have_the_processors_tokens_and_tensors(folder, model_type):
    processor = processor_of(model_type)
    for contents in (ONE,) if model_type == "got_ocr2" else (ONE, TWO):  # its processor takes one for each text
        document, _ = media_of(Loader(folder, processor), *contents)
        batch = Loader(folder, processor).collate([[stored(document)]])
        assert_same_as_stock(batch, stock_inputs(processor, folder, contents))
        answers = re.split("<.*?>", processor.decode(document.ids[document.trained]))
        assert [one.strip() for one in answers] == [*contents[1::2], ""]


@pytest.mark.parametrize("model_type", video_cases())
def test_videos_have_the_tokens_and_tensors_of_the_saved_processor(folder, model_type):
    # MiniMax's processor does not scale a video.
    contents = (["See", video("clip.mp4" if model_type == "minimax_m3_vl" else "uneven.mp4"), "this"], "Seen.")
    processor = processor_of(model_type)
    document, _ = media_of(Loader(folder, processor), *contents)
    stock = stock_inputs(sized_processor(processor, Budget(), has_videos=True), folder, contents)
    assert_same_as_stock(Loader(folder, processor).collate([[stored(document)]]), stock)


@pytest.mark.parametrize("model_type", video_cases(names=["internvl", "gemma4", "kimi_k25", "muse_glimmer"]))
def test_images_and_an_odd_number_of_frames_keep_their_order(folder, model_type):
    processor, contents = processor_of(model_type), ([video("uneven.mp4"), image("a.png")], "A.")
    loader = Loader(folder, processor, max_frames=5, video_fps=1.5)
    document, (medium, _) = media_of(loader, *contents)
    assert_same_as_stock(loader.collate([[document]]), stock_inputs(processor, folder, contents, [medium.indices]))


@pytest.mark.recent
@pytest.mark.parametrize("limits", [{"max_image_tokens": 20}, {"min_image_tokens": 100}])
def test_frames_that_are_scaled_by_their_number_are_the_same_when_decoded_alone(folder, limits):
    processor, contents = multimodal_processor("glm5_next"), ([video("uneven.mp4")], "A.")
    vars(processor.video_processor).update(limits)
    assert_same_as_stock(Loader(folder, processor).batch(line(*contents)), stock_inputs(processor, folder, contents))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", cases(MEDIA, "idefics3", "llava_onevision", "mistral3"))
def test_the_stock_model_takes_a_batch_of_several_documents(folder, model_type):
    batch = Loader(folder, processor_of(model_type)).batch(line(*TWO), line("a", "b"), line(*ONE))
    inputs = {name: one.float() if one.is_floating_point() else one.clone() for name, one in batch.items()}
    del inputs["position_ids"], inputs["labels"]
    with torch.no_grad():
        assert multimodal_model(model_type)(**inputs).logits.isfinite().all()
    assert model_type != "llava_onevision" or batch["batch_num_images"].tolist() == [2, 1]


@pytest.mark.recent
def test_gemmas_crops_are_those_of_pan_and_scan(folder):
    processor = multimodal_processor("gemma3")
    processor.images_kwargs = PAN_AND_SCAN
    processor.tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])  # as in its own vocabulary
    contents = ([image("a.png"), image("large.png"), image("large.png"), "\nWhat?"], "That.")
    batch = Loader(folder, processor).batch(line(*contents))
    assert len(batch["pixel_values"]) > 3
    assert_same_as_stock(batch, stock_inputs(processor, folder, contents))


@pytest.mark.parametrize("model_type", cases(["llava", "lfm2_vl", "janus"], recent=["janus"]))
@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_document_opens_as_apply_chat_template_opens_it(folder, model_type, start):
    processor = multimodal_processor(model_type)
    tokenizer, processor.use_default_system_prompt = processor.tokenizer, True
    processor.chat_template = start + processor.chat_template
    bos = [(tokenizer.bos_token, tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{tokenizer.bos_token} $A", special_tokens=bos)
    for content in ([image(str(folder / "a.png")), "What?"], ["No image."]):
        document, _ = media_of(Loader(folder, processor), content, "A.")
        expected = processor.apply_chat_template(turns(content, ["A."]), tokenize=True)[0]
        assert document.ids.tolist() == list(map(int, expected))


@pytest.mark.recent
def test_markers_that_the_template_numbers_or_the_processor_fills_in_stay_with_their_video(folder):
    processor = multimodal_processor("hyperclovax_vision_v2")
    processor.tokenizer.add_tokens(["<|aux|>"], special_tokens=True)
    processor.chat_template = processor.chat_template.replace(
        "'<|video_start|>", "'<|aux|>video ' ~ loop.index ~ ' lasts <|video_duration|><|video_start|>"
    )
    contents = (["a", video("clip.mp4")], "A.")
    document, _ = media_of(loader := Loader(folder, processor), *contents)
    assert processor.decode(document.ids[document.media[0].start :]).startswith("<|aux|>video 2 lasts 3.7<")
    stock = stock_inputs(sized_processor(processor, Budget(), has_videos=True), folder, contents)
    assert_same_as_stock(loader.collate([[document]]), stock)


@pytest.mark.parametrize("model_type", cases(MEDIA, "gemma3", "idefics2", "kimi_k25", "llava_onevision", "aria"))
def test_truncation_never_parts_an_image_from_its_tokens_or_markers(folder, model_type):
    loader, rng = Loader(folder, processor_of(model_type)), random.Random(0)
    for _ in range(3):
        content = [image("a.png"), *rng.choices([image("a.png"), image("b.png"), " text"], k=3)]
        full, _ = media_of(loader, "a", "b", content, "c")
        # The ids of a chat without images, and those of any text.
        plain = {*media_of(loader, "a", "b")[0].ids.tolist(), *range(259)}
        for limit in range(2, len(full), max(len(full) // 100, 1)):
            cut = full.truncated(limit)
            outside = np.ones(len(cut), bool)
            for placed in cut.media:
                outside[placed.start : placed.end] = False
            assert set(cut.ids[outside].tolist()) <= plain and cut.media == full.media[: len(cut.media)]
            assert len(cut.media) != 1 or not cut.media[0].medium.is_one_of_several


def test_images_that_share_a_marker_are_never_split(folder):
    loader = Loader(folder, processor_of("idefics2"))
    full, _ = media_of(loader, "a" * 40, "b", [image("a.png"), image("b.png")], "c" * 40)
    for limit in range(full.media[1].end - full.media[0].start + 1, len(full)):
        assert {len(piece.media) for piece in full.split(limit)} <= {0, 2}


def test_a_piece_with_one_of_onevisions_several_images_is_refused(folder):
    loader, contents = Loader(folder, processor_of("llava_onevision")), ([image("a.png")], "A." * 20) * 2
    with pytest.raises(DataError, match="only one of its images"):
        loader.corpus(line(*contents), max_length=70, overlong="split")


@pytest.mark.parametrize(
    ("model_type", "typed"),
    [
        ("gemma3", "<start_of_image>"),
        ("gemma3", "<image_soft_token>"),
        ("llama4", "<|patch|>"),
        ("gemma4", "<|audio|>"),
    ],
)
def test_a_text_that_spells_a_token_of_a_medium_is_refused(folder, model_type, typed):
    with pytest.raises(DataError, match=f"its text holds {re.escape(typed)}"):
        Loader(folder, processor_of(model_type)).corpus(line(f"What is {typed}?", "A token."))


@pytest.mark.parametrize(
    ("model_type", "part", "cause"),
    [
        ("gemma3", video("clip.mp4"), "a video, but the model's processor, a Gemma3Processor, takes none"),
        (
            "llava",
            {"type": "audio", "audio": "a.wav"},
            "audio, but the model's processor, a LlavaProcessor, takes none",
        ),
        ("gemma4", {"type": "audio", "audio": "a.wav"}, "audio, but seqshard trains only Qwen2.5-Omni and Qwen3-Omni"),
    ],
)
def test_a_kind_that_the_model_is_not_trained_on_is_refused_with_the_cause(folder, model_type, part, cause):
    with pytest.raises(DataError, match=f"line 1: it has {cause}") as caught:
        Loader(folder, processor_of(model_type)).corpus(line([part], "a"))
    assert "skip_invalid" not in str(caught.value)


@pytest.mark.parametrize("model_type", video_cases("internvl", "smolvlm", "gemma4", "glm46v", "muse_glimmer"))
def test_rates_and_counts_apply_to_every_video_and_the_saved_processor_follows_or_says_so(
    folder, model_type, monkeypatch
):
    processor, contents, said = multimodal_processor(model_type), ([video("large.mp4")], "A."), []
    if model_type in ("smolvlm", "gemma4", "gemma4_unified"):
        processor.video_processor.num_frames = 32
    monkeypatch.setattr("seqshard.data.vision.sizing.say_once", said.append)
    for budget, count in (({"video_fps": 3}, 18), ({"max_frames": 4}, 4), ({"video_fps": 5, "max_frames": 8}, 8)):
        document, (medium,) = media_of(loader := Loader(folder, processor, **budget), *contents)
        assert len(medium.indices) == count and medium.indices[-1] >= 45
        saved = sized_processor(processor, Budget(**budget), has_videos=True)
        if said:
            assert any(f"vision.{key}" in said[0] for key in budget)
        elif "audio" not in MEDIA[model_type]:  # whose positions follow the rate that is left
            assert_same_as_stock(loader.collate([[document]]), stock_inputs(saved, folder, contents))
        said.clear()


_IN_PIXELS = ["glm46v", "glmga", "glm5_next", "kimi_k25", "minimax_m3_vl", "muse_glimmer", "qwen2_5_omni_thinker"]


@pytest.mark.parametrize("model_type", video_cases(names=_IN_PIXELS))
def test_a_limit_in_pixels_applies_to_every_grid_of_patches(folder, model_type):
    processor, budget = processor_of(model_type), {"image_pixels": 36 * TOKEN**2, "frame_pixels": 16 * TOKEN**2}
    loader, contents = Loader(folder, processor, **budget), ([image("large.png")], "A.")
    batch = loader.batch(line([image("large.png"), video("large.mp4")], "A."))
    assert batch["image_grid_thw"].tolist() == [[1, 12, 12]] and batch["video_grid_thw"][0, 1:].tolist() == [8, 8]
    assert batch["pixel_values_videos"].clone().isfinite().all()
    saved = sized_processor(processor, Budget(**budget), has_videos=False)
    assert_same_as_stock(loader.batch(line(*contents)), stock_inputs(saved, folder, contents))


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"image_pixels": 10**4}, "cannot apply vision.image_pixels to a Gemma3ImageProcessor, which has no limit"),
        ({"max_frames": 8}, "vision.max_frames is set, but a Gemma3Processor takes no video"),
    ],
)
def test_a_budget_without_a_meaning_is_refused(folder, budget, message):
    with pytest.raises(DataError, match=message):
        Loader(folder, processor_of("gemma3"), **budget)


def test_a_script_reads_images_with_gemmas_processor_and_text_as_with_its_tokenizer(folder):
    processor, question = multimodal_processor("gemma3"), turns([{"type": "image"}, "What?"])
    examples = pickle.loads(pickle.dumps(Examples(processor, "pairs")))
    row = examples.row({"prompt": question, "image": Image.open(folder / "a.png"), "chosen": "That.", "rejected": "No"})
    assert_same_as_stock(pickle.loads(pickle.dumps(examples)).collate([row[:1]]), stock_inputs(processor, folder, ONE))
    assert examples.collate([[replace(row[0], media=())]])["token_type_ids"].sum() == 9
    processor.chat_template = "Another. " + processor.chat_template
    record = {"prompt": turns("<end_of_image>?"), "chosen": "A", "rejected": "B", "image": "ubuntu:24.04"}
    ours, plain = (
        one.collate([one.row(record)]) for one in (Examples(p, "pairs") for p in (processor, processor.tokenizer))
    )
    assert ours.keys() == plain.keys() and all(torch.equal(ours[name], plain[name]) for name in plain)
