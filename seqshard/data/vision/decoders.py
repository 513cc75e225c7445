"""Decode images with Pillow, and videos and sounds with PyAV, as a viewer would show them.

transformers' `load_image` and `load_video` would not do. They fetch any URL and set no limit on pixels. The first
drops transparency and clips 16-bit values. The second believes the header's frame count, and holds all the sampled
frames at their full size.
"""

import io
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from seqshard.data.vision.media_files import File
from seqshard.errors import SampleError, reason

Pixels = NDArray[np.uint8]
"""[height, width, 3]"""
# Not all that Pillow knows: for EPS it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
# Containers that hold their own frames. Given a playlist, FFmpeg would open the files and URLs that it names.
_CLOSED = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,gif", "protocol_whitelist": "none"}
_CLOSED_SOUND = _CLOSED | {"format_whitelist": _CLOSED["format_whitelist"] + ",wav,flac,mp3,aac"}
_UNKNOWN_SIZE = 0x7FFF0000
"""A program that writes a WAV file to a pipe states at least this."""
_LEAST_DELAY = 0.1
"""In seconds. A codec's own delay is less."""

# `_check_size` decides what is too large.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.init()


def _one_thread(function: Any) -> dict[str, Any]:
    """A forked loader's worker hangs when it uses or frees an FFmpeg object whose threads stayed with its parent."""
    return {"threads": 1} if "threads" in (function.__doc__ or "") else {}


@dataclass(frozen=True)
class Footage:
    frame_count: int
    fps: float
    height: int
    width: int


def read_image(file: File, max_pixels: int) -> Pixels:
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with file.open() as handle, Image.open(handle, formats=formats) as image:
            _check_size(file.name, *image.size, max_pixels)
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except SampleError:
        raise
    except UnidentifiedImageError:
        raise SampleError(f"{file.name} is corrupt, or in none of the formats {', '.join(formats)}") from None
    except Image.DecompressionBombError:
        raise SampleError(f"{file.name} has more pixels than Pillow will decode") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise SampleError(f"{file.name} cannot be decoded ({reason(error)})") from None


def image_bytes(image: Image.Image) -> bytes:
    """A file, made without compression, from which `read_image` gives what it would give for the image's own."""
    try:
        pixels = _to_rgb(ImageOps.exif_transpose(image))
        Image.fromarray(pixels).save(file := io.BytesIO(), "PPM")
    except Exception as error:  # an image that was only opened is decoded here
        raise SampleError(f"a PIL image cannot be decoded ({reason(error)})") from None
    return file.getvalue()


def scan_video(file: File, max_pixels: int) -> Footage:
    """Decodes every frame and keeps none. A header's frame count is often absent or wrong."""
    times: list[float | None] = []
    shape, end = (0, 0), 0.0
    with _open(file) as stream:
        _check_size(file.name, stream.width, stream.height, max_pixels)
        for packet in stream.container.demux():  # type: ignore[attr-defined]
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream is stream else ():
                _check_size(file.name, frame.width, frame.height, max_pixels)
                if packet.is_corrupt or frame.is_corrupt:
                    raise SampleError(f"{file.name} is corrupt at frame {len(times) + 1}")
                shape = shape if times else _upright(frame, VideoReformatter()).shape[:2]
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
    wanted, reformatter = Counter(indices), VideoReformatter()
    with _open(file) as stream:
        frames = stream.container.decode(stream)  # type: ignore[attr-defined]
        for index, frame in zip(range(indices[-1] + 1), frames, strict=False):
            if index in wanted:
                yield from [_upright(frame, reformatter)] * wanted[index]


def read_sound(file: File, rate: int) -> NDArray[np.float32]:
    """A sound file or a video's track, as the mean of its channels, with `rate` samples for each second.

    A track starts with the video's first frame.
    """
    pieces = [np.zeros(0, np.float32)]
    try:
        with (
            file.open() as handle,
            av.open(handle, "r", container_options=_CLOSED_SOUND, metadata_errors="ignore") as container,
        ):
            stream = container.streams.best("audio")
            if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
                raise SampleError(f"{file.name} has no sound track that FFmpeg can decode")
            resampler = av.AudioResampler("flt", rate=rate, **_one_thread(av.AudioResampler))
            packets = (one for one in container.demux(stream) if container.format.name != "mp3" or _has_sound(one))
            for frame in chain((frame for packet in packets for frame in packet.decode()), [None]):
                for piece in resampler.resample(frame):
                    pieces.append(piece.to_ndarray().reshape(piece.samples, -1).mean(1))
            declared, picture = _declared_seconds(stream, handle), container.streams.best("video")
            has_frames = picture is not None and not picture.disposition & av.stream.Disposition.attached_pic
            delay = _start(stream) - _start(picture) if has_frames else 0
    except SampleError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise SampleError(f"{file.name} is corrupt, or is not a sound file ({reason(error)})") from None
    if (seconds := len(sound := np.concatenate(pieces)) / rate) < declared - 1:
        raise SampleError(f"{file.name} ends after {seconds:.1f} of its {declared:.1f} seconds")
    if not np.isfinite(sound).all():
        raise SampleError(f"{file.name} has samples that are NaN or infinite")
    if abs(delay) < _LEAST_DELAY:
        return sound
    return np.pad(sound, (round(delay * rate), 0)) if delay > 0 else sound[round(-delay * rate) :]


def _has_sound(packet: av.Packet) -> bool:
    """An MP3 file may be padded, or have tags between the files that it was joined from."""
    return not packet.size or (any(data := bytes(packet)) and not data.startswith((b"ID3", b"TAG")))


def _start(stream: Any) -> float:
    return float((stream.start_time or 0) * stream.time_base)


def _declared_seconds(stream: Any, handle: BinaryIO) -> float:
    """By the file's header, or 0. FFmpeg takes the end of a file that was cut short for the end of the sound."""
    container, seconds = stream.container, float((stream.duration or 0) * stream.time_base)
    if container.format.name == "wav":  # here FFmpeg has gone by the file's size
        size, _ = handle.seek(0, io.SEEK_END), handle.seek(4)
        stated = int.from_bytes(handle.read(4), "little")
        return seconds * stated / size if stated < _UNKNOWN_SIZE else 0
    if container.format.name in ("mp3", "aac"):
        return seconds if stream.start_time else 0  # without the header that gives both, it is a guess from a bit rate
    return seconds or ((container.duration or 0) / av.time_base - _start(stream) if len(container.streams) == 1 else 0)


def _check_size(name: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise SampleError(f"{name} has {width} × {height} pixels, and vision.max_source_pixels is {max_pixels:,}")


def _to_rgb(image: Image.Image) -> Pixels:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip these at 255, which leaves a white picture.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("its pixels are not 8-bit or 16-bit unsigned integers")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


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


def _upright(frame: av.VideoFrame, reformatter: VideoReformatter) -> Pixels:
    """Phones record sideways, and note the angle."""
    # A frame's own reformatter is shared with all other code on this thread.
    rgb = reformatter.reformat(frame, format="rgb24", **_one_thread(reformatter.reformat))
    return np.rot90(rgb.to_ndarray(), round(frame.rotation / 90)).astype(np.uint8, order="C")


def _rate(times: list[float | None], declared: float) -> float:
    """The declared rate is exact where it is right, but a variable-rate file may declare anything."""
    known = [time for time in times if time is not None]
    if len(known) < max(len(times), 2) or known[-1] <= known[0]:
        return declared
    measured = (len(known) - 1) / (known[-1] - known[0])
    return declared if abs(declared - measured) <= 0.05 * measured else measured
