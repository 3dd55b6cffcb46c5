"""A page's own text as Markdown, if the page is plainly one column of text. Runs in the renderer's child."""

import ctypes
import itertools
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import pypdfium2
from PIL import Image, ImageDraw, ImageFilter
from pypdfium2 import raw

from jori.tasks.data.pdf.paragraphs import (
    BULLET,
    Box,
    Glyph,
    Line,
    NeedsReader,
    Style,
    has_mark,
    line_of,
    lines_of,
    to_markdown,
)

_LINE_END_HYPHEN = 2
_LEVEL = 0.5  # points that the ends of a rule may differ by


class Layout:
    """A page's glyphs, rules and figures, in points from the top left.

    Each is worked out when it is first wanted, as a single figure settles most pages.
    """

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
            matrix = raw.FS_MATRIX()
            raw.FPDFPageObj_GetMatrix(shape, matrix)
            placed = pypdfium2.PdfMatrix.from_raw(matrix).multiply(to_page)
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


_MARGIN = 0.12  # of the height, at the top and at the bottom
_LARGEST_LOGO = 0.015  # of the page
_LARGEST_DOT = 6.5  # points
_PAGE_NUMBER = re.compile(r"[-–—]? ?\d{1,3}( ?/ ?\d{1,3})? ?[-–—]?")
# Latin, Hangul, Hanja and the usual signs. Greek and mathematical signs mean formulas; the rest, a broken font.
_EXPECTED = re.compile(
    "[ -~¡-ſﬀ-ﬄ가-힣ㄱ-ㅣ一-鿿\uf900-\ufaff"
    "\u0387\u119e\u30fb\u318d\u2010-\u2027\u2030-\u205e\u3001-\u301c\u3200-\u33ff\uff01-\uff65"
    "₩￦€℃™Ⅰ-ⅻ←-↕⇒⇨∙∼⋅①-⓿■-◿★☆☎☞✓❍-❒❶-➓➢➔]*"
)
_FORMULA_OR_CODE_FONT = re.compile(r"CM(MI|SY|EX|TT)|MSBM|Math|hwpEQ|Mono(?!type)|Courier|Consolas|Menlo")
_LEADER = re.compile(r"([.·…_․‥] ?){5}")
# Distances are in ems, the size of the font.
_CELL_GAP = 2.0
_GUTTER = 0.8
_TIGHTEST_LEADING = 0.95
_RAISED = 0.15
# Levels of grey, and square points.
_CONTRAST = 48
_STRAY_INK = 12


def page_markdown(layout: Layout, image: Image.Image) -> str | None:
    """None leaves the page to the reader, which costs only a call, so any doubt is enough."""
    try:
        rules, logos, dots = _sorted_shapes(layout)
        lines = _with_bullets(lines_of(layout.glyphs()), dots)
        body = [line for line in lines if not _is_furniture(line, lines, layout)]
        _check_characters(body)
        _check_one_column(body)
        _check_rules(body, rules)
        _check_pixels(image, layout, lines, rules + logos + dots)
        return to_markdown(body, layout.width)
    except NeedsReader:
        return None


def _in_margin(top: float, bottom: float, layout: Layout) -> bool:
    return bottom < _MARGIN * layout.height or top > (1 - _MARGIN) * layout.height


def _is_furniture(line: Line, lines: Sequence[Line], layout: Layout) -> bool:
    """A page number, alone or far from a running title. The reader leaves those out too."""
    if not (line is lines[0] or line is lines[-1]) or not _in_margin(line.baseline, line.baseline, layout):
        return False
    if any(0 < abs(other.baseline - line.baseline) < 2 * line.size for other in lines):
        return False
    at_an_end = line.words[0].text.isdigit() or line.words[-1].text.isdigit()
    return bool(_PAGE_NUMBER.fullmatch(line.text)) or (at_an_end and len(_gaps(line, _CELL_GAP)) == 1)


def _sorted_shapes(layout: Layout) -> tuple[list[Box], list[Box], list[Box]]:
    """Rules, logos and dots."""
    if layout.turned:
        raise NeedsReader("the page is turned")
    rules, logos, dots = [], [], []
    for box, is_rule in layout.shapes():
        if is_rule:
            rules.append(box)
        elif max(box.right - box.left, box.bottom - box.top) < _LARGEST_DOT:
            dots.append(box)
        elif _in_margin(box.top, box.bottom, layout) and box.area < _LARGEST_LOGO * layout.width * layout.height:
            logos.append(box)
        else:
            raise NeedsReader("a picture, a drawing or a scan")
    return rules, logos, dots


def _with_bullets(lines: list[Line], dots: Sequence[Box]) -> list[Line]:
    """Browsers draw the bullets of a list."""
    for dot in dots:
        for place, line in enumerate(lines):
            if 0 < line.baseline - dot.top < line.size and 0 < line.left - dot.right < _CELL_GAP * line.size:
                bullet = Glyph("•", dot.left, dot.right, line.baseline, line.glyphs[0].style, spaced=True)
                lines[place] = line_of([bullet, *line.glyphs])
                break
        else:
            raise NeedsReader("a dot that is no bullet")
    return lines


