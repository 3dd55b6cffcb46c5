"""Whether a file is a usable image, and its size, with as little decoding as possible."""

import struct
from typing import NamedTuple

from PIL import Image

from jori.tasks.data.images.formats import MAX_BYTES, MAX_PIXELS, SIDEWAYS, image_orientation, open_image, sniff_format
from jori.tasks.data.images.structure import SCANS

__all__ = ["MAX_BYTES", "MAX_PIXELS", "ImageFacts", "check_image"]


class ImageFacts(NamedTuple):
    width: int  # after EXIF orientation; 0 if unknown
    height: int
    format: str  # a lower-case file extension, or ""
    problem: str | None  # "not_an_image", "broken" or "too_many_pixels"


def check_image(data: bytes) -> ImageFacts:
    """Judge a file's first frame. Never raises or warns on bad data, and is thread-safe."""
    extension = sniff_format(data)
    if not extension:
        return ImageFacts(0, 0, "", "not_an_image")
    if scan := SCANS.get(extension):
        try:
            width, height, whole = scan(data)
        except (IndexError, struct.error):
            return _check_by_decoding(data, extension)
        if width * height > MAX_PIXELS:
            return ImageFacts(width, height, extension, "too_many_pixels")
        if whole:
            return ImageFacts(width, height, extension, None)
    return _check_by_decoding(data, extension)


def _check_by_decoding(data: bytes, extension: str) -> ImageFacts:
    try:
        with open_image(data) as image:
            image.load()
            width, height = image.size[::-1] if image_orientation(image) in SIDEWAYS else image.size
    except Image.DecompressionBombError:
        return ImageFacts(0, 0, extension, "too_many_pixels")
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        return ImageFacts(0, 0, extension, "broken")
    return ImageFacts(width, height, extension, None)
