"""Which reader takes which file."""

import re
from collections.abc import Iterable, Iterator
from pkgutil import resolve_name
from typing import Any

from jori.infra.errors import UserError
from jori.tasks.data.readers.records import Chunk, ImageFolder, Part, Record, one_chunk
from jori.tasks.data.readers.streams import compression

PACKED = r"\.(gz|zst|zstd|bz2|xz)"
_ENDINGS = {
    kind: re.compile(f"({ending})$", re.IGNORECASE)
    for kind, ending in {
        "jsonl": rf"\.(jsonl|ndjson|json)({PACKED})?",
        "parquet": r"\.(parquet|pq)",
        "webdataset": rf"\.tar({PACKED})?|\.tgz",
        "warc": r"\.warc(\.(gz|zst|zstd))?",
        "posts": r"\.(md|markdown|mdx|html|htm)",
    }.items()
}
WARC, SOLID_WARC = WARC_KINDS = "warc", "solid_warc"  # the latter is compressed as a whole, and not per record
MARKUP_KINDS = ("posts", *WARC_KINDS)  # parsing these costs more than all else that is done with them
# Raised when the readers of markup give other rows. Unlike a step's revision, it leaves other sources' caches valid.
MARKUP_REVISION = 3
# Any other kind of part is read by the module of its name, which is imported only when it is needed.
_OTHER_READERS = {"image_files": "formats:read_image_files", "json_lists": "jsonl:read_list_files"}
_OTHER_READERS[SOLID_WARC] = "warc:read_chunks"
KNOWN_FILES = ".jsonl and .tar (also with .gz, .zst, .bz2 or .xz), .parquet, .warc(.gz), .md and .html"


def format_of(name: str) -> str | None:
    """The name of a file's reader."""
    return next((kind for kind, ending in _ENDINGS.items() if ending.search(name)), None)


def reader_revisions(parts: Iterable[Part]) -> list[int]:
    return [MARKUP_REVISION] if any(part.kind in MARKUP_KINDS for part in parts) else []


def stored_chunk_bytes(part: Part, chunk_bytes: int) -> int:
    """A WARC that is compressed per record is divided by its packed bytes, which stand for about four each."""
    return max(chunk_bytes // 4, 1) if part.kind == WARC and compression(part.names[0]) else chunk_bytes


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """The chunks with these rising numbers, as far as the part has them."""
    reader = _OTHER_READERS.get(part.kind, f"{part.kind}:read_chunks")
    chunks = resolve_name(f"{__package__}.{reader}")(part, numbers, chunk_bytes)
    if not (folder := part.images):
        return chunks
    return (chunk._replace(records=_with_folder(chunk.records, folder)) for chunk in chunks)


def _with_folder(records: Iterator[Record], folder: ImageFolder) -> Iterator[Record]:
    def joined(path: Any) -> Any:
        if isinstance(path, list):
            return [joined(entry) if isinstance(entry, str) else entry for entry in path]
        is_relative = isinstance(path, str) and path.strip() and not re.match(r"/|\w+://|data:", path)
        return f"{folder.path}/{path.strip()}" if is_relative else path

    is_image_field = re.compile(folder.fields).fullmatch
    for record in records:
        if isinstance(fields := record.fields, dict):
            fields |= {name: joined(path) for name, path in fields.items() if is_image_field(name)}
        yield record


def refuse_lfs_pointer(path: str, opening: bytes) -> None:
    if opening.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull.")


IMAGE_ENDING = r"\.(?:jpe?g|jfif|png|tiff?|webp|bmp|gif|avif)"
_IMAGE_FILE = re.compile(f"{IMAGE_ENDING}$", re.IGNORECASE)
# The output of another run may lie inside the source.
_STORED_BY_JORI = re.compile(r"(^|/)(images|pages)/([0-9a-f]{2})/\3[0-9a-f]{30}\.\w+$")


def is_image_file(path: str) -> bool:
    return bool(_IMAGE_FILE.search(path)) and not _STORED_BY_JORI.search(path)


def read_image_files(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """A bundle of image files. A file is a record that only names it, so nothing is opened here."""
    return one_chunk(numbers, (Record(name, 1, {"id": name, "image": name}) for name in part.names))
