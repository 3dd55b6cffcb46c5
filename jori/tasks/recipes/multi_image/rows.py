"""A group's parsed rows, with what is known of their images."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jori.schemas.tables import IMAGE
from jori.tasks.data.questions.question import Sample
from jori.tasks.engine.images import load_looks
from jori.tasks.engine.report.summary import shuffled
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.shards import with_columns

Image = dict[str, Any]  # as IMAGE has it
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
    sample: Sample

    @property
    def hashes(self) -> list[str]:
        return [image["hash"] for image in self.images]

    @property
    def is_usable(self) -> bool:
        return not self.problem and not any(image["problem"] for image in self.images)

    @property
    def may_get_twin(self) -> bool:
        alone = not self.sample.counterpart and self.sample.answerable is not False
        return alone and self.is_usable and bool(self.images) and not self.sample.unchanged


def fractions(draws: np.ndarray, purpose: int) -> np.ndarray:
    """From 0 to 1, and unrelated to the draws' own order, by which `limit` picks its rows."""
    return shuffled(draws ^ np.uint64(purpose)) / 2**52


def load_table(output: str, group: RowGroup) -> pa.Table:
    """With the `luck` by which a row is drawn for a twin."""
    table, looks = load_rows(output, group), load_looks(output, group.shards)
    keys = table["key"].to_numpy()
    looks = looks.filter(np.isin(looks["key"].to_numpy(), keys))
    offsets = np.append(np.searchsorted(looks["key"].to_numpy(), keys), len(looks)).astype(np.int32)
    images = pa.StructArray.from_arrays([looks[name].combine_chunks() for name in IMAGE.names], fields=list(IMAGE))
    luck = fractions(table["draw"].to_numpy(), 0)
    return with_columns(table, images=pa.ListArray.from_arrays(offsets, images), luck=luck)


def rows_of(table: pa.Table) -> Iterator[Row]:
    for batch in table.select(Row._fields).to_batches(_ROWS_AT_ONCE):
        for *fields, content in zip(*batch.to_pydict().values(), strict=True):
            yield Row._make([*fields, Sample.load(content) if content else Sample(())])
