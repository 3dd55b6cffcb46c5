"""A page as a model gets it. The renderer's child imports this, so it uses Pillow alone."""

import functools
import io
from typing import Any, NamedTuple

from PIL import Image, ImageChops, ImageFilter

SHORTEST_SIDE = 28  # Qwen's processors refuse less
_QUALITY = 85

# Blankness is judged on cells of about 2 points, in which grain averages out and a pen stroke does not.
_CELLS_ALONG = 400
_SCANNER_EDGE = 0.025
_MAX_SHADING = 64
_INK = [255 * (contrast > 18) for contrast in range(256)]
_LETTER_RADIUS, _CELLS_PER_LETTER = 2, 7


class RenderedPage(NamedTuple):
    number: int  # from 1
    jpeg: bytes  # empty if there is a problem
    width: int
    height: int
    blank: bool
    text: str  # the raw text layer and the values of form fields
    markdown: str | None  # from the text layer, if that was asked for and is sound
    problem: str | None


def failed_page(number: int, problem: str, text: str = "") -> RenderedPage:
    return RenderedPage(number, b"", 0, 0, False, text, None, problem)


def finished_page(number: int, image: Image.Image, text: str = "", jpeg: bytes | None = None) -> RenderedPage:
    """`jpeg` is the image, if it is encoded already."""
    blank = is_blank(image)
    if min(image.size) < SHORTEST_SIDE:
        paper = Image.new("RGB", (max(image.width, SHORTEST_SIDE), max(image.height, SHORTEST_SIDE)), "white")
        paper.paste(image.convert("RGB"))
        image, jpeg = paper, None
    return RenderedPage(number, jpeg or encoded(image), *image.size, blank, text, None, None)


def encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_QUALITY)
    return file.getvalue()


def is_blank(image: Image.Image) -> bool:
    """No mark as large as a letter. Grain, specks, uneven light and a scanner's dark edges are no marks."""
    across, down = (int(side * _SCANNER_EDGE) for side in image.size)
    inside = (across, down, image.width - across, image.height - down)
    cells = image.reduce(max(1, round(max(image.size) / _CELLS_ALONG)), inside).convert("RGB")
    if any(lightest - darkest > _MAX_SHADING for darkest, lightest in _ranges(cells.reduce(4))):
        return False
    contrast = ImageChops.difference(cells, cells.filter(ImageFilter.BoxBlur(3 * _LETTER_RADIUS)))
    ink = functools.reduce(ImageChops.lighter, contrast.split()).point(_INK)
    ((_, densest),) = _ranges(ink.filter(ImageFilter.BoxBlur(_LETTER_RADIUS)))
    return round(densest / 255 * (2 * _LETTER_RADIUS + 1) ** 2) < _CELLS_PER_LETTER


def _ranges(image: Image.Image) -> list[Any]:
    return [band.getextrema() for band in image.split()]
