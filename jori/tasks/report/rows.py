"""Some rows or columns of a table file, without reading the rest."""

import errno
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jori.infra import storage

_BATCHES_A_GROUP = 16


def rows_with_ids(
    path: str, ids: Collection[str], columns: Sequence[str] | None = None, key: str = "id"
) -> list[dict[str, Any]]:
    """In the file's order. Ids and columns that the file lacks are passed over."""
    wanted = pa.array(list(ids), pa.string())
    rows: list[dict[str, Any]] = []
    with _parquet(path) as file:
        for group in range(file.num_row_groups):
            if not _may_hold(file.metadata.row_group(group), key, ids):
                continue
            present = file.read_row_group(group, [key], use_threads=False)[key].combine_chunks()
            places = pc.indices_nonzero(pc.is_in(present, wanted)).to_pylist()
            rows += _rows_at(file, group, places, columns) if places else []
    return rows


def read_rows(path: str, columns: Sequence[str]) -> list[dict[str, Any]]:
    with _parquet(path) as file:
        return file.read(columns, use_threads=False).to_pylist()


@contextmanager
def _parquet(path: str) -> Iterator[pq.ParquetFile]:
    file = storage.stat(path)
    if file is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    with storage.open_file(file) as stream:
        yield pq.ParquetFile(stream, pre_buffer=False)


def _may_hold(group: pq.RowGroupMetaData, key: str, ids: Collection[str]) -> bool:
    chunks = map(group.column, range(group.num_columns))
    statistics = next(chunk for chunk in chunks if chunk.path_in_schema == key).statistics
    if statistics is None or not statistics.has_min_max:
        return group.num_rows > 0
    lowest, highest = statistics.min, statistics.max
    return any(lowest <= id <= highest for id in ids)


def _rows_at(file: pq.ParquetFile, group: int, places: list[int], columns: Sequence[str] | None) -> list[dict]:
    """Unpacking text is most of the cost, so this stops after the last wanted row."""
    size = max(file.metadata.row_group(group).num_rows // _BATCHES_A_GROUP, 64)
    rows, start = [], 0
    for batch in file.iter_batches(size, [group], columns, use_threads=False):
        end = start + len(batch)
        rows += [batch.slice(place - start, 1).to_pylist()[0] for place in places if start <= place < end]
        if end > places[-1]:
            break
        start = end
    return rows
