"""Texts with their educational scores, and the CSV in which a user gives them."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError, describe
from jori.infra.hashing import fingerprint
from jori.tasks.data.readers.records import is_utf8, other_encoding
from jori.tasks.data.text.normal import nfc

SCORES = range(6)
MAX_FILE_BYTES = 256 << 20
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_SCORE = re.compile(r"(?:__label__)?([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?)")


class Labelled(NamedTuple):
    text: str
    score: int  # 0 to 5
    group: str  # rows of one group never straddle the held-out split


class _Header(NamedTuple):
    delimiter: str
    row: int
    names: list[str]


def read_labels(path: str) -> list[Labelled]:
    """The rows of a UTF-8 CSV with the columns text and score (or label). Identical texts share a group."""
    content = _content(path)
    header = _find_header(path, content)
    text_at = _column(path, header, "text")
    score_at = _column(path, header, "score" if "score" in header.names else "label")
    labelled: list[Labelled] = []
    row = header.row
    try:
        for row, cells in itertools.islice(_rows(content, header.delimiter), header.row, None):
            if any(cell.strip() for cell in cells):
                labelled.append(_labelled(f"{path}, row {row}", cells, len(header.names), text_at, score_at))
    except csv.Error as error:
        raise UserError(
            f"{path}, row {row + 1}: a quoted field is not closed properly ({error}). "
            'The file may be cut short. Within a quoted field, write " as "".'
        ) from None
    if not labelled:
        raise UserError(f"{path} has a header and no rows.")
    return labelled


def _content(path: str) -> bytes:
    try:
        file = storage.stat(path)
        if file is None:
            raise UserError(f"There is no file of labels at {path}.")
        if file.size > MAX_FILE_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for labels. Use a sample of it.")
        content = storage.read(path)
    except PermissionError as error:
        raise UserError(describe(error)) from None
    if not is_utf8(content):
        raise UserError(f"{path} {other_encoding(content)}")
    return content


def _rows(content: bytes, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    lines = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace")
    return enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1)


def _find_header(path: str, content: bytes) -> _Header:
    """The header settles the delimiter, since texts are full of every candidate."""
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):  # quotes make no sense under the wrong delimiter
            for row, cells in itertools.islice(_rows(content, delimiter), _HEADER_WITHIN_ROWS):
                names = [cell.strip().lower() for cell in cells]
                if "text" in names and ("score" in names or "label" in names):
                    return _Header(delimiter, row, names)
    start = content[:400].decode("utf-8-sig", "ignore").strip()
    found = f"It begins with {start.splitlines()[0][:80]!r}." if start else "It is empty."
    raise UserError(f"{path} needs a header row with the columns text and score (or label). {found}")


def _column(path: str, header: _Header, name: str) -> int:
    if header.names.count(name) > 1:
        raise UserError(f"{path}, row {header.row}: more than one column is named {name}. Keep one.")
    return header.names.index(name)


def _labelled(where: str, cells: list[str], width: int, text_at: int, score_at: int) -> Labelled:
    if any(cell.strip() for cell in cells[width:]) or len(cells) <= max(text_at, score_at):
        raise UserError(
            f"{where}: the header has {width} fields and this row has {len(cells)}. "
            "A text that holds the delimiter or a line break needs double quotes around it."
        )
    text = nfc(cells[text_at].strip())
    if not text:
        raise UserError(f"{where}: the text is empty.")
    return Labelled(text, _score(where, cells[score_at].strip()), fingerprint(" ".join(text.lower().split())))


def _score(where: str, cell: str) -> int:
    if not cell:
        raise UserError(f"{where}: the score is empty. Give one from 0 to 5, or delete the row.")
    number = _SCORE.fullmatch(cell) if len(cell) < 40 else None
    # Regression models overshoot a little, so whatever rounds into the range counts.
    if not number or not -0.5 <= (value := float(number[1].replace(",", "."))) < 5.5:
        raise UserError(f"{where}: the score {cell[:40]!r} is not a number from 0 to 5.")
    return math.floor(value + 0.5)
