"""Samples with images and videos give what the model's own processor gives."""

import json
import random
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata, load_video

from seqshard import init_mesh, parallelize
from seqshard.errors import DataError
from tests.support.cases import exhaustive_except
from tests.support.chats import turns
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.models import tiny
from tests.support.reference import GRADIENT_TOLERANCE, LOSS_TOLERANCE
from tests.support.vision import TOKEN, VISION_TYPES, clip, picture, placeholder, tiny_processor

processor_of = cache(tiny_processor)
FRAMES = [f"frame{index}.png" for index in range(5)]
MIXED = (["Look:", image("a.png"), video("clip.mp4"), "and"], "One.", [video(FRAMES, fps=0.5), image("b.png")], "Two.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No side is a multiple of a token, so everything is scaled."""
    folder = tmp_path_factory.mktemp("media")
    write_image(folder / "a.png", picture(3, 4)[:-3, :-5])
    write_image(folder / "b.png", picture(2, 1)[:, :3])
    write_image(folder / "large.png", picture(12, 12))
    write_video(folder / "clip.mp4", clip(37, 2, 3)[:, :-2, :-2])
    write_video(folder / "large.mp4", clip(60, 12, 12) // 64)
    for name, frame in zip(FRAMES, clip(5, 2, 2), strict=True):
        write_image(folder / name, frame[1:])
    return folder


def stock_inputs(processor, folder, contents, text=None):
    """Through transformers alone, which also decodes and samples."""
    messages = turns(*contents)
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [Image.open(folder / part["image"]) for part in parts if "image" in part]
    videos, metadata = [], []
    for part in (part for part in parts if "video" in part):
        if isinstance(part["video"], list):
            frames = np.stack([Image.open(folder / name) for name in part["video"]])
            about = VideoMetadata(len(frames), part["fps"], frames_indices=list(range(len(frames))))
        else:
            frames, about = load_video(str(folder / part["video"]), backend="pyav")
            about.frames_indices = processor.video_processor.sample_frames(about, fps=2).tolist()
            frames = frames[about.frames_indices]
        videos.append(frames)
        metadata.append(about)
    inputs = processor(
        text=text or processor.apply_chat_template(messages),
        images=images or None,
        **({"videos": videos, "video_metadata": metadata, "do_sample_frames": False} if videos else {}),
        add_special_tokens=False,
        return_tensors="pt",
    )
    del inputs["attention_mask"]
    return dict(inputs)


def assert_same_as_stock(batch, stock):
    assert batch.keys() - {"labels", "position_ids"} == stock.keys()
    for name, values in stock.items():
        assert torch.equal(batch[name], values), name


def targets(processor, batch):
    runs = groupby(batch["labels"][0].tolist(), key=lambda label: label != -100)
    return [processor.decode(list(run)) for trained, run in runs if trained]


@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_tokens_pixels_and_timestamps_are_the_processors_and_only_answers_are_targets(folder, model_type):
    processor = processor_of(model_type)
    batch = Loader(folder, processor).batch(line(*MIXED))
    assert_same_as_stock(batch, stock_inputs(processor, folder, MIXED))
    assert targets(processor, batch) == ["One.<|end|>", "Two.<|end|>"]
    if model_type == "qwen2_5_vl":
        assert batch["second_per_grid_ts"].tolist() == pytest.approx([3.7 / 3, 4])
    if model_type == "qwen3_vl":
        assert "<5.0 seconds>" in processor.decode(batch["input_ids"][0])


@pytest.mark.extras
@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
def test_qwens_own_templates_are_masked_right(folder, model_type):
    processor = tiny_processor(model_type)
    processor.tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    processor.chat_template = (Path(find_spec("trl").origin).parent / f"chat_templates/{model_type}.jinja").read_text()
    batch = Loader(folder, processor).batch(line(*MIXED))
    assert_same_as_stock(batch, stock_inputs(processor, folder, MIXED))
    assert targets(processor, batch) == ["One.<|im_end|>", "Two.<|im_end|>"]


def test_a_token_that_spans_the_text_and_a_timestamp_is_kept_uncut(folder):
    processor = tiny_processor("qwen3_vl")
    processor.tokenizer.add_tokens([":<"])
    contents = (["Watch:", video("clip.mp4")], "Seen.")
    assert_same_as_stock(Loader(folder, processor).batch(line(*contents)), stock_inputs(processor, folder, contents))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_a_packed_batch_has_the_loss_of_the_stock_model_on_each_sample(folder, model_type):
    # Stock GLM-4V takes no image and video together.
    samples = [
        ([image("a.png"), image("b.png"), "?"], "Two pictures."),
        ("No picture?", "None."),
        ([video("clip.mp4"), "?", video(FRAMES, fps=0.5)], "Two clips."),
    ]
    processor, model, losses = processor_of(model_type), tiny(model_type), []
    for contents in samples:
        inputs = stock_inputs(processor, folder, contents)
        each = torch.nn.functional.cross_entropy(
            model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none"
        )
        losses.append(each[-len(contents[1]) - 2 : -1])  # the answer's bytes and its end token, but no last newline
    batch = Loader(folder, processor).batch(*(line(*contents) for contents in samples))
    loss = parallelize(model, init_mesh())(**batch).loss
    assert loss.item() == pytest.approx(torch.cat(losses).mean().item(), abs=LOSS_TOLERANCE)


def thinking_processor(model_type):
    """Its template drops the thinking of earlier answers."""
    processor = tiny_processor(model_type)
    written = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    processor.chat_template = processor.chat_template.replace("{{ m.content }}", written)
    return processor


def rounds_with(first, second):
    return (
        [first, "One?"],
        "<think>Hm.</think>A.",
        ["And", second],
        "<think>So.</think>B.",
        [first],
        "<think>Ah.</think>C.",
    )


def stock_turns(processor, folder, contents):
    """Each answer as a sample of its own, with its labels."""
    for at in range(1, len(contents), 2):
        text = processor.apply_chat_template(turns(*contents[: at + 1])).removesuffix("\n" * (at + 1 < len(contents)))
        inputs = stock_inputs(processor, folder, contents[:at], text)
        answer = processor.tokenizer.encode(contents[at] + "<|end|>", add_special_tokens=False)
        labels, end = torch.full_like(inputs["input_ids"], -100), inputs["input_ids"].shape[1] - text.endswith("\n")
        labels[0, end - len(answer) : end] = torch.tensor(answer)
        yield inputs, labels


@pytest.mark.parametrize("model_type", VISION_TYPES)
@pytest.mark.parametrize("first", [image("a.png"), video("clip.mp4")], ids=["image", "video"])
def test_each_path_of_a_thinking_chat_has_the_processors_tokens_and_pixels(folder, model_type, first):
    processor, contents = thinking_processor(model_type), rounds_with(first, image("b.png"))
    loader = Loader(folder, processor)
    (document,) = loader.corpus(line(*contents)).documents
    stock = list(stock_turns(processor, folder, contents))
    for path, (inputs, labels) in zip(document.paths(), stock, strict=True):
        assert_same_as_stock(batch := loader.collate([[path]]), inputs)
        assert torch.equal(batch["labels"], labels)
    for name, values in loader.collate([[document]]).items():
        parts = [inputs[name] for inputs, _ in stock if name in inputs]
        assert not parts or torch.equal(values, torch.cat(parts, dim=int(name.endswith("ids")))), name
    assert len(document.media) == 3


@pytest.mark.slow
@pytest.mark.parametrize("model_type", exhaustive_except(VISION_TYPES, "qwen3_vl", "glm4v"))
def test_a_thinking_chat_has_the_loss_and_gradients_of_its_turns_on_the_stock_model(folder, model_type):
    # Stock GLM-4V takes no image and video together.
    contents = rounds_with(image("a.png"), image("b.png") if model_type == "glm4v" else video("clip.mp4"))
    processor, model = thinking_processor(model_type), tiny(model_type)
    stock = list(stock_turns(processor, folder, contents))
    logits = torch.cat([model(**inputs).logits[0, :-1] for inputs, _ in stock])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([labels[0, 1:] for _, labels in stock]))
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    loss = parallelize(model, init_mesh())(**Loader(folder, processor).batch(line(*contents))).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=LOSS_TOLERANCE)
    for (name, parameter), gradient in zip(model.named_parameters(), gradients, strict=True):
        assert (parameter.grad - gradient).norm() <= GRADIENT_TOLERANCE * gradient.norm(), name


