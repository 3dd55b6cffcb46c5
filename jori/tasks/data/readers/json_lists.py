"""A bundle of small files that each hold one JSON list. A file is a record, with its `path` and its `elements`."""

import codecs
from collections.abc import Iterable, Iterator

from jori.infra import storage
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record, one_chunk, read_files


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    return one_chunk(numbers, _records(part))


def _records(part: Part) -> Iterator[Record]:
    for name, file, content in read_files(part, lambda file: storage.read(file.path)):
        elements = parse_json(content.removeprefix(codecs.BOM_UTF8))
        if not isinstance(elements, list | BadRow):
            elements = BadRow("wrong_type", "The file is not a JSON list.")
        yield Record(name, 1, elements if isinstance(elements, BadRow) else {"path": file.path, "elements": elements})
