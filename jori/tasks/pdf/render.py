"""From a document to images of its pages."""

import threading
from typing import NamedTuple

from PIL import Image

from jori.infra import storage
from jori.schemas.pdf import RenderSettings
from jori.tasks.images.check import MAX_BYTES, check_image
from jori.tasks.images.load import load_image, thumbnail
from jori.tasks.pdf import local_copies, tiff
from jori.tasks.pdf.pixels import RenderedPage, encoded, failed_page, finished_page
from jori.tasks.pdf.renderer import Renderer, Request, page_numbers
from jori.tasks.readers.records import BadRow, Part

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
    if document.kind == "pages" and (len(document.files) > 1 or not tiff.has_several_pages(file)):
        numbers = page_numbers(request, len(document.files))
        pages = storage.overlapped(file.path, lambda n: _stored_page(n, document.files[n - 1], request), numbers)
        return Rendered(len(document.files), pages)
    if file.size > local_copies.MAX_DOCUMENT_BYTES:
        raise BadRow("too_large", f"The file is over the limit of {local_copies.MAX_DOCUMENT_BYTES >> 30} GiB.")
    with _LOCK, local_copies.opened(file) as stream:
        if document.kind == "pdf":
            return Rendered(*_RENDERER.render(stream, request, settings.timeout))
        page_count = tiff.count_pages(stream)
        numbers = page_numbers(request, page_count)
        return Rendered(page_count, [_image_page(n, tiff.page_file(stream, n), request) for n in numbers])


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
