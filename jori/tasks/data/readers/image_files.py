"""A bundle of image files. A file is a record that only names it, so nothing is opened here."""

import re
from collections.abc import Iterable, Iterator

from jori.tasks.data.readers.records import Chunk, Part, Record, one_chunk

_ENDING = re.compile(r"\.(jpe?g|jfif|png|tiff?|webp|bmp|gif|avif)$", re.IGNORECASE)
# The output of another run may lie inside the source.
_STORED_BY_JORI = re.compile(r"(^|/)(images|pages)/([0-9a-f]{2})/\3[0-9a-f]{30}\.\w+$")


def is_image_file(path: str) -> bool:
    return bool(_ENDING.search(path)) and not _STORED_BY_JORI.search(path)


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    return one_chunk(numbers, (Record(name, 1, {"id": name, "image": name}) for name in part.names))
