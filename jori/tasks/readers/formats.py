"""Which reader takes which file."""

import importlib
import re
from collections.abc import Iterable, Iterator

from jori.tasks.readers.records import Chunk, Part

_PACKED = r"\.(gz|zst|zstd|bz2|xz)"
# A folder is read at the first tier that it has files of, so a README or a dataset_info.json beside shards is not data.
TIERS = (
    {"jsonl": rf"\.(jsonl|ndjson)({_PACKED})?|\.json{_PACKED}", "parquet": r"\.(parquet|pq)"},
    {"jsonl": r"\.json"},
)
KNOWN_FILES = ".jsonl (also .gz, .zst, .bz2 or .xz) and .parquet"
_ENDINGS = [
    (tier, kind, re.compile(f"({ending})$", re.IGNORECASE))
    for tier, kinds in enumerate(TIERS)
    for kind, ending in kinds.items()
]


def format_of(name: str) -> tuple[int, str] | None:
    """A file's tier and the name of its reader."""
    return next(((tier, kind) for tier, kind, ending in _ENDINGS if ending.search(name)), None)


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """The chunks with these rising numbers, as far as the part has them."""
    return importlib.import_module(f"jori.tasks.readers.{part.kind}").read_chunks(part, numbers, chunk_bytes)
