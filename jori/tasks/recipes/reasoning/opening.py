"""What the first rows of a file say about all of it."""

from collections.abc import Sequence
from typing import NamedTuple

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.images.check import check_image
from jori.tasks.data.images.find import find_files
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.engine.shards import first_records, opening_records
from jori.tasks.recipes.reasoning.layouts import HOW_TO_WRITE_BOXES, IMAGE_FIELDS, Given, read_given

_MEASURED_IMAGES = 8
_OVERHANG = 1.1


class Opening(NamedTuple):
    fields: list[str]
    rows: dict[int, Given | BadRow]

    @property
    def is_about_images(self) -> bool:
        return any(name in self.fields for name in IMAGE_FIELDS)

    @property
    def images(self) -> list[str | bytes]:
        return [row.image for row in self.rows.values() if isinstance(row, Given)]


def open_rows(part: Part) -> Opening:
    records = first_records(opening_records(part))
    fields = dict.fromkeys(name for record in records if isinstance(record.fields, dict) for name in record.fields)
    return Opening(list(fields), {record.row: read_given(record.fields) for record in records})


def counts_in_pixels(name: str, opening: Opening, image_root: str) -> bool | None:
    """None if these rows have no boxes. A few odd rows are only bad rows; many show that the file means otherwise."""

    def refuse(row: int, why: str) -> UserError:
        return UserError(f"The boxes of {name} are unclear. Row {row}: {why} {HOW_TO_WRITE_BOXES}")

    boxed = {row: given for row, given in opening.rows.items() if isinstance(given, Given) and given.objects}
    bad = [
        (row, found.detail)
        for row, found in opening.rows.items()
        if isinstance(found, BadRow) and found.reason in ("invalid_box", "no_tag")
    ]
    if len(bad) > max(len(boxed) / 4, 1) or (bad and not boxed):
        raise refuse(*bad[0])
    if not boxed:
        return None
    pixels = [row for row, given in boxed.items() if given.in_pixels]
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
    look = check_image(image) if isinstance(image, bytes) else find_files(root, [image], {})[image]
    return look.width, look.height


def _overhangs(given: Given, size: Sequence[int | None]) -> bool:
    ends = (zip(one["box"][2:], size, strict=True) for one in given.objects or ())
    return any(side and end > _OVERHANG * side for pairs in ends for end, side in pairs)
