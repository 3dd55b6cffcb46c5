"""Whether a file is a usable image, and its size, with as little decoding as possible.

A JPEG, PNG, WebP or GIF is first scanned as a container, without decoding a pixel.
Each scan returns (width, height, whole), the size being upright if the file is whole. A scan only ever vouches for a
file: `whole` is false for anything cut or merely unusual, and a full decode then decides. A scan that runs off the
end of the data raises IndexError or struct.error.
"""

import re
import struct
from collections.abc import Callable
from struct import Struct
from typing import NamedTuple

from isal.isal_zlib import crc32
from PIL import Image

from jori.tasks.data.images.formats import (
    MAX_BYTES,
    MAX_PIXELS,
    SIDEWAYS,
    exif_orientation,
    image_orientation,
    open_image,
    sniff_format,
)

Scan = tuple[int, int, bool]

_XMP_SIDEWAYS = re.compile(rb'tiff:Orientation(?:="|>)[5-8]')

_JPEG_FRAME = Struct(">BHHB")
_JPEG_END = b"\xff\xd9"
_JPEG_MAX_PADDING = 4096
_JPEG_MAX_STRAY_BYTES = 8
_JPEG_MAX_SIDE = 65_500

_PNG_HEADER = Struct(">I4sII5s")
_PNG_CHUNK = Struct(">I4s")
_PNG_CRC = Struct(">I")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_PNG_DEPTHS_BY_COLOUR = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
_PNG_LAYOUTS = frozenset(
    bytes((depth, colour, 0, 0, interlace))
    for colour, depths in _PNG_DEPTHS_BY_COLOUR.items()
    for depth in depths
    for interlace in (0, 1)
)
# Pillow refuses a file whose metadata inflates past 1 MiB.
_PNG_MAX_PACKED_METADATA = 32 * 1024

_RIFF_CHUNK = Struct("<4sI")
_VP8_HEADER = Struct("<HB3sHH")
_VP8L_HEADER = Struct("<BI")
# A flat last corner encodes as dozens of zeros. A longer run may be a download that stopped in a preallocated file.
_WEBP_ZERO_TAIL = bytes(128)

_GIF_SCREEN = Struct("<HHB")
_GIF_FRAME = Struct("<HHHHB")


def _upright(width: int, height: int, exif: bytes, xmp: bytes) -> Scan:
    orientation = exif_orientation(exif) if exif else 0
    if orientation in SIDEWAYS:
        return height, width, True
    return width, height, orientation is not None and not (xmp and _XMP_SIDEWAYS.search(xmp))


def is_cut_and_padded(data: bytes) -> bool:
    """A JPEG whose download stopped in a preallocated file. Decoders take its zeros for pixels, and report nothing."""
    return (
        data.startswith(b"\xff\xd8") and data.endswith(bytes(256)) and data.rfind(_JPEG_END) < data.rfind(b"\xff\xda")
    )


def _nearly_ends_jpeg(data: bytes, first_scan: int) -> bool:
    tail = data[max(first_scan, len(data) - _JPEG_MAX_PADDING) :].rstrip(b"\0")
    return _JPEG_END in tail[-2 - _JPEG_MAX_STRAY_BYTES :]


def _scan_jpeg(data: bytes) -> Scan:
    width = height = 0
    exif = xmp = b""
    has_tables = False
    position = 2
    # Stepping from segment to segment passes over thumbnails, which hold a size and an end marker of their own.
    while data[position] == 0xFF:
        marker = data[position + 1]
        body = position + 4
        position += 2 + (data[position + 2] << 8 | data[position + 3])
        if marker == 0xC4:  # Huffman tables
            continue
        if marker == 0xDB:  # quantisation tables
            has_tables = True
        elif marker == 0xDA:  # the first scan
            ended = data.endswith(_JPEG_END, position) or _nearly_ends_jpeg(data, position)
            if ended and has_tables and 0 < width <= _JPEG_MAX_SIDE and 0 < height <= _JPEG_MAX_SIDE:
                return _upright(width, height, exif, xmp)
            break
        elif 0xC0 <= marker <= 0xC2 and not width:  # a baseline, extended or progressive frame
            bits, height, width, channels = _JPEG_FRAME.unpack_from(data, body)
            if bits != 8 or channels not in (1, 3, 4):
                break
        elif marker == 0xE1:
            if data.startswith(b"Exif\0\0", body):
                exif += data[body + 6 : position]
            else:
                xmp += data[body:position]
        elif not (0xE0 <= marker <= 0xEF or marker in (0xDD, 0xFE)):  # metadata, restart interval, comment
            break
    return width, height, False


