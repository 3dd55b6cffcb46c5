"""Parses each record once, into the step cache, and loads a group's rows with what is known of their images."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra.errors import UserError
from jori.schemas.tables import LAST_IN_ANY_TIE, PARSED, extended
from jori.tasks.data.questions.question import Sample
from jori.tasks.data.questions.reader import read_id, read_sample
from jori.tasks.data.questions.wording import language_of_question
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.engine.images import IMAGE_SOURCE, image_source
from jori.tasks.engine.report.summary import shuffled
from jori.tasks.engine.row_groups import RowGroup
from jori.tasks.engine.row_images import Image, image_verdict, load_rows_with_images
from jori.tasks.engine.shards import Reader, with_columns

TWIN_SUFFIX = "#twin"
_LISTED_FIELDS = 30
_SAMPLES = extended(
    PARSED,
    images=pa.list_(IMAGE_SOURCE),
    language=pa.string(),
    sample=pa.large_binary(),
)


def _parsed(record: Record) -> dict[str, Any]:
    row = {"source_file": record.file, "source_row": record.row, "content_hash": LAST_IN_ANY_TIE, "images": []}
    if isinstance(record.fields, BadRow):
        return row | {"id": record.fields.id, "problem": record.fields.reason, "detail": record.fields.detail}
    id = read_id(record.fields)
    try:
        sample, pictures = read_sample(record.fields)
    except BadRow as bad:
        return row | {"id": id, "problem": bad.reason, "detail": bad.detail}
    images, content = [image_source(picture.source, picture.url) for picture in pictures], sample.dump()
    return row | {
        # Such an id could otherwise meet that of another row's twin.
        "id": f"{id}~" if id and id.endswith(TWIN_SUFFIX) and not sample.counterpart else id,
        "content_hash": xxhash.xxh3_64_intdigest(content + repr(images).encode()),
        "images": images,
        "language": language_of_question(sample.turns[0].stem),
        "sample": content,
    }


def _parse_records(records: Iterator[Record]) -> pa.Table:
    return pa.Table.from_pylist(list(map(_parsed, records)), _SAMPLES)


def _check_opening(records: Iterator[Record]) -> None:
    unknown = None
    for record in records:
        if isinstance(record.fields, dict):
            if _parsed(record).get("problem") != "unknown_layout":
                return
            unknown = unknown or (record.file, list(record.fields)[:_LISTED_FIELDS])
    if unknown:
        raise UserError(
            f"{unknown[0]} is in no layout that jori knows. Its fields are: {', '.join(unknown[1])}. A row needs "
            "messages or conversations, or a question and an answer."
        )


READER = Reader(_parse_records, _check_opening, None)


def image_sources(record: Record) -> list[str | bytes]:
    assert isinstance(record.fields, dict)
    return [picture.source for picture in read_sample(record.fields)[1]]


_ROWS_AT_ONCE = 1000


class Row(NamedTuple):
    id: str
    source_file: str
    source_row: int
    problem: str | None
    detail: str | None
    language: str | None
    draw: int
    luck: float
    images: list[Image]
    benchmark_overlap: str | None
    sample: Sample

    @property
    def hashes(self) -> list[str]:
        return [image["hash"] for image in self.images]

    @property
    def is_usable(self) -> bool:
        return not self.problem and not image_verdict(self.images, self.benchmark_overlap)

    @property
    def may_get_twin(self) -> bool:
        alone = not self.sample.counterpart and self.sample.answerable is not False
        return alone and self.is_usable and bool(self.images) and not self.sample.unchanged


def fractions(draws: np.ndarray, purpose: int) -> np.ndarray:
    """From 0 to 1, and unrelated to the draws' own order, by which `limit` picks its rows."""
    return shuffled(draws ^ np.uint64(purpose)) / 2**52


def load_table(output: str, group: RowGroup) -> pa.Table:
    """With the `luck` by which a row is drawn for a twin."""
    table = load_rows_with_images(output, group)
    return with_columns(table, luck=fractions(table["draw"].to_numpy(), 0))


def rows_of(table: pa.Table) -> Iterator[Row]:
    for batch in table.select(Row._fields).to_batches(_ROWS_AT_ONCE):
        for *fields, content in zip(*batch.to_pydict().values(), strict=True):
            yield Row._make([*fields, Sample.load(content) if content else Sample(())])
