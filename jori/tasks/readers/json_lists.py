"""A bundle of small files that each hold one JSON list. A file is a record, with its `path` and its `elements`."""

import codecs
import itertools
from collections.abc import Iterable, Iterator

from jori.infra import storage
from jori.tasks.readers.jsonl import parse_json
from jori.tasks.readers.records import BadRow, Chunk, Part, Record


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    if 0 in itertools.islice(numbers, 1):
        yield Chunk(0, 1, True, _records(part))


def _records(part: Part) -> Iterator[Record]:
    for first in range(0, len(part.files), storage.REQUESTS_AT_ONCE):
        batch = slice(first, first + storage.REQUESTS_AT_ONCE)
        paths = [file.path for file in part.files[batch]]
        contents = storage.overlapped(paths[0], storage.read, paths)
        for name, path, content in zip(part.names[batch], paths, contents, strict=True):
            elements = parse_json(content.removeprefix(codecs.BOM_UTF8))
            if not isinstance(elements, list | BadRow):
                elements = BadRow("wrong_type", "The file is not a JSON list.")
            yield Record(name, 1, elements if isinstance(elements, BadRow) else {"path": path, "elements": elements})
