"""Builds the kept and rejected rows of a shard from its source, masked."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from jori.schemas.interleaved import ColumnSettings, InterleavedSettings
from jori.schemas.tables import DOCUMENTS, REJECTED, VERDICT
from jori.tasks.images.find import store_image
from jori.tasks.interleaved.documents import Document, Picture, joined
from jori.tasks.interleaved.layouts import read_document
from jori.tasks.ledger import Judged
from jori.tasks.pii.mask import mask
from jori.tasks.pii.values import excerpt, mask_text, masked_json
from jori.tasks.publish import Written, write_tables
from jori.tasks.readers.records import BadRow, Record
from jori.tasks.run import Run
from jori.tasks.shards import Measured


def write_documents(run: Run[InterleavedSettings], version: str, measured: Measured, judged: list[Judged]) -> Written:
    tokens = run.settings.pii.tokens.model_dump()
    build = partial(build_tables, run.output, run.settings.columns, tokens)
    return write_tables(run, version, measured, judged, build, tokens)


def build_tables(
    output: str,
    columns: ColumnSettings,
    tokens: Mapping[str, str],
    records: Iterator[Record],
    ledger: pa.Table,
    wanted: Collection[str],
) -> dict[str, pa.Table]:
    kept: list[dict[str, Any]] = []
    excerpts: list[str | None] = []
    for record, row in zip(records, ledger.select(["id", "stage", "images"]).to_pylist(), strict=True):
        if row["stage"] == "read" or isinstance(record.fields, BadRow):
            excerpts.append(None)  # what cannot be parsed cannot be masked
        elif row["stage"] is None and "kept" in wanted:
            document = read_document(record.fields, columns)
            kept.append({"id": row["id"], **_cleaned(document, row["images"], output, tokens)})
        elif row["stage"] is not None and "rejected" in wanted:
            excerpts.append(excerpt(joined(read_document(record.fields, columns).texts), tokens))

    tables = {}
    if "kept" in wanted:
        tables["kept"] = pa.Table.from_pylist(kept, DOCUMENTS)
    if "rejected" in wanted:
        rejected = ledger.select(VERDICT.names).filter(ledger["stage"].is_valid())
        tables["rejected"] = pa.table([*rejected.columns, excerpts], schema=REJECTED)
    return tables


def _cleaned(
    document: Document, images: list[dict[str, Any]], output: str, tokens: Mapping[str, str]
) -> dict[str, Any]:
    """Drop unusable images, merge the texts that they stood between, and mask."""
    judged = iter(images)
    blocks = [(block, next(judged) if isinstance(block, Picture) else None) for block in document.blocks]
    blocks = [(block, image) for block, image in blocks if not (image and image["problem"])]
    places: list[tuple[bytes | None, str | None, dict[str, Any] | None]] = []
    for is_text, run in itertools.groupby(blocks, key=lambda pair: pair[1] is None):
        if is_text:
            text = mask(joined(str(block) for block, _ in run).encode(), tokens)[0]
            places += [(text, None, None)] if text and not text.isspace() else []
            continue
        for picture, image in run:
            assert isinstance(picture, Picture) and image
            if isinstance(picture.source, bytes):
                store_image(output, image["location"], picture.source)
            alt = mask_text(picture.alt, tokens) if picture.alt else None
            places.append(
                (None, image["location"], image | {"alt": alt, "metadata": masked_json(picture.metadata, tokens)})
            )
    columns = {name: [place[index] for place in places] for index, name in enumerate(("texts", "images", "image_info"))}
    return columns | {"url": document.url, "metadata": masked_json(document.metadata, tokens)}
