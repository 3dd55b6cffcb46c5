"""The order in which a lane reads a dataset: files, then their chunks, then the rows of a few chunks, all shuffled.

Each level is dealt out to the lanes if it has plenty for all of them, and else the next one is. Any row's place is
four numbers, so a lane resumes by reading only the windows that it stood in.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jori.infra import storage
from jori.infra.storage import File
from jori.tasks.training.data.files import CHUNK_BYTES, Dataset, Row, count_chunks, files_of, is_seekable, read_rows

_GROUP_FILES, _WINDOW_CHUNKS = 16, 16
_SAMPLED_ROWS, _SAMPLED_CHUNKS = 512, 128
_PLENTY = 8  # for each lane, so that their epochs are of about one length
_Chunks = tuple[tuple[File, int], ...]


class Place(NamedTuple):
    epoch: int = 0
    group: int = 0  # of files
    window: int = 0  # of that group's chunks
    row: int = 0


class Entry(NamedTuple):
    file: str
    name: str  # of its place in that file
    row: Row


class Order:
    def __init__(self, dataset: Dataset, seed: tuple[int, ...], lane: int, lanes: int) -> None:
        self.files, self.seed, self.lane, self.lanes = files_of(dataset), seed, lane, lanes
        self.chunk_rows = dataset.chunk_rows
        self.deals_files = len(self.files) >= _PLENTY * lanes
        self.groups, self.windows = functools.lru_cache(1)(self._groups), functools.lru_cache(1)(self._windows)
        self.rows = functools.lru_cache(1)(self._rows)

    def windows_from(self, start: Place) -> Iterator[Place]:
        """The first place in each, to the end of the epoch."""
        for group in range(start.group, len(self.groups(start.epoch))):
            first = start.window if group == start.group else 0
            for window in range(first, len(self.windows(start.epoch, group)[0])):
                yield start if (group, window) == start[1:3] else Place(start.epoch, group, window)

    def _shuffled(self, count: int, *purpose: int) -> list[int]:
        return np.random.default_rng([len(purpose), *self.seed, *purpose]).permutation(count).tolist()

    def _groups(self, epoch: int) -> list[list[int]]:
        own = self._shuffled(len(self.files), epoch)
        own = own[self.lane :: self.lanes] if self.deals_files else own
        return [own[first : first + _GROUP_FILES] for first in range(0, len(own), _GROUP_FILES)]

    def _windows(self, epoch: int, group: int) -> tuple[list[_Chunks], bool]:
        """And whether they are this lane's alone."""
        files = [self.files[number] for number in self.groups(epoch)[group]]
        counts = storage.overlapped(files[0].path, lambda file: count_chunks(file, self.chunk_rows), files)
        chunks = [(file, number) for file, count in zip(files, counts, strict=True) for number in range(count)]
        chunks = [chunks[number] for number in self._shuffled(len(chunks), epoch, group)]
        if deals_chunks := not self.deals_files and len(chunks) >= _PLENTY * self.lanes:
            chunks = chunks[(self.lane + epoch + group) % self.lanes :: self.lanes]
        count = -(-len(chunks) // _WINDOW_CHUNKS)
        return [tuple(sorted(chunks[first::count])) for first in range(count)], self.deals_files or deals_chunks

    def _rows(self, epoch: int, group: int, window: int) -> list[Entry]:
        windows, alone = self.windows(epoch, group)
        rows = _read(windows[window], self.chunk_rows)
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
def _read(chunks: _Chunks, chunk_rows: int | None) -> list[Entry]:
    by_file = {file: [number for _, number in own] for file, own in itertools.groupby(chunks, lambda chunk: chunk[0])}

    def entries(file: File) -> list[Entry]:
        return [Entry(file.path, name, row) for name, row in read_rows(file, by_file[file], chunk_rows)]

    return list(itertools.chain(*storage.overlapped(chunks[0][0].path, entries, by_file)))
