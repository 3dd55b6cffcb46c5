"""Reads a dataset in shuffled order: its files, then their chunks, then the rows of a few chunks.

Each level is dealt out to the lanes if it has plenty for all of them, and else the next one is. A cursor is four
numbers, so a lane resumes by reading only the windows that it stood in.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from jori.infra import storage
from jori.infra.errors import RunError
from jori.infra.hashing import fingerprint
from jori.infra.storage import File
from jori.schemas.manifest import Manifest, TableTraits, released_traits
from jori.tasks.data.readers import parquet
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow, Chunk, Part
from jori.tasks.data.readers.sources import Listing, is_housekeeping, list_tables, table_parts
from jori.tasks.data.readers.streams import compression

Row = dict[str, Any] | BadRow
CHUNK_BYTES = 1 << 20
_NO_FOLDER = "-"


class Dataset(BaseModel):
    """A table of one version of an OUTPUT, or a user's files. It pins its files without listing them."""

    model_config = ConfigDict(frozen=True)

    source: str
    table: str | None = None
    flow: str | None = None
    traits: TableTraits = TableTraits()
    version: str | None = None
    rows: int | None  # null for a user's files that are too large to count beforehand
    files: int
    image_root: str
    stamps: str | None = None  # a hash of the names and stamps of a user's files
    left_out: str = ""  # the run's own output, if that lies among them
    # A table is divided by rows, since its bytes depend on the folder that its images are in.
    chunk_rows: int | None = None
    has_pdf_questions: bool = False  # whether each row can be asked with its whole document

    @model_validator(mode="before")
    @classmethod
    def _fill_in_traits(cls, fields: Any) -> Any:
        """Plans and checkpoints from before tables had traits name only the flow."""
        is_older = isinstance(fields, dict) and fields.get("table") and "traits" not in fields
        return fields | {"traits": released_traits(fields["flow"], fields["table"])} if is_older else fields

    @property
    def is_table(self) -> bool:
        return self.table is not None

    @property
    def name(self) -> str:
        return f"the table `{self.table}` of {self.source}" if self.is_table else self.source


def list_users_files(source: str, output: str) -> Listing:
    listing = list_tables(source, output)
    return listing._replace(
        files=[file for file in listing.files if file.path == source or not is_housekeeping(file.path)]
    )


def stamps_of(listing: Listing) -> str:
    return fingerprint({listing.name(file): file.stamp for file in listing.files})


@functools.cache
def files_of(dataset: Dataset) -> list[File]:
    if dataset.table is None:
        found = list_users_files(dataset.source, dataset.left_out or _NO_FOLDER)
        if stamps_of(found) != dataset.stamps:
            raise RunError(f"The files of {dataset.source} have changed since the run began. Start the run again.")
        return found.files
    return table_files(dataset, dataset.table)


def table_files(dataset: Dataset, table: str) -> list[File]:
    """The files of any table of the dataset's version."""
    if storage.stat(manifest := f"{dataset.source}/versions/{dataset.version}/manifest.json"):
        names = Manifest.model_validate_json(storage.read(manifest)).tables[table].files
        paths = [f"{dataset.source}/{name}" for name in names]
        folders = {path.rpartition("/")[0] for path in paths}
        present = {file.path: file for folder in folders for file in storage.list_files(folder)}
        if present.keys() >= set(paths):
            return [present[path] for path in paths]
    raise RunError(
        f"Files of the table `{table}` of {dataset.source} have gone from version {dataset.version}. "
        "Run its flow again."
    )


def column_names(file: File) -> set[str]:
    with parquet.open_parquet(file) as opened:
        return set(opened.schema_arrow.names)


@functools.lru_cache(4096)
def _part(file: File) -> Part:
    """Its kind is told from its first bytes, so only when it is read."""
    return table_parts(Listing(file.path, file.path.rpartition("/")[0], [file], [], ""))[0]


