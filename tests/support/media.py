"""Image and video files, chat lines that show them, and the loader for them."""

import json

import av
from PIL import Image

from seqshard.data.vision.collate import VisionCollator
from seqshard.data.vision.encoder import MultimodalEncoder
from seqshard.data.vision.media import Budget, MediaReader
from seqshard.data.vision.media_files import Sources
from tests.support.chats import load_corpus, turns


def write_image(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)


def write_video(path, frames, fps=10, codec="libx264", rotation=0, times=None, **container_options):
    """`times`, in frames of `fps`, makes the rate variable."""
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.height, stream.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = index if times is None else times[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def image(source, **keys):
    return {"type": "image", "image": source, **keys}


def video(source, **keys):
    return {"type": "video", "video": source, **keys}


def line(*contents, **top_level):
    return json.dumps({"messages": turns(*contents), **top_level})


class Loader:
    """Writes lines to `folder`/train.jsonl and loads them."""

    def __init__(self, folder, processor, max_source_pixels=10**6, sources=None, **budget):
        self.path = folder / "train.jsonl"
        reader = MediaReader(processor, Budget(**budget), max_source_pixels)
        self.encoder = MultimodalEncoder(reader, Sources(folder, folder / "store", **sources or {}))
        self.collate = VisionCollator(reader)

    def corpus(self, *lines, max_length=10_000, **options):
        self.path.write_text("\n".join(lines))
        return load_corpus(self.path, self.encoder, max_length, **options)

    def batch(self, *lines, **options):
        return self.collate([self.corpus(*lines, **options).documents])
