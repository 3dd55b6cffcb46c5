"""The process that PDFium runs in. It keeps nothing from one request to the next, so its memory does not grow."""

import ctypes
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import pypdfium2
from pypdfium2 import raw

from jori.tasks.data.pdf.drawing import draw_page
from jori.tasks.data.pdf.pixels import RenderedPage
from jori.tasks.data.pdf.renderer import Request, page_numbers
from jori.tasks.data.readers.records import BadRow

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
