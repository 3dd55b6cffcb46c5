"""Lists of the addresses of PDFs: text files, and tables such as FinePDFs' and Common Crawl's index."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.images.remote import is_url
from jori.tasks.data.readers.formats import PACKED, format_of, read_chunks, refuse_lfs_pointer
from jori.tasks.data.readers.parquet import open_parquet
from jori.tasks.data.readers.records import BadRow, Part, is_utf8, other_encoding
from jori.tasks.data.readers.sources import table_kind
from jori.tasks.data.readers.streams import ended_early, open_stream

LIST_FILE = re.compile(rf"\.((txt|csv|tsv|jsonl|ndjson)({PACKED})?|parquet|pq)$", re.IGNORECASE)
_TEXT_FILE = re.compile(rf"\.txt({PACKED})?$", re.IGNORECASE)
# Of several in one row, the first counts. In a CSV without a header, the reader calls a column of addresses `image`.
_URL = ("pdf_url", "pdf_link", "url", "link", "pdf", "urls", "image")
_ARCHIVE, _OFFSET = ("warc_filename", "file_path"), ("warc_record_offset", "offset")
_TRUNCATED = ("content_truncated", "is_truncated")
_BUCKET = re.compile(r"^(s3a?|https?)://[^/]+/")
_CHUNK_BYTES, _SAMPLE_ROWS = 32 << 20, 100


class Listed(NamedTuple):
    url: str
    # Where a crawl has a whole copy: a WARC's path within the crawl, and the record's offset.
    archive: str | None = None
    offset: int = 0


def read_list(file: storage.File) -> Iterator[tuple[int, Listed | BadRow]]:
    """Each row after its number, from 1. Raises UserError for a file that is no such list."""
    rows = _listed_rows(file)
    first = list(itertools.islice(rows, _SAMPLE_ROWS))
    if first and not any(isinstance(row, Listed) for _, row in first):
        raise UserError(
            f"{file.path} lists no PDFs. It needs one http or https address per line, or a column of them named url."
        )
    return itertools.chain(first, rows)


def _listed_rows(file: storage.File) -> Iterator[tuple[int, Listed | BadRow]]:
    read = _lines if _TEXT_FILE.search(file.path) else _parquet if format_of(file.path) == "parquet" else _records
    for number, fields in read(file):
        yield number, fields if isinstance(fields, BadRow) else _listed(fields)


def _lines(file: storage.File) -> Iterator[tuple[int, Mapping[str, Any] | BadRow]]:
    with open_stream(file) as stream:
        content = stream.read()
        if ended_early(stream):
            raise UserError(f"{file.path} is cut short.")
    refuse_lfs_pointer(file.path, content)
    if not is_utf8(content):
        raise UserError(f"{file.path} {other_encoding(content)}")
    for number, line in enumerate(content.splitlines(), 1):
        text = line.decode("utf-8-sig", "replace").strip()
        if text and not text.startswith("#") and _plain(text) not in _URL:
            yield number, {"url": text}


def _parquet(file: storage.File) -> Iterator[tuple[int, Mapping[str, Any] | BadRow]]:
    """Only the columns that say where a PDF is: FinePDFs' `text` is nearly all of a file."""
    with open_parquet(file) as parquet:
        names, wanted = parquet.schema_arrow.names, (*_URL[:4], *_ARCHIVE, *_OFFSET, *_TRUNCATED)
        columns = [name for name in names if _plain(name) in wanted] or names[:1]
        batches = parquet.iter_batches(columns=columns)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _records(file: storage.File) -> Iterator[tuple[int, Mapping[str, Any] | BadRow]]:
    rows_before = 0
    for chunk in read_chunks(
        Part(table_kind(file) or "delimited", (file.path,), (file,)), itertools.count(), _CHUNK_BYTES
    ):
        yield from ((rows_before + record.row, record.fields) for record in chunk.records)
        rows_before += chunk.span
        if chunk.last:
            return


def _plain(name: str) -> str:
    return re.sub("[ -]", "_", name.strip().lower())


def _listed(fields: Mapping[str, Any]) -> Listed | BadRow:
    values = {_plain(name): value for name, value in fields.items()}

    def given(names: Iterable[str]) -> list[Any]:
        return [values[name] for name in names if values.get(name) not in (None, "")]

    texts = (value.strip().strip("\"'<>") for value in given(_URL) if isinstance(value, str))
    if not (url := next(filter(is_url, texts), None)):
        return BadRow("no_url", "The row has no http or https address.")
    url = f"https:{url}" if url.startswith("//") else url
    archive, offset = (str(next(iter(given(names)), "")) for names in (_ARCHIVE, _OFFSET))
    archive = _BUCKET.sub("", archive)
    is_truncated = any(str(value).lower() not in ("false", "0") for value in given(_TRUNCATED))
    # For many rows, FinePDFs names a file of the crawl's index instead of a WARC. No row may lead out of the crawl.
    is_in_crawl = format_of(archive) == "warc" and not {"", ".", ".."} & set(archive.split("/"))
    is_usable = is_in_crawl and archive.isprintable() and re.fullmatch("[0-9]{1,18}", offset) and not is_truncated
    return Listed(url, archive, int(offset)) if is_usable else Listed(url)