def _check_characters(lines: Sequence[Line]) -> None:
    styles = {glyph.style for line in lines for glyph in line.glyphs}
    if not all(style.plain and style.size >= 4 for style in styles):
        raise NeedsReader("hidden, tiny or sideways text")
    if any(_FORMULA_OR_CODE_FONT.search(style.font) for style in styles):
        raise NeedsReader("formulas or code")
    text = " ".join(line.text[bullet.end() :] if (bullet := BULLET.match(line.text)) else line.text for line in lines)
    if not _EXPECTED.fullmatch(text) or _LEADER.search(text):
        raise NeedsReader("unexpected characters, or a table of contents")
    # A font with a wrong map may give valid characters, but not in a language's proportions.
    hangul, latin = "".join(re.findall("[가-힣]", text)), re.findall("[a-z]", text.lower())
    accented, hanja = len(re.findall("[¡-¶¸-ſ]", text)), len(re.findall("[一-鿿]", text))
    rare_syllables = len(hangul) - len(hangul.encode("iso2022_kr", "ignore").decode("iso2022_kr"))
    vowels = sum(letter in "aeiou" for letter in latin)
    if 2 * (len(hangul) + len(latin)) <= len(text.replace(" ", "")):
        raise NeedsReader("few letters")
    if rare_syllables > len(hangul) / 50 or hanja > len(hangul) or accented > len(text) / 10:
        raise NeedsReader("unlikely letters")
    if len(latin) > max(40, len(hangul)) and not 0.28 < vowels / len(latin) < 0.55:
        raise NeedsReader("unlikely words")


def _gaps(line: Line, ems: float) -> list[tuple[float, float]]:
    words = line.words[1:] if has_mark(line.text) and len(line.words[0].text) <= 4 else line.words
    spans = ((before.box.right, word.box.left) for before, word in itertools.pairwise(words))
    return [(left, right) for left, right in spans if right - left > ems * line.size]


def _check_one_column(lines: Sequence[Line]) -> None:
    for line in lines:
        if _gaps(line, _CELL_GAP):
            raise NeedsReader("cells or columns")
        if any(
            abs(each.baseline - line.baseline) > _RAISED * line.size for each in line.glyphs if each.character.isalnum()
        ):
            raise NeedsReader("superscripts, subscripts or columns")
        for before, glyph in itertools.pairwise(line.glyphs):
            ligature = before.character == "f" and glyph.character in "filt"
            if glyph.left - before.left < 0.1 * before.style.size and not ligature:
                raise NeedsReader("text over text, or an accent that is set apart from its letter")
    for above, line in itertools.pairwise(lines):
        if line.baseline - above.baseline < _TIGHTEST_LEADING * min(line.size, above.size):
            raise NeedsReader("lines that overlap, as those of two columns or of a fraction do")
    gaps = [_gaps(line, _GUTTER) for line in lines]
    for three_lines in zip(gaps, gaps[1:], gaps[2:], strict=False):
        for spans in itertools.product(*three_lines):
            if max(left for left, _ in spans) < min(right for _, right in spans):
                raise NeedsReader("gaps that line up")


def _check_rules(lines: Sequence[Line], rules: Sequence[Box]) -> None:
    """A frame or an underline is harmless."""
    for rule in rules:
        if rule.bottom - rule.top > 3:
            beside = [line for line in lines if rule.top < line.baseline - line.size / 3 < rule.bottom]
            if any(line.left < rule.left - 2 for line in beside) and any(line.right > rule.left + 2 for line in beside):
                raise NeedsReader("a rule between cells")
        elif rule.right - rule.left > 3:
            for line in lines:
                through = 0.15 < (line.baseline - rule.top) / line.size < 0.6
                if through and rule.left < line.right and rule.right > line.left:
                    raise NeedsReader("text that is struck out, or a fraction")


def _check_pixels(image: Image.Image, layout: Layout, lines: Sequence[Line], shapes: Sequence[Box]) -> None:
    """The text must be all that a person sees, and no more: not what is white on white or under a black bar."""
    scale = image.width / layout.width

    def within_reach(pixel: float) -> float:
        return min(max(image.size), max(0, pixel))

    def pixels(box: Box, padding: float = 0) -> tuple[int, int, int, int]:
        left, top = (math.floor(within_reach(scale * side - padding)) for side in box[:2])
        right, bottom = (math.ceil(within_reach(scale * side + padding)) for side in box[2:])
        return left, top, max(left, right), max(top, bottom)

    grey = image.convert("L")
    edges = grey.filter(ImageFilter.FIND_EDGES)
    for line in lines:
        for word in line.words:
            middle = Box(
                word.box.left, line.baseline - 0.6 * line.size, word.box.right, line.baseline - 0.1 * line.size
            )
            if any(map(str.isalnum, word.text)) and not any(edges.crop(pixels(middle)).histogram()[_CONTRAST:]):
                raise NeedsReader("text that cannot be seen")
    eraser = ImageDraw.Draw(edges)
    for box in itertools.chain(shapes, (word.box for line in lines for word in line.words)):
        eraser.rectangle(pixels(box, padding=1 + scale), fill=0)
    eraser.rectangle((0, 0, image.width - 1, image.height - 1), outline=0)  # the filter leaves the border as it was
    if sum(edges.histogram()[_CONTRAST:]) > _STRAY_INK * scale**2:
        raise NeedsReader("ink that the text does not account for")
