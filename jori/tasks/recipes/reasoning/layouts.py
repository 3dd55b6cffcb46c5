"""From a record's fields to its image, caption and objects."""

import itertools
import math
from typing import Any, NamedTuple

from jori.infra.lenient_json import without_surrogates
from jori.tasks.data.documents import read_picture
from jori.tasks.data.fields import parsed
from jori.tasks.data.readers.records import BadRow
from jori.tasks.data.text.normal import nfc

IMAGE_FIELDS = ("image", "image_file", "image_path", "file_name")
HOW_TO_WRITE_BOXES = (
    'Write each object as {"tag": "cup", "box": [x1, y1, x2, y2]}: its top left and bottom right corners, from 0 to 1 '
    "in the whole file, or in pixels in the whole file."
)
_CAPTION_FIELDS = ("caption", "captions", "description")
_LARGEST_FRACTION = 1.5  # a box may stick out of its image


class Given(NamedTuple):
    image: str | bytes
    caption: str | None
    objects: list[dict[str, Any]] | None

    @property
    def in_pixels(self) -> bool:
        """Going by its numbers."""
        return any(max(one["box"]) > _LARGEST_FRACTION for one in self.objects or ())


def read_given(fields: dict[str, Any] | BadRow) -> Given | BadRow:
    if isinstance(fields, BadRow):
        return fields
    try:
        return Given(_image(fields), _caption(fields), _objects(fields.get("objects")))
    except BadRow as bad:
        return bad.with_traceback(None)


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next(filter(None, map(fields.get, names)), None)


def _clean(text: str) -> str:
    return nfc(without_surrogates(text)).replace("\r\n", "\n").strip()


def _image(fields: dict[str, Any]) -> str | bytes:
    value = _first(fields, IMAGE_FIELDS)
    if isinstance(value, str | bytes | dict) and (image := read_picture(value).source):
        return without_surrogates(image) if isinstance(image, str) else image
    raise BadRow("no_image", "The row has no path or bytes of one image in `image`.")


def _caption(fields: dict[str, Any]) -> str | None:
    value = _first(fields, _CAPTION_FIELDS)
    texts = [text for text in (value if isinstance(value, list) else [value]) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("wrong_type", "The caption is not text, or a list of texts.")
    return "\n".join(filter(None, map(_clean, texts))) or None


def _objects(value: Any) -> list[dict[str, Any]] | None:
    value = parsed(value)
    if value is None or value == "":
        return None
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        # Hugging Face's datasets keep a list of objects as an object of lists.
        value = [dict(zip(value, row, strict=True)) for row in itertools.zip_longest(*value.values())]
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        raise BadRow("invalid_box", "`objects` is not a list of objects.")
    return [{"box": _box(one.get("box")), "tag": _tag(one)} for one in value]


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
