"""JSON Lines, plain or compressed. A line belongs to the chunk in which it starts."""

import codecs
import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import orjson

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.lenient_json import parse_leniently
from jori.tasks.data.readers.formats import refuse_lfs_pointer
from jori.tasks.data.readers.records import (
    MAX_RECORD_BYTES,
    BadRow,
    Chunk,
    Part,
    Record,
    cut_short,
    is_utf8,
    one_chunk,
    other_encoding,
    read_files,
    too_large,
)
from jori.tasks.data.readers.streams import Stream, ended_early, open_stream

_SAMPLE_BYTES = 1 << 16
_HUGE = 2.0**63


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    (name,), (file,) = part.names, part.files
    with open_stream(file) as stream:
        position = 0
        for number in numbers:
            start, end = number * chunk_bytes, (number + 1) * chunk_bytes
            if position < start:
                stream.seek(start - 1)
                if not stream.peek(1):
                    return
                position = start - 1 + _skip_line(stream)
            if number and position <= start and not stream.peek(1):
                return

            lines: list[bytes | BadRow] = []
            while position < end and (line := stream.readline(MAX_RECORD_BYTES + 1)):
                position += len(line)
                if len(line) > MAX_RECORD_BYTES and not line.endswith(b"\n"):
                    position += _skip_line(stream)
                    lines.append(too_large("line"))
                elif line.endswith(b"\n") or not ended_early(stream):
                    lines.append(line)
            last = position <= end and not stream.peek(1)
            cut = last and ended_early(stream)
            if number == 0:
                _check_start(file.path, lines, cut)
            if cut:
                lines.append(cut_short())
            yield Chunk(
                number, len(lines), last, _records(name, lines), cut, records_from=partial(_records, name, lines)
            )


def _skip_line(stream: Stream) -> int:
    skipped = 0
    while piece := stream.readline(1 << 20):
        skipped += len(piece)
        if piece.endswith(b"\n"):
            break
    return skipped


def _check_start(path: str, lines: list[bytes | BadRow], cut: bool) -> None:
    """Refuse a file that is wrong as a whole, rather than reject each of its lines."""
    sample = [line[:_SAMPLE_BYTES] for line in lines[:100] if isinstance(line, bytes) and not line.isspace()]
    if cut and not lines:
        raise UserError(f"{path} is cut short before its first whole line.")
    if 2 * sum(not is_utf8(line) for line in sample) > len(sample):
        raise UserError(f"{path} {other_encoding(b''.join(sample))}")
    refuse_lfs_pointer(path, b"".join(sample[:1]))
    first = b"".join(sample[0].removeprefix(codecs.BOM_UTF8)[:100].split()) if sample else b""
    objects_follow = len(sample) > 1 and isinstance(parse_json(sample[1]), dict)
    if first == b"[" or (first.startswith(b"[{") and not objects_follow):
        raise UserError(f"{path} is one JSON array. Save it as JSON Lines, one object a line: jq -c '.[]' does that.")
    if first == b"{" and len(sample) > 2 and not objects_follow:
        raise UserError(f"{path} spreads one JSON value over many lines. Save one object a line: jq -c . does that.")


def _records(name: str, lines: list[bytes | BadRow], first_row: int = 1) -> Iterator[Record]:
    for row, line in enumerate(lines[first_row - 1 :], first_row):
        if isinstance(line, BadRow):
            yield Record(name, row, line)
        elif (content := line.removeprefix(codecs.BOM_UTF8)) and not content.isspace():
            yield Record(name, row, parse_object(content))


def parse_object(content: bytes) -> dict[str, Any] | BadRow:
    fields = parse_json(content)
    return fields if isinstance(fields, dict | BadRow) else BadRow("not_an_object", "The row is not a JSON object.")


def parse_json(content: bytes) -> Any:
    """The value, or a BadRow."""
    try:
        value = orjson.loads(content)
        return parse_leniently(content) if _may_be_rounded(value) else value
    except (ValueError, RecursionError):
        try:
            return parse_leniently(content)
        except UnicodeDecodeError:
            return BadRow("not_utf8", "The row is not UTF-8.")
        except json.JSONDecodeError as error:
            return BadRow("invalid_json", f"{error.msg.removesuffix(' at')} at character {error.pos + 1}.")
        except (RecursionError, ValueError):
            return BadRow("invalid_json", "The row is nested too deeply, or holds an endless number.")


def _may_be_rounded(value: Any) -> bool:
    """orjson reads an integer beyond 64 bits as a float. A row has far fewer values to look at than bytes."""
    values = [value]
    for inner in values:
        if (kind := type(inner)) is str or inner is None:
            continue
        if kind is list:
            values += inner
        elif kind is dict:
            values += inner.values()
        elif kind is float and not -_HUGE < inner < _HUGE:
            return True
    return False


def read_list_files(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """A bundle of small files that each hold one JSON value, and are one record.

    A list becomes the record's `elements`, with the file's `path` and `name`.
    """
    return one_chunk(numbers, _list_records(part))


def _list_records(part: Part) -> Iterator[Record]:
    for name, file, content in read_files(part, lambda file: storage.read(file.path)):
        value = parse_json(content.removeprefix(codecs.BOM_UTF8))
        if isinstance(value, list):
            value = {"path": file.path, "name": name, "elements": value}
        elif not isinstance(value, dict | BadRow):
            value = BadRow("wrong_type", "The file is neither a JSON list nor an object.")
        yield Record(name, 1, value)
