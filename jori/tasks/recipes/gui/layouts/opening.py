"""Refuses a file whose first rows show that it is being read the wrong way. All of it is checked later."""

from collections.abc import Sequence

import numpy as np

from jori.infra.errors import UserError
from jori.tasks.data.coordinates.evidence import Contradiction, Labels, against_box, as_arrays
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.recipes.gui.layouts.known import recognise
from jori.tasks.recipes.gui.layouts.questions import Fields, Question
from jori.tasks.recipes.gui.layouts.samples import read_questions

_TOO_MANY_BAD_ROWS = 5
_SPACES = "0-1, 0-100, 0-1000, pixels, stated-size or resized"
_LEAVE_OUT = "To leave it out, narrow the source with a glob, or list the files under `datasets`."


def _objects(records: Sequence[Record]) -> list[Fields]:
    return [record.fields for record in records if isinstance(record.fields, dict)]


def layout_of(records: Sequence[Record]) -> str:
    rows = _objects(records)
    if not rows:
        return "jori"  # any would do
    if layout := recognise(rows):
        return layout
    raise UserError(
        f"{records[0].file} is in no GUI layout that jori knows, or has no points, boxes or actions. Its fields are: "
        f"{', '.join(list(rows[0])[:30])}. jori's own are image, instruction, and point or box. {_LEAVE_OUT}"
    )


def checked_questions(layout: str, space: str | None, records: Sequence[Record]) -> list[Question]:
    read = [(record, found) for record in records for found in read_questions(layout, record.fields)]
    good = [(record, found) for record, found in read if isinstance(found, Question)]
    bad = [(record, found) for record, found in read if isinstance(found, BadRow)]
    if not good and len(records) >= _TOO_MANY_BAD_ROWS:
        record, problem = bad[0]
        raise UserError(
            f"{record.file} has no readable row among its first {len(records)}, in the layout {layout}. "
            f"Row {record.row}: {problem.detail} If it is in another layout, set dataset.layout. {_LEAVE_OUT}"
        )
    if not space:
        for declared in dict.fromkeys(question.space for _, question in good):
            _check_space(
                f"the layout {layout}",
                declared,
                [pair for pair in good if pair[1].space == declared and pair[1].places],
            )
    elif space != "0-1":
        _check_space("dataset.space", space, [pair for pair in good if pair[1].places], only_fractions=True)
    return [question for _, question in good]


def check_box_form(box: str, records: Sequence[Record], layout: str) -> None:
    """For a file whose box form is the layout's own."""
    read = ((record, found) for record in records for found in read_questions(layout, record.fields))
    boxed = [(record, found.place) for record, found in read if isinstance(found, Question) and len(found.place) == 4]
    unknown = np.full((len(boxed), 2), np.nan)
    labels = Labels(*as_arrays([place for _, place in boxed]), unknown, unknown, "", box)
    if found := against_box(labels, as_a_whole=True):
        record, place = boxed[found.label]
        raise unclear_coordinates(record.file, record.row, place, found)


def unclear_coordinates(file: str, row: int, place: Sequence[float], found: Contradiction) -> UserError:
    return UserError(
        f"The coordinates of {file} are unclear: row {row:,} has the place [{', '.join(f'{n:g}' for n in place)}], and "
        f"{found.why}. Set dataset.space to {_SPACES}, and dataset.box to xyxy or xywh. If its rows differ in this, "
        "split the file."
    )


def _check_space(
    says: str, space: str | None, labelled: Sequence[tuple[Record, Question]], only_fractions: bool = False
) -> None:
    """A few labels off the screen are only bad labels."""
    largest = [max(map(max, question.places)) for _, question in labelled]
    odd = [space is None or (value > 2 if space == "0-1" else 0 < value <= 1) for value in largest]
    contradicted = 2 * sum(odd) > len(odd)
    if space == "0-1000" and not contradicted and not only_fractions:
        # Even in pixels, most places lie within the first thousand.
        odd = [value > 1000 for value in largest]
        contradicted = sum(odd) > max(len(odd) / 5, 1)
    if contradicted:
        record, question = labelled[odd.index(True)]
        claim = f"{says} counts in {space}" if space else "nothing says what that counts"
        raise UserError(
            f"The coordinate space of {record.file} is unclear: row {record.row} has the place "
            f"{list(max(question.places, key=max))}, but {claim}. Set dataset.space to {_SPACES}, "
            "and dataset.box if a box is not two corners."
        )
