"""The arithmetic of the search for near-copy images, on arrays of fingerprints.

The perceptual hash is a SimHash of the thumbnail: the signs of random projections (Charikar, 2002,
https://doi.org/10.1145/509907.509965). Unlike the signs of DCT coefficients, they are as stable for a symmetric chart
or an almost empty page as for a photo.
"""

import itertools
from functools import cache

import numpy as np
import pyarrow as pa

from jori.tasks.data.images.near_copies import GRID, LAYOUT

# In bytes. Narrow bands find rough copies. Wide ones tell apart the pages of one template, which crowd the narrow ones.
# They follow one another around the hash, so the widest share bits with the others.
_BAND_WIDTHS = (3,) * 8 + (6,) * 4 + (12,) * 4 + (24,) * 4 + (48,) * 6 + (96,) * 3
_HASH_BYTES = 288
_MIX = np.uint64(0x9E3779B97F4A7C15)
_AT_ONCE = 2048
_FLAT_RANGE = 0.25  # in grey levels
# In grey levels too. A small image has fewer pixels per cell, which leaves more of its compression noise.
_MOST_SHIFT, _NOISE, _RELATIVE_NOISE, _NOISE_TIMES_SIDE = 5.0, 1.1, 0.015, 200


def unpack(column: pa.ChunkedArray) -> np.ndarray:
    """Fingerprints as records of LAYOUT. A null becomes a flat image."""
    values = column.fill_null(bytes(LAYOUT.itemsize)).cast(pa.binary(LAYOUT.itemsize)).combine_chunks()
    return np.frombuffer(values.buffers()[1] or b"", LAYOUT, values.offset + len(values))[values.offset :]


def is_flat(fingerprints: np.ndarray) -> np.ndarray:
    """A flat thumbnail holds only rounding errors, so its hash means nothing."""
    return fingerprints["high"] - fingerprints["low"] < _FLAT_RANGE


@cache
def _projections() -> np.ndarray:
    """(cells, bits). Small integers, so that float32 sums are exact, in whatever order BLAS adds them."""
    steps = np.arange(GRID)
    cosines = np.cos(np.pi * np.outer(steps, steps + 0.5) / GRID)
    # Pictures have most of their energy in a few low frequencies, which unweighted would decide every bit.
    weights = np.minimum(np.hypot(*np.meshgrid(steps, steps)), GRID / 2)
    spectra = np.random.RandomState(0).standard_normal((8 * _HASH_BYTES, GRID, GRID)) * weights
    patterns = (cosines.T @ spectra @ cosines).reshape(len(spectra), -1)
    return np.round(patterns.T * (255 / np.abs(patterns).max())).astype(np.float32)


def band_keys(fingerprints: np.ndarray) -> np.ndarray:
    """(images, bands) bucket keys."""
    hashes = np.empty((len(fingerprints), _HASH_BYTES), np.uint8)
    for start in range(0, len(hashes), _AT_ONCE):
        cells = fingerprints["cells"][start : start + _AT_ONCE].astype(np.float32)
        hashes[start : start + _AT_ONCE] = np.packbits((cells - cells.mean(1)[:, None].round()) @ _projections() > 0, 1)
    keys = np.tile(np.arange(1, len(_BAND_WIDTHS) + 1, dtype=np.uint64)[:, None] * _MIX, len(hashes))
    for band, column in zip(np.repeat(range(len(keys)), _BAND_WIDTHS), itertools.cycle(hashes.T.copy())):
        keys[band] ^= column
        keys[band] *= _MIX
        keys[band] ^= keys[band] >> np.uint64(32)
    return keys.T


def distances(left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
    """How far apart each pair of thumbnails is. Those of near copies are within 1."""
    found = np.empty(len(left_rows), np.float32)
    for start in range(0, len(found), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        pair = left[left_rows[some]], right[right_rows[some]]
        first, second = map(_levels, pair)
        gap, side = first - second, np.min([images[name] for images in pair for name in ("width", "height")], axis=0)
        allowed = _NOISE + _RELATIVE_NOISE * second.std(1) + _NOISE_TIMES_SIDE / np.maximum(side, 4 * GRID)
        found[some] = np.where(np.abs(gap.mean(1)) <= _MOST_SHIFT, gap.std(1) / allowed, np.inf)
    return found


def _levels(fingerprints: np.ndarray) -> np.ndarray:
    low, high = fingerprints["low"][:, None], fingerprints["high"][:, None]
    return low + fingerprints["cells"] * ((high - low) / 255)