def _scan_png(data: bytes) -> Scan:
    length, kind, width, height, layout = _PNG_HEADER.unpack_from(data, 8)
    if length != 13 or kind != b"IHDR":
        return 0, 0, False
    if not (width and height and layout in _PNG_LAYOUTS and data.endswith(_PNG_END)):
        return width, height, False
    view = memoryview(data)
    exif = xmp = b""
    has_pixels = False
    position, last = 8, len(data) - len(_PNG_END)
    while position < last:
        length, kind = _PNG_CHUNK.unpack_from(data, position)
        body = position + 8
        end = body + length
        if end > last or crc32(view[position + 4 : end]) != _PNG_CRC.unpack_from(data, end)[0]:
            return width, height, False
        position = end + 4
        if kind == b"IDAT":
            has_pixels = True
        elif kind == b"eXIf":
            exif = data[body:end]
        elif kind in (b"iTXt", b"tEXt", b"zTXt", b"iCCP"):
            text = data[body:end]
            name_end = text.find(0)
            packed = kind in (b"zTXt", b"iCCP") or (kind == b"iTXt" and text[name_end + 1] != 0)
            is_xmp = text.startswith(b"XML:com.adobe.xmp\0")
            hides_orientation = (is_xmp and packed) or text.startswith((b"Raw profile type exif\0", b"exif\0"))
            if hides_orientation or (packed and length > _PNG_MAX_PACKED_METADATA):
                return width, height, False
            if is_xmp:
                xmp += text
    if position != last or not has_pixels:
        return width, height, False
    return _upright(width, height, exif, xmp)


def _webp_frame_size(data: bytes, kind: bytes, body: int, length: int) -> tuple[int, int]:
    if kind == b"VP8L":
        signature, bits = _VP8L_HEADER.unpack_from(data, body)
        if signature == 0x2F and bits >> 29 == 0:
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    elif kind == b"VP8 ":
        low, high, signature, width, height = _VP8_HEADER.unpack_from(data, body)
        is_shown_key_frame = low & 0x19 == 0x10
        first_partition_length = (high << 16 | low) >> 5
        if signature == b"\x9d\x01\x2a" and is_shown_key_frame and first_partition_length < length:
            return width & 0x3FFF, height & 0x3FFF
    return 0, 0


def _scan_webp(data: bytes) -> Scan:
    total = len(data)
    kind, length = _RIFF_CHUNK.unpack_from(data, 12)
    complete = _RIFF_CHUNK.unpack_from(data)[1] + 8 == total and not data.endswith(_WEBP_ZERO_TAIL)
    if kind != b"VP8X":
        width, height = _webp_frame_size(data, kind, 20, length)
        return width, height, complete and width * height > 0 and 20 + length + (length & 1) == total

    flags = data[20]
    width, height = int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if not complete or length != 10:
        return width, height, False
    exif = xmp = b""
    has_pixels = False
    position = 30
    while position < total:
        kind, length = _RIFF_CHUNK.unpack_from(data, position)
        body = position + 8
        position = body + length + (length & 1)
        if kind in (b"VP8 ", b"VP8L"):
            has_pixels = _webp_frame_size(data, kind, body, length) == (width, height)
        # Decoders ignore a chunk that the flags do not announce.
        elif kind == b"EXIF" and flags & 0x08:
            exif = exif or data[body : body + length]
        elif kind == b"XMP " and flags & 0x04:
            xmp += data[body : body + length]
        elif kind == b"ANMF" and flags & 0x02:
            has_pixels = True
        elif kind not in (b"ALPH", b"ICCP", b"ANIM", b"PSAI"):
            return width, height, False
    if position != total or not has_pixels:
        return width, height, False
    return _upright(width, height, exif, xmp)


def _skip_gif_palette(position: int, flags: int) -> int:
    return position + (6 << (flags & 7)) if flags & 0x80 else position


def _skip_gif_blocks(data: bytes, position: int) -> int:
    while length := data[position]:
        position += length + 1
    return position + 1


def _scan_gif(data: bytes) -> Scan:
    width, height, flags = _GIF_SCREEN.unpack_from(data, 6)
    position = _skip_gif_palette(13, flags)
    while data[position] == 0x21:  # an extension
        position = _skip_gif_blocks(data, position + 2)
    if data[position] != 0x2C or not data.endswith(b"\0;"):
        return width, height, False
    left, top, frame_width, frame_height, flags = _GIF_FRAME.unpack_from(data, position + 1)
    pixels = _skip_gif_palette(position + 10, flags)
    fits = 0 < frame_width <= width - left and 0 < frame_height <= height - top
    has_pixels = 2 <= data[pixels] <= 8 and data[pixels + 1] > 0
    # Only the first frame is ever used, so only it has to be whole.
    return width, height, fits and has_pixels and data[_skip_gif_blocks(data, pixels + 1)] in b"!,;"


SCANS: dict[str, Callable[[bytes], Scan]] = {"jpg": _scan_jpeg, "png": _scan_png, "webp": _scan_webp, "gif": _scan_gif}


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
