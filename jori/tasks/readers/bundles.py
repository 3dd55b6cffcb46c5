"""A bundle of small files is one chunk, in which each file is a record."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from jori.infra import storage
from jori.tasks.readers.records import Part

Content = TypeVar("Content")


def read_files(part: Part, read: Callable[[storage.File], Content]) -> Iterator[tuple[str, storage.File, Content]]:
    """Each with its name. A few are read at once, and only those are held in memory."""
    for start in range(0, len(part.files), storage.REQUESTS_AT_ONCE):
        batch = slice(start, start + storage.REQUESTS_AT_ONCE)
        files = part.files[batch]
        yield from zip(part.names[batch], files, storage.overlapped(files[0].path, read, files), strict=True)
