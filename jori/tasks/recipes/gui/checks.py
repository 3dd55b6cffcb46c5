"""Refuses a file that is being read the wrong way: by its first rows, and by all once the screenshots are open."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.errors import UserError
from jori.infra.exchange import Inbox, gather
from jori.tasks.data.coordinates import evidence
from jori.tasks.data.coordinates.evidence import SCALES, STATED_SIZE, Contradiction, Labels
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.engine.row_groups import RowGroup, load_rows
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, values_at, with_columns
from jori.tasks.recipes.gui.decide import extent_of
from jori.tasks.recipes.gui.layouts import read_questions, recognise
from jori.tasks.recipes.gui.questions import Fields, Question
from jori.tasks.recipes.gui.sources import PartSettings, settings_of

_TOO_MANY_BAD_ROWS = 5
_SPACES = "0-1, 0-100, 0-1000, pixels, stated-size or resized"
_LEAVE_OUT = "To leave it out, narrow the source with a glob, or list the files under `datasets`."
_MAP_COLUMNS = "jori's own are image, instruction, and point, box or action; dataset.columns maps yours to them."
_BENCHMARK_FIELDS = {"ui_type", "data_source", "grounding_type", "prompt_to_evaluate", "box_coordinates"}
_A_BENCHMARK = (
    "Those are a benchmark's, such as ScreenSpot-Pro's, which is for `evaluate` or exclude.benchmarks. "
    "To train on it all the same, set dataset.columns."
)


def _objects(records: Sequence[Record]) -> list[Fields]:
    return [record.fields for record in records if isinstance(record.fields, dict)]


def layout_of(records: Sequence[Record]) -> str:
    rows = _objects(records)
    if not rows:
        return "jori"  # any would do
    if layout := recognise(rows):
        return layout
    advice = _A_BENCHMARK if rows[0].keys() & _BENCHMARK_FIELDS else _MAP_COLUMNS
    raise UserError(
        f"{records[0].file} is in no GUI layout that jori knows, or has no points, boxes or actions. Its fields are: "
        f"{', '.join(list(rows[0])[:30])}. {advice} {_LEAVE_OUT}"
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
    labels = Labels(*evidence.as_arrays([place for _, place in boxed]), unknown, unknown, "", box)
    if found := evidence.against_box(labels, as_a_whole=True):
        record, place = boxed[found.label]
        raise _unclear_coordinates(record.file, record.row, place, found)


def _unclear_coordinates(file: str, row: int, place: Sequence[float], found: Contradiction) -> UserError:
    return UserError(
        f"The coordinates of {file} are unclear: row {row:,} has the place [{', '.join(f'{n:g}' for n in place)}], and "
        f"{found.why}. Set dataset.space to {_SPACES}, and dataset.box to xyxy or xywh. If its rows differ in this, "
        "split the file."
    )


def _check_space(
    origin: str, space: str | None, labelled: Sequence[tuple[Record, Question]], only_fractions: bool = False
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
        claim = f"{origin} counts in {space}" if space else "nothing says what that counts"
        raise UserError(
            f"The coordinate space of {record.file} is unclear: row {record.row} has the place "
            f"{list(max(question.places, key=max))}, but {claim}. Set dataset.space to {_SPACES}, "
            "and dataset.box if a box is not two corners."
        )


_PATCH_PIXELS = 32
_COLUMNS = ["key", "source_file", "source_row", "written", "written_space", "written_box", "stated_size"]


def check_labels(run: Run, measured: Measured, groups: Sequence[RowGroup], decisions: Sequence[Inbox]) -> None:
    """Tries each file's convention on all its labels. No reply depends on the labels, so a stop here loses none."""
    settings_by_part = [
        {shard.part: settings_of(measured.parts[shard.part]) for shard in group.shards} for group in groups
    ]
    run.runner.map("coordinates", partial(_check_group, run.output), groups, settings_by_part, decisions)


