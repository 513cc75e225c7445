"""Documents with images and videos, as the real processors make them."""

from dataclasses import dataclass
from functools import cache

import torch

from tests.support.batches import Document
from tests.support.vision import clip, picture, placeholder, tiny_processor


@dataclass
class Image:
    """Its size in tokens."""

    rows: int
    columns: int


@dataclass
class Video:
    frames: int
    rows: int
    columns: int
    fps: float = 1.5


_processor = cache(tiny_processor)


def sample(model_type, *parts, seed=0):
    """One document of texts, `Image`s and `Video`s. Every token is a target, placeholders too."""
    text, images, videos, metadata = "", [], [], []
    for index, part in enumerate(parts, 100 * seed):
        if isinstance(part, Image):
            images.append(picture(part.rows, part.columns, index))
        elif isinstance(part, Video):
            videos.append(clip(part.frames, part.rows, part.columns, index))
            indices = list(range(part.frames))
            metadata.append({"total_num_frames": part.frames, "fps": part.fps, "frames_indices": indices})
        text += part if isinstance(part, str) else placeholder(model_type, type(part).__name__.lower())
    options = {"videos": videos, "video_metadata": metadata, "do_sample_frames": False} if videos else {}
    media = _processor(model_type)(
        text=[text],
        images=images or None,
        add_special_tokens=False,
        input_data_format="channels_last",
        return_tensors="pt",
        **options,
    )
    ids = media.pop("input_ids")[0]
    del media["attention_mask"]
    return Document(ids, ids.clone(), {name: torch.as_tensor(values) for name, values in media.items()})


def mixed_samples(model_type):
    """Images alone, text alone, a video between images, and videos at two frame rates."""
    documents = [
        sample(model_type, "ab", Image(3, 5), Image(1, 1), "cde"),
        sample(model_type, "only text", seed=1),
        sample(model_type, Image(2, 2), "f", Video(4, 1, 3), Image(4, 1), "gh", seed=2),
        sample(model_type, "i", Video(6, 2, 1, fps=0.4), Video(2, 1, 2), "jk", seed=3),
    ]
    for document in documents:
        document.labels[torch.arange(len(document)) % 3 != 1] = -100
    return documents
