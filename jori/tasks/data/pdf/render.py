"""From a document to images of its pages."""

import io
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Literal, NamedTuple, cast

from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from jori.infra import storage
from jori.schemas.pdf import RenderSettings
from jori.tasks.data.images.check import MAX_BYTES, check_image
from jori.tasks.data.images.formats import MAX_PIXELS, sniff_format
from jori.tasks.data.images.load import load_image, thumbnail
from jori.tasks.data.pdf.pixels import RenderedPage, encoded, failed_page, finished_page
from jori.tasks.data.pdf.renderer import Renderer, Request, page_numbers
from jori.tasks.data.readers.records import BadRow, Part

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


MAX_DOCUMENT_BYTES = 2 << 30
_MAX_COPIES = 8
_REQUEST_BYTES = 16 << 20

# The copies have no names, so they go with this process however it ends. The one used last comes last.
_copies: dict[storage.File, IO[bytes]] = {}


@contextmanager
def opened(file: storage.File) -> Iterator[IO[bytes]]:
    """Not thread-safe. A local file that changed meanwhile raises that, in place of whatever came of reading it."""
    if storage.is_remote(file.path):
        _copies[file] = _copies.pop(file) if file in _copies else _download(file)
        yield _copies[file]
        return
    with storage.open_file(file) as stream:
        try:
            yield cast(IO[bytes], stream)
        finally:
            stream.read(0)


def _download(file: storage.File) -> IO[bytes]:
    while _copies and (
        len(_copies) >= _MAX_COPIES or file.size + sum(kept.size for kept in _copies) > MAX_DOCUMENT_BYTES
    ):
        _copies.pop(next(iter(_copies))).close()
    with ExitStack() as on_failure, storage.open_file(file) as stream:
        copy = on_failure.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(stream, copy, _REQUEST_BYTES)
        copy.flush()
        on_failure.pop_all()
    return copy


__all__ = ["Rendered", "RenderedPage", "render_pages", "turned", "warm_up"]

_LOCK = threading.Lock()  # for the renderer and the local copies
_RENDERER = Renderer()


class Rendered(NamedTuple):
    page_count: int
    pages: list[RenderedPage]


def warm_up() -> None:
    with _LOCK:
        _RENDERER.start()


def render_pages(document: Part, first: int, count: int, settings: RenderSettings, text_layer: bool) -> Rendered:
    """`count` pages from `first` on, as far as there are any. A fault of the whole document raises BadRow."""
    request = Request(first, count, settings.longest_side, settings.max_pages, text_layer)
    file = document.files[0]
    if document.kind == "pages" and (len(document.files) > 1 or not has_several_pages(file)):
        numbers = page_numbers(request, len(document.files))
        pages = storage.overlapped(file.path, lambda n: _stored_page(n, document.files[n - 1], request), numbers)
        return Rendered(len(document.files), pages)
    if file.size > MAX_DOCUMENT_BYTES:
        raise BadRow("too_large", f"The file is over the limit of {MAX_DOCUMENT_BYTES >> 30} GiB.")
    with _LOCK, opened(file) as stream:
        if document.kind == "pdf":
            return Rendered(*_RENDERER.render(stream, request, settings.timeout))
        page_count = count_pages(stream)
        numbers = page_numbers(request, page_count)
        return Rendered(page_count, [_image_page(n, page_file(stream, n), request) for n in numbers])


def turned(jpeg: bytes, degrees: int) -> bytes:
    """Clockwise, by a multiple of 90."""
    return encoded(load_image(jpeg).rotate(-degrees, Image.Resampling.NEAREST, expand=True)) if degrees % 360 else jpeg


def _stored_page(number: int, file: storage.File, request: Request) -> RenderedPage:
    if file.size > MAX_BYTES:
        return failed_page(number, "too_large")
    with storage.open_file(file) as stream:
        return _image_page(number, stream.read(), request)


def _image_page(number: int, content: bytes | None, request: Request) -> RenderedPage:
    if content is None:
        return failed_page(number, "broken_page")
    try:
        jpeg = thumbnail(content, request.longest_side)
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        problem = check_image(content).problem
        return failed_page(number, problem if problem and problem != "broken" else "broken_page")
    return finished_page(number, load_image(jpeg), jpeg=jpeg)
