"""Removes metadata from a JPEG, PNG or WebP file by copying only what decoding needs. No pixel is encoded again.

A colour profile stays, since viewers need it to show the right colours.
"""

import re
import struct
import zlib
from collections.abc import Iterator

from jori.tasks.data.images.formats import sniff_format

# Within compressed data, 0xFF is followed by a zero or a restart marker. Further 0xFF bytes are padding.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_JPEG_FIRST_SEGMENT, _JPEG_END, _JPEG_SCAN = 0xC0, 0xD9, 0xDA
_JPEG_WITHOUT_LENGTH = (0x01, 0xD8)
_JPEG_JFIF, _JPEG_EXIF, _JPEG_ICC, _JPEG_ADOBE = 0xE0, 0xE1, 0xE2, 0xEE

_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# Pixels, transparency, colour space and pixel size. Without its own chunks, an animation is its first frame.
_PNG_KEPT = frozenset(b"IHDR PLTE IDAT tRNS gAMA cHRM sRGB iCCP cICP sBIT bKGD pHYs".split())

_WEBP_KEPT = frozenset({b"VP8X", b"ICCP", b"ANIM", b"ANMF", b"ALPH", b"VP8 ", b"VP8L"})
_WEBP_EXIF_FLAG, _WEBP_XMP_FLAG = 0x08, 0x04
_WEBP_FRAME_HEADER_BYTES = 16


def strip_metadata(data: bytes, orientation: int = 1) -> bytes:
    """Any orientation but upright is written as the only EXIF tag.

    Raises ValueError for another format, or a file that cannot be taken apart.
    """
    exif = b"" if orientation == 1 else struct.pack(">4sIHHHIHxxI", b"MM\0*", 8, 1, 0x0112, 3, 1, orientation, 0)
    strip = {"jpg": _strip_jpeg, "png": _strip_png, "webp": _strip_webp}.get(sniff_format(data))
    if strip is None:
        raise ValueError("not a JPEG, PNG or WebP image")
    try:
        return b"".join(strip(data, exif))
    except (IndexError, struct.error):
        raise ValueError("the file is cut short") from None


def _strip_jpeg(data: bytes, exif: bytes) -> Iterator[bytes]:
    """Stops at the first end marker, before an MPO's further frames or a motion photo's video."""
    yield data[:2]
    position, in_scan = 2, False
    while match := _JPEG_MARKER.search(data, position):
        start, marker = match.start(), match[0][1]
        if in_scan:  # anywhere else, decoders skip what stands between segments
            yield data[position:start].rstrip(b"\xff")
        if marker == _JPEG_END:
            yield match[0]
            return
        position, in_scan = match.end(), marker == _JPEG_SCAN
        if marker in _JPEG_WITHOUT_LENGTH:
            continue
        if marker < _JPEG_FIRST_SEGMENT:
            raise ValueError("the JPEG has a reserved marker")
        position += max(struct.unpack_from(">H", data, position)[0], 2)
        if exif and marker != _JPEG_JFIF:
            yield _jpeg_segment(_JPEG_EXIF, b"Exif\0\0" + exif)
            exif = b""
        if marker < _JPEG_JFIF:
            yield data[start:position]
        elif body := _needed_for_decoding(marker, data[start + 4 : position]):
            yield _jpeg_segment(marker, body)
    raise ValueError("the JPEG has no end marker")


def _needed_for_decoding(marker: int, body: bytes) -> bytes:
    """Decoders tell YCbCr from RGB by the JFIF and Adobe headers. The former may end in a thumbnail."""
    if marker == _JPEG_JFIF and body.startswith(b"JFIF\0") and len(body) >= 14:
        return body[:12] + b"\0\0"
    if marker == _JPEG_ADOBE and body.startswith(b"Adobe") and len(body) >= 12:
        return body[:12]
    return body if marker == _JPEG_ICC and body.startswith(b"ICC_PROFILE\0") else b""


def _jpeg_segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _strip_png(data: bytes, exif: bytes) -> Iterator[bytes]:
    yield data[:8]
    position = 8
    while position < len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        end = position + length + 12
        if kind == b"IEND":
            break
        if end > len(data):
            raise ValueError("the PNG ends within a chunk")
        if kind in _PNG_KEPT:
            yield data[position:end]
        if kind == b"IHDR" and exif:
            yield struct.pack(">I", len(exif)) + b"eXIf" + exif + struct.pack(">I", zlib.crc32(b"eXIf" + exif))
        position = end
    yield _PNG_END


def _strip_webp(data: bytes, exif: bytes) -> Iterator[bytes]:
    (size,) = struct.unpack_from("<I", data, 4)
    chunks = bytearray().join(_webp_chunks(data[12 : size + 8]))
    if exif:  # only a file that starts with VP8X can have had an orientation
        chunks[8] |= _WEBP_EXIF_FLAG
        chunks += _riff_chunk(b"EXIF", exif)
    yield _riff_chunk(b"RIFF", b"WEBP" + chunks)


def _webp_chunks(data: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(data):
        kind, length = struct.unpack_from("<4sI", data, position)
        body = data[position + 8 : position + 8 + length]
        if len(body) < length:
            raise ValueError("the WebP ends within a chunk")
        position += 8 + length + length % 2
        if kind == b"VP8X":
            body = bytes([body[0] & ~(_WEBP_EXIF_FLAG | _WEBP_XMP_FLAG)]) + body[1:]
        elif kind == b"ANMF":
            body = body[:_WEBP_FRAME_HEADER_BYTES] + b"".join(_webp_chunks(body[_WEBP_FRAME_HEADER_BYTES:]))
        if kind in _WEBP_KEPT:
            yield _riff_chunk(kind, body)
        if kind in (b"VP8 ", b"VP8L", b"ANMF"):  # the first frame is whole
            return


def _riff_chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(body)) + body + b"\0" * (len(body) % 2)
