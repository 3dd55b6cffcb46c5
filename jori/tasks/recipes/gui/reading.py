"""Settles how each annotation file is read, and reads it into GUI_SAMPLES."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.gui import GuiSettings
from jori.tasks.data.images.find import best_root
from jori.tasks.data.readers.records import Part, Record
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, Reader, first_records, measure_source, opening_records
from jori.tasks.recipes.gui.layouts.domains import domain_named
from jori.tasks.recipes.gui.layouts.image_roots import likely_roots, roots_under
from jori.tasks.recipes.gui.layouts.known import LAYOUTS
from jori.tasks.recipes.gui.layouts.names import stem_of
from jori.tasks.recipes.gui.layouts.opening import check_box_form, checked_questions, layout_of
from jori.tasks.recipes.gui.layouts.samples import Reading, sample_rows
from jori.tasks.recipes.gui.sources import Claim, claim_of
from jori.tasks.recipes.gui.tables import GUI_SAMPLES

_BATCH_ROWS = 4096
_BUNDLE_RECORDS = 4  # each has dozens of questions, and there are hundreds of bundles


class _Opened(NamedTuple):
    part: Part
    claim: Claim
    layout: str
    images: list[str]

    @property
    def kin(self) -> tuple[str, str, str]:
        """The shards of one file have the same settings, folder and stem."""
        path = self.part.files[0].path
        return (
            self.part.name,
            path.rpartition("/")[0],
            self.claim.name if self.part.kind == "json_lists" else stem_of(path),
        )


def read_samples(run: Run[GuiSettings]) -> Measured:
    return measure_source(run, reading_recipe(run))


def reading_recipe(run: Run[GuiSettings]) -> Reader:
    """Opens and checks every file, so call it once a run."""
    opened = storage.overlapped(run.source.root, _open, run.source.parts)
    roots = _image_roots(run.source.root, opened)
    readings = {}
    for file in opened:
        claim, name = file.claim, file.part.names[0]
        likely_domain = domain_named(claim.name) or domain_named(name)
        frame = claim.space, claim.box or LAYOUTS[file.layout].box, claim.max_pixels
        readings[name] = Reading(claim.name, file.layout, roots[file.kin], *frame, claim.domain, likely_domain)
    return Reader(partial(_measure, readings), partial(_check_opening, readings), readings, by_part=True)


def _open(part: Part) -> _Opened:
    claim = claim_of(part)
    if part.kind == "json_lists":
        few = Part(part.kind, part.names[:_BUNDLE_RECORDS], part.files[:_BUNDLE_RECORDS])
        records = list(opening_records(few))
        layout = "groundcua"
    else:
        records = first_records(opening_records(part))
        layout = layout_of(records) if claim.layout == "auto" else claim.layout
    questions = checked_questions(layout, claim.space, records)
    if not claim.box:
        check_box_form(LAYOUTS[layout].box, records, layout)
    return _Opened(part, claim, layout, list(dict.fromkeys(question.image for question in questions)))


def _image_roots(source_root: str, opened: Sequence[_Opened]) -> dict[tuple[str, str, str], str]:
    families = defaultdict(list)
    for file in opened:
        families[file.kin].append(file)
    roots, found = {}, set()
    lost: dict[str, str] = {}
    for kin, files in families.items():
        claim, images = files[0].claim, [image for file in files for image in file.images]
        given = storage.absolute(storage.resolve(source_root, claim.image_root)) if claim.image_root else None
        candidates = roots_under(given, kin[2]) if given else list(likely_roots(source_root, *kin[1:]))
        if claim.described_root:
            folder, below = claim.described_root
            candidates.insert(0, storage.absolute(storage.resolve(given or folder, below)))
        best = best_root(candidates or [source_root], images)
        roots[kin] = best or given or source_root
        if best:
            found.add(claim.name)
        elif images:
            lost.setdefault(claim.name, f"such as {images[0]} of {files[0].part.names[0]}, is under {roots[kin]}")
    for name, example in lost.items():
        if name not in found:
            raise UserError(
                f"None of the first screenshots of the dataset {name}, {example} or in the usual folders there. Set "
                "dataset.image_root, or image_root in its entry of `datasets`, to the folder that its paths start from."
            )
    return roots


def _check_opening(readings: dict[str, Reading], records: Iterator[Record]) -> None:
    if first := first_records(records):
        reading = readings[first[0].file]
        checked_questions(reading.layout, reading.space, first)


def _measure(readings: dict[str, Reading], records: Iterator[Record]) -> pa.Table:
    def rows() -> Iterator[tuple]:
        reading = None
        for record in records:
            # A part's reading goes by the name of its first file.
            reading = readings.get(record.file, reading) if reading else readings[record.file]
            yield from sample_rows(reading, record)

    tables = [
        pa.RecordBatch.from_arrays(
            [pa.array(column, kind) for column, kind in zip(zip(*batch, strict=True), GUI_SAMPLES.types, strict=True)],
            schema=GUI_SAMPLES,
        )
        for batch in batches(rows(), lambda _: 1, _BATCH_ROWS)
    ]
    return pa.Table.from_batches(tables, GUI_SAMPLES).combine_chunks()
