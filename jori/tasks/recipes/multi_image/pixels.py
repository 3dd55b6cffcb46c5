"""Decodes the few images that twins need."""

import io

from PIL import Image

from jori.infra import storage
from jori.tasks.data.images.load import thumbnail


class Undecodable(Exception):
    """The check of a file's structure does not find every flaw."""


def read_jpeg(path: str, longest_side: int) -> bytes:
    content = storage.read(path)
    try:
        return thumbnail(content, longest_side)
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        raise Undecodable(path) from None


def read_pixels(path: str, longest_side: int) -> Image.Image:
    return Image.open(io.BytesIO(read_jpeg(path, longest_side)))
