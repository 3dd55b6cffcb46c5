"""One JSON array, plain or compressed. An element belongs to the chunk in which it starts."""

import bisect
import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jori.infra.errors import UserError
from jori.tasks.data.readers.jsonl import parse_object
from jori.tasks.data.readers.records import (
    MAX_RECORD_BYTES,
    BadRow,
    Chunk,
    Part,
    Record,
    cut_short,
    is_utf8,
    other_encoding,
    too_large,
)
from jori.tasks.data.readers.streams import Stream, ended_early, open_stream
from jori.tasks.data.text.compiled import kernel

_BLOCK_BYTES = 1 << 18
_MAX_DEPTH = 1024
_QUOTE, _BACKSLASH, _COMMA, _COLON, _SPACE, _OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,: []{}'
_UNFINISHED, _MALFORMED = -1, -2
# How an element opens: by its indentation, or else by its first key.
_OPENING = re.compile(rb'\n[ \t]{1,64}\{|\n?\{\s{0,64}"[^"]{0,64}"')


class ElementBatch(NamedTuple):
    """Neighbouring elements, or one that is lost."""

    offset: int  # of `content` in the file
    content: bytes | BadRow
    starts: Sequence[int] | np.ndarray = (0,)
    ends: Sequence[int] | np.ndarray = (0,)


@kernel
def _element_end(content: np.ndarray, at: int, closers: np.ndarray) -> int:
    """Checks only what would put the following elements out of step: quotes and brackets."""
    depth, previous = 0, _COMMA
    while at < len(content):
        byte = content[at]
        if byte <= _SPACE:
            at += 1
            continue
        ends_value = byte in (_COMMA, _CLOSE_LIST, _CLOSE_OBJECT)
        if depth == 0 and (ends_value or byte == _COLON):
            return at if byte in (_COMMA, _CLOSE_LIST) else _MALFORMED
        if previous == _QUOTE and not ends_value and byte != _COLON:
            return _MALFORMED
        if byte == _QUOTE:
            at += 1
            while at < len(content) and content[at] != _QUOTE:
                at += 2 if content[at] == _BACKSLASH else 1
        elif byte in (_OPEN_LIST, _OPEN_OBJECT):
            if depth == _MAX_DEPTH or (depth and closers[depth - 1] == _CLOSE_OBJECT and previous != _COLON):
                return _MALFORMED
            closers[depth] = _CLOSE_LIST if byte == _OPEN_LIST else _CLOSE_OBJECT
            depth += 1
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
            if closers[depth] != byte:
                return _MALFORMED
            if depth == 0:
                return at + 1
        previous = byte
        at += 1
    return _UNFINISHED


@kernel
def _whole_elements(content: np.ndarray, is_open: bool) -> tuple[np.ndarray, np.ndarray, int, bool, bool]:
    """Their starts and ends; then where it stopped, whether at a fault, and whether the array is open there."""
    bounds, closers = np.empty((2, len(content) // 2 + 1), np.int32), np.empty(_MAX_DEPTH, np.uint8)
    at = count = end = 0
    while at < len(content):
        byte = content[at]
        if byte == _CLOSE_LIST or (byte == _OPEN_LIST and not is_open):  # joined files hold several arrays
            is_open = byte == _OPEN_LIST
        elif byte > _SPACE and byte != _COMMA:
            end = _element_end(content, at, closers)
            if end < 0:
                break
            bounds[0, count], bounds[1, count] = at, end
            count += 1
            at = end - 1
        at += 1
    return bounds[0, :count].copy(), bounds[1, :count].copy(), at, end == _MALFORMED, is_open


def find_elements(stream: Stream, path: str) -> Iterator[ElementBatch]:
    """In order. After a malformed element, it goes on where the text next opens as the first element did."""
    content = stream.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    opening = found[0] if (found := _OPENING.search(content)) else None
    offset, is_open, has_whole = 0, False, False
    while True:
        starts, ends, stop, malformed, is_open = _whole_elements(np.frombuffer(content, np.uint8), is_open)
        if len(starts):
            if not has_whole and opening and opening in content[starts[0] + 1 : ends[0]]:
                opening = None  # objects within an element open alike
            has_whole = True
            yield ElementBatch(offset, content, starts, ends)
        offset, content = offset + stop, content[stop:]
        room = MAX_RECORD_BYTES - len(content)
        if not malformed and room > 0:
            # Doubling keeps the scans of one long element linear.
            if more := stream.read(min(max(len(content), _BLOCK_BYTES), room)):
                content += more
                continue
            if not (opening and opening in content[1:] and content.rstrip().endswith(b"]")):
                if is_open or content or ended_early(stream):
                    yield ElementBatch(offset, cut_short())
                return
        if not opening:
            raise UserError(f"{path} is not valid JSON in the element at byte {offset:,}, and cannot be read past it.")
        skipped, content, closes = _skip_to(opening, content, stream)
        lost = BadRow(
            "invalid_json", f"Quotes or brackets do not pair up in the {skipped:,} bytes from byte {offset:,}."
        )
        yield ElementBatch(offset, lost if malformed or room > 0 else too_large("element"))
        offset, is_open = offset + skipped, not closes


def _skip_to(opening: bytes, content: bytes, stream: Stream) -> tuple[int, bytes, bool]:
    """How many bytes were skipped, what was read beyond them, and whether they end the array and the file."""
    skipped, last = 0, content.rstrip()[-1:]
    while (at := content.find(opening, 1)) < 0:
        more = stream.read(_BLOCK_BYTES)
        if not more:
            return skipped + len(content), b"", last == b"]"
        kept = content[-len(opening) :]
        skipped, content, last = skipped + len(content) - len(kept), kept + more, more.rstrip()[-1:] or last
    return skipped + at, content[at:], False


_SAMPLE_ELEMENTS = 100


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    (name,), (file,) = part.names, part.files
    with open_stream(file) as stream:
        batches = find_elements(stream, file.path)
        batch = next(batches, None)
        if batch:
            _check_start(file.path, batch)
        for number in numbers:
            start, end = number * chunk_bytes, (number + 1) * chunk_bytes
            elements: list[bytes | BadRow] = []
            while batch:
                first, beyond = (bisect.bisect_left(batch.starts, at - batch.offset) for at in (start, end))
                elements += _elements(batch, first, beyond)
                if beyond < len(batch.starts):
                    break
                batch = next(batches, None)
            if number and not elements and not batch:
                return
            cut = bool(elements) and _is_cut(elements[-1])
            yield Chunk(number, len(elements), not batch, _records(name, elements), cut)


def _elements(batch: ElementBatch, first: int, beyond: int) -> list[bytes | BadRow]:
    if isinstance(content := batch.content, BadRow):
        return [content] * (beyond - first)
    return [content[start:end] for start, end in zip(batch.starts[first:beyond], batch.ends[first:beyond], strict=True)]


def _is_cut(element: bytes | BadRow) -> bool:
    return isinstance(element, BadRow) and element.reason == "file_cut_short"


def _check_start(path: str, batch: ElementBatch) -> None:
    if _is_cut(batch.content):
        raise UserError(f"{path} is cut short before its first whole element.")
    sample = [element for element in _elements(batch, 0, _SAMPLE_ELEMENTS) if isinstance(element, bytes)]
    if 2 * sum(not is_utf8(element) for element in sample) > len(sample):
        raise UserError(f"{path} {other_encoding(b''.join(sample))}")


def _records(name: str, elements: list[bytes | BadRow]) -> Iterator[Record]:
    for row, element in enumerate(elements, 1):
        yield Record(name, row, element if isinstance(element, BadRow) else parse_object(element))
