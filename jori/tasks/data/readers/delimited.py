"""CSV and TSV, plain or compressed, with or without a header. A row belongs to the chunk in which it starts.

Published caption files break the rules of quoting, so each row is judged by itself: its quotes are CSV's if they
pair up and leave the right number of cells, and otherwise they are text. A stray quote never swallows other rows.
"""

import csv
import io
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jori.infra.errors import UserError
from jori.infra.plurals import count_of
from jori.infra.storage import File
from jori.tasks.data.conversations.reader import QUESTION_FIELDS, python_literal
from jori.tasks.data.fields import parsed
from jori.tasks.data.readers.caption_fields import ANSWERS, CAPTIONS, IMAGE_URLS, IMAGES
from jori.tasks.data.readers.formats import IMAGE_ENDING, refuse_lfs_pointer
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

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # a cell may hold an image in base64

_DELIMITERS = "\t,;|"
_SAMPLE_BYTES, _SAMPLE_LINES, _MAX_TITLE_LINES = 1 << 18, 200, 10
_LONGEST_NAME = 64
_LIST_COLUMNS = {"images", "file_names", "messages", "conversations", "history", "tools", *CAPTIONS}
_KNOWN_NAMES = {"id", *_LIST_COLUMNS, *IMAGES, *IMAGE_URLS, *QUESTION_FIELDS, *ANSWERS}
# Flickr8k's and Flickr30k's token files number an image's captions, as in dog.jpg#0.
_IMAGE_CELL = re.compile(rf"\s*(?:https?://\S+|data:image/.*|[^\t;|\n]+{IMAGE_ENDING}(#\d+)?)\s*", re.IGNORECASE)
_NUMBER = re.compile(r"\s*-?\d+(\.\d+)?\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Dialect(NamedTuple):
    delimiter: str
    names: tuple[str, ...] = ()
    skipped: int = 0  # the header's line, and any title above it
    image_column: int | None = None
    padded: bool = False  # a space follows each delimiter
    # If set, the writer quotes only cells with one of these characters, so any other quotes are text.
    quoted_for: str = ""
    newline: str = "\n"

    def cells(self, row: str) -> list[str] | None:
        """None if no reading gives one cell per column."""
        row = row.rstrip("\r\n")
        if '"' in row and (cells := self.unquoted(row)):
            is_needed = not self.quoted_for or any(mark in cell for cell in cells for mark in self.quoted_for)
            if is_needed and (cells := self._fitted(cells)):
                return cells
        cells = row.split(self.delimiter)
        if len(cells) > len(self.names) == 2 and self.image_column is not None and not self._fitted(cells):
            # Only a caption stands beside the image, so the other delimiters are its own.
            cells = row.rsplit(self.delimiter, 1) if self.image_column else row.split(self.delimiter, 1)
        return self._fitted([cell.lstrip(" ") for cell in cells] if self.padded else cells)

    def unquoted(self, row: str) -> list[str] | None:
        try:
            return next(csv.reader([row], delimiter=self.delimiter, skipinitialspace=self.padded, strict=True))
        except csv.Error:
            return None

    def _fitted(self, cells: list[str]) -> list[str] | None:
        width = len(self.names)
        return cells[:width] if len(cells) == width or (len(cells) > width and not any(cells[width:])) else None

    def is_whole_row(self, line: str) -> bool:
        if self.image_column is None or (cells := self.cells(line)) is None:
            return False
        image = cells[self.image_column]
        return '"' not in image and bool(_IMAGE_CELL.fullmatch(image))


def sniff(file: File) -> Dialect:
    with open_stream(file) as stream:
        sample = stream.read(_SAMPLE_BYTES)
    refuse_lfs_pointer(file.path, sample)
    beyond_ascii = [line for line in sample.splitlines() if not line.isascii()]
    if b"\0" in sample[:4] or 2 * sum(not is_utf8(line) for line in beyond_ascii) > len(beyond_ascii):
        raise UserError(f"{file.path} {other_encoding(sample)}")
    newline = "\r" if b"\r" in sample and b"\n" not in sample else "\n"
    lines = [line.rstrip("\r") for line in sample.decode("utf-8-sig", "replace").split(newline)[:_SAMPLE_LINES]]
    # Excel names the delimiter in a line of its own.
    delimiters = lines[0][4] if re.fullmatch('sep=[^"]', lines[0]) else _DELIMITERS
    _, dialect = max((_dialect(lines, delimiter) for delimiter in delimiters), key=lambda tried: tried[0])
    return dialect._replace(newline=newline)


def _dialect(lines: Sequence[str], delimiter: str) -> tuple[tuple[bool, bool, float], Dialect]:
    """The dialect if this is the delimiter, and how well it fits."""
    lenient = Dialect(delimiter, padded=True)
    filled = {number: line for number, line in enumerate(lines) if line.strip(f"{delimiter} ")}
    rows = {number: lenient.unquoted(line) or line.split(delimiter) for number, line in filled.items()}
    if not rows:
        return (False, False, 0), Dialect(delimiter, ("1",))
    header = _header(rows)
    first = min(rows) if header is None else header
    data = [cells for number, cells in rows.items() if header is None or number > header]
    while header is None and all(len(cells) > 2 and not cells[-1] for cells in data):  # a delimiter ends each line
        data = [cells[:-1] for cells in data]
    width = _width(data) if header is None else len(rows[header])
    regular = [cells for cells in data if len(cells) == width]
    counts = [sum(bool(_IMAGE_CELL.fullmatch(cells[column])) for cells in regular) for column in range(width)]
    image_column = counts.index(max(counts)) if 2 * max(counts) > len(regular) else None
    if header is not None:
        names = _distinct(rows[header])
    elif image_column is not None and width == 2:
        names = ("caption", "image") if image_column else ("image", "caption")
    else:
        names = tuple("image" if column == image_column else str(column + 1) for column in range(width))
    padded = (
        width > 1 and lines[first].count(f"{delimiter} ") >= width - 1 and (header is not None or delimiter != "\t")
    )
    is_bare = delimiter in "\t|" and not lines[first].startswith('"') and not lines[first].endswith('"')
    is_bare |= delimiter == "\t" and header is None and image_column is not None and _has_bare_image(lines[first])
    # Excel quotes a comma even in a TSV, and always has a header.
    quoted_for = f'"\r\n{delimiter}{"" if header is None else ","}' if is_bare else ""
    fit = (
        width > 1 and (header is not None or 2 * sum(len(cells) >= width for cells in data) > len(data)),
        image_column is not None,
    )
    dialect = Dialect(delimiter, names, 0 if header is None else header + 1, image_column, padded, quoted_for)
    return (*fit, len(regular) / max(len(data), 1)), dialect


def _width(rows: Sequence[list[str]]) -> int:
    """Rows of uneven length are an image and a caption whose delimiters were not quoted."""
    lengths = Counter(map(len, rows))
    ((usual, count),) = lengths.most_common(1)
    return 2 if 2 in lengths and usual > 2 and count < 0.9 * len(rows) else usual


def _has_bare_image(line: str) -> bool:
    return any('"' not in cell and _IMAGE_CELL.fullmatch(cell) for cell in line.split("\t"))


def _header(rows: dict[int, list[str]]) -> int | None:
    """Its line. One with a usual name may stand below a title; any other must be first, and look like no data."""
    for number, cells in itertools.islice(rows.items(), _MAX_TITLE_LINES):
        if any(map(_IMAGE_CELL.fullmatch, cells)):
            break
        if any(cell.strip().lower() in _KNOWN_NAMES for cell in cells):
            return number
    number, cells = next(iter(rows.items()))
    if cells == [str(column) for column in range(len(cells))]:  # as pandas names columns
        return number
    is_data = any(len(cell) > _LONGEST_NAME or _IMAGE_CELL.fullmatch(cell) or _NUMBER.fullmatch(cell) for cell in cells)
    return None if is_data else number


def _distinct(header: Sequence[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for column, cell in enumerate(header, 1):
        name = cell.strip() or str(column)
        while name in names:
            name = f"{name}_{column}"
        names[name] = None
    return tuple(names)


def _lines(stream: Stream, dialect: Dialect) -> Iterator[str | BadRow]:
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", dialect.newline) as text:
        while line := text.readline(MAX_RECORD_BYTES):
            if line[-1] == dialect.newline:
                yield line
            elif len(line) == MAX_RECORD_BYTES:
                while line and line[-1] != dialect.newline:
                    line = text.readline(MAX_RECORD_BYTES)
                yield too_large("row")
            elif not ended_early(stream):
                yield line
        if ended_early(stream):
            yield cut_short()


def _rows(lines: Iterator[str | BadRow], dialect: Dialect) -> Iterator[tuple[str | BadRow, int]]:
    """Each with the number of its lines. A line is looked at twice at most, since an odd quote ends any search."""
    ahead: deque[str | BadRow] = deque()
    while line := ahead.popleft() if ahead else next(lines, None):
        if isinstance(line, str) and line.count('"') % 2 and not ahead:
            size = len(line)
            for following in lines:
                ahead.append(following)
                if isinstance(following, BadRow) or (size := size + len(following)) > MAX_RECORD_BYTES:
                    break
                closes = following.count('"') % 2
                if dialect.is_whole_row(following) and (not closes or dialect.is_whole_row(line)):
                    break
                if closes:
                    row = "".join([line, *ahead])  # type: ignore[list-item]
                    if (cells := dialect.unquoted(row)) and len(cells) == len(dialect.names):
                        line = row
                        ahead.clear()
                    break
        yield line, line.count(dialect.newline, 0, -1) + 1 if isinstance(line, str) else 1


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """A quoted cell may hold line breaks, so the file is read from its start. Chunks count characters."""
    (name,), (file,) = part.names, part.files
    dialect = sniff(file)
    with open_stream(file) as stream:
        rows = _rows(itertools.islice(_lines(stream, dialect), dialect.skipped, None), dialect)
        following, position = next(rows, None), 0
        for number in numbers:
            start, end = number * chunk_bytes, (number + 1) * chunk_bytes
            taken: list[tuple[int, str | BadRow]] = []
            span = 0 if number else dialect.skipped
            while following and position < end:
                row, line_count = following
                if position >= start:
                    taken.append((span + 1, row))
                    span += line_count
                position += len(row) if isinstance(row, str) else 1
                following = next(rows, None)
            if number and not taken and not following:
                return
            cut = bool(taken) and getattr(taken[-1][1], "reason", None) == "file_cut_short"
            yield Chunk(number, span, not following, _records(name, dialect, taken), cut)


def _records(name: str, dialect: Dialect, rows: list[tuple[int, str | BadRow]]) -> Iterator[Record]:
    lists = [column for column in dialect.names if column.lower() in _LIST_COLUMNS]
    blank = f"{dialect.delimiter} \r\n"
    for number, row in rows:
        if isinstance(row, BadRow):
            yield Record(name, number, row)
        elif row.strip(blank):
            yield Record(name, number, _fields(row, dialect, lists))


def _fields(row: str, dialect: Dialect, lists: Sequence[str]) -> dict[str, Any] | BadRow:
    if not row.isascii() and _UNDECODED.search(row):
        return BadRow("not_utf8", "The row is not UTF-8.")
    if (cells := dialect.cells(row)) is None:
        count = row.count(dialect.delimiter) + 1
        found, columns = count_of(count, "cells"), count_of(len(dialect.names), "columns")
        return BadRow("wrong_cell_count", f"The row has {found}, and the table {columns}.")
    fields: dict[str, Any] = {name: cell or None for name, cell in zip(dialect.names, cells, strict=True)}
    for name in lists:
        if fields[name] and fields[name].startswith(('["', "['", "[{", "[[", "[]")):
            fields[name] = _listed(fields[name])
    if dialect.image_column is not None and not dialect.skipped and "#" in (image := cells[dialect.image_column]):
        numbered = _IMAGE_CELL.fullmatch(image)
        if numbered and numbered[1]:
            fields |= {"image": image[: numbered.start(1)], "id": image}
    return fields


def _listed(cell: str) -> Any:
    """A list as JSON or as pandas writes it. Text that only starts like one stays text."""
    value = python_literal(cell) if isinstance(listed := parsed(cell), str) else listed
    return value if isinstance(value, list) else cell
