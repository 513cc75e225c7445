"""Decode a video file, one frame at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import av
import numpy as np

from seqshard.data.errors import SampleError, reason
from seqshard.data.images import Pixels, check_size
from seqshard.data.sources import File

# Containers that hold their own frames. Given a playlist, FFmpeg would open the files and URLs that it names.
_CLOSED = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,gif", "protocol_whitelist": "none"}


@dataclass(frozen=True)
class Footage:
    frame_count: int
    fps: float
    height: int
    width: int


def scan_video(file: File, max_pixels: int) -> Footage:
    """Decodes every frame and keeps none. A header's frame count is often absent or wrong."""
    times: list[float | None] = []
    shape, end = (0, 0), 0.0
    with _open(file) as stream:
        check_size(file.name, stream.width, stream.height, max_pixels)
        for packet in stream.container.demux():  # type: ignore[attr-defined]
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream is stream else ():
                check_size(file.name, frame.width, frame.height, max_pixels)
                if packet.is_corrupt or frame.is_corrupt:
                    raise SampleError(f"{file.name} is corrupt at frame {len(times) + 1}")
                shape = shape if times else _upright(frame).shape[:2]
                times.append(frame.time)
        fps = _rate(times, float(stream.average_rate or stream.guessed_rate or 0))
        declared = (stream.container.duration or 0) / av.time_base  # type: ignore[attr-defined]
    if not times or not fps:
        raise SampleError(f"{file.name} has no frames, or no frame rate")
    # FFmpeg takes the end of a file that was cut short for the end of the video.
    if 0 < end < declared - 1 - 1 / fps:
        raise SampleError(f"{file.name} ends after {end:.1f} of its {declared:.1f} seconds")
    return Footage(len(times), fps, *shape)


def read_frames(file: File, indices: Sequence[int]) -> Iterator[Pixels]:
    """`indices` ascend, and may repeat."""
    wanted = Counter(indices)
    with _open(file) as stream:
        frames = stream.container.decode(stream)  # type: ignore[attr-defined]
        for index, frame in zip(range(indices[-1] + 1), frames, strict=False):
            if index in wanted:
                yield from [_upright(frame)] * wanted[index]


@contextmanager
def _open(file: File) -> Iterator[av.VideoStream]:
    try:
        with (
            file.open() as handle,
            av.open(handle, "r", container_options=_CLOSED, metadata_errors="ignore") as container,
        ):
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise SampleError(f"{file.name} has no video stream that FFmpeg can decode")
            stream.codec_context.thread_count = 1
            yield stream
    except (av.FFmpegError, OSError) as error:
        raise SampleError(f"{file.name} is corrupt, or is not a video file ({reason(error)})") from None


def _upright(frame: av.VideoFrame) -> Pixels:
    """Phones record sideways, and note the angle."""
    return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)).astype(np.uint8, order="C")


def _rate(times: list[float | None], declared: float) -> float:
    """The declared rate is exact where it is right, but a variable-rate file may declare anything."""
    known = [time for time in times if time is not None]
    if len(known) < max(len(times), 2) or known[-1] <= known[0]:
        return declared
    measured = (len(known) - 1) / (known[-1] - known[0])
    return declared if abs(declared - measured) <= 0.05 * measured else measured
