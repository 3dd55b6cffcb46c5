"""Reads a record's image, caption and objects, and tells from the first rows of a file what its boxes count."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.lenient_json import without_surrogates
from jori.tasks.data.documents import read_picture
from jori.tasks.data.fields import parsed
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.find import find_files
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.shards import first_records, opening_records

_IMAGE_FIELDS = ("image", "image_file", "image_path", "file_name")
_HOW_TO_WRITE_BOXES = (
    'Write each object as {"tag": "cup", "box": [x1, y1, x2, y2]}: its top left and bottom right corners, from 0 to 1 '
    "in the whole file, or in pixels in the whole file."
)
_CAPTION_FIELDS = ("caption", "captions", "description")
_LARGEST_FRACTION = 1.5  # a box may stick out of its image
_MEASURED_IMAGES, _MAX_OVERHANG = 8, 1.1


class Annotation(NamedTuple):
    image: str | bytes
    caption: str | None
    objects: list[dict[str, Any]] | None

    @property
    def in_pixels(self) -> bool:
        """Going by its numbers."""
        return any(max(object["box"]) > _LARGEST_FRACTION for object in self.objects or ())


def read_annotation(fields: dict[str, Any] | BadRow) -> Annotation | BadRow:
    if isinstance(fields, BadRow):
        return fields
    try:
        return Annotation(_image(fields), _caption(fields), _objects(fields.get("objects")))
    except BadRow as bad:
        return bad.with_traceback(None)


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next(filter(None, map(fields.get, names)), None)


def _clean(text: str) -> str:
    return nfc(without_surrogates(text)).replace("\r\n", "\n").strip()


def _image(fields: dict[str, Any]) -> str | bytes:
    value = _first(fields, _IMAGE_FIELDS)
    if isinstance(value, str | bytes | dict) and (image := read_picture(value).source):
        return without_surrogates(image) if isinstance(image, str) else image
    raise BadRow("no_image", "The row has no path or bytes of one image in `image`.")


def _caption(fields: dict[str, Any]) -> str | None:
    value = _first(fields, _CAPTION_FIELDS)
    texts = [text for text in (value if isinstance(value, list) else [value]) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("wrong_type", "The caption is not text, or a list of texts.")
    # Several captions say the same thing in other words, so five of COCO's lines do not add up to a dense one.
    return max(map(_clean, texts), key=len, default=None) or None


def _objects(value: Any) -> list[dict[str, Any]] | None:
    value = parsed(value)
    if value is None or value == "":
        return None
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        # Hugging Face's datasets keep a list of objects as an object of lists.
        value = [dict(zip(value, row, strict=True)) for row in itertools.zip_longest(*value.values())]
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadRow("invalid_box", "`objects` is not a list of objects.")
    return [{"box": _box(item.get("box")), "tag": _tag(item)} for item in value]


def _tag(fields: dict[str, Any]) -> str:
    if isinstance(tag := _first(fields, ("tag", "label")), str) and (tag := _clean(tag)):
        return tag
    raise BadRow("no_tag", "An object has no name in `tag` or `label`.")


def _box(value: Any) -> list[float]:
    try:
        box = [float(number) for number in value] if isinstance(value, list) else []
    except (TypeError, ValueError, OverflowError):
        box = []
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise BadRow("invalid_box", "An object has no `box` of four numbers.")
    if box[2] < box[0] or box[3] < box[1]:
        raise BadRow("invalid_box", "A box ends before it starts, as one of [x, y, width, height] would.")
    return box


class FirstRows(NamedTuple):
    fields: list[str]
    rows: dict[int, Annotation | BadRow]

    @property
    def is_about_images(self) -> bool:
        return any(name in self.fields for name in _IMAGE_FIELDS)

    @property
    def images(self) -> list[str | bytes]:
        return [row.image for row in self.rows.values() if isinstance(row, Annotation)]


def read_first_rows(part: Part) -> FirstRows:
    records = first_records(opening_records(part))
    fields = dict.fromkeys(name for record in records if isinstance(record.fields, dict) for name in record.fields)
    return FirstRows(list(fields), {record.row: read_annotation(record.fields) for record in records})


def counts_in_pixels(name: str, first_rows: FirstRows, image_root: str) -> bool | None:
    """None if these rows have no boxes. A few odd rows are only bad rows; many show that the file means otherwise."""

    def refuse(row: int, why: str) -> UserError:
        return UserError(f"The boxes of {name} are unclear. Row {row}: {why} {_HOW_TO_WRITE_BOXES}")

    boxed = {
        row: annotation
        for row, annotation in first_rows.rows.items()
        if isinstance(annotation, Annotation) and annotation.objects
    }
    bad = [
        (row, found.detail)
        for row, found in first_rows.rows.items()
        if isinstance(found, BadRow) and found.reason in ("invalid_box", "no_tag")
    ]
    if len(bad) > max(len(boxed) / 4, 1) or (bad and not boxed):
        raise refuse(*bad[0])
    if not boxed:
        return None
    pixels = [row for row, annotation in boxed.items() if annotation.in_pixels]
    fractions = [row for row in boxed if row not in pixels]
    if min(len(pixels), len(fractions)) > len(boxed) / 5:
        raise refuse(pixels[0], f"They go beyond 1, but those of row {fractions[0]} do not.")
    if len(pixels) < len(fractions):
        return False
    tried = pixels[:_MEASURED_IMAGES]
    sizes = storage.overlapped(image_root, lambda row: _size(image_root, boxed[row].image), tried)
    beyond = [(row, size) for row, size in zip(tried, sizes, strict=True) if _overhangs(boxed[row], size)]
    if len(beyond) > len(tried) / 3:
        row, (width, height) = beyond[0]
        raise refuse(row, f"They reach beyond its {width}×{height} pixels, as boxes from 0 to 1000 would.")
    return True


def _size(root: str, image: str | bytes) -> Sequence[int | None]:
    info = check_image(image) if isinstance(image, bytes) else find_files(root, [image], {})[image]
    return info.width, info.height


def _overhangs(annotation: Annotation, size: Sequence[int | None]) -> bool:
    ends = (zip(object["box"][2:], size, strict=True) for object in annotation.objects or ())
    return any(side and end > _MAX_OVERHANG * side for pairs in ends for end, side in pairs)
