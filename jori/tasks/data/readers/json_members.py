"""The elements of the lists in one large JSON object, without holding the file."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from jori.tasks.data.readers.records import MAX_RECORD_BYTES

_BLOCK_CHARS = 1 << 18
_LOOKAHEAD_CHARS = 64  # a number that ends nearer than this to the end of a block may go on
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


class NotJson(Exception):
    """The end of a sentence that begins with the file's name."""


class _Cursor:
    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.text, self.at, self.passed = stream, "", 0, 0

    def _read_on(self) -> bool:
        rest = self.text[self.at :]
        # Doubling keeps the parses of one long value linear.
        more = self.stream.read(max(len(rest), _BLOCK_CHARS)) if len(rest) < MAX_RECORD_BYTES else ""
        if more:
            self.text, self.at, self.passed = rest + more, 0, self.passed + self.at
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_on():
                return self.text[self.at : self.at + 1]

    def fault(self) -> NotJson:
        return NotJson(f"is cut short, or is not one valid JSON object, from character {self.passed + self.at + 1:,}.")

    def take(self, expected: str) -> None:
        if self.peek() != expected:
            raise self.fault()
        self.at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError):
                if not self._read_on():
                    raise self.fault() from None
            else:
                if end + _LOOKAHEAD_CHARS < len(self.text) or not self._read_on():
                    self.at = end
                    return value

    def entries(self, opener: str, closer: str) -> Iterator[None]:
        """Stops before each entry, for the caller to read it."""
        self.take(opener)
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self.take(",")
        self.take(closer)


def list_elements(stream: IO[str]) -> Iterator[tuple[Any, Any]]:
    """Each with the name of its list. Members that are not lists are passed over."""
    cursor = _Cursor(stream)
    for _ in cursor.entries("{", "}"):
        name = cursor.value()
        cursor.take(":")
        if cursor.peek() == "[":
            yield from ((name, cursor.value()) for _ in cursor.entries("[", "]"))
        else:
            cursor.value()
    if cursor.peek():
        raise cursor.fault()
