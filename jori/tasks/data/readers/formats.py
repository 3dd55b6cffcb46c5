"""Which reader takes which file."""

import re
from collections.abc import Iterable, Iterator
from pkgutil import resolve_name

from jori.tasks.data.readers.records import Chunk, Part, Record, one_chunk

_PACKED = r"\.(gz|zst|zstd|bz2|xz)"
_ENDINGS = {
    kind: re.compile(f"({ending})$", re.IGNORECASE)
    for kind, ending in {
        "jsonl": rf"\.(jsonl|ndjson|json)({_PACKED})?",
        "parquet": r"\.(parquet|pq)",
        "webdataset": rf"\.tar({_PACKED})?|\.tgz",
        "posts": r"\.(md|markdown|mdx|html|htm)",
    }.items()
}
# Any other kind of part is read by the module of its name, which is imported only when it is needed.
_OTHER_READERS = {"image_files": "formats:read_image_files", "json_lists": "jsonl:read_list_files"}
KNOWN_FILES = ".jsonl and .tar (also with .gz, .zst, .bz2 or .xz), .parquet, .md and .html"


def format_of(name: str) -> str | None:
    """The name of a file's reader."""
    return next((kind for kind, ending in _ENDINGS.items() if ending.search(name)), None)


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """The chunks with these rising numbers, as far as the part has them."""
    reader = _OTHER_READERS.get(part.kind, f"{part.kind}:read_chunks")
    return resolve_name(f"{__package__}.{reader}")(part, numbers, chunk_bytes)


_IMAGE_ENDING = re.compile(r"\.(jpe?g|jfif|png|tiff?|webp|bmp|gif|avif)$", re.IGNORECASE)
# The output of another run may lie inside the source.
_STORED_BY_JORI = re.compile(r"(^|/)(images|pages)/([0-9a-f]{2})/\3[0-9a-f]{30}\.\w+$")


def is_image_file(path: str) -> bool:
    return bool(_IMAGE_ENDING.search(path)) and not _STORED_BY_JORI.search(path)


def read_image_files(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """A bundle of image files. A file is a record that only names it, so nothing is opened here."""
    return one_chunk(numbers, (Record(name, 1, {"id": name, "image": name}) for name in part.names))
