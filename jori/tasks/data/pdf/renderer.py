"""PDFium is not thread-safe, and a bad file can crash or hang it, so it lives in a child process."""

import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import IO, Any, NamedTuple

from jori.infra.errors import RunError
from jori.tasks.data.pdf.pixels import RenderedPage
from jori.tasks.data.readers.records import BadRow

_START_SECONDS = 120


class Request(NamedTuple):
    first: int
    most: int
    longest_side: int
    max_pages: int
    text_layer: bool


def page_numbers(request: Request, page_count: int) -> range:
    if page_count > request.max_pages:
        raise BadRow("too_many_pages", f"It has {page_count:,} pages, and render.max_pages is {request.max_pages:,}.")
    return range(request.first, min(request.first + request.most, page_count + 1))


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


class Renderer:
    """Sends the child a request and an open file. It answers with the page count and then each page, or an error."""

    def __init__(self) -> None:
        self._child: _Child | None = None

    def start(self) -> _Child:
        if self._child and self._child.process.poll() is None:
            return self._child
        self._stop()
        connection, far_end = Pipe()
        with far_end:
            # -P keeps the user's own modules out. In its own session the child misses Ctrl-C, which is no crash.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jori.tasks.data.pdf.renderer_child", str(far_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        self._child = _Child(process, connection)
        try:
            _receive(connection, _START_SECONDS)
        except BaseException as error:
            complaint = self._stop()
            if isinstance(error, EOFError | OSError):
                raise RunError(f"The PDF renderer could not start: {complaint or 'it gave no reason'}") from None
            raise
        return self._child

    def render(self, stream: IO[bytes], request: Request, timeout: float) -> tuple[int, list[RenderedPage]]:
        try:
            return self._attempt(stream, request, timeout)
        except BadRow:
            if self._child:
                raise
        # The child is gone, perhaps through no fault of the document, which gets one more try in a new one.
        return self._attempt(stream, request, timeout)

    def _attempt(self, stream: IO[bytes], request: Request, timeout: float) -> tuple[int, list[RenderedPage]]:
        process, connection = self.start()
        doing, pages = "opening the file", []
        try:
            connection.send(request)
            send_handle(connection, stream.fileno(), process.pid)
            answer = page_count = _receive(connection, timeout)
            for number in () if isinstance(answer, Exception) else page_numbers(request, page_count):
                doing = f"on page {number}"
                if isinstance(answer := _receive(connection, timeout), Exception):
                    break
                pages.append(answer)
        except BaseException as error:
            self._stop()  # answers that are still to come must not reach the next request
            if isinstance(error, TimeoutError):
                raise BadRow("render_timeout", f"The renderer spent over {timeout:g} s {doing}.") from None
            if isinstance(error, EOFError | ConnectionError):
                raise BadRow("renderer_crashed", f"The renderer died {doing} ({_ending(process)}).") from None
            raise
        if isinstance(answer, Exception):
            raise answer
        return page_count, pages

    def _stop(self) -> str:
        """Returns the last thing that the child complained of while starting."""
        child, self._child = self._child, None
        if not child:
            return ""
        child.process.kill()
        child.connection.close()
        return child.process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]


def _receive(connection: Connection, timeout: float) -> Any:
    if not connection.poll(timeout):
        raise TimeoutError
    return connection.recv()


def _ending(process: subprocess.Popen[bytes]) -> str:
    return str(signal.strsignal(-process.returncode)) if process.returncode < 0 else f"status {process.returncode}"
