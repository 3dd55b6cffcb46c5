"""Which way up an image is stored, as EXIF's number from 1 (upright) to 8."""

import struct
from contextlib import suppress

from PIL import ExifTags, Image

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
