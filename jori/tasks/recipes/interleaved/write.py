"""Builds the kept and rejected rows from their source, masked."""

from collections.abc import Collection, Iterator
from typing import Any

import orjson
import pyarrow as pa

from jori.schemas.interleaved import ColumnSettings
from jori.schemas.tables import DOCUMENTS, MASKED, REJECTED, VERDICT
from jori.tasks.data.documents import BETWEEN_BLOCKS, Document, Picture, read_document
from jori.tasks.data.images.find import store_image
from jori.tasks.data.images.private import stripped
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import excerpt, mask_record
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.engine.privacy import blocks_and_fields


def build_tables(
    output: str,
    columns: ColumnSettings,
    tokens: Tokens,
    records: Iterator[Record],
    signals: pa.Table,
    wanted: Collection[str],
) -> dict[str, pa.Table]:
    kept: list[dict[str, Any]] = []
    excerpts: list[str | None] = []
    for record, row in zip(records, signals.select(["id", "stage", "images"]).to_pylist(), strict=True):
        if row["stage"] == "read" or isinstance(record.fields, BadRow):
            excerpts.append(None)  # what cannot be parsed cannot be masked
        elif row["stage"] is None and "kept" in wanted:
            document = read_document(record.fields, columns)
            kept.append({"id": row["id"], **_cleaned(document, row["images"], output, tokens)})
        elif row["stage"] is not None and "rejected" in wanted:
            blocks, fields = blocks_and_fields(read_document(record.fields, columns))
            excerpts.append(excerpt([block for block in blocks if isinstance(block, str)], fields, tokens))

    tables = {}
    if "kept" in wanted:
        tables["kept"] = pa.Table.from_pylist(kept, DOCUMENTS.with_metadata(MASKED))
    if "rejected" in wanted:
        rejected = signals.select(VERDICT.names).filter(signals["stage"].is_valid())
        tables["rejected"] = pa.table([*rejected.columns, excerpts], schema=REJECTED)
    return tables


def image_sources(columns: ColumnSettings, record: Record) -> list[str | bytes]:
    """Embedded images as they are stored."""
    assert isinstance(record.fields, dict)
    sources = (picture.source for picture in read_document(record.fields, columns).pictures)
    return [stripped(source) if isinstance(source, bytes) else source for source in sources]


def masked_whole(document: Document, tokens: Tokens) -> dict[str, Any]:
    """With a null in `texts` for each of its images, usable or not."""
    blocks, fields = blocks_and_fields(document)
    masked, (metadata, about, url) = mask_record([block for block in blocks if isinstance(block, str)], fields, tokens)
    texts, alts = iter(masked), (alt for alt, _ in about)
    return {
        "texts": [next(texts).decode() if isinstance(block, str) else None for block in blocks],
        "image_info": [None if isinstance(block, str) else {"alt": next(alts)} for block in blocks],
        "url": url,
        "metadata": metadata,
    }


def _cleaned(document: Document, images: list[dict[str, Any]], output: str, tokens: Tokens) -> dict[str, Any]:
    """Mask, drop unusable images, and merge the texts that they stood between."""
    blocks, fields = blocks_and_fields(document)
    masked, (metadata, about, url) = mask_record([block for block in blocks if isinstance(block, str)], fields, tokens)
    texts, pictures = iter(masked), zip(images, about, strict=True)
    places: list[tuple[list[bytes], dict[str, Any] | None]] = []
    for block in blocks:
        if isinstance(block, Picture):
            image, (alt, carried) = next(pictures)
            if image["problem"]:
                continue
            if isinstance(block.source, bytes):
                store_image(output, image["location"], stripped(block.source))
            places.append(([], image | {"alt": alt, "metadata": _as_json(carried)}))
        elif (text := next(texts)) and not text.isspace():
            if places and places[-1][1] is None:
                places[-1][0].append(text)
            else:
                places.append(([text], None))
    return {
        "texts": [BETWEEN_BLOCKS.encode().join(run) or None for run, _ in places],
        "images": [info and info["location"] for _, info in places],
        "image_info": [info for _, info in places],
        "url": url,
        "metadata": _as_json(metadata),
    }


def _as_json(value: Any) -> bytes | None:
    return orjson.dumps(value) if value else None
