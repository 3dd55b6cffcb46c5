"""A table of a version, read as it is needed. Whole columns stay in memory, and a row is fetched by its place."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.manifest import Table
from jori.tasks.engine.lookup import rows_at

Item = TypeVar("Item")
Result = TypeVar("Result")
Row = dict[str, Any]

MAX_ROWS = 30_000_000
FILES_AT_ONCE = 4
_COLUMNS_AT_ONCE = 8  # joining their pieces takes their size again
_BYTES_WORTH_A_REQUEST, _MOST_WHOLE_BYTES = 500_000, 16 << 20
_REPEATING = ("source_file", "stage", "reason", "unit")  # held as dictionaries


class TableReader:
    def __init__(self, output: str, table: Table) -> None:
        if table.rows > MAX_ROWS:
            raise UserError(
                f"This table has {table.rows:,} rows, and `jori view` opens at most {MAX_ROWS:,}. "
                "Use `jori show` and `jori tune`, or view a run with --set limit=N."
            )
        self._output, self.names, self.rows = output, table.files, table.rows
        self._columns: dict[str, pa.Array] = {}
        self._ids: dict[int, pa.Array] = {}  # by file
        self._footers: dict[int, tuple[storage.File, pq.FileMetaData]] = {}
        self._lock = threading.Lock()

    @cached_property
    def schema(self) -> pa.Schema:
        return self._footer(0)[1].schema.to_arrow_schema()

    @cached_property
    def starts(self) -> np.ndarray:
        """The place of each file's first row, and then the number of rows."""
        return np.cumsum([0, *(footer.num_rows for _, footer in self._map(self._footer, range(len(self.names))))])

    def columns(self, *names: str) -> pa.Table:
        with self._lock:
            lacking = [name for name in dict.fromkeys(names) if name not in self._columns]
            for some in batches(lacking, lambda _: 1, _COLUMNS_AT_ONCE):
                table = pa.concat_tables(self._map(partial(self._read_file, some), range(len(self.names))))
                self._columns |= {name: _joined(table[name]) for name in some}
        return pa.table({name: self._columns[name] for name in names})

    def column(self, name: str) -> pa.Array:
        return self.columns(name)[name].chunk(0)

    def numbers(self, name: str) -> np.ndarray:
        """With NaN for null."""
        return self.column(name).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def is_in(self, name: str, values: Collection[str] | pa.Array) -> np.ndarray:
        column, wanted = self.column(name), pa.array(values, pa.large_string())
        if pa.types.is_dictionary(column.type):
            found = pc.is_in(column.dictionary, wanted).take(column.indices).fill_null(False)
        else:
            found = pc.is_in(column, wanted)
        return found.to_numpy(zero_copy_only=False)

    def places_of(self, ids: Collection[str], names: Collection[str] | None = None) -> dict[str, int]:
        """With `names`, it opens only the files of these base names."""
        if names is None:
            pieces = [(0, self.column("id"))] if ids else []
        else:
            numbers = [self.numbers_by_name[name] for name in names if name in self.numbers_by_name]
            pieces = list(zip(self.starts[numbers].tolist(), self._map(self._ids_in, numbers), strict=True))
        found: dict[str, int] = {}
        for start, column in pieces:
            places = pc.indices_nonzero(pc.is_in(column, pa.array(list(ids), column.type)))
            found |= dict(zip(column.take(places).to_pylist(), (start + n for n in places.to_pylist()), strict=True))
        return found

    def file_at(self, place: int) -> int:
        return int(np.searchsorted(self.starts, place, side="right")) - 1

    def base_name(self, number: int) -> str:
        """A record's rows lie in the files of one name, one in each table."""
        return self.names[number].rpartition("/")[2]

    @cached_property
    def numbers_by_name(self) -> dict[str, int]:
        return {self.base_name(number): number for number in range(len(self.names))}

    def take(self, places: Sequence[int], columns: Sequence[str] | None = None) -> list[Row]:
        """Columns that the table lacks are passed over."""
        wanted = columns and [name for name in columns if name in self.schema.names]
        files = list(map(self.file_at, places))

        def read(number: int) -> dict[int, Row]:
            start, found = int(self.starts[number]), dict[int, Row]()
            inside = sorted({place for place, file in zip(places, files, strict=True) if file == number})
            with self._open(number) as file:
                for group in range(file.num_row_groups):
                    end = start + file.metadata.row_group(group).num_rows
                    if here := [place for place in inside if start <= place < end]:
                        rows = rows_at(file, group, [place - start for place in here], wanted)
                        found |= dict(zip(here, rows, strict=True))
                    start = end
            return found

        rows = {place: row for some in self._map(read, set(files)) for place, row in some.items()}
        return [rows[place] for place in places]

    def _read_file(self, columns: Sequence[str], number: int) -> pa.Table:
        file, footer = self._footer(number)
        # From a bucket, each column of each row group would be a request of its own.
        is_whole = file.size < min(footer.num_row_groups * len(columns) * _BYTES_WORTH_A_REQUEST, _MOST_WHOLE_BYTES)
        dictionaries = [name for name in columns if name in _REPEATING]
        with storage.open_file(storage.preloaded(file) if is_whole else file) as stream:
            parquet = pq.ParquetFile(stream, metadata=footer, read_dictionary=dictionaries, pre_buffer=False)
            return parquet.read(columns, use_threads=False)

    def _ids_in(self, number: int) -> pa.Array:
        if number not in self._ids:
            self._ids[number] = self._read_file(["id"], number)["id"].combine_chunks()
        return self._ids[number]

    def batches(self, number: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._open(number) as file:
            yield from file.iter_batches(4096, columns=columns, use_threads=False)

    def _footer(self, number: int) -> tuple[storage.File, pq.FileMetaData]:
        if number not in self._footers:
            if not (file := storage.stat(f"{self._output}/{self.names[number]}")):
                raise UserError(f"{self.names[number]} has gone from the output. Run the flow again to restore it.")
            with storage.open_file(file) as stream:
                self._footers[number] = file, pq.read_metadata(stream)
        return self._footers[number]

    @contextmanager
    def _open(self, number: int) -> Iterator[pq.ParquetFile]:
        file, footer = self._footer(number)
        with storage.open_file(file) as stream:
            yield pq.ParquetFile(stream, metadata=footer, pre_buffer=False)

    def _map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        with ThreadPoolExecutor(storage.REQUESTS_AT_ONCE if storage.is_remote(self._output) else FILES_AT_ONCE) as pool:
            return list(pool.map(function, items))


def _joined(column: pa.ChunkedArray) -> pa.Array:
    """Together, the strings may pass the 2 GB that a plain array of them can hold."""
    return (column.cast(pa.large_string()) if pa.types.is_string(column.type) else column).combine_chunks()


def counts_of(column: pa.Array) -> dict[str, int]:
    """The commonest first, and without null."""
    counted = pc.value_counts(column.drop_null()).to_pylist()
    return {entry["values"]: entry["counts"] for entry in sorted(counted, key=lambda entry: -entry["counts"])}
