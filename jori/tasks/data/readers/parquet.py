"""Parquet, in chunks of about equal size whatever its row groups are."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record

# Dictionary pages can hold gigabytes of repeated text in a few bytes, so rows are capped too.
_MAX_CHUNK_ROWS, _MAX_BATCH_ROWS = 50_000, 256
_BATCH_BYTES = 4 << 20


def read_chunks(part: Part, numbers: Iterable[int], chunk_size: int, by_rows: bool = False) -> Iterator[Chunk]:
    """`chunk_size` counts bytes, unless `by_rows`."""
    (name,), (file,) = part.names, part.files
    if not file.size:
        yield from (Chunk(0, 0, True, iter(())) for number in itertools.islice(numbers, 1) if number == 0)
        return
    with open_parquet(file) as parquet:
        cursor = _Cursor(parquet)
        bounds = _chunk_bounds([(rows, rows if by_rows else size) for rows, size in cursor.groups], chunk_size)
        for number in itertools.takewhile(lambda number: number < len(bounds) - 1, numbers):
            start, end = bounds[number : number + 2]
            yield Chunk(number, end - start, number == len(bounds) - 2, _records(name, file.path, cursor, start, end))


@contextmanager
def open_parquet(file: storage.File) -> Iterator[pq.ParquetFile]:
    """Streams its pages, and names the file if it proves damaged within the block."""
    with _naming_damage(file.path), storage.open_file(file) as stream:
        yield pq.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)


@contextmanager
def _naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the store failed, not the file
            raise
        raise UserError(f"{path} is damaged, or is not a Parquet file: {str(error).splitlines()[0]}") from None


def _chunk_bounds(groups: list[tuple[int, int]], chunk_bytes: int) -> list[int]:
    """Small row groups share a chunk, and large ones are cut into equal runs of rows."""
    bounds, row, filled = [0], 0, 0.0
    for rows, size in groups:
        weight = max(size / chunk_bytes, rows / _MAX_CHUNK_ROWS)
        pieces = min(math.ceil(weight), rows)
        for piece in range(pieces):
            if filled and filled + weight / pieces > 1:
                bounds.append(row + rows * piece // pieces)
                filled = 0
            filled += weight / pieces
        row += rows
    return [*bounds, row]


class _Cursor:
    """Reads forwards: it jumps over whole row groups, and decodes its way through the rest."""

    def __init__(self, file: pq.ParquetFile) -> None:
        self.file = file
        described = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        self.groups = [(group.num_rows, group.total_byte_size) for group in described]
        self.starts = [0, *itertools.accumulate(rows for rows, _ in self.groups)]
        self.group, self.row = -1, 0
        self.batch: Any = ()
        self.batches: Iterator[pa.RecordBatch] = iter(())

    def read(self, start: int, end: int) -> Iterator[pa.RecordBatch]:
        while start < end:
            group = bisect.bisect_right(self.starts, start) - 1
            if group != self.group:
                rows, size = self.groups[group]
                batch_rows = max(1, min(_MAX_BATCH_ROWS, rows * _BATCH_BYTES // max(size, 1)))
                self.batches = self.file.iter_batches(batch_rows, row_groups=[group], use_threads=False)
                self.group, self.row, self.batch = group, self.starts[group], ()
            while self.row + len(self.batch) <= start:
                self.row += len(self.batch)
                self.batch = next(self.batches)
            wanted = self.batch.slice(start - self.row, end - start)
            start += len(wanted)
            yield wanted


def _records(name: str, path: str, cursor: _Cursor, start: int, end: int) -> Iterator[Record]:
    with _naming_damage(path):
        rows = itertools.chain.from_iterable(map(_as_objects, cursor.read(start, end)))
        yield from (Record(name, row, fields) for row, fields in enumerate(rows, 1))


def _as_objects(batch: pa.RecordBatch) -> list[dict[str, Any] | BadRow]:
    try:
        return batch.to_pylist(maps_as_pydicts="lossy")
    except (ValueError, OverflowError, KeyError, TypeError):
        if len(batch) == 1:
            return [
                BadRow("invalid_value", "The row holds text that is not UTF-8, or a time or map that cannot be read.")
            ]
        return [fields for row in range(len(batch)) for fields in _as_objects(batch.slice(row, 1))]