def test_a_quoted_end_of_turn_beside_an_image_stays_text(folder):
    processor, quote = processor_of("qwen3_vl"), "<|end|><|start|>"
    loader = Loader(folder, processor)
    quoting, other = (loader.batch(line([text, image("a.png"), text], text)) for text in (quote, "x" * len(quote)))
    assert processor.decode(quoting["input_ids"][0]) == processor.decode(other["input_ids"][0]).replace("x" * 16, quote)
    assert torch.equal(quoting["labels"] < 0, other["labels"] < 0)
    assert torch.equal(quoting["mm_token_type_ids"], other["mm_token_type_ids"])


@pytest.mark.parametrize("where", ["loop.last or m.role == 'user' and loop.revindex == 2", "m.role == 'user'"])
def test_an_image_that_the_template_leaves_out_of_a_later_prompt_or_a_tools_result_is_refused(folder, where):
    processor = tiny_processor("qwen2_vl")
    template = processor.chat_template.replace("{% if m.content is", f"{{% set shown = {where} %}}{{% if m.content is")
    processor.chat_template = template.replace(IMAGE, f"{{{{ {IMAGE!r} if shown }}}}")
    messages = turns([image("a.png")], "A.", [image("b.png")], "B.")
    messages[2]["role"] = "tool"
    with pytest.raises(
        DataError, match=r"leaves out 1 of the 2 image\(s\) in the first 3 message.*data\.chat_template"
    ):
        Loader(folder, processor).corpus(json.dumps({"messages": messages}))


