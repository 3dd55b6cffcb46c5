"""One JSON array, plain or compressed. An element belongs to the chunk in which it starts."""

import bisect
from collections.abc import Iterable, Iterator

from jori.infra.errors import UserError
from jori.tasks.readers.encoding import is_utf8, other_encoding
from jori.tasks.readers.json_elements import Stretch, find_elements
from jori.tasks.readers.jsonl import parse_object
from jori.tasks.readers.records import BadRow, Chunk, Part, Record
from jori.tasks.readers.streams import open_stream

_SAMPLE_ELEMENTS = 100


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    (name,), (file,) = part.names, part.files
    with open_stream(file) as stream:
        stretches = find_elements(stream, file.path)
        stretch = next(stretches, None)
        if stretch:
            _check_start(file.path, stretch)
        for number in numbers:
            start, end = number * chunk_bytes, (number + 1) * chunk_bytes
            elements: list[bytes | BadRow] = []
            while stretch:
                first, beyond = (bisect.bisect_left(stretch.starts, at - stretch.offset) for at in (start, end))
                elements += _elements(stretch, first, beyond)
                if beyond < len(stretch.starts):
                    break
                stretch = next(stretches, None)
            if number and not elements and not stretch:
                return
            cut = bool(elements) and _is_cut(elements[-1])
            yield Chunk(number, len(elements), not stretch, _records(name, elements), cut)


def _elements(stretch: Stretch, first: int, beyond: int) -> list[bytes | BadRow]:
    if isinstance(content := stretch.content, BadRow):
        return [content] * (beyond - first)
    return [
        content[start:end] for start, end in zip(stretch.starts[first:beyond], stretch.ends[first:beyond], strict=True)
    ]


def _is_cut(element: bytes | BadRow) -> bool:
    return isinstance(element, BadRow) and element.reason == "file_cut_short"


def _check_start(path: str, stretch: Stretch) -> None:
    if _is_cut(stretch.content):
        raise UserError(f"{path} is cut short before its first whole element.")
    sample = [element for element in _elements(stretch, 0, _SAMPLE_ELEMENTS) if isinstance(element, bytes)]
    if 2 * sum(not is_utf8(element) for element in sample) > len(sample):
        raise UserError(f"{path} {other_encoding(b''.join(sample))}")


def _records(name: str, elements: list[bytes | BadRow]) -> Iterator[Record]:
    for row, element in enumerate(elements, 1):
        yield Record(name, row, element if isinstance(element, BadRow) else parse_object(element))
