"""A dataset's files, read in chunks that can be had in any order."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from jori.infra import storage
from jori.infra.errors import RunError
from jori.infra.hashing import fingerprint
from jori.infra.storage import File
from jori.schemas.manifest import Manifest, TableTraits, released_traits
from jori.tasks.data.readers import parquet
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow, Chunk, Part
from jori.tasks.data.readers.sources import Listing, is_housekeeping, list_tables, table_parts
from jori.tasks.data.readers.streams import compression

Row = dict[str, Any] | BadRow
CHUNK_BYTES = 1 << 20
_NO_FOLDER = "-"


class Dataset(BaseModel):
    """A table of one version of an OUTPUT, or a user's files. It pins its files without listing them."""

    model_config = ConfigDict(frozen=True)

    source: str
    table: str | None = None
    flow: str | None = None
    traits: TableTraits = TableTraits()
    version: str | None = None
    rows: int | None  # null for a user's files that are too large to count beforehand
    files: int
    image_root: str
    stamps: str | None = None  # a hash of the names and stamps of a user's files
    left_out: str = ""  # the run's own output, if that lies among them
    # A table is divided by rows, since its bytes depend on the folder that its images are in.
    chunk_rows: int | None = None
    has_pdf_questions: bool = False  # whether each row can be asked with its whole document

    @model_validator(mode="before")
    @classmethod
    def _fill_in_traits(cls, fields: Any) -> Any:
        """Plans and checkpoints from before tables had traits name only the flow."""
        is_older = isinstance(fields, dict) and fields.get("table") and "traits" not in fields
        return fields | {"traits": released_traits(fields["flow"], fields["table"])} if is_older else fields

    @property
    def is_table(self) -> bool:
        return self.table is not None

    @property
    def name(self) -> str:
        return f"the table `{self.table}` of {self.source}" if self.is_table else self.source


def list_users_files(source: str, output: str) -> Listing:
    listing = list_tables(source, output)
    return listing._replace(files=[one for one in listing.files if one.path == source or not is_housekeeping(one.path)])


def stamps_of(listing: Listing) -> str:
    return fingerprint({listing.name(file): file.stamp for file in listing.files})


@functools.cache
def files_of(dataset: Dataset) -> list[File]:
    if dataset.table is None:
        found = list_users_files(dataset.source, dataset.left_out or _NO_FOLDER)
        if stamps_of(found) != dataset.stamps:
            raise RunError(f"The files of {dataset.source} have changed since the run began. Start the run again.")
        return found.files
    return table_files(dataset, dataset.table)


def table_files(dataset: Dataset, table: str) -> list[File]:
    """The files of any table of the dataset's version."""
    if storage.stat(manifest := f"{dataset.source}/versions/{dataset.version}/manifest.json"):
        names = Manifest.model_validate_json(storage.read(manifest)).tables[table].files
        paths = [f"{dataset.source}/{name}" for name in names]
        folders = {path.rpartition("/")[0] for path in paths}
        present = {file.path: file for folder in folders for file in storage.list_files(folder)}
        if present.keys() >= set(paths):
            return [present[path] for path in paths]
    raise RunError(
        f"Files of the table `{table}` of {dataset.source} have gone from version {dataset.version}. "
        "Run its flow again."
    )


def column_names(file: File) -> set[str]:
    with parquet.open_parquet(file) as opened:
        return set(opened.schema_arrow.names)


@functools.lru_cache(4096)
def _part(file: File) -> Part:
    """Its kind is told from its first bytes, so only when it is read."""
    return table_parts(Listing(file.path, file.path.rpartition("/")[0], [file], [], ""))[0]


def rows_per_chunk(file: File) -> int:
    """Of a version's table: a power of two, for about CHUNK_BYTES besides the images' locations."""
    with parquet.open_parquet(file) as opened:
        groups = [opened.metadata.row_group(group) for group in range(opened.num_row_groups)]
    columns = [group.column(column) for group in groups for column in range(group.num_columns)]
    size = sum(column.total_uncompressed_size for column in columns if not column.path_in_schema.startswith("images."))
    rows = CHUNK_BYTES * sum(group.num_rows for group in groups) // max(size, 1)
    return 1 << max(rows.bit_length() - 1, 0)


def _chunks(file: File, numbers: Iterable[int], chunk_rows: int | None) -> Iterator[Chunk]:
    if chunk_rows:
        return parquet.read_chunks(_part(file), numbers, chunk_rows, by_rows=True)
    return read_chunks(_part(file), numbers, CHUNK_BYTES)


def is_seekable(file: File) -> bool:
    """Whether a chunk can be read without those before it."""
    return _part(file).kind in ("jsonl", "parquet") and not compression(file.path)


@functools.lru_cache(1 << 17)
def count_chunks(file: File, chunk_rows: int | None = None) -> int:
    if _part(file).kind == "jsonl" and not compression(file.path):
        return -(-file.size // CHUNK_BYTES)
    return sum(1 for _ in _chunks(file, itertools.count(), chunk_rows))


def read_rows(file: File, numbers: Iterable[int], chunk_rows: int | None = None) -> Iterator[tuple[str, Row]]:
    """Those of the chunks with these rising numbers, each with a name for its place."""
    name = file.path.rpartition("/")[2]
    for chunk in _chunks(file, numbers, chunk_rows):
        yield from ((f"{name}#{chunk.number}.{record.row}", record.fields) for record in chunk.records)


def all_rows(files: Sequence[File]) -> Iterator[tuple[str, Row]]:
    return itertools.chain.from_iterable(read_rows(file, itertools.count()) for file in files)
