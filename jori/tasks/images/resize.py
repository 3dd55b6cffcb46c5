"""Resizes as Qwen's image processors do. The new size is the frame that their pixel coordinates count in."""

import io
import math

from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

_MAX_ASPECT = 200


def is_too_thin(width: int, height: int) -> bool:
    return not 0 < max(width, height) <= _MAX_ASPECT * min(width, height)


def smart_resize(width: int, height: int, factor: int, min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """Width first, unlike Qwen's own. The float operations keep their order, since another could move a side a step."""
    if is_too_thin(width, height):
        raise ValueError(f"{width}×{height} has an aspect ratio above {_MAX_ASPECT}")
    sides = (width, height)
    across, down = (max(1, round(side / factor)) for side in sides)
    area = across * down * factor**2
    if area > max_pixels:
        shrink = math.sqrt(width * height / max_pixels)
        across, down = (max(1, math.floor(side / shrink / factor)) for side in sides)
    elif area < min_pixels:
        grow = math.sqrt(min_pixels / (width * height))
        across, down = (math.ceil(side * grow / factor) for side in sides)
    return across * factor, down * factor


def resized_jpeg(rgb: Image.Image, size: tuple[int, int]) -> bytes:
    """Bicubic, like Qwen's processors, at several times Pillow's speed. Colour is not subsampled, for small text."""
    resized, file = Image.new("RGB", size, None), io.BytesIO()
    Resizer().resize_pil(rgb, resized, ResizeOptions(ResizeAlg.convolution(FilterType.catmull_rom)))
    resized.save(file, "JPEG", quality=90, subsampling=0)
    return file.getvalue()
