"""Decode an image file as a viewer would show it."""

import io
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from seqshard.data.errors import SampleError, reason
from seqshard.data.sources import File

Pixels = NDArray[np.uint8]
"""[height, width, 3]"""

# Not all that Pillow knows: for EPS it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")

# `check_size` decides what is too large.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
Image.init()


def check_size(name: str, width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise SampleError(f"{name} has {width} × {height} pixels, and vision.max_source_pixels is {max_pixels:,}")


def read_image(file: File, max_pixels: int) -> Pixels:
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with file.open() as handle, Image.open(handle, formats=formats) as image:
            check_size(file.name, *image.size, max_pixels)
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
