"""Finds the rows whose id or text holds a phrase. A large table is searched over several requests."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.errors import RunError, UserError
from jori.tasks.data.readers.records import BadRow
from jori.view.cards import TEXT_TABLES, phrase_pattern, snippet
from jori.view.content import Text
from jori.view.tables import FILES_AT_ONCE, TableReader
from jori.view.version import Version

_SECONDS_PER_REQUEST = 0.5
_SHARE_OF_TABLES = 0.2  # of the whole time, roughly
_ROWS_AT_ONCE, _SNIPPETS = 1000, 10_000
_remembering = threading.Lock()
_NOT_TEXT = {"images", "source_file", "stage", "reason", "unit", "duplicate_of", "role"}


class Search:
    """Goes through the tables, and then through the rejected records, of which the tables hold only the start."""

    def __init__(self, version: Version, table: str, phrase: str) -> None:
        self._version, self._table, self._pattern = version, version.table(table), phrase_pattern(phrase)
        others = TEXT_TABLES if table == "signals" else ()
        self._tables = [self._table, *(version.table(name) for name in others if name in version.manifest.tables)]
        self.matches = np.zeros(self._table.rows, bool)
        self.snippets: dict[int, Text] = {}  # by place, for matches that lie outside the tables
        self.unread = 0  # rejected records that could not be read again
        self._rereads = table == "signals" and version.recipe is not None
        self._steps, self._lock = self._search(), threading.Lock()
        self.share_done = 0.0

    def advance(self) -> None:
        deadline = time.monotonic() + _SECONDS_PER_REQUEST
        with self._lock:
            try:
                for share in self._steps:
                    self.share_done = share
                    if share < 1 and time.monotonic() >= deadline:
                        return
            except Exception:  # the next request starts again, or it would take the search for finished
                self._steps, self.share_done, self.unread = self._search(), 0.0, 0
                raise
            self.share_done = 1.0

    def _search(self) -> Iterator[float]:
        """Yields the share that is done."""
        files, weight = len(self._table.names), _SHARE_OF_TABLES if self._rereads else 1
        for first in range(0, files, FILES_AT_ONCE):
            numbers = range(files)[first : first + FILES_AT_ONCE]
            with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
                list(pool.map(self._search_file, numbers))
            yield weight * numbers.stop / files
        places = self._rejected_in_source_order() if self._rereads else ()
        for done, _ in enumerate(self._reread(places) if len(places) else (), 1):
            yield 1 - (1 - weight) * (1 - done / len(places))

    def _rejected_in_source_order(self) -> np.ndarray:
        """Those that have not matched yet. What could not be parsed is never shown, and so is not searched."""
        table = self._table
        places = np.flatnonzero(~(self._version.is_kept | self.matches | table.is_in("stage", ["read"])))
        files = table.column("source_file").indices.fill_null(0).to_numpy()
        return places[np.lexsort((table.numbers("source_row")[places], files[places]))]

    def _reread(self, places: Sequence[int] | np.ndarray) -> Iterator[None]:
        """It searches the masked text, so that a match tells nothing of what was masked."""
        recipe, stored = self._version.recipe, self._version.stored.in_order()
        assert recipe
        for start in range(0, len(places), _ROWS_AT_ONCE):
            some = list(map(int, places[start : start + _ROWS_AT_ONCE]))
            for place, signals in zip(some, self._version.rows("signals", some), strict=True):
                try:
                    content = recipe.reread(stored, signals)
                except (BadRow, UserError, RunError, OSError):
                    content = {}
                self.unread += not content
                if text := next(filter(self._pattern.search, _strings(content)), None):
                    self.matches[place] = True
                    if len(self.snippets) < _SNIPPETS:
                        self.snippets[place] = snippet(text, self._pattern)
                yield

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
            matches = pc.match_substring_regex(values, self._pattern.pattern, ignore_case=True)
            found |= matches.fill_null(False).to_numpy(False)
        return found


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([inner for name, inner in value.items() if name not in _NOT_TEXT])
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner)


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