def _check_group(output: str, group: RowGroup, settings_by_part: Mapping[str, PartSettings], decisions: Inbox) -> None:
    rows, decided = load_rows(output, group).select(_COLUMNS), gather(decisions)
    keys = rows["key"].to_numpy()
    rows = with_columns(rows, **{side: values_at(keys, decided, side) for side in ("width", "height")})
    rows = rows.filter(pc.greater(pc.list_value_length(rows["written"]), 0)).combine_chunks()
    first_shards = {shard.part: shard.number for shard in reversed(group.shards)}
    parts = sorted(first_shards, key=first_shards.__getitem__)
    starts = np.searchsorted(rows["key"].to_numpy() >> np.uint64(32), [first_shards[part] for part in parts]).tolist()
    for part, start, end in zip(parts, starts, [*starts[1:], len(rows)], strict=True):
        of_part = rows.slice(start, end - start)
        for space in pc.unique(of_part["written_space"]).drop_null().to_pylist():  # ScaleCUA has two
            _check_rows(settings_by_part[part], space, of_part.filter(pc.equal(of_part["written_space"], space)))


def _check_rows(settings: PartSettings, space: str, rows: pa.Table) -> None:
    written = rows["written"].combine_chunks()
    numbers, lengths = written.flatten().to_numpy(), pc.list_value_length(written).to_numpy()
    ends = np.cumsum(lengths)
    places = numbers[np.stack([ends - lengths, ends - lengths + 1, ends - 2, ends - 1], 1)]
    sizes = np.stack([rows[side].cast(pa.float64()).to_numpy() for side in ("width", "height")], 1)
    sizes[sizes == 0] = np.nan
    stated = sizes.copy()
    stated[rows["stated_size"].is_valid().to_numpy()] = pc.list_flatten(rows["stated_size"]).to_numpy().reshape(-1, 2)
    extents = stated if space == STATED_SIZE else _extents(space, settings.max_pixels, sizes)
    labels = Labels(places, lengths == 4, extents, sizes, space, rows["written_box"][0].as_py())
    if found := _contradiction(settings, labels, stated):
        (row,) = rows.slice(found.label, 1).to_pylist()
        raise _unclear_coordinates(row["source_file"], row["source_row"], row["written"], found)


def _extents(space: str, max_pixels: int, sizes: np.ndarray) -> np.ndarray:
    if space in SCALES:
        return np.full_like(sizes, SCALES[space])
    if space == "pixels":
        return sizes
    kinds, inverse = np.unique(np.nan_to_num(sizes).astype(int), axis=0, return_inverse=True)
    resized = [extent_of(space, max_pixels, *size) if all(size) else (np.nan, np.nan) for size in kinds.tolist()]
    return np.array(resized, float)[inverse.ravel()]


def _contradiction(settings: PartSettings, labels: Labels, stated: np.ndarray) -> Contradiction | None:
    """A few labels off the screen are only bad labels, and are rejected one by one."""
    least = 2 + math.sqrt(len(stated)) / 2
    if labels.space == "pixels" and (differing := np.flatnonzero(evidence.other_size(stated, labels.sizes))).size:
        found = evidence.size_contradiction(stated, labels.sizes, int(differing[0]))
        return found._replace(why=f"{found.why}; if it counts the real ones, remove that size")
    if labels.space == STATED_SIZE and not settings.space and (misfits := _of_other_shape(stated, labels.sizes)).size:
        return evidence.size_contradiction(stated, labels.sizes, int(misfits[0]))
    return (
        evidence.against_fractions(labels, least)
        or (None if settings.box else evidence.against_box(labels, as_a_whole=False))
        or evidence.against_extent(labels, least, bool(settings.space), bool(settings.box))
        or (None if settings.space or labels.space in ("0-1", STATED_SIZE) else evidence.against_larger_space(labels))
    )


def _of_other_shape(stated: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The rows whose stated size is neither their screenshot scaled and rounded to patches, nor thousandths."""
    smallest, largest = ((stated + slack) / sizes for slack in (-_PATCH_PIXELS, _PATCH_PIXELS))
    return np.flatnonzero((smallest.max(1) > largest.min(1)) & ~np.isin(stated, (999, 1000)).all(1))
