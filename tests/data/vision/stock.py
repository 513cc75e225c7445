"""What a processor makes of a chat through transformers alone, and how a batch is compared with that."""

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import load_video

from tests.support.chats import turns


def stock_inputs(processor, folder, contents, indices=None, **options):
    """Its sounds are arrays. `indices` are the frames of each video, if the processor is not to choose them."""
    messages, metadata, chosen = turns(*contents), [], iter(indices or ())
    parts = []
    for message in messages:
        content = message["content"]
        message["content"] = (
            [{"type": "text", "text": content}] if isinstance(content, str) else list(map(dict, content))
        )
        parts += message["content"]
    for part in parts:
        if part["type"] == "image":
            part["image"] = Image.open(folder / part["image"])
        elif part["type"] == "video":
            part["video"], about = load_video(str(folder / part["video"]), backend="pyav")
            if indices:
                about.frames_indices = list(next(chosen))
                part["video"] = part["video"][about.frames_indices]
            metadata.append(about)
    given = {
        name: [part[name.removesuffix("s")] for part in parts if part["type"] == name.removesuffix("s")]
        for name in ("images", "videos", "audio")
    }
    given = {name: some for name, some in given.items() if some} | options
    if metadata:
        given |= {"video_metadata": metadata, "return_metadata": True, "do_sample_frames": not indices}
    # As `apply_chat_template` does, which would fetch no video from an array with its metadata.
    text = processor.apply_chat_template(messages)
    # Unlike the byte tokenizer, Qwen's and GLM's have no BOS.
    if text.startswith(processor.tokenizer.bos_token) or type(processor).__name__ in (
        "Qwen3VLProcessor",
        "Glm46VProcessor",
    ):
        given["add_special_tokens"] = False
    if "images" in given and "GotOcr2" not in type(processor).__name__:
        given["images"] = [given["images"]]
    if "videos" in given:
        given["videos"] = [given["videos"]]
    inputs = processor(text=[text], return_tensors="pt", **given)
    return {name: one for name, one in inputs.items() if name not in ("attention_mask", "video_metadata")}


def assert_same_as_stock(batch, stock):
    assert batch.keys() - {"labels", "position_ids", "use_audio_in_video"} == stock.keys()
    for name, expected in stock.items():
        values = batch[name].clone()
        if name in ("input_features", "feature_attention_mask"):
            values, expected = (_heard(one, name) for one in (batch, stock))
            # The extractor's matmul has another shape.
            torch.testing.assert_close(values, expected, rtol=0, atol=1e-5)
            continue
        if name.startswith("pixel") and "pixel_attention_mask" in stock and stock["pixel_values"].ndim == 5:
            values, expected = (_tiles(one, name) for one in (batch, stock))
        assert values.dtype == expected.dtype and torch.equal(values, expected), name


def _heard(inputs, name):
    """What the model reads: each sound's frames, without its padding."""
    mask = inputs["feature_attention_mask"].bool()
    return inputs[name].clone().transpose(1, 2)[mask] if name == "input_features" else mask.sum(1)


def _tiles(inputs, name):
    """What Idefics reads: the tiles that are not all zeros, in whichever row they are."""
    return inputs[name].clone()[np.asarray(inputs["pixel_values"].clone().flatten(2).any(2))]
