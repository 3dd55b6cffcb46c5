"""One page of a PDF, drawn by PDFium and checked for what PDFium leaves out without a word. Runs in the child."""

import ctypes
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pypdfium2
from pypdfium2 import raw

from jori.tasks.data.pdf.layout import Layout
from jori.tasks.data.pdf.pixels import RenderedPage, failed_page, finished_page
from jori.tasks.data.pdf.text_layer import page_markdown

# PDFium brings its own Latin fonts. For other scripts, a font that the file lacks has to be on the machine.
_OTHER_SCRIPTS = re.compile(r"[^\W\d\x00-\u058f\u1d00-\u2e7f\ufb00-\ufb06]+")
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_LINE_END_HYPHEN = "\ufffe"


def draw_page(document: pypdfium2.PdfDocument, number: int, longest_side: int, text_layer: bool) -> RenderedPage:
    try:
        with closing(_load(document, number)) as page:
            return _draw(page, number, longest_side, text_layer)
    except pypdfium2.PdfiumError:
        return failed_page(number, "broken_page")


def _load(document: pypdfium2.PdfDocument, number: int) -> pypdfium2.PdfPage:
    """Scripts fill a field and leave its empty look. PDFium makes a new one for a field that has none, on loading."""
    page = document[number - 1]
    stale = False
    for field, _ in _filled_fields(page):
        if not re.search(r"T[jJ]\b|\bDo\b", _string(raw.FPDFAnnot_GetAP, field, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL)):
            stale |= bool(raw.FPDFAnnot_SetAP(field, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None))
    if not stale:
        return page
    page.close()
    return document[number - 1]


def _draw(page: pypdfium2.PdfPage, number: int, longest_side: int, text_layer: bool) -> RenderedPage:
    if not min(page.get_size()) > 0:  # a crop box that misses the page
        return failed_page(number, "broken_page")
    # The size is rounded up, which must not add a pixel.
    scale = (longest_side - 0.01) / max(page.get_size())
    image = page.render(scale=scale, prefer_bgrx=True, rev_byteorder=True).to_pil()
    layer = page.get_textpage()
    printed = layer.get_text_range()
    notes = [_string(raw.FPDFAnnot_GetStringValue, note, b"Contents") for note in _shown(page, raw.FPDF_ANNOT_FREETEXT)]
    typed = [value for _, value in _filled_fields(page)] + notes
    text = "\n".join(filter(None, [printed, *typed])).replace("\r\n", "\n").replace(_LINE_END_HYPHEN, "-\n")
    text = unicodedata.normalize("NFC", text.replace("\0", ""))
    if _lacks_letters(layer, printed) or any(_field_lacks_letters(*filled) for filled in _filled_fields(page)):
        return failed_page(number, "missing_font", text)
    drawn = finished_page(number, image, text)
    if drawn.blank and not all(map(_decodes, page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))):
        return failed_page(number, "broken_page", text)
    if text_layer and not drawn.blank and not any(typed):
        return drawn._replace(markdown=page_markdown(Layout(page, layer), image))
    return drawn


def _string(function: Callable[..., int], *arguments: Any) -> str:
    size = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    function(*arguments, buffer, size)
    return bytes(buffer)[:-2].decode("utf-16-le", "ignore")


def _shown(page: pypdfium2.PdfPage, kind: int) -> Iterator[Any]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            if raw.FPDFAnnot_GetSubtype(annotation) == kind and not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                yield annotation
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def _filled_fields(page: pypdfium2.PdfPage) -> Iterator[tuple[Any, str]]:
    form = page.pdf.formenv
    for field in _shown(page, raw.FPDF_ANNOT_WIDGET):
        kind = raw.FPDFAnnot_GetFormFieldType(form, field) if form else raw.FPDF_FORMFIELD_UNKNOWN
        if kind in (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
            value = _string(raw.FPDFAnnot_GetFormFieldValue, form, field)
        else:  # tools that merge files drop the form and keep its widgets, which are still drawn
            value = _string(raw.FPDFAnnot_GetStringValue, field, b"V") if kind <= raw.FPDF_FORMFIELD_UNKNOWN else ""
        if value.strip():
            yield field, value


def _is_borrowed(text_object: Any) -> bool:
    return (
        raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(text_object)) == 0
        and raw.FPDFTextObj_GetTextRenderMode(text_object) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
    )


def _has_glyph(text_object: Any, letter: int) -> bool:
    return bool(raw.FPDFFont_GetGlyphPath(raw.FPDFTextObj_GetFont(text_object), letter, 1))


def _lacks_letters(layer: pypdfium2.PdfTextPage, text: str) -> bool:
    for word in _OTHER_SCRIPTS.finditer(text):
        start = raw.FPDFText_GetCharIndexFromTextIndex(layer.raw, word.start())
        if not _is_borrowed(raw.FPDFText_GetTextObject(layer.raw, start)):
            continue
        for index in range(start, start + len(word[0])):
            letter, shown = raw.FPDFText_GetUnicode(layer.raw, index), raw.FPDFText_GetTextObject(layer.raw, index)
            if _OTHER_SCRIPTS.match(chr(letter)) and _is_borrowed(shown) and not _has_glyph(shown, letter):
                return True
    return False


def _field_lacks_letters(field: Any, value: str) -> bool:
    letters = set("".join(_OTHER_SCRIPTS.findall(value)))
    objects = [raw.FPDFAnnot_GetObject(field, index) for index in range(raw.FPDFAnnot_GetObjectCount(field))]
    texts = [each for each in objects if raw.FPDFPageObj_GetType(each) == raw.FPDF_PAGEOBJ_TEXT]
    nested = any(raw.FPDFPageObj_GetType(each) in (raw.FPDF_PAGEOBJ_FORM, raw.FPDF_PAGEOBJ_IMAGE) for each in objects)
    if nested or not all(map(_is_borrowed, texts)):
        return False
    return not all(any(_has_glyph(text, ord(letter)) for text in texts) for letter in letters)


def _decodes(picture: pypdfium2.PdfImage) -> bool:
    bitmap = raw.FPDFImageObj_GetBitmap(picture)
    raw.FPDFBitmap_Destroy(bitmap)
    return bool(bitmap)
