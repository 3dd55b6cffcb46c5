"""The images and pages of items: looked at before any model loads, and made ready when a request needs them."""

import itertools
import math
from functools import partial

import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import Runner, shares
from jori.infra.storage import File
from jori.schemas.evaluate import PageSettings
from jori.schemas.pdf import RenderSettings
from jori.tasks.data.images.check import MAX_BYTES
from jori.tasks.data.images.find import inspect_image
from jori.tasks.data.images.load import clean_image, is_too_thin, load_image, resized_jpeg
from jori.tasks.data.pdf.render import Rendered, render_pages
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.evaluation.items import Item, Shown

_BYTES_PER_TASK = 256 << 20


def inspect_images(runner: Runner, items: list[Item], pages: PageSettings) -> list[Item]:
    files = list(dict.fromkeys((file, item.kind == "document") for item in items for file in item.files))
    tasks = shares(files, lambda job: job[0].size, _BYTES_PER_TASK, runner.workers)
    looks = itertools.chain(*runner.map("images", partial(_inspect_files, pages), tasks))
    seen = {file: look for (file, _), look in zip(files, looks, strict=True)}
    if bad := [file for file, look in seen.items() if isinstance(look, str)]:
        user = next(item for item in items if bad[0] in item.files)
        raise UserError(
            f"{len(bad):,} of the images or PDFs cannot be used, such as {bad[0].path} in row {user.source_row:,} of "
            f"{user.source_file}: {seen[bad[0]]}"
        )
    shown = {file: look for file, look in seen.items() if isinstance(look, list)}
    return [item._replace(shown=[image for file in item.files for image in shown[file]]) for item in items]


def _inspect_files(pages: PageSettings, files: list[tuple[File, bool]]) -> list[list[Shown] | str]:
    def look(pair: tuple[File, bool]) -> list[Shown] | str:
        file, is_pdf = pair
        try:
            return _pages(file, pages) if is_pdf else [_image(file)]
        except BadRow as bad:
            return bad.detail

    return storage.overlapped(files[0][0].path, look, files)


def _image(file: File) -> Shown:
    look = inspect_image(storage.read(file.path, 0, min(file.size, MAX_BYTES + 1)), file.path)
    if look.problem or not (look.hash and look.width and look.height) or is_too_thin(look.width, look.height):
        raise BadRow("bad_image", f"{look.problem or 'extreme_aspect'}.")
    return Shown(file, look.hash, look.width, look.height)


def _pages(file: File, pages: PageSettings) -> list[Shown]:
    count = _render(file, 1, 0, pages).page_count
    if not count:
        raise BadRow("no_pages", "It has no pages.")
    digest = xxhash.xxh3_128_hexdigest(storage.read(file.path))
    return [Shown(file, f"{digest} {page} {pages.longest_side}", page=page) for page in range(1, count + 1)][
        : pages.most
    ]


def _render(file: File, first: int, count: int, pages: PageSettings) -> Rendered:
    settings = RenderSettings.model_validate({"longest_side": pages.longest_side})
    return render_pages(Part("pdf", (file.path,), (file,)), first, count, settings, False)


def prepared(shown: Shown, frame: tuple[int, int] | None, max_pixels: int | None, pages: PageSettings) -> bytes:
    """At the size `frame`, or else within `max_pixels`. An image that needs no change keeps its bytes."""
    content = _page(shown.file, shown.page, pages) if shown.page else storage.read(shown.file.path)
    try:
        if not frame and (not max_pixels or 0 < shown.width * shown.height <= max_pixels):
            return content if shown.page else clean_image(content)[0]
        image = load_image(content)
    except MemoryError:
        raise
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        raise UserError(f"{shown.file.path} cannot be decoded. Replace it, and run the same command.") from None
    scale = min(math.sqrt((max_pixels or 0) / (image.width * image.height)), 1)
    return resized_jpeg(image, frame or (max(int(image.width * scale), 1), max(int(image.height * scale), 1)))


def _page(file: File, number: int, pages: PageSettings) -> bytes:
    try:
        (page,) = _render(file, number, 1, pages).pages
        if page.problem:
            raise BadRow(page.problem, f"{page.problem}.")
    except BadRow as bad:
        raise UserError(f"Page {number} of {file.path} cannot be rendered: {bad.detail}") from None
    return page.jpeg
