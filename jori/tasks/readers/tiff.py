"""The frames of a multi-page TIFF, each as a file that a browser shows."""

import io
import struct
import zlib
from collections.abc import Iterator

from PIL.TiffImagePlugin import TiffImageFile

from jori.tasks.images.formats import MAX_PIXELS

# A frame that cannot be had becomes a stand-in, which the image stage drops with the right reason.
_BROKEN = b"II*\0"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def frames(content: bytes, count: int) -> Iterator[bytes]:
    image = None
    for number in range(count):
        try:
            image = image or TiffImageFile(io.BytesIO(content))
            image.seek(number)
            frame = _empty_png(*image.size) if image.width * image.height > MAX_PIXELS else _encoded(image)
        except Exception:  # Pillow raises a dozen unrelated types on bad data.
            image, frame = None, _BROKEN
        yield frame


def _encoded(image: TiffImageFile) -> bytes:
    file = io.BytesIO()
    # A JPEG has lost detail already, and would grow severalfold as a PNG.
    if image.info.get("compression") in ("jpeg", "tiff_jpeg"):
        image.convert("RGB").save(file, "JPEG", quality=95, subsampling=0)
    else:
        # Pillow leaves the profile of an earlier frame in `info`.
        pixels = image if image.mode in _PNG_MODES else image.convert("RGB")
        pixels.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()


def _empty_png(width: int, height: int) -> bytes:
    chunks = (b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
