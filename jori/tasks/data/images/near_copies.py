"""Whether two images are one picture, resized or encoded again.

A fingerprint, from a reduced decode, proposes candidates. Only `is_near_copy`, which compares pixels, decides.
"""

import struct
from typing import NamedTuple

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from jori.tasks.data.images.load import load_image, load_luma

FINGERPRINT_REVISION = 1  # part of the key of every cache that holds fingerprints
MIN_CONTRAST = 0.03
GRID = 16
# The upright size, and a GRID x GRID thumbnail of the luma, stretched from its darkest cell (0) to its lightest (255).
LAYOUT = np.dtype([("width", "<u4"), ("height", "<u4"), ("low", "<f4"), ("high", "<f4"), ("cells", "u1", GRID * GRID)])
_HEADER = struct.Struct("<IIff")
_DECODED_SIDE = 6 * GRID
_CONTRAST_BLOCK = 4

_COMPARED_PIXELS = 4_000_000
_TELLING_SIDE, _MOST_SHRINKING = 64, 4
# The largest difference in luma and in chroma, out of 255, at 1/2, 1/4, 1/8 and 1/16 of the smaller image's size.
_TOLERANCES = ((70, 255), (28, 60), (14, 30), (8, 16))


class Fingerprint(NamedTuple):
    """`contrast` is the range of brightness between small blocks of pixels, from 0 to 1.

    A flat or fully transparent image is under `MIN_CONTRAST` (0.03), also with JPEG noise. A page or a screenshot
    with one line of text is well above it.
    """

    data: bytes  # as LAYOUT has it
    contrast: float


def fingerprint_image(content: bytes) -> Fingerprint | None:
    """None if the image cannot be decoded."""
    try:
        luma, box, size = load_luma(content, _DECODED_SIDE)
        contrast = _contrast(luma, size[0] / box[2])
        if contrast < MIN_CONTRAST:  # Colours can differ and yet be equally bright.
            contrast = max(_contrast(band, 1) for band in load_image(content).split())
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        return None
    cells = np.asarray(luma.convert("F").resize((GRID, GRID), Image.Resampling.BILINEAR, box))
    low, high = float(cells.min()), float(cells.max())
    stretched = ((cells - low) * (255 / max(high - low, 1e-3)) + 0.5).astype(np.uint8)
    return Fingerprint(_HEADER.pack(*size, low, high) + stretched.tobytes(), contrast)


def _contrast(band: Image.Image, reduced_by: float) -> float:
    factor = min(round(_CONTRAST_BLOCK / reduced_by), min(band.size) // 8)
    values = np.asarray(band.reduce(factor) if factor > 1 else band)
    return float(np.float32((int(values.max()) - int(values.min())) / 255))  # as a float32 column gives it back


def is_near_copy(first: Image.Image, second: Image.Image) -> bool:
    """Takes images from `load_image`. They must agree everywhere, since one other word makes another page."""
    for sides in zip(first.size, second.size, strict=True):
        if min(sides) < _TELLING_SIDE and max(sides) > _MOST_SHRINKING * min(sides):
            return False
    return bool((differences(first, second) <= _TOLERANCES).all())


def differences(first: Image.Image, second: Image.Image) -> np.ndarray:
    """The largest local difference, as (scale, luma or chroma). Compression noise averages out at coarser scales."""
    width, height = map(min, first.size, second.size)
    scale = min(1, (_COMPARED_PIXELS / (width * height)) ** 0.5)
    largest = []
    for level in range(1, len(_TOLERANCES) + 1):
        size = max(1, round(width * scale / 2**level)), max(1, round(height * scale / 2**level))
        first, second = _resized(first, size), _resized(second, size)
        gap = np.abs(np.asarray(first.convert("YCbCr"), np.int16) - np.asarray(second.convert("YCbCr")))
        largest.append((gap[..., 0].max(), gap[..., 1:].max()))
    return np.array(largest)


def _resized(rgb: Image.Image, size: tuple[int, int]) -> Image.Image:
    resized = Image.new("RGB", size, None)
    Resizer().resize_pil(rgb, resized, ResizeOptions(ResizeAlg.convolution(FilterType.bilinear)))
    return resized
