"""Parses each record once, into the step cache."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import xxhash

from jori.infra.errors import UserError
from jori.schemas.tables import LAST_IN_ANY_TIE, PARSED, extended
from jori.tasks.data.questions.reader import read_id, read_sample
from jori.tasks.data.questions.wording import language_of_question
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.engine.images import MENTION, mention
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, Recipe, measure_source

TWIN_SUFFIX = "#twin"
_LISTED_FIELDS = 30
_SAMPLES = extended(
    PARSED,
    images=pa.list_(MENTION),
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
    images, content = [mention(picture.source, picture.url) for picture in pictures], sample.dump()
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


RECIPE = Recipe(_parse_records, _check_opening, None)


def read_records(run: Run) -> Measured:
    return measure_source(run, RECIPE)


def warm_up() -> None:
    _parse_records(iter(()))
