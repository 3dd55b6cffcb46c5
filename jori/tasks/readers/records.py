"""What every reader takes and gives."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jori.infra.storage import File

MAX_RECORD_BYTES = 64 << 20


class BadRow(Exception):
    """Costs only its own row. `detail` is stored, so it never quotes the row."""

    def __init__(self, reason: str, detail: str, id: str | None = None) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail, self.id = reason, detail, id


class Part(NamedTuple):
    """One source file, a bundle of files that each hold one record, or the page images of one document."""

    kind: str
    names: tuple[str, ...]  # below the source's folder
    files: tuple[File, ...]
    name: str = ""  # a document's id

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Record(NamedTuple):
    file: str
    row: int  # from 1, within its chunk; blank lines count
    fields: dict[str, Any] | BadRow


class Chunk(NamedTuple):
    """A stretch of a part, the same however many tasks share the part. Use its records before taking the next."""

    number: int
    span: int  # the rows of its file that it covers
    last: bool
    records: Iterator[Record]
    cut_short: bool = False


def too_large(what: str) -> BadRow:
    return BadRow("too_large", f"The {what} is over the limit of {MAX_RECORD_BYTES >> 20} MiB.")


def cut_short() -> BadRow:
    return BadRow("file_cut_short", "The file ends in mid-stream; whatever followed this row is lost.")


def one_chunk(numbers: Iterable[int], records: Iterator[Record]) -> Iterator[Chunk]:
    """For a part that is not divided. `records` must be lazy, since its chunk may not be asked for."""
    if 0 in itertools.islice(numbers, 1):
        yield Chunk(0, 1, True, records)
