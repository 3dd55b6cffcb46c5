"""All that the flow needs of a screenshot, from one decoding: how much is on it, and the verifiers' frames."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image

from jori.schemas.gui import Profile
from jori.tasks.data.coordinates.profiles import frame_size
from jori.tasks.data.images.find import inspect_image
from jori.tasks.data.images.formats import MAX_BYTES, image_orientation, open_image
from jori.tasks.data.images.load import is_too_thin, load_image, resized_jpeg
from jori.tasks.recipes.gui import png


class ScreenshotStats(NamedTuple):
    hash: str | None
    width: int | None
    height: int | None
    std: float | None
    entropy: float | None  # in bits
    problem: str | None


class _Decoded(NamedTuple):
    size: tuple[int, int]
    greys: np.ndarray  # a count for each
    pixels: Image.Image | None


class _Unusable(Exception):
    """Its argument is the problem, unless the common image check finds one."""


def examine(
    content: bytes, profiles: Sequence[Profile] = (), minimums: tuple[float, float] = (0, 0)
) -> tuple[ScreenshotStats, dict[tuple[int, int], bytes]]:
    """The frames are by size. There are none if the standard deviation or the entropy is under its minimum."""
    try:
        (size, greys, pixels), is_plain = _decode(content, keep_pixels=bool(profiles))
    except _Unusable as reason:
        info = inspect_image(content)
        return ScreenshotStats(
            info.hash, info.width or None, info.height or None, None, None, info.problem or str(reason)
        ), {}
    std, entropy = _std_and_entropy(greys)
    stats = ScreenshotStats(xxhash.xxh3_128_hexdigest(content), *size, std, entropy, None)
    if pixels is None or std < minimums[0] or entropy < minimums[1]:
        return stats, {}
    frames = dict.fromkeys(frame_size(profile, *size) for profile in profiles)
    return stats, {frame: content if is_plain and frame == size else resized_jpeg(pixels, frame) for frame in frames}


def _std_and_entropy(counts: np.ndarray) -> tuple[float, float]:
    greys = np.flatnonzero(counts)
    shares = counts[greys] / counts.sum()
    variance = (shares * (greys - (shares * greys).sum()) ** 2).sum()
    return float(np.sqrt(variance)), float((shares * np.log2(1 / shares)).sum())


@contextmanager
def _pillow() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        raise _Unusable("broken") from None


def _decode(content: bytes, keep_pixels: bool) -> tuple[_Decoded, bool]:
    """Also tells whether the file is plain, so that a server would read it as jori does."""
    if len(content) > MAX_BYTES:
        raise _Unusable("too_large")
    with _pillow():
        header = open_image(content)
        is_simple = _is_simple(header)
    if is_too_thin(*header.size):
        raise _Unusable("extreme_aspect")
    packed = png.packed_rows(content) if is_simple and header.format == "PNG" else None
    is_plain = is_simple and header.mode in ("RGB", "L", "P") and (bool(packed) or header.format in ("JPEG", "WEBP"))
    if packed:
        with suppress(png.Unusual):
            return _join_bands(header.size, png.rgb_bands(content, packed), keep_pixels), is_plain
    with _pillow():
        image = load_image(content)
    greys = np.array(image.convert("L").histogram())
    return _Decoded(image.size, greys, image), is_plain


def _is_simple(header: Image.Image) -> bool:
    """One upright picture, with no colour that stands for transparent."""
    # Asked for its own orientation, a PNG would be decoded.
    metadata = Image.new("L", (0, 0))
    metadata.info = header.info
    return (
        not getattr(header, "is_animated", False)
        and not header.info.keys() & {"transparency", "mp", "bbox"}
        and image_orientation(metadata) == 1
    )


def _join_bands(size: tuple[int, int], bands: Iterator[np.ndarray], keep_pixels: bool) -> _Decoded:
    greys, top = np.zeros(256, np.int64), 0
    pixels = Image.new("RGB", size, None) if keep_pixels else None
    for band in bands:
        png.count_greys(band, greys)
        if pixels:
            pixels.paste(Image.frombytes("RGB", (size[0], len(band)), band.data), (0, top))
        top += len(band)
    return _Decoded(size, greys, pixels)
