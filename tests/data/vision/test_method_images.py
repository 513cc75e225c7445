"""Pairs and prompts with images give what the model's own processor gives, from files and from memory."""

import base64
import io
import json
import pickle
import weakref
from functools import cache

import pytest
import torch
from datasets import Dataset
from PIL import Image
from transformers import CLIPImageProcessor, CLIPProcessor

from seqshard.data.in_memory import Examples
from seqshard.data.vision.media import MediaReader
from seqshard.errors import DataError
from tests.data.formats.test_prompts import GRPO
from tests.recipe.test_data import STREAM, Project
from tests.support.chats import CHATML, byte_tokenizer, turns
from tests.support.media import image, write_video
from tests.support.vision import VISION_TYPES, clip, picture, tiny_processor

processor_of = cache(tiny_processor)
PICTURE, OTHER = (Image.fromarray(picture(2, 3, seed)[:-1]) for seed in (0, 1))
QUESTION = turns([{"type": "image"}, "What?"])
RESPONSES = {"chosen": "A cat", "rejected": ""}


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_as_stock(batch, processor, chats, **options):
    each = [
        processor(
            text=processor.apply_chat_template(chat, **options),
            images=[PICTURE],
            add_special_tokens=False,
            return_tensors="pt",
        )
        for chat in chats
    ]
    for name in each[0].keys() - {"attention_mask"}:
        expected = torch.cat([one[name] for one in each], dim=int(name.endswith("_ids")))
        assert torch.equal(batch[name], expected), name


@pytest.mark.parametrize("model_type", VISION_TYPES)
def test_a_prompt_and_a_pair_have_the_processors_tokens_and_pixels(model_type):
    processor, record = processor_of(model_type), {"prompt": QUESTION, "images": [PICTURE]}
    prompts, pairs = Examples(processor, "prompts"), Examples(processor, "pairs")
    assert_as_stock(prompts.collate([prompts.row(record)]), processor, [QUESTION], add_generation_prompt=True)
    row = pairs.row(record | RESPONSES)
    chats = [[*QUESTION, {"role": "assistant", "content": text}] for text in RESPONSES.values()]
    assert_as_stock(pairs.collate([row]), processor, chats)
    chosen, rejected = (pairs.tokenizer.decode(one.ids[one.trained]) for one in row)
    assert rejected and chosen.replace("A cat", "") == rejected != chosen


def test_an_image_may_be_given_in_every_form_and_no_file_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    PICTURE.save(path := tmp_path / "a.png")
    uri = f"data:image/png;base64,{base64.b64encode(png(PICTURE)).decode()}"
    records = [
        {"prompt": QUESTION, "image": one} for one in (path, "a.png", png(PICTURE), uri, PICTURE.convert("RGBA"))
    ]
    records += [
        {"prompt": turns([image(PICTURE), "What?"])},
        {"prompt": turns("What?"), "images": (PICTURE,)},
        {"prompt": turns("<image>What?"), "images": [{"bytes": png(PICTURE), "path": None}]},
        {"instruction": "What?", "images": [PICTURE]},
        Dataset.from_list([{"prompt": QUESTION, "images": [PICTURE]}])[0],
    ]
    processor = processor_of("qwen2_5_vl")
    examples = Examples(processor, "prompts")
    rows = [examples.row(record) for record in records]
    assert (
        all(prompt.fields["prompt"] == QUESTION for (prompt,) in rows)
        and rows[4][0].fields["image"] is records[4]["image"]
    )
    examples, rows = pickle.loads(pickle.dumps((examples, rows)))
    assert_as_stock(examples.collate(rows), processor, [QUESTION] * len(rows), add_generation_prompt=True)
    assert list(tmp_path.iterdir()) == [path]


def test_a_video_may_be_bytes(tmp_path):
    write_video(path := tmp_path / "a.mp4", clip(10, 2, 2))
    examples = Examples(processor_of("qwen2_5_vl"), "prompts")
    rows = (examples.row({"prompt": turns("<video>"), "videos": [one]}) for one in (path, path.read_bytes()))
    assert torch.equal(*(examples.collate([row])["pixel_values_videos"] for row in rows))


