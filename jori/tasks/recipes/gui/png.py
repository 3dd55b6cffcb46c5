"""Decodes the PNGs that screenshots come as, several times faster than Pillow, which takes all others."""

from collections.abc import Iterator
from struct import Struct

import numpy as np
from isal import igzip_lib

from jori.tasks.data.text.compiled import helper, kernel

_HEADER = Struct(">II5s")
_CHUNK = Struct(">I4s")
_CHANNELS = {b"\x08\x02\0\0\0": 3, b"\x08\x06\0\0\0": 4}  # RGB and RGBA, of 8 bits and not interlaced
_BAND_BYTES = 1 << 17  # stays in the processor's cache
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)


class Unusual(Exception):
    """The file is for Pillow to decode, or to refuse."""


def packed_rows(content: bytes) -> bytes | None:
    """The pixel data, if the file is whole and only dates follow: other metadata there could turn the image."""
    view, position, closed = memoryview(content), 8, False
    pieces: list[memoryview] = []
    while position + 12 <= len(content):
        length, kind = _CHUNK.unpack_from(content, position)
        body = view[position + 8 : position + 8 + length]
        position += 12 + length
        if kind == b"IEND":
            return b"".join(pieces)
        if kind == b"IDAT" and not closed:
            pieces.append(body)
        elif pieces:
            closed = True
            if kind != b"tIME" and (kind != b"tEXt" or body[:5] != b"date:"):
                break
    return None


def rgb_bands(content: bytes, packed: bytes) -> Iterator[np.ndarray]:
    """Its rows on white, a few at a time, each as 3 × width bytes. A band lasts until the next is taken."""
    width, height, layout = _HEADER.unpack_from(content, 16)
    if content[12:16] != b"IHDR" or layout not in _CHANNELS:
        raise Unusual
    stride = width * _CHANNELS[layout]
    band_rows = max(1, _BAND_BYTES // stride)
    rows = np.zeros((band_rows + 1, stride), np.uint8)  # the first is the row above the band
    rgb = rows[1:] if stride == 3 * width else np.empty((band_rows, 3 * width), np.uint8)
    stream = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)
    try:
        for top in range(0, height, band_rows):
            count = min(band_rows, height - top)
            filtered = np.frombuffer(stream.decompress(b"" if top else packed, count * (stride + 1)), np.uint8)
            if len(filtered) != count * (stride + 1):
                raise Unusual
            if not _unfilter(filtered.reshape(count, -1), rows, _CHANNELS[layout]):
                raise Unusual
            if stride != 3 * width:
                _on_white(rows[1 : count + 1].reshape(-1), rgb.reshape(-1))
            yield rgb[:count]
            rows[0] = rows[count]
        # The checksum comes after the last row.
        if not stream.eof and (stream.decompress(b"", 1) or not stream.eof):
            raise Unusual
    except (igzip_lib.IsalError, EOFError):  # type: ignore[misc]  # its stub calls the class an instance
        raise Unusual from None


@kernel
def count_greys(rgb: np.ndarray, counts: np.ndarray) -> None:
    """Adds a band to a histogram of 256 greys, weighed as Pillow's convert("L") does."""
    greys = np.empty(rgb.shape[1] // 3, np.uint8)
    # Neighbours are mostly alike, and would wait on each other at a single counter.
    lanes = np.zeros((8, 264), np.int32)
    for y in range(len(rgb)):
        row = rgb[y]
        for x in range(len(greys)):
            weighed = 19595 * row[3 * x] + 38470 * row[3 * x + 1] + 7471 * row[3 * x + 2] + 0x8000
            greys[x] = np.uint32(weighed) >> 16
        for group in range(len(greys) // 8):
            for lane in range(8):
                lanes[lane, greys[8 * group + lane]] += 1
        for x in range(len(greys) // 8 * 8, len(greys)):
            lanes[0, greys[x]] += 1
    for lane in range(8):
        for grey in range(256):
            counts[grey] += lanes[lane, grey]


@kernel
def _on_white(rgba: np.ndarray, rgb: np.ndarray) -> None:
    for pixel in range(len(rgba) // 4):
        alpha = rgba[4 * pixel + 3]
        for channel in range(3):
            blended = np.uint16(255 * (255 - alpha) + rgba[4 * pixel + channel] * alpha + 128)
            rgb[3 * pixel + channel] = np.uint16(blended + (blended >> 8)) >> 8


@kernel
def _unfilter(filtered: np.ndarray, rows: np.ndarray, channels: int) -> bool:
    """Fills `rows` from the second on. False if a row names no known filter."""
    for y in range(len(filtered)):
        kind, line, above, row = filtered[y, 0], filtered[y, 1:], rows[y], rows[y + 1]
        if kind > _PAETH:
            return False
        if kind == _NONE:
            for at in range(len(row)):
                row[at] = line[at]
        elif kind == _UP:
            for at in range(len(row)):
                row[at] = line[at] + above[at]
        # Each call is compiled for its own constants.
        elif kind == _SUB and channels == 3:
            _from_left(_SUB, 3, line, above, row)
        elif kind == _SUB:
            _from_left(_SUB, 4, line, above, row)
        elif kind == _PAETH and channels == 3:
            _from_left(_PAETH, 3, line, above, row)
        elif kind == _PAETH:
            _from_left(_PAETH, 4, line, above, row)
        else:
            _from_left(_AVERAGE, channels, line, above, row)
    return True


@helper
def _from_left(kind: int, channels: int, line: np.ndarray, above: np.ndarray, row: np.ndarray) -> None:
    """The filters that need the pixel to the left, which is kept in variables: reading it back would stall."""
    red = green = blue = alpha = 0
    corner_red = corner_green = corner_blue = corner_alpha = 0
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)  # an unsigned index needs no check for wrapping
    for pixel in range(len(row) // channels):
        at = np.uint64(pixel * channels)
        red = (line[at] + _predicted(kind, red, above[at], corner_red)) & 255
        green = (line[at + one] + _predicted(kind, green, above[at + one], corner_green)) & 255
        blue = (line[at + two] + _predicted(kind, blue, above[at + two], corner_blue)) & 255
        corner_red, corner_green, corner_blue = above[at], above[at + one], above[at + two]
        row[at], row[at + one], row[at + two] = red, green, blue
        if channels == 4:
            alpha = (line[at + three] + _predicted(kind, alpha, above[at + three], corner_alpha)) & 255
            corner_alpha, row[at + three] = above[at + three], alpha


@helper
def _predicted(kind: int, left: int, above: int, corner: int) -> int:
    if kind == _SUB:
        return left
    if kind == _AVERAGE:
        return (left + above) >> 1
    if left == corner:
        return above
    from_left, from_above, from_corner = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
    nearer = above if from_above <= from_corner else corner
    return left if from_left <= min(from_above, from_corner) else nearer
