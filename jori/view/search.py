"""Finds the rows whose id or text holds a phrase. A large table is searched over several requests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.view.tables import FILES_AT_ONCE, TableReader
from jori.view.version import Version

_SECONDS_PER_REQUEST = 0.5
_remembering = threading.Lock()
_NOT_TEXT = {"images", "image_info", "source_file", "stage", "reason", "unit", "duplicate_of", "role"}


class Search:
    def __init__(self, version: Version, table: str, phrase: str) -> None:
        self._table, self._phrase = version.table(table), phrase
        others = ("kept", "rejected", "problems") if table == "signals" else ()
        self._tables = [self._table, *(version.table(name) for name in others if name in version.manifest.tables)]
        self.matches = np.zeros(self._table.rows, bool)
        self._files_done, self._lock = 0, threading.Lock()

    @property
    def share_done(self) -> float:
        return 1.0 if self._files_done == len(self._table.names) else self._files_done / len(self._table.names)

    def advance(self) -> None:
        deadline = time.monotonic() + _SECONDS_PER_REQUEST
        with self._lock, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            while self.share_done < 1:
                numbers = range(len(self._table.names))[self._files_done : self._files_done + FILES_AT_ONCE]
                self._files_done += len(list(pool.map(self._search_file, numbers)))
                if time.monotonic() >= deadline:
                    break

    def _search_file(self, number: int) -> None:
        name, ids = self._table.base_name(number), []
        for reader in self._tables:
            ids += self._matching_ids(reader, reader.numbers_by_name[name]) if name in reader.numbers_by_name else []
        start, end = self._table.starts[number : number + 2]
        found = pc.is_in(self._table.column("id")[start:end], pa.chunked_array(ids, pa.string()).combine_chunks())
        self.matches[start:end] = found.to_numpy(zero_copy_only=False)

    def _matching_ids(self, reader: TableReader, number: int) -> list[pa.Array]:
        columns = [field.name for field in reader.schema if _holds_text(field)]
        return [batch["id"].filter(self._holds(batch.to_struct_array())) for batch in reader.batches(number, columns)]

    def _holds(self, values: pa.Array) -> np.ndarray:
        found = np.zeros(len(values), bool)
        if pa.types.is_struct(values.type):
            for field, inner in zip(values.type, values.flatten(), strict=True):
                found |= _holds_text(field) and self._holds(inner)
        elif pa.types.is_list(values.type):
            found[values.value_parent_indices().to_numpy()[self._holds(values.flatten())]] = True
        else:
            found |= pc.match_substring(values, self._phrase, ignore_case=True).fill_null(False).to_numpy(False)
        return found


def _holds_text(field: pa.Field) -> bool:
    if field.name in _NOT_TEXT:
        return False
    if pa.types.is_struct(field.type):
        return any(map(_holds_text, field.type))
    if pa.types.is_list(field.type):
        return _holds_text(field.type.value_field)
    return pa.types.is_string(field.type) or pa.types.is_large_string(field.type)


def search(version: Version, table: str, phrase: str) -> Search:
    """Goes on from where the last request for the same phrase stopped."""
    with _remembering:
        found = version.searches.get((table, phrase)) or Search(version, table, phrase)
        version.searches[table, phrase] = found
    found.advance()
    return found
