"""Which reader takes which file."""

import importlib
import re
from collections.abc import Iterable, Iterator

from jori.tasks.data.readers.records import Chunk, Part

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
KNOWN_FILES = ".jsonl and .tar (also with .gz, .zst, .bz2 or .xz), .parquet, .md and .html"


def format_of(name: str) -> str | None:
    """The name of a file's reader."""
    return next((kind for kind, ending in _ENDINGS.items() if ending.search(name)), None)


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """The chunks with these rising numbers, as far as the part has them."""
    return importlib.import_module(f"jori.tasks.data.readers.{part.kind}").read_chunks(part, numbers, chunk_bytes)
