"""What PDFium knows of a page: its glyphs, rules and figures, in points from the top left. Runs in the child."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

_LINE_END_HYPHEN = 2
_LEVEL = 0.5  # points that the ends of a rule may differ by


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)


class Style(NamedTuple):
    font: str
    size: float
    plain: bool  # upright and visible


class Glyph(NamedTuple):
    character: str  # U+FFFD if the font does not say
    left: float
    right: float
    baseline: float
    style: Style
    spaced: bool = False  # a space follows it


class Layout:
    """Each part is worked out when it is first wanted, as a single figure settles most pages."""

    def __init__(self, page: pypdfium2.PdfPage, layer: pypdfium2.PdfTextPage) -> None:
        self._page, self._layer = page, layer
        self._left, bottom, right, self._top = page.get_bbox()
        self.width, self.height = right - self._left, self._top - bottom
        self.turned = page.get_rotation() != 0

    def shapes(self) -> Iterator[tuple[Box, bool]]:
        """All that is not text, and whether it is a rule: a level or upright straight edge."""
        return self._shapes(None, pypdfium2.PdfMatrix(1, 0, 0, -1, -self._left, self._top))

    def _shapes(self, form: Any, to_page: pypdfium2.PdfMatrix) -> Iterator[tuple[Box, bool]]:
        count, get = (
            (raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
            if form
            else (raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject)
        )
        holder = form or self._page.raw
        for index in range(count(holder)):
            shape = get(holder, index)
            kind = raw.FPDFPageObj_GetType(shape)
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                continue
            own = raw.FS_MATRIX()
            raw.FPDFPageObj_GetMatrix(shape, own)
            placed = pypdfium2.PdfMatrix.from_raw(own).multiply(to_page)
            if kind == raw.FPDF_PAGEOBJ_FORM:
                yield from self._shapes(shape, placed)
            elif kind == raw.FPDF_PAGEOBJ_PATH and (rules := _rules(shape, placed)) is not None:
                yield from ((rule, True) for rule in rules)
            else:
                bounds = [ctypes.c_float() for _ in range(4)]
                raw.FPDFPageObj_GetBounds(shape, *bounds)
                yield Box(*to_page.on_rect(*(bound.value for bound in bounds))), False

    def glyphs(self) -> list[Glyph]:
        layer = self._layer.raw
        box, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
        styles: dict[bytes, Style] = {}
        glyphs: list[Glyph] = []
        for index in range(raw.FPDFText_CountChars(layer)):
            code = raw.FPDFText_GetUnicode(layer, index)
            character = "-" if code == _LINE_END_HYPHEN else chr(min(code, sys.maxunicode))
            if character.isspace():
                if glyphs and character not in "\r\n":
                    glyphs[-1] = glyphs[-1]._replace(spaced=True)
                continue
            if raw.FPDFText_HasUnicodeMapError(layer, index):
                character = "\ufffd"
            run = raw.FPDFText_GetTextObject(layer, index)
            if not (style := styles.get(bytes(run))):
                style = styles[bytes(run)] = _style(layer, index, run)
            raw.FPDFText_GetLooseCharBox(layer, index, box)
            raw.FPDFText_GetCharOrigin(layer, index, x, y)
            glyphs.append(Glyph(character, x.value - self._left, box.right - self._left, self._top - y.value, style))
        return glyphs


def _style(layer: Any, index: int, run: Any) -> Style:
    matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(128)
    raw.FPDFText_GetMatrix(layer, index, matrix)
    raw.FPDFText_GetFontInfo(layer, index, name, len(name), None)
    size = raw.FPDFText_GetFontSize(layer, index)
    upright = matrix.a * size > 0 and matrix.d * size > 0 and abs(matrix.b) < abs(matrix.a) / 100
    visible = raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
    return Style(name.value.decode(errors="replace"), round(size * matrix.d, 1), upright and visible)


def _rules(path: Any, to_page: pypdfium2.PdfMatrix) -> list[Box] | None:
    """None for a path with a curve or a slope."""
    rules = []
    x, y = ctypes.c_float(), ctypes.c_float()
    before = (0.0, 0.0)
    for index in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        point = to_page.on_point(x.value, y.value)
        kind = raw.FPDFPathSegment_GetType(segment)
        if kind != raw.FPDF_SEGMENT_MOVETO:
            (left, right), (top, bottom) = sorted((before[0], point[0])), sorted((before[1], point[1]))
            if kind != raw.FPDF_SEGMENT_LINETO or min(right - left, bottom - top) > _LEVEL:
                return None
            rules.append(Box(left, top, right, bottom))
        before = point
    return rules
