"""The formats that jori admits, and the one place where Pillow is handed untrusted bytes."""

import io
import struct
import warnings
from contextlib import suppress

from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

MAX_PIXELS = 80_000_000
MAX_BYTES = 64 * 2**20

# Pillow warns of each file's odd metadata, which nobody can act on. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", module=r"PIL\.")

# `Image.open` would try every plugin, and the one for EPS runs Ghostscript.
_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "jpg": JpegImagePlugin.JpegImageFile,
    "png": PngImagePlugin.PngImageFile,
    "webp": WebPImagePlugin.WebPImageFile,
    "gif": GifImagePlugin.GifImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
    "tiff": TiffImagePlugin.TiffImageFile,
    "avif": AvifImagePlugin.AvifImageFile,
}
_BMP_HEADER_SIZES = {size.to_bytes(4, "little") for size in (12, 40, 52, 56, 64, 108, 124)}


def sniff_format(data: bytes) -> str:
    """The file extension that the first bytes call for, or "" if they start no admitted format."""
    if data.startswith(b"\xff\xd8\xff"):
        return "jpg"
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "png"
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    if data.startswith(b"BM") and data[14:18] in _BMP_HEADER_SIZES:
        return "bmp"
    if data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "tiff"
    if data[4:8] == b"ftyp":
        brands = data[8 : int.from_bytes(data[:4])]
        if b"avif" in brands or b"avis" in brands:
            return "avif"
    return ""


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Open the first frame without decoding it. Bad data raises whatever Pillow's plugin raises."""
    reader = _READERS.get(sniff_format(data))
    if reader is None:
        raise ValueError("not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image")
    image = reader(io.BytesIO(data))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError(f"{image.width}×{image.height} is more than {MAX_PIXELS:,} pixels")
    return image


SIDEWAYS = frozenset({5, 6, 7, 8})

_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_TAG = int(ExifTags.Base.Orientation)
_SHORT = 3


def exif_orientation(exif: bytes) -> int | None:
    """The orientation in an EXIF block: 0 if it states none, None if the block is too unusual to tell."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = _BYTE_ORDERS.get(exif[:4])
    if order is None:
        return None
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, directory)
        layout = order + "HHIH2x"
        for position in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind, count, value = struct.unpack_from(layout, exif, position)
            if tag == _TAG:
                return value if kind == _SHORT and count == 1 else None
    except struct.error:
        return None
    return 0


def image_orientation(image: Image.Image) -> int:
    """The orientation of a decoded image, from EXIF or else XMP. Unreadable metadata means upright."""
    # Pillow gives up at the first damaged tag. Asking as the header check does keeps the two sizes equal.
    exif = image.info.get("exif")
    orientation = exif_orientation(exif) if isinstance(exif, bytes) else None
    if not orientation:
        with suppress(Exception):
            orientation = int(image.getexif().get(_TAG, 1))
    return orientation if orientation and 1 <= orientation <= 8 else 1
