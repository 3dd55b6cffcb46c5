"""Finds one record in a version. A record's rows lie in the files of one name, one in each table."""

import errno
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.manifest import Manifest
from jori.schemas.tables import VERDICT

_BATCHES_PER_GROUP = 16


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
            rows += rows_at(file, group, places, columns) if places else []
    return rows


def read_columns(path: str, columns: Sequence[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(storage.read(path))).read(columns, use_threads=False)


def read_rows(path: str, columns: Sequence[str]) -> list[dict[str, Any]]:
    return read_columns(path, columns).to_pylist()


def row_count(path: str) -> int:
    with _parquet(path) as file:
        return file.metadata.num_rows


def read_row_range(path: str, start: int, stop: int) -> Iterator[dict[str, Any]]:
    """Holds one row group at a time."""
    with _parquet(path) as file:
        end = 0
        for group in range(file.num_row_groups):
            first, end = end, end + file.metadata.row_group(group).num_rows
            if first < stop and start < end:
                yield from file.read_row_group(group, use_threads=False)[
                    max(start - first, 0) : stop - first
                ].to_pylist()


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


def rows_at(file: pq.ParquetFile, group: int, places: list[int], columns: Sequence[str] | None) -> list[dict]:
    """Unpacking text is most of the cost, so this stops after the last wanted row."""
    size = max(file.metadata.row_group(group).num_rows // _BATCHES_PER_GROUP, 64)
    rows, start = [], 0
    for batch in file.iter_batches(size, [group], columns, use_threads=False):
        end = start + len(batch)
        if inside := [place - start for place in places if start <= place < end]:
            rows += batch.take(inside).to_pylist()
        if end > places[-1]:
            break
        start = end
    return rows


Columns = dict[str, Any]
_VERDICT_TABLES = ("signals", "kept", "rejected")


def find_record(output: str, manifest: Manifest, record_id: str) -> tuple[Columns, Columns]:
    """Its row in `signals`, and its columns in all other tables. A document with pages also has `parts`."""
    if found := _search(output, manifest, record_id):
        file, signals = found
        record = _columns(output, manifest, file, record_id, "rejected" if signals["stage"] else "kept")
        if signals.get("document") == record_id and "pages" in manifest.tables:
            record["parts"] = _parts(output, manifest, file, record_id)
        return signals, record

    # A page with Markdown has no signals of its own.
    problem = f"Version {manifest.version} of {output} has no record with the id {record_id!r}."
    if "#" in record_id and (found := _search(output, manifest, record_id.rpartition("#")[0])):
        file, whole = found
        if record := _columns(output, manifest, file, record_id):
            place = {"id": record_id, "source_file": whole["source_file"], "source_row": record.get("page")}
            return dict.fromkeys(VERDICT.names) | place | {"unit": "pages"}, record
        if whole["stage"]:
            problem += f" {whole['id']!r} was rejected at {whole['stage']} as {whole['reason']}."
    raise UserError(problem)


def _search(output: str, manifest: Manifest, record_id: str) -> tuple[str, Columns] | None:
    """The base name of its file, and its row in `signals`."""

    def search(name: str) -> list[tuple[str, Columns]]:
        return [(name.rpartition("/")[2], row) for row in rows_with_ids(f"{output}/{name}", [record_id])]

    some = batches(manifest.tables["signals"].files, lambda _: 1, storage.REQUESTS_AT_ONCE)
    return next(
        (found for names in some for found in itertools.chain(*storage.overlapped(output, search, names))), None
    )


def _rows(
    output: str,
    manifest: Manifest,
    table: str,
    file: str,
    id: str,
    key: str = "id",
    columns: Sequence[str] | None = None,
) -> list[Columns]:
    names = [name for name in manifest.tables[table].files if name.endswith(f"/{file}")]
    return [row for name in names for row in rows_with_ids(f"{output}/{name}", [id], columns, key)]


def _columns(output: str, manifest: Manifest, file: str, record_id: str, *verdict_table: str) -> Columns:
    tables = [*(name for name in manifest.tables if name not in _VERDICT_TABLES), *verdict_table]
    rows = [row for table in tables for row in _rows(output, manifest, table, file, record_id)]
    return {name: value for row in rows for name, value in row.items()}


def _parts(output: str, manifest: Manifest, file: str, document: str) -> list[Columns]:
    """Its pages in order, then its chunks or items."""
    judged = _rows(output, manifest, "signals", file, document, "document", ("id", "unit", "stage", "reason", "pages"))
    read = [
        {
            "id": row["id"],
            "unit": "pages",
            "stage": None,
            "reason": None,
            "pages": [row["page"]],
            "method": row["method"],
        }
        for row in _rows(output, manifest, "pages", file, document, "document", ("id", "page", "method"))
    ]
    pages = sorted(read + [row for row in judged if row["unit"] == "pages"], key=lambda row: row["pages"])
    return pages + [row for row in judged if row["unit"] not in ("documents", "pages")]
