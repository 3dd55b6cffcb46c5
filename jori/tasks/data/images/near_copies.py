"""Whether two images are one picture, resized or encoded again.

A fingerprint, from a reduced decode, proposes candidates. Only `is_near_copy`, which compares pixels, decides.
"""

import math
import struct
from typing import NamedTuple

import numpy as np
from cykooz_resizer import FilterType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from jori.tasks.data.images.load import load_image, load_luma

FINGERPRINT_REVISION = 2  # part of the key of every cache that holds fingerprints
MIN_CONTRAST = 0.03
GRID = 16
# The upright size, and a GRID x GRID thumbnail of the luma, stretched from its darkest cell (0) to its lightest (255).
LAYOUT = np.dtype([("width", "<u4"), ("height", "<u4"), ("low", "<f4"), ("high", "<f4"), ("cells", "u1", GRID * GRID)])
_HEADER = struct.Struct("<IIff")
_DECODED_SIDE = 6 * GRID
_CONTRAST_BLOCK = 4

_COMPARED_PIXELS = 16_000_000
_TELLING_SIDE, _MOST_SHRINKING = 32, 4
_EDGE_STEP, _NOISE_PERCENTILE = 16, 90
_MOST_NOISE, _MOST_RELATIVE_NOISE = 10, 0.05
_PAGE_SIDE, _MIN_PAGE_CORRELATION = 192, 0.94


class _Tolerance(NamedTuple):
    """The largest difference at any one pixel, out of 255."""

    luma: float
    luma_per_noise: float
    chroma: float


# At 1/2, 1/4, 1/8 and 1/16 of the smaller image's size: the artefacts of compression average out, and content does
# not. JPEG and WebP store chroma at half size, so it says nothing at the first.
_TOLERANCES = _Tolerance(16, 4, 255), _Tolerance(12, 1.5, 40), _Tolerance(10, 0.7, 28), _Tolerance(8, 0.35, 16)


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
    # With a margin of half a cell, the filter's weight falls to zero at the edges, which encoders pad differently.
    left, top, right, bottom = box
    across, down = (right - left) / (2 * GRID + 2), (bottom - top) / (2 * GRID + 2)
    inner = left + across, top + down, right - across, bottom - down
    cells = np.asarray(luma.convert("F").resize((GRID, GRID), Image.Resampling.BILINEAR, inner))
    low, high = float(cells.min()), float(cells.max())
    stretched = ((cells - low) * (255 / max(high - low, 1e-3)) + 0.5).astype(np.uint8)
    return Fingerprint(_HEADER.pack(*size, low, high) + stretched.tobytes(), contrast)


def _contrast(band: Image.Image, reduced_by: float) -> float:
    factor = min(round(_CONTRAST_BLOCK / reduced_by), min(band.size) // 8)
    values = np.asarray(band.reduce(factor) if factor > 1 else band)
    return float(np.float32((int(values.max()) - int(values.min())) / 255))  # as a float32 column gives it back


def load_for_comparison(content: bytes) -> Image.Image | None:
    """None if it cannot be decoded. A JPEG may have a fingerprint and yet be damaged in its colours."""
    try:
        image = load_image(content)
    except MemoryError:
        raise
    except Exception:
        return None
    scale = math.sqrt(_COMPARED_PIXELS / (image.width * image.height))
    return _resized(image, image.width * scale, image.height * scale) if scale < 1 else image


def is_near_copy(first: Image.Image, second: Image.Image) -> bool:
    """Takes RGB images. They must agree everywhere, since one other word makes another page."""
    for sides in zip(first.size, second.size, strict=True):
        if min(sides) < _TELLING_SIDE and max(sides) > _MOST_SHRINKING * min(sides):
            return False
    width, height = map(min, first.size, second.size)
    noise = None
    for level, tolerance in enumerate(_TOLERANCES, 1):
        first, second = (_resized(image, width / 2**level, height / 2**level) for image in (first, second))
        left, right = (np.asarray(image.convert("YCbCr"), np.int16) for image in (first, second))
        gap = np.abs(left - right)
        if noise is None:
            noise = _noise(left[..., 0], right[..., 0])
        if gap[..., 0].max() > tolerance.luma + tolerance.luma_per_noise * noise or gap.max() > tolerance.chroma:
            return False
    return True


def is_same_page(first: Image.Image, second: Image.Image) -> bool:
    """Also for a page that was rendered at another size or by another program, which moves and thickens its letters.

    It goes by where the words begin and end, so it also accepts a page that differs only in some digits.
    """
    lumas = (np.asarray(_resized(image, _PAGE_SIDE, _PAGE_SIDE).convert("L"), np.float32) for image in (first, second))
    left, right = (np.diff(luma).ravel() for luma in lumas)
    is_alike = left @ right > _MIN_PAGE_CORRELATION * np.linalg.norm(left) * np.linalg.norm(right)
    return bool(is_alike) or is_near_copy(first, second)


def _noise(left: np.ndarray, right: np.ndarray) -> float:
    """How much two lumas differ along most of their edges.

    Resizing and compression disturb every edge. Where the edges agree exactly, even one other digit stands out.
    """
    both = left + right
    is_edge = np.abs(both[1:, 1:] - both[:-1, 1:]) + np.abs(both[1:, 1:] - both[1:, :-1]) > 2 * _EDGE_STEP
    gaps = np.abs(left - right)[1:, 1:][is_edge]
    most = min(_MOST_NOISE, _MOST_RELATIVE_NOISE * int(np.ptp(both)) / 2)
    return min(float(np.percentile(gaps, _NOISE_PERCENTILE)), most) if len(gaps) else 0.0


def _resized(rgb: Image.Image, width: float, height: float) -> Image.Image:
    resized = Image.new("RGB", (max(1, round(width)), max(1, round(height))), None)
    Resizer().resize_pil(rgb, resized, ResizeOptions(ResizeAlg.convolution(FilterType.bilinear)))
    return resized
