"""Reads records into PHOTOS."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import orjson
import pyarrow as pa
import xxhash

from jori.infra.lenient_json import without_surrogates
from jori.infra.runner import batches
from jori.schemas.reasoning import ReasoningSettings
from jori.schemas.tables import LAST_IN_ANY_TIE
from jori.tasks.data.fields import as_id
from jori.tasks.data.images.find import inspect_image, store_image
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, Reader, measure_source
from jori.tasks.recipes.reasoning.layouts import read_given
from jori.tasks.recipes.reasoning.sources import Reading, reading_of
from jori.tasks.recipes.reasoning.tables import PHOTOS

_BATCH_ROWS = 4096


def read_photos(run: Run[ReasoningSettings]) -> Measured:
    return measure_source(run, reading_recipe(run))


def reading_recipe(run: Run[ReasoningSettings]) -> Reader:
    parts = run.source.parts
    # Each task is sent these, and there may be thousands of bundles, all read alike.
    readings = {part.names[0]: reading_of(part) for part in parts if part.kind != "image_files"}
    measure = partial(_measure, readings, reading_of(parts[0]), run.output)
    settings = {part.names[0]: (part.name, run.output) for part in parts}
    return Reader(measure, _already_checked, settings, by_part=True)


def _already_checked(records: Iterator[Record]) -> None:
    """Every file's opening was judged when it was found."""


def _measure(readings: dict[str, Reading], of_bundles: Reading, output: str, records: Iterator[Record]) -> pa.Table:
    rows = (_row(readings.get(record.file, of_bundles), output, record) for record in records)
    tables = [pa.RecordBatch.from_pylist(batch, PHOTOS) for batch in batches(rows, lambda _: 1, _BATCH_ROWS)]
    return pa.Table.from_batches(tables, PHOTOS).combine_chunks()


def _row(reading: Reading, output: str, record: Record) -> dict[str, Any]:
    fields = record.fields
    id = fields.id if isinstance(fields, BadRow) else as_id(fields.get("id", fields.get("example_id")))
    origin = {"id": id and without_surrogates(id), "source_file": record.file, "source_row": record.row}
    try:
        return origin | _photo(reading, output, fields)
    except BadRow as bad:
        unread = {"content_hash": LAST_IN_ANY_TIE, "image_root": reading.image_root, "images": [], "in_pixels": False}
        return origin | unread | {"problem": bad.reason, "detail": bad.detail}


def _photo(reading: Reading, output: str, fields: dict[str, Any] | BadRow) -> dict[str, Any]:
    if isinstance(given := read_given(fields), BadRow):
        raise given
    if given.objects and reading.in_pixels not in (None, given.in_pixels):
        raise BadRow("invalid_box", "Its boxes are not on the scale of the file's: pixels, or 0 to 1.")
    root, image = reading.image_root, given.image
    if isinstance(image, bytes):
        look = inspect_image(image)
        if not look.location:
            raise BadRow(str(look.problem), "The image that the row holds cannot be used.")
        store_image(output, look.location, image)
        root, image = output, look.location
    photo = {"images": [image], "caption": given.caption, "objects": given.objects, "in_pixels": given.in_pixels}
    return photo | {"image_root": root, "content_hash": xxhash.xxh3_64_intdigest(orjson.dumps(photo))}