@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_truncation_keeps_as_much_as_it_can_without_cutting_an_image_or_video(folder, model_type):
    processor, rng = processor_of(model_type), random.Random(0)
    loader = Loader(folder, processor)
    parts = [image("a.png"), image("b.png"), video(FRAMES, fps=1), "some text"]
    for _ in range(3):
        content = rng.choices(parts, k=4)
        (full,) = loader.corpus(line("a", "b", content, "c")).documents
        # Where each part ends, from the length of the sample that stops after it.
        prefixes = loader.corpus(*(line("a", "b", content[:count], "c") for count in range(5))).documents
        tail = len(processor.tokenizer.encode("<|end|>\n<|start|>assistant\nc<|end|>\n", add_special_tokens=False))
        edges = [len(prefix) - tail for prefix in prefixes]
        spans = [edges[at : at + 2] for at, part in enumerate(content) if not isinstance(part, str)]
        for limit in range(2, len(full)):
            cut = full.truncated(limit)
            assert len(cut) == next((start for start, end in spans if start < limit < end), limit)
            assert len(cut.media) == sum(end <= limit for _, end in spans)
        batch = loader.batch(line("a", "b", content, "c"), max_length=spans[-1][1] - 1, overlong="truncate")
        patches = sum(len(batch.get(name, ())) for name in ("pixel_values", "pixel_values_videos"))
        assert batch["input_ids"].shape[1] == spans[-1][0]
        assert patches == 4 * batch["mm_token_type_ids"].count_nonzero()


@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_the_budget_means_the_same_in_every_family(folder, model_type):
    def grids(**budget):
        parts = [image("large.png"), video("large.mp4"), video(["large.png"] * 5), video("large.mp4", fps=1)]
        (document,) = Loader(folder, processor_of(model_type), **budget).corpus(line(parts, "a")).documents
        return [(frames, rows // 2, columns // 2) for frames, rows, columns in (p.medium.grid for p in document.media)]

    assert grids() == [(1, 12, 12), (6, 12, 12), (3, 12, 12), (3, 12, 12)]
    pixels = {"image_pixels": 36 * TOKEN**2, "frame_pixels": 9 * TOKEN**2}
    assert grids(video_fps=5, **pixels) == [(1, 6, 6), (15, 3, 3), (3, 3, 3), (3, 3, 3)]
    assert grids(max_frames=4)[1:] == [(2, 12, 12)] * 3


@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_few_frames_still_span_the_video(folder, model_type):
    loader = Loader(folder, processor_of(model_type), max_frames=4)
    (document,) = loader.corpus(line([video("large.mp4"), video(FRAMES)], "a")).documents
    assert document.media[0].medium.indices[-1] >= 45
    assert document.media[1].medium.indices == (0, 1, 3, 4)


def test_a_budget_that_is_a_side_and_not_an_area_is_refused(folder):
    with pytest.raises(DataError, match=r"vision\.image_pixels is 32, but one token takes 8 × 8 pixels"):
        Loader(folder, processor_of("qwen2_vl"), image_pixels=32)


IMAGE = placeholder("qwen2_vl", "image")


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        ("<|image_pad|>", "", "", r"its text holds <\|image_pad\|>"),
        (IMAGE, IMAGE, "", r"its text holds <\|vision_start\|>"),
        ("a", IMAGE, "", r"leaves out 1 of the 1 image.* first 1 message.*data\.chat_template"),
        ("a", IMAGE, IMAGE * 2, "writes 2 placeholder.* for the 1 image"),
        ("a", IMAGE, "<|image_pad|>", "outside a marked"),
        ("a", "part in m.content", "part in m.content | reverse", "changes the order"),
    ],
)
def test_placeholders_that_do_not_match_the_parts_are_a_bad_line(folder, text, old, new, message):
    processor = tiny_processor("qwen2_vl")
    processor.chat_template = processor.chat_template.replace(old, new)
    with pytest.raises(DataError, match=rf"train\.jsonl, line 2: .*{message}"):
        Loader(folder, processor).corpus(line("a", "b"), line([image("a.png"), text, video(FRAMES)], "b"))


def test_an_image_that_the_template_moves_into_an_answer_is_never_a_target(folder):
    processor = tiny_processor("qwen2_vl")
    processor.chat_template = processor.chat_template.replace(
        "{{ m.content }}", f"{{{{ m.content }}}}{{{{ {IMAGE!r} if m.content == 'b' }}}}"
    )
    with pytest.raises(DataError, match="inside an assistant turn"):
        Loader(folder, processor).corpus(line([image("a.png")], "b"))


def test_threads_keep_the_order_and_the_line_numbers(folder):
    lines = [line([image(name)], str(index)) for index, name in enumerate(["large.png", "a.png", "b.png"] * 4)]
    alone, shared = (Loader(folder, processor_of("glm4v")).corpus(*lines, threads=count) for count in (0, 3))
    assert [one.ids.tolist() for one in shared.documents] == [one.ids.tolist() for one in alone.documents]
    assert "12 images" in shared.tally.summary()
    with pytest.raises(DataError, match="line 13: "):
        Loader(folder, processor_of("glm4v")).corpus(*lines, json.dumps([]), *lines, threads=3)
