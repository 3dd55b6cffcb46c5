"""Settles how each annotation file is read, and reads its questions into the rows of GUI_SAMPLES."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.gui import GuiSettings
from jori.schemas.tables import LAST_IN_ANY_TIE
from jori.tasks.data.coordinates.evidence import SCALES, STATED_SIZE
from jori.tasks.data.fields import as_id, first_of
from jori.tasks.data.images.find import best_root
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.data.readers.records import BadRow, Part, Record
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Reader, first_records, opening_records
from jori.tasks.recipes.gui.actions import action_text, aimed_at
from jori.tasks.recipes.gui.checks import check_box_form, checked_questions, layout_of
from jori.tasks.recipes.gui.instructions import without_label
from jori.tasks.recipes.gui.layouts import LAYOUTS, read_questions
from jori.tasks.recipes.gui.own_layout import Columns, check_columns, chosen_columns, with_columns_mapped
from jori.tasks.recipes.gui.planning import EpisodeFields, episode_fields
from jori.tasks.recipes.gui.questions import NO_STEP_INSTRUCTION, Fields, PastStep, Place, Question, stated_size
from jori.tasks.recipes.gui.sources import PartSettings, likely_roots, roots_under, settings_of, stem_of
from jori.tasks.recipes.gui.tables import GUI_SAMPLES

_ROWS_PER_BATCH = 4096
_BUNDLE_RECORDS = 4  # each has dozens of questions, and there are hundreds of bundles


class _ReadOptions(NamedTuple):
    """How one file is read."""

    dataset: str
    layout: str
    image_root: str
    space: str | None  # None is the layout's own
    box: str
    max_pixels: int
    domain: str | None  # from the settings
    likely_domain: str | None  # from its name
    columns: Columns
    pii_tokens: Tokens
    max_history: int

    def convert(self, place: Place, extent: Place | None) -> Place:
        """With sorted corners, and from 0 to 1 if it is known what its numbers count to."""
        if len(place) == 4:
            left, top, right, bottom = place
            if self.box == "xywh":
                right, bottom = left + right, top + bottom
            place = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
        return tuple([value / extent[index % 2] for index, value in enumerate(place)]) if extent else place


class _OpenedPart(NamedTuple):
    part: Part
    settings: PartSettings
    layout: str
    images: list[str]

    @property
    def family(self) -> tuple[str, str, str]:
        """The shards of one file have the same settings, folder and stem."""
        path = self.part.files[0].path
        return (
            self.part.name,
            path.rpartition("/")[0],
            self.settings.name if self.part.kind == "json_lists" else stem_of(path),
        )


def sample_reader(run: Run[GuiSettings]) -> Reader:
    """Opens and checks every file, so call it once per run."""
    opened = storage.overlapped(run.source.root, _open, run.source.parts)
    roots = _image_roots(run.source.root, opened)
    by_file = {}
    for file in opened:
        settings, name = file.settings, file.part.names[0]
        likely_domain = _domain_named(settings.name) or _domain_named(name)
        frame = settings.space, settings.box or LAYOUTS[file.layout].box, settings.max_pixels
        of_episodes = run.settings.pii.chosen_tokens, run.settings.planning.max_history
        by_file[name] = _ReadOptions(
            settings.name,
            file.layout,
            roots[file.family],
            *frame,
            settings.domain,
            likely_domain,
            chosen_columns(settings.columns),
            *of_episodes,
        )
    return Reader(partial(_measure, by_file), partial(_check_opening, by_file), by_file, by_part=True)


def _open(part: Part) -> _OpenedPart:
    settings = settings_of(part)
    if part.kind == "json_lists":
        few = Part(part.kind, part.names[:_BUNDLE_RECORDS], part.files[:_BUNDLE_RECORDS])
        records = list(opening_records(few))
    else:
        records = first_records(opening_records(part))
    if columns := chosen_columns(settings.columns):
        check_columns(columns, records)
        records, layout = [with_columns_mapped(columns, record) for record in records], "jori"
    else:
        layout = layout_of(records) if settings.layout == "auto" else settings.layout
    questions = checked_questions(layout, settings.space, records)
    if not settings.box:
        check_box_form(LAYOUTS[layout].box, records, layout)
    return _OpenedPart(part, settings, layout, list(dict.fromkeys(question.image for question in questions)))


def _image_roots(source_root: str, opened: Sequence[_OpenedPart]) -> dict[tuple[str, str, str], str]:
    families = defaultdict(list)
    for file in opened:
        families[file.family].append(file)
    roots, found = {}, set()
    not_found: dict[str, str] = {}
    for family, files in families.items():
        settings, images = files[0].settings, [image for file in files for image in file.images]
        given = storage.absolute(storage.resolve(source_root, settings.image_root)) if settings.image_root else None
        candidates = roots_under(given, family[2]) if given else list(likely_roots(source_root, *family[1:]))
        if settings.meta_root:
            folder, below = settings.meta_root
            candidates.insert(0, storage.absolute(storage.resolve(given or folder, below)))
        best = best_root(candidates or [source_root], images)
        roots[family] = best or given or source_root
        if best:
            found.add(settings.name)
        elif images:
            not_found.setdefault(
                settings.name, f"such as {images[0]} of {files[0].part.names[0]}, is under {roots[family]}"
            )
    for name, example in not_found.items():
        if name not in found:
            raise UserError(
                f"None of the first screenshots of the dataset {name}, {example} or in the usual folders there. Set "
                "dataset.image_root, or image_root in its entry of `datasets`, to the folder that its paths start from."
            )
    return roots


def _check_opening(by_file: dict[str, _ReadOptions], records: Iterator[Record]) -> None:
    if first := first_records(records):
        options = by_file[first[0].file]
        checked_questions(options.layout, options.space, [with_columns_mapped(options.columns, row) for row in first])


def _measure(by_file: dict[str, _ReadOptions], records: Iterator[Record]) -> pa.Table:
    def rows() -> Iterator[tuple]:
        options = None
        for record in records:
            # A part's options go by the name of its first file.
            options = by_file.get(record.file, options) if options else by_file[record.file]
            yield from _record_rows(options, with_columns_mapped(options.columns, record))

    tables = [
        pa.RecordBatch.from_arrays(
            [pa.array(column, kind) for column, kind in zip(zip(*batch, strict=True), GUI_SAMPLES.types, strict=True)],
            schema=GUI_SAMPLES,
        )
        for batch in batches(rows(), lambda _: 1, _ROWS_PER_BATCH)
    ]
    return pa.Table.from_batches(tables, GUI_SAMPLES).combine_chunks()


# GroundCUA's `id` is that of the screenshot, which many rows share.
_ID_FIELDS = {"groundcua": ["unique_id"], "agentnet": ["task_id"]}
_ID_FIELDS |= {"androidcontrol": ["episode_id"], "gui-odyssey": ["episode_id"]}
_NO_EPISODE = EpisodeFields()
_EXTENTS: dict[str | None, Place] = {space: (scale, scale) for space, scale in SCALES.items() if scale > 1}


def _record_rows(options: _ReadOptions, record: Record) -> Iterator[tuple[Any, ...]]:
    """In the order of the schema."""
    fields = record.fields if isinstance(record.fields, dict) else {}
    id = as_id(first_of(fields, *_ID_FIELDS.get(options.layout, ("id",))))
    stated = fields.get("domain") or (options.layout != "groundcua" and fields.get("platform"))
    domain = options.domain or (_domain_named(stated) if isinstance(stated, str) else None)
    questions = read_questions(options.layout, record.fields)
    if any(isinstance(question, Question) and question.context and question.context.goal for question in questions):
        id = _masked_id(id, record.file, options.pii_tokens)
    for number, question in enumerate(questions, 1):
        origin = id, f"#{number}" if len(questions) > 1 else None, record.file, record.row
        if isinstance(question, Question):
            question = _with_clean_instruction(question)
        yield origin + (
            _bad_row(options, question, domain)
            if isinstance(question, BadRow)
            else _sample_row(options, question, domain, fields)
        )


def _masked_id(id: str | None, file: str, tokens: Tokens) -> str | None:
    """Recorders name an episode by its annotator's e-mail address. A row without an id would go by its file's name."""
    masked = mask_reference(id or file, tokens)
    return None if not id and masked == file else masked


def _bad_row(
    options: _ReadOptions, bad: BadRow, domain: str | None, written: tuple[Any, ...] = ((), None, None, None)
) -> tuple[Any, ...]:
    described = options.dataset, options.image_root, (), None, domain or options.likely_domain
    label = None, (), None, "0-1", options.max_pixels, None
    return bad.reason, bad.detail, LAST_IN_ANY_TIE, *described, *label, *written, *_NO_EPISODE


def _sample_row(options: _ReadOptions, question: Question, domain: str | None, fields: Fields) -> tuple[Any, ...]:
    image, task, instruction, space, place, calls, unchecked, layouts_domain, resolution, context = question
    space, action, why_no_aim = options.space or space, None, None
    stated = stated_size(fields) if space in ("pixels", STATED_SIZE) else None
    if space == STATED_SIZE:
        stated = resolution or stated
    extent = stated if space == STATED_SIZE else _EXTENTS.get(space)
    if calls:
        action = action_text(calls, lambda place: options.convert(place, extent))
        domain = domain or next((call.domain for call in calls if call.domain), None)
        aim, why_no_aim = aimed_at(calls)
        # What is checked must be what is trained on.
        if place and why_no_aim != "several_points" and (not aim or _lies_in(aim, options.convert(place, None))):
            why_no_aim = None
        else:
            place = aim
    written = place, space, options.box, stated
    if space != "0-1" and place and max(place) <= 1 and any(0 < value < 1 for value in place):
        bad = BadRow("invalid_label", f"Its place runs from 0 to 1, in a file that counts in {space}.")
        return _bad_row(options, bad, domain, written)
    target = options.convert(place, extent)
    episode = _NO_EPISODE
    if context and (context.goal or context.id):
        action_of = partial(_action_of_step, options, extent, space == STATED_SIZE)
        episode = episode_fields(question, action_of, options.pii_tokens, options.max_history)
        if unchecked == NO_STEP_INSTRUCTION:
            instruction = episode.goal or instruction
    content_hash = xxhash.xxh3_64_intdigest(f"{image}\0{task}\0{instruction}\0{target}\0{action}".encode())
    described = options.dataset, options.image_root, (image,), task, domain or layouts_domain or options.likely_domain
    frame = "0-1" if extent else "pixels" if space == STATED_SIZE else space, options.max_pixels
    unchecked = "referring" if task == "referring" else unchecked or why_no_aim
    return None, None, content_hash, *described, instruction, target, action, *frame, unchecked, *written, *episode


def _action_of_step(options: _ReadOptions, extent: Place | None, has_own_size: bool, step: PastStep) -> str:
    """`extent` is that of the current step. The screen may have been turned since."""
    extent = (has_own_size and extent and step.resolution) or extent
    return action_text(step.calls, lambda place: options.convert(place, extent))


def _lies_in(inner: Place, outer: Place) -> bool:
    return outer[0] <= inner[0] and outer[1] <= inner[1] and inner[-2] <= outer[-2] and inner[-1] <= outer[-1]


def _with_clean_instruction(question: Question) -> Question | BadRow:
    if not (text := without_label(question.instruction, question.places)):
        return BadRow("no_instruction", "The instruction is empty.")
    return question if text == question.instruction else question._replace(instruction=text)


_DOMAIN_WORDS = {
    "mobile": "mobile android iphone ipad ios phone smartphone aitw aitz amex coat odyssey guiodyssey rico ricosca "
    "ricoig ui.refexp uibert widget.captioning",
    "desktop": "desktop windows mac macos ubuntu linux omniact groundcua agentnet",
    "web": "web webui browser seeclick guienv miniwob mind2web fineweb guide",
}
_DOMAIN_PATTERNS = {
    domain: re.compile(rf"(?<![a-z])({'|'.join(names.split())})(?![a-z])", re.IGNORECASE)
    for domain, names in _DOMAIN_WORDS.items()
}


@lru_cache(1024)
def _domain_named(name: str) -> str | None:
    """None if it suggests several."""
    found = [domain for domain, words in _DOMAIN_PATTERNS.items() if words.search(name)]
    return found[0] if len(found) == 1 else None
