"""A multi-page TIFF, as scanners and fax machines write them, is a document of its own."""

import io
import re
from typing import IO, Literal

from PIL.TiffImagePlugin import TiffImageFile

from jori.infra import storage
from jori.tasks.images.formats import MAX_PIXELS, sniff_format
from jori.tasks.readers.records import BadRow

_ENDING = re.compile(r"\.tiff?$", re.IGNORECASE)


def has_several_pages(file: storage.File) -> bool:
    """Whether the first directory links to another. Pillow could tell, but would take a failing store for bad data."""
    if not _ENDING.search(file.path):
        return False
    with storage.open_file(file) as stream:
        header = stream.read(16)
        if sniff_format(header) != "tiff":
            return False
        order: Literal["little", "big"] = "little" if header.startswith(b"II") else "big"
        link_bytes, count_bytes, entry_bytes = (8, 8, 20) if b"+" in header[:4] else (4, 2, 12)

        def number_at(offset: int, size: int) -> int:
            stream.seek(min(offset, file.size))
            return int.from_bytes(stream.read(size), order)

        directory = int.from_bytes(header[link_bytes : 2 * link_bytes], order)
        return number_at(directory + count_bytes + entry_bytes * number_at(directory, count_bytes), link_bytes) > 0


def count_pages(stream: IO[bytes]) -> int:
    try:
        stream.seek(0)
        return TiffImageFile(stream).n_frames
    except Exception:  # Pillow raises a dozen unrelated types on bad data.
        raise BadRow("broken_tiff", "The list of the file's pages is damaged.") from None


def page_file(stream: IO[bytes], number: int) -> bytes | None:
    """One page as an uncompressed TIFF, or None if it cannot be decoded."""
    file = io.BytesIO()
    try:
        stream.seek(0)
        image = TiffImageFile(stream)
        image.seek(number - 1)
        if image.width * image.height > MAX_PIXELS:
            return None
        across, down = image.info.get("dpi", (1, 1))
        page = image.copy()
        if 1.5 * down < across < 2.5 * down:  # a fax's pixels are twice as high as wide
            page = page.resize((page.width, 2 * page.height))
        page.save(file, "TIFF", compression="raw")
    except Exception:
        return None
    return file.getvalue()
