"""Sources whose rows are objects: JSON Lines, JSON arrays and Parquet."""

import codecs
import re

from jori.infra import storage
from jori.schemas.base import FlowSettings
from jori.tasks.readers.choice import is_housekeeping
from jori.tasks.readers.formats import format_of
from jori.tasks.readers.records import Part
from jori.tasks.readers.streams import open_stream
from jori.tasks.sources import Listing, Source, list_source

_KNOWN_FILES = ".jsonl and .json (also with .gz, .zst, .bz2 or .xz) and .parquet"
_OTHER_DATA = re.compile(r"\.(csv|tsv|xlsx?|arrow|avro|orc|tfrecord)$", re.IGNORECASE)
_SNIFFED_BYTES = 4096


def list_tables(source: str, output: str) -> Listing:
    return list_source(source, output, lambda name: format_of(name) in ("jsonl", "parquet"), _OTHER_DATA, _KNOWN_FILES)


def find_tables(source: str, output: str, settings: FlowSettings) -> Source:
    listing = list_tables(source, output)
    if not (parts := table_parts(listing)):
        raise listing.nothing_to_read()
    return listing.source(parts, [])


def table_parts(listing: Listing) -> list[Part]:
    """A part for each file. A housekeeping file is one only if it is itself the source."""
    files = [file for file in listing.files if file.path == listing.given or not is_housekeeping(file.path)]
    kinds = storage.overlapped(listing.root, _kind, files)
    return [Part(kind, (listing.name(file),), (file,)) for kind, file in zip(kinds, files, strict=True) if kind]


def _kind(file: storage.File) -> str | None:
    if (kind := format_of(file.path)) != "jsonl":
        return kind if kind == "parquet" else None
    with open_stream(file) as stream:
        opening = stream.read(_SNIFFED_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    return "json_array" if opening.startswith(b"[") else "jsonl"