def test_an_image_is_freed_with_its_row():
    examples = Examples(processor_of("qwen2_5_vl"), "prompts")
    examples.row({"prompt": QUESTION, "image": OTHER})  # a probe that the template rejects leaves a traceback's cycle
    file = weakref.ref(examples.row({"prompt": QUESTION, "image": PICTURE})[0].media[0].medium.files[0])
    assert file() is None


def test_each_image_is_processed_once_in_a_call(monkeypatch):
    examples = Examples(processor_of("qwen2_5_vl"), "prompts")
    first, second = (examples.row({"prompt": QUESTION, "image": one})[0] for one in (PICTURE, OTHER))
    alone = {prompt: examples.collate([[prompt]])["pixel_values"] for prompt in (first, second)}
    calls, features = [], MediaReader.features
    monkeypatch.setattr(MediaReader, "features", lambda *given: calls.append(given) or features(*given))
    order = [first, first, second, first]
    batch = examples.collate([[prompt.continued([5] * at)] for at, prompt in enumerate(order)])
    assert len(calls) == 2 and not torch.equal(alone[first], alone[second])
    assert torch.equal(batch["pixel_values"], torch.cat([alone[prompt] for prompt in order]))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"chosen": turns([image(PICTURE)], "a"), "rejected": turns([image(OTHER)], "b")}, "different images"),
        ({"prompt": "What?", "image": PICTURE, **RESPONSES}, "no chat template"),
        ({"prompt": QUESTION, "images": [PICTURE, OTHER], **RESPONSES}, "no message shows 1"),
        ({"prompt": QUESTION, "image": b"no picture", **RESPONSES}, "is corrupt"),
        ({"prompt": QUESTION, "image": Image.open(io.BytesIO(png(PICTURE)[:99])), **RESPONSES}, "cannot be decoded"),
        ({"prompt": QUESTION, "image": "http://127.0.0.1:9/a.png", **RESPONSES}, "must be downloaded"),
    ],
)
def test_a_pair_with_a_bad_image_is_refused(record, message):
    with pytest.raises(DataError, match=message):
        Examples(processor_of("qwen2_5_vl"), "pairs").row(record)


def test_a_processor_without_an_image_token_reads_text_and_refuses_images():
    processor = CLIPProcessor(CLIPImageProcessor(), byte_tokenizer(None))
    processor.chat_template = CHATML
    examples = Examples(processor, "prompts")
    assert examples.tokenizer.decode(examples.row({"prompt": turns("Hi")})[0].ids).endswith("<|start|>assistant\n")
    with pytest.raises(DataError, match="text only"):
        examples.row({"prompt": QUESTION, "image": PICTURE})


@pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
def test_a_recipe_reads_an_image_column_and_keeps_its_bytes_from_the_rewards(tmp_path, mode):
    project = Project(tmp_path)
    project.see()
    record = {"prompt": turns("<image>What?"), **RESPONSES}
    project.data = tmp_path / "train.parquet"
    Dataset.from_list([{**record, "images": [PICTURE]}]).to_parquet(project.data)
    pairs = project.inputs("method=dpo", *mode)
    chats = [[*QUESTION, {"role": "assistant", "content": text}] for text in RESPONSES.values()]
    assert_as_stock(pairs.collator(list(pairs.train_rows)), pairs.processor, chats)
    uri = f"data:image/png;base64,{base64.b64encode(png(PICTURE)).decode()}"
    for column in ({"images": [{"bytes": None, "path": None}]}, {"image": None}):
        prompts = project.inputs(*GRPO, *mode)
        ((prompt,),) = prompts.train_rows
        assert_as_stock(prompts.collator([[prompt]]), prompts.processor, [QUESTION], add_generation_prompt=True)
        assert prompt.fields == {"prompt": QUESTION, **RESPONSES, **column}
        project.data = tmp_path / "train.jsonl"
        project.data.write_text(json.dumps({**record, "image": uri}))
