"""From records of any layout to the rows of GUI_SAMPLES."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from jori.schemas.tables import LAST_IN_ANY_TIE
from jori.tasks.data.coordinates.evidence import SCALES, STATED_SIZE
from jori.tasks.data.fields import as_id
from jori.tasks.data.readers.records import BadRow, Record
from jori.tasks.recipes.gui.layouts.actions import action_text, aimed_at, as_plain_text
from jori.tasks.recipes.gui.layouts.domains import domain_named
from jori.tasks.recipes.gui.layouts.known import LAYOUTS
from jori.tasks.recipes.gui.layouts.prose import NUMBERS, place_of
from jori.tasks.recipes.gui.layouts.questions import Fields, Place, Question
from jori.tasks.recipes.gui.layouts.turns import without_images

_EXTENTS: dict[str | None, Place] = {space: (scale, scale) for space, scale in SCALES.items() if scale > 1}
_MAY_HOLD_A_PLACE = re.compile(r",(?<=[0-9],)")
_BETWEEN_AXES = re.compile(r"(?<=[0-9]) (?:and )?(?=y=)")
_SPELLED_PLACE = re.compile(
    r"(?: at)?(?: the)?(?: (?:coordinates?|position|location|point):?)? ?(?:<(?:point|box)>)?[\[({]{0,2}"
    rf"(?<![0-9.]){NUMBERS}[\])}}]{{0,2}}(?:</(?:point|box)>)?"
)


class Reading(NamedTuple):
    """How one file is read."""

    dataset: str
    layout: str
    image_root: str
    space: str | None  # None is the layout's own
    box: str
    max_pixels: int
    domain: str | None  # from the settings
    likely_domain: str | None  # from its name

    def convert(self, place: Place, extent: Place | None) -> Place:
        """With sorted corners, and from 0 to 1 if it is known what its numbers count to."""
        if len(place) == 4:
            left, top, right, bottom = place
            if self.box == "xywh":
                right, bottom = left + right, top + bottom
            place = min(left, right), min(top, bottom), max(left, right), max(top, bottom)
        return tuple([value / extent[index % 2] for index, value in enumerate(place)]) if extent else place


def read_questions(layout: str, fields: Fields | BadRow) -> Sequence[Question | BadRow]:
    """At least one."""
    if isinstance(fields, BadRow):
        return [fields]
    try:
        return LAYOUTS[layout].questions(fields) or [BadRow("no_label", "The record has no question.")]
    except BadRow as bad:
        return [bad.with_traceback(None)]


def sample_rows(reading: Reading, record: Record) -> Iterator[tuple[Any, ...]]:
    """In the order of the schema."""
    fields = record.fields if isinstance(record.fields, dict) else {}
    # GroundCUA's id is that of the screenshot, which many rows share.
    id = None if reading.layout == "groundcua" else as_id(fields.get("id"))
    stated = fields.get("domain") or (reading.layout != "groundcua" and fields.get("platform"))
    domain = reading.domain or (domain_named(stated) if isinstance(stated, str) else None)
    questions = read_questions(reading.layout, record.fields)
    for number, question in enumerate(questions, 1):
        origin = id, f"#{number}" if len(questions) > 1 else None, record.file, record.row
        if isinstance(question, Question):
            question = _with_clean_instruction(question)
        yield origin + (
            _unread(reading, question, domain)
            if isinstance(question, BadRow)
            else _read(reading, question, domain, fields)
        )


def _unread(
    reading: Reading, bad: BadRow, domain: str | None, written: tuple[Any, ...] = ((), None, None, None)
) -> tuple[Any, ...]:
    described = reading.dataset, reading.image_root, (), None, domain or reading.likely_domain
    label = None, (), None, "0-1", reading.max_pixels, None
    return bad.reason, bad.detail, LAST_IN_ANY_TIE, *described, *label, *written


def _stated_size(fields: Fields) -> Place | None:
    size = fields.get("img_size") or fields.get("image_size") or [fields.get("width"), fields.get("height")]
    is_size = isinstance(size, list) and len(size) == 2
    return tuple(size) if is_size and all(type(side) in (int, float) and 0 < side < 1e9 for side in size) else None


def _read(reading: Reading, question: Question, domain: str | None, fields: Fields) -> tuple[Any, ...]:
    image, task, instruction, space, place, calls, unchecked, layouts_domain, resolution = question
    space, action, aimless = reading.space or space, None, None
    stated = _stated_size(fields) if space in ("pixels", STATED_SIZE) else None
    if space == STATED_SIZE:
        stated = resolution or stated
    extent = stated if space == STATED_SIZE else _EXTENTS.get(space)
    if calls:
        action = action_text(calls, lambda place: reading.convert(place, extent))
        domain = domain or next((call.domain for call in calls if call.domain), None)
        aim, aimless = aimed_at(calls)
        # What is checked must be what is trained on.
        if place and aimless != "several_points" and (not aim or _lies_in(aim, reading.convert(place, None))):
            aimless = None
        else:
            place = aim
    written = place, space, reading.box, stated
    if space != "0-1" and place and max(place) <= 1 and any(0 < value < 1 for value in place):
        bad = BadRow("invalid_label", f"Its place runs from 0 to 1, in a file that counts in {space}.")
        return _unread(reading, bad, domain, written)
    target = reading.convert(place, extent)
    content_hash = xxhash.xxh3_64_intdigest(f"{image}\0{task}\0{instruction}\0{target}\0{action}".encode())
    described = reading.dataset, reading.image_root, (image,), task, domain or layouts_domain or reading.likely_domain
    frame = "0-1" if extent else "pixels" if space == STATED_SIZE else space, reading.max_pixels
    unchecked = "referring" if task == "referring" else unchecked or aimless
    return None, None, content_hash, *described, instruction, target, action, *frame, unchecked, *written


def _lies_in(inner: Place, outer: Place) -> bool:
    return outer[0] <= inner[0] and outer[1] <= inner[1] and inner[-2] <= outer[-2] and inner[-1] <= outer[-1]


def _with_clean_instruction(question: Question) -> Question | BadRow:
    text = question.instruction
    if _MAY_HOLD_A_PLACE.search(spelled := _BETWEEN_AXES.sub(", ", text) if "y=" in text else text):
        places = question.places
        cleaned = _SPELLED_PLACE.sub(lambda found: "" if _is_among(place_of(found), places) else found[0], spelled)
        text = text if cleaned == spelled else cleaned
    text = as_plain_text(without_images(text))
    if not text:
        return BadRow("no_instruction", "The instruction is empty.")
    return question if text == question.instruction else question._replace(instruction=text)


def _is_among(spelled: Place, places: Sequence[Place]) -> bool:
    """Allows for rounding, for a box's centre, and for thousandths in place of fractions."""
    centres = [((place[0] + place[2]) / 2, (place[1] + place[3]) / 2) for place in places if len(place) == 4]
    for place in (*places, *centres):
        ways = ((1, 0.0051), (1000, 1)) if max(place) <= 1 else ((1, 1),)
        if len(place) == len(spelled) and any(
            all(abs(value * scale - other) <= slack for value, other in zip(place, spelled, strict=True))
            for scale, slack in ways
        ):
            return True
    return False
