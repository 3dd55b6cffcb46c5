"""The process that PDFium runs in. It draws pages, and checks them for what PDFium leaves out without a word.

It keeps nothing from one request to the next, so its memory does not grow.
"""

import ctypes
import os
import re
import resource
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import closing
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import pypdfium2
from pypdfium2 import raw

from jori.tasks.data.pdf.pixels import RenderedPage, failed_page, finished_page
from jori.tasks.data.pdf.renderer import Request, page_numbers
from jori.tasks.data.pdf.text_layer import Layout, page_markdown
from jori.tasks.data.readers.records import BadRow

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


_MEMORY_BYTES = 2 << 30
_HEADER_BYTES = 1028  # PDFium lets up to 1,024 bytes come before %PDF


class _File:
    """Keeps the error of a failing disk, which PDFium would report as a broken file."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.failure: OSError | None = None
        self.access = raw.FPDF_FILEACCESS()
        self.access.m_GetBlock = type(self.access.m_GetBlock)(self._read)

    def _read(self, _: Any, position: int, buffer: Any, size: int) -> int:
        try:
            target = (ctypes.c_char * size).from_address(ctypes.addressof(buffer.contents))
            return os.preadv(self.descriptor, [target], position) == size
        except OSError as error:
            self.failure = error
            return False

    def close(self) -> None:
        os.close(self.descriptor)


def _open(file: _File) -> pypdfium2.PdfDocument:
    header = os.pread(file.descriptor, _HEADER_BYTES, 0)
    if not header:
        raise BadRow("empty_file", "The file has no bytes.")
    if b"%PDF" not in header:
        raise BadRow("not_a_pdf", "The file does not start as a PDF does.")
    file.access.m_FileLen = os.fstat(file.descriptor).st_size
    # pypdfium2's own opening would give a file without pages the error of an earlier file.
    if document := raw.FPDF_LoadCustomDocument(file.access, None):
        return pypdfium2.PdfDocument(document)
    if raw.FPDF_GetLastError() == raw.FPDF_ERR_PASSWORD:
        raise BadRow("encrypted", "The file needs a password.")
    if raw.FPDF_GetLastError() == raw.FPDF_ERR_SECURITY:
        raise BadRow("encrypted", "The file is locked by a certificate or by DRM.")
    raise BadRow("broken_pdf", "The file is damaged or cut short.")


def _answers(file: _File, request: Request) -> Iterator[int | RenderedPage | Exception]:
    try:
        with _open(file) as document:
            if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise BadRow("xfa_form", "The file is an XFA form, whose pages only ask for Adobe Reader.")
            document.init_forms()
            if not len(document):
                raise BadRow("no_pages", "The file has no pages.")
            numbers = page_numbers(request, len(document))
            yield len(document)
            for number in numbers:
                yield draw_page(document, number, request.longest_side, request.text_layer)
    except (BadRow, OSError) as error:
        yield error


def _end_with_parent() -> None:
    """The input closes however the parent ends. PDFium runs without the GIL, so this works during a hang too."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    allowed, _ = resource.getrlimit(resource.RLIMIT_AS)
    if allowed == resource.RLIM_INFINITY or allowed > _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # nobody reads the pipe from here on
    connection.send("ready")
    while True:
        request = connection.recv()
        with closing(_File(recv_handle(connection))) as file:
            for answer in _answers(file, request):
                connection.send(file.failure or answer)
                if file.failure:
                    break


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
