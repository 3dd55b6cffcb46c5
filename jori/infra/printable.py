"""Text from files, models and servers stays text: on its way to a terminal or a log, it loses its control codes."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_BIDI_CONTROLS = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_BIDI_CONTROL = re.compile(f"[{_BIDI_CONTROLS}]")
# All but tab and line feed. A surrogate stands for a byte of a file name, and would be written as that byte.
_CONTROL = re.compile(rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff{_BIDI_CONTROLS}]")


def printable(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text))


def printable_json(text: str) -> str:
    """JSON, or YAML with JSON values, that still parses to the same strings."""
    return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


class _FilteredStream:
    def __init__(self, stream: TextIO, unwanted: re.Pattern[str] = _CONTROL) -> None:
        self._stream, self._unwanted = stream, unwanted

    def write(self, text: str) -> int:
        return self._stream.write(self._unwanted.sub("\ufffd", text))

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    @property
    def rich_proxied_file(self) -> "_FilteredStream":
        """Rich writes here instead, since it draws with escape codes. Its text must be made printable beforehand."""
        return _FilteredStream(self._stream, _BIDI_CONTROL)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def printable_streams() -> Iterator[None]:
    """Covers all that Python code writes to stdout and stderr, tracebacks and other libraries included."""
    stdout, stderr = (cast(TextIO, _FilteredStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class PrintableLogRecord(logging.LogRecord):
    """For `logging.setLogRecordFactory`, which also reaches the tracebacks that Prefect logs by itself."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.exc_info:
            self.exc_text = printable(logging.Formatter().formatException(self.exc_info))

    def getMessage(self) -> str:
        return printable(super().getMessage())