def rows_per_chunk(file: File) -> int:
    """Of a version's table: a power of two, for about CHUNK_BYTES besides the images' locations."""
    with parquet.open_parquet(file) as opened:
        groups = [opened.metadata.row_group(group) for group in range(opened.num_row_groups)]
    columns = [group.column(column) for group in groups for column in range(group.num_columns)]
    size = sum(column.total_uncompressed_size for column in columns if not column.path_in_schema.startswith("images."))
    rows = CHUNK_BYTES * sum(group.num_rows for group in groups) // max(size, 1)
    return 1 << max(rows.bit_length() - 1, 0)


def _chunks(file: File, numbers: Iterable[int], chunk_rows: int | None) -> Iterator[Chunk]:
    if chunk_rows:
        return parquet.read_chunks(_part(file), numbers, chunk_rows, by_rows=True)
    return read_chunks(_part(file), numbers, CHUNK_BYTES)


def is_seekable(file: File) -> bool:
    """Whether a chunk can be read without those before it."""
    return _part(file).kind in ("jsonl", "parquet") and not compression(file.path)


@functools.lru_cache(1 << 17)
def count_chunks(file: File, chunk_rows: int | None = None) -> int:
    if _part(file).kind == "jsonl" and not compression(file.path):
        return -(-file.size // CHUNK_BYTES)
    return sum(1 for _ in _chunks(file, itertools.count(), chunk_rows))


def read_rows(file: File, numbers: Iterable[int], chunk_rows: int | None = None) -> Iterator[tuple[str, Row]]:
    """Those of the chunks with these rising numbers, each with a name for its place."""
    name = file.path.rpartition("/")[2]
    for chunk in _chunks(file, numbers, chunk_rows):
        yield from ((f"{name}#{chunk.number}.{record.row}", record.fields) for record in chunk.records)


def all_rows(files: Sequence[File]) -> Iterator[tuple[str, Row]]:
    return itertools.chain.from_iterable(read_rows(file, itertools.count()) for file in files)


_GROUP_FILES, _WINDOW_CHUNKS = 16, 16
_SAMPLED_ROWS, _SAMPLED_CHUNKS = 512, 128
_MIN_PER_LANE = 8  # for each lane, so that their epochs are of about one length
_Chunks = tuple[tuple[File, int], ...]


class Cursor(NamedTuple):
    epoch: int = 0
    group: int = 0  # of files
    window: int = 0  # of that group's chunks
    row: int = 0


class Entry(NamedTuple):
    file: str
    name: str  # of its place in that file
    row: Row


class ShuffledRows:
    def __init__(self, dataset: Dataset, seed: tuple[int, ...], lane: int, lanes: int) -> None:
        self.files, self.seed, self.lane, self.lanes = files_of(dataset), seed, lane, lanes
        self.chunk_rows = dataset.chunk_rows
        self.deals_files = len(self.files) >= _MIN_PER_LANE * lanes
        self.groups, self.windows = functools.lru_cache(1)(self._groups), functools.lru_cache(1)(self._windows)
        self.rows = functools.lru_cache(1)(self._rows)

    def windows_from(self, start: Cursor) -> Iterator[Cursor]:
        """The first cursor of each window, to the end of the epoch."""
        for group in range(start.group, len(self.groups(start.epoch))):
            first = start.window if group == start.group else 0
            for window in range(first, len(self.windows(start.epoch, group)[0])):
                yield start if (group, window) == start[1:3] else Cursor(start.epoch, group, window)

    def _shuffled(self, count: int, *purpose: int) -> list[int]:
        return np.random.default_rng([len(purpose), *self.seed, *purpose]).permutation(count).tolist()

    def _groups(self, epoch: int) -> list[list[int]]:
        numbers = self._shuffled(len(self.files), epoch)
        numbers = numbers[self.lane :: self.lanes] if self.deals_files else numbers
        return [numbers[first : first + _GROUP_FILES] for first in range(0, len(numbers), _GROUP_FILES)]

    def _windows(self, epoch: int, group: int) -> tuple[list[_Chunks], bool]:
        """The windows of a group of files, and whether no other lane reads them."""
        files = [self.files[number] for number in self.groups(epoch)[group]]
        counts = storage.overlapped(files[0].path, lambda file: count_chunks(file, self.chunk_rows), files)
        chunks = [(file, number) for file, count in zip(files, counts, strict=True) for number in range(count)]
        chunks = [chunks[number] for number in self._shuffled(len(chunks), epoch, group)]
        if deals_chunks := not self.deals_files and len(chunks) >= _MIN_PER_LANE * self.lanes:
            chunks = chunks[(self.lane + epoch + group) % self.lanes :: self.lanes]
        count = -(-len(chunks) // _WINDOW_CHUNKS)
        return [tuple(sorted(chunks[first::count])) for first in range(count)], self.deals_files or deals_chunks

    def _rows(self, epoch: int, group: int, window: int) -> list[Entry]:
        windows, alone = self.windows(epoch, group)
        rows = _read_window(windows[window], self.chunk_rows)
        # The shares rotate, so that a lane gets rows even if there are fewer of them than lanes.
        rows = rows if alone else rows[(self.lane + epoch) % self.lanes :: self.lanes]
        return [rows[number] for number in self._shuffled(len(rows), epoch, group, window, self.lane)]


@functools.lru_cache(16)
def sample_rows(dataset: Dataset) -> list[Entry]:
    """A sample from all over the dataset, in which every row is equally likely. A small dataset is taken whole."""
    all_files = files_of(dataset)
    files = [all_files[index] for index in _evenly_spaced(len(all_files), _SAMPLED_CHUNKS)]

    def weighted_rows(file: File) -> list[tuple[Entry, float]]:
        """Each with the number of the file's rows that it stands for."""
        if is_seekable(file) or len(files) <= _GROUP_FILES or file.size <= _WINDOW_CHUNKS * CHUNK_BYTES:
            count = count_chunks(file, dataset.chunk_rows)
            numbers = _evenly_spaced(count, _SAMPLED_CHUNKS // len(files))
        else:  # reaching its other chunks would take a scan of the whole file, and there are many such files
            count, numbers = file.size // CHUNK_BYTES, [0]
        rows = [Entry(file.path, name, row) for name, row in read_rows(file, numbers, dataset.chunk_rows)]
        taken = np.random.default_rng(len(rows)).permutation(len(rows))[:_SAMPLED_ROWS].tolist()
        return [(rows[index], count / len(numbers) * len(rows) / len(taken)) for index in taken]

    weighted = list(itertools.chain(*storage.overlapped(dataset.source, weighted_rows, files)))
    ends = np.cumsum([weight for _, weight in weighted])
    if weighted and ends[-1] > _SAMPLED_ROWS:
        points = (np.arange(_SAMPLED_ROWS) + 0.5) * ends[-1] / _SAMPLED_ROWS
        weighted = [weighted[index] for index in ends.searchsorted(points)]
    return [entry for entry, _ in weighted]


def _evenly_spaced(count: int, most: int) -> list[int]:
    return list(range(count)) if count <= most else [int((index + 0.5) * count / most) for index in range(most)]


@functools.lru_cache(4)  # the lanes of a process often share a window
def _read_window(chunks: _Chunks, chunk_rows: int | None) -> list[Entry]:
    by_file = {
        file: [number for _, number in file_chunks]
        for file, file_chunks in itertools.groupby(chunks, lambda chunk: chunk[0])
    }

    def entries(file: File) -> list[Entry]:
        return [Entry(file.path, name, row) for name, row in read_rows(file, by_file[file], chunk_rows)]

    return list(itertools.chain(*storage.overlapped(chunks[0][0].path, entries, by_file)))
