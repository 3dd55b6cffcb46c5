"""Reads the rows of GUI grounding benchmarks, and settles a file's coordinate convention from all of its rows."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.storage import File
from jori.schemas.benchmarks import Benchmark
from jori.tasks.data.coordinates import evidence as coordinates
from jori.tasks.data.coordinates.evidence import BOX_FORMS, SCALES, STATED_SIZE, Contradiction, Labels
from jori.tasks.data.documents import read_picture
from jori.tasks.data.images.check import MAX_BYTES, check_image
from jori.tasks.data.images.formats import open_image
from jori.tasks.data.readers.records import BadRow
from jori.tasks.evaluation.items import Fields, Item, Target, as_list, groups_of, text_field

_PLATFORM = re.compile(r"mobile|desktop|web|pc(?=_)")
_SCREENSPOT_IMAGES = ("img_filename", "file_name", "image_path", "image")


def _numbers(fields: Fields, name: str, count: int | None) -> list[float]:
    values = as_list(fields.get(name))
    are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in values)
    if not are_numbers or len(values) != (count or len(values)):
        raise BadRow("bad_target", f"`{name}` is not a list of {count or 'finite'} numbers.")
    return [float(value) for value in values]


def _stated_size(fields: Fields) -> list[float] | None:
    name = next((name for name in ("img_size", "image_size") if fields.get(name) is not None), None)
    size = _numbers(fields, name, 2) if name else None
    if size and min(size) <= 0:
        raise BadRow("bad_target", f"`{name}` is not a width and a height.")
    return size


def _box(fields: Fields, name: str = "bbox") -> Target:
    return Target("box", _numbers(fields, name, 4), _stated_size(fields))


def _first_of(fields: Fields, *names: str) -> str:
    """The name that this copy of the benchmark has for a field."""
    return next((name for name in names if isinstance(fields.get(name), str)), names[0])


def _item(fields: Fields, instruction: str, image: str, target: Target, folder: str = "", /, **groups: Any) -> Item:
    # Copies on the Hugging Face Hub hold the screenshot itself.
    held = fields.get("image") and read_picture(fields["image"]).source
    reference = held if isinstance(held, bytes) else folder + text_field(fields, image)
    question = text_field(fields, _first_of(fields, instruction, "question"))
    return Item("point", question, "", [reference], target=target, groups=groups_of(**groups))


def _crossed(*values: Any) -> str | None:
    return "/".join(map(str, values)) if all(values) else None


def screenspot_v2(fields: Fields, file: str) -> Item:
    image = _first_of(fields, *_SCREENSPOT_IMAGES)
    named = _PLATFORM.search(file.rpartition("/")[2].lower()) or _PLATFORM.match(str(fields.get(image)))
    platform, type = named and named[0].replace("pc", "desktop"), fields.get("data_type")
    groups = {"platform": platform, "type": type, "platform/type": _crossed(platform, type)}
    return _item(fields, "instruction", image, _box(fields), **groups)


def screenspot_pro(fields: Fields, file: str) -> Item:
    domain, type = fields.get("group"), fields.get("ui_type")
    groups = {"domain": domain, "platform": fields.get("platform"), "type": type, "domain/type": _crossed(domain, type)}
    return _item(fields, "instruction", _first_of(fields, *_SCREENSPOT_IMAGES), _box(fields), **groups)


def osworld_g(fields: Fields, file: str) -> Item:
    shape, size = text_field(fields, "box_type"), _stated_size(fields)
    if shape == "bbox":
        target = _box(fields, "box_coordinates")
    elif shape == "polygon":
        target = Target(shape, _numbers(fields, "box_coordinates", None), size)
        if len(target.numbers) < 6 or len(target.numbers) % 2:
            raise BadRow("bad_target", "Its polygon is not three or more points.")
    elif shape == "refusal":
        target = Target(shape, (), size)
    else:
        raise BadRow("bad_target", "`box_type` is none of bbox, polygon and refusal.")
    return _item(fields, "instruction", "image_path", target, target_shape=shape, type=as_list(fields.get("GUI_types")))


def mmbench_gui(fields: Fields, file: str) -> Item:
    platform, type = text_field(fields, "platform"), fields.get("grounding_type")
    folder = "" if str(fields.get("image_path")).startswith(f"{platform}/") else f"{platform}/"
    groups = {"platform": platform, "type": type, "platform/type": _crossed(platform, type)}
    return _item(fields, "instruction", "image_path", _box(fields), folder, **groups)


def ui_vision(fields: Fields, file: str) -> Item:
    groups = {"domain": fields.get("category"), "platform": fields.get("platform"), "type": fields.get("element_type")}
    return _item(fields, "prompt_to_evaluate", "image_path", _box(fields), **groups)


def ui_vision_layout(fields: Fields, file: str) -> Item:
    described = f"{text_field(fields, 'name')}: {text_field(fields, 'explanation')}"
    return ui_vision(fields | {"prompt_to_evaluate": described}, file)._replace(kind="box")


# By layout, how its published files write a box.
_PUBLISHED = {"screenspot-v2": ("pixels", "xywh"), "osworld-g": ("pixels", "xywh"), "mmbench-gui": ("0-1", "xyxy")}
_USUAL = "pixels", "xyxy"
_WITH_SWAPPED_CORNERS = ("ui-vision", "ui-vision-layout")
_CLEAR_ODDS = 2  # 100 to 1
_BAD_BOXES = 0.02  # the share that a published file may have
_HEADER_BYTES = 1 << 16

Size = tuple[int, int]


def with_settled_targets(
    path: str, given: Benchmark, items: list[Item], known_sizes: dict[File, Size]
) -> tuple[list[Item], list[str]]:
    """The items with each box as two corners, and a note if the file differs from its layout."""
    aimed = {index: item.target for index, item in enumerate(items) if item.target and item.target.numbers}
    if not aimed:
        return items, []
    rows, layout = [items[index] for index in aimed], items[0].layout
    sizes = _sizes(path, [item.files[0] for item in rows], known_sizes)
    stated = np.array([target.size or size for target, size in zip(aimed.values(), sizes, strict=True)], float)
    labels = _likeliest(list(aimed.values()), layout, given, sizes, stated)
    if found := _contradiction(labels, layout, given, stated):
        row = rows[found.label]
        place = ", ".join(f"{number:g}" for number in labels.places[found.label])
        raise UserError(
            f"The coordinates of {path} are unclear: row {row.source_row:,} has the box [{place}], and {found.why}. "
            f"Say what its numbers count with --set space= one of {', '.join(SCALES)}, pixels or {STATED_SIZE}, and "
            "how it writes a box with --set box=xyxy or box=xywh; under `benchmarks`, give them in its entry. If its "
            "rows differ in this, split the file."
        )

    items = list(items)
    corners = np.hstack(labels.corners()).tolist()
    for (index, target), box, extent in zip(aimed.items(), corners, labels.extents.tolist(), strict=True):
        numbers = box if target.shape == "box" else target.numbers
        size = None if labels.space == "pixels" else extent
        items[index] = items[index]._replace(target=Target(target.shape, numbers, size))
    notes, name = [], items[0].source_file
    if (labels.space, labels.box) != _PUBLISHED.get(layout, _USUAL):
        notes.append(f"The boxes of {name} were read as {BOX_FORMS[labels.box]}, in the space {labels.space}.")
    if lost := int(labels.outside().sum()):
        notes.append(f"No point can hit {lost:,} of the targets of {name}, which lie outside their screenshots.")
    return items, notes


def _sizes(path: str, files: Sequence[File], known: dict[File, Size]) -> np.ndarray:
    """(files, 2), with NaN for a broken image. That is refused once it is looked at, if it is in the sample."""
    others = [file for file in dict.fromkeys(files) if file not in known]
    sizes = known | dict(
        zip(others, storage.overlapped(others[0].path if others else path, _size, others), strict=True)
    )
    return np.array([sizes[file] if all(sizes[file]) else (np.nan, np.nan) for file in files], float)


def _size(file: File) -> Size:
    """From its header where that is enough, since `limit` should not read every screenshot whole."""
    try:
        with open_image(storage.read(file.path, 0, min(file.size, _HEADER_BYTES))) as image:
            if not image.info.keys() & {"exif", "xmp"} and image.format in ("PNG", "JPEG"):  # so it is upright
                return image.size
    except Exception:  # Pillow's plugins raise a dozen unrelated types on bad data.
        pass
    return check_image(storage.read(file.path, 0, min(file.size, MAX_BYTES)))[:2]


def _outline(target: Target) -> Sequence[float]:
    """A box as it is written, or the corners around a polygon."""
    if target.shape == "box":
        return target.numbers
    xs, ys = target.numbers[::2], target.numbers[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _likeliest(
    targets: Sequence[Target], layout: str, given: Benchmark, sizes: np.ndarray, stated: np.ndarray
) -> Labels:
    """The layout's own convention, unless the settings name another, or it is impossible and another is not."""
    places = np.array(list(map(_outline, targets)), float)
    is_box = np.array([target.shape == "box" for target in targets])
    swap_odds = coordinates.SWAPS_OCCUR if layout in _WITH_SWAPPED_CORNERS else coordinates.SWAPS_ARE_RARE
    labels = Labels(places, is_box, sizes, sizes, *_PUBLISHED.get(layout, _USUAL), swap_odds)

    space: str | None = given.space
    if not space:
        is_fractional = 2 * labels.fractions().sum() > len(places)
        space = "0-1" if is_fractional else STATED_SIZE if coordinates.other_size(stated, sizes).any() else "pixels"
    extents = np.full_like(sizes, SCALES[space]) if space in SCALES else stated if space == STATED_SIZE else sizes
    # The copies of ScreenSpot that count from 0 to 1 have corners.
    box = given.box or ("xyxy" if (layout, space) == ("screenspot-v2", "0-1") else labels.box)
    labels = labels._replace(space=space, extents=extents, box=box)
    other = labels._replace(box=labels.other_box)
    is_clear = _impossible(labels).any() and not _impossible(other).any()
    return (
        other if not given.box and is_clear and coordinates.odds_of_other_box(labels).sum() >= _CLEAR_ODDS else labels
    )


def _impossible(labels: Labels) -> np.ndarray:
    must_be_ordered = labels.box == "xyxy" and labels.swap_odds == coordinates.SWAPS_ARE_RARE
    return labels.overhang() | (labels.unordered() & must_be_ordered)


def _contradiction(labels: Labels, layout: str, given: Benchmark, stated: np.ndarray) -> Contradiction | None:
    """Stricter than for training data, where a bad label is dropped: here it would be scored."""
    tolerated = 1 + int(_BAD_BOXES * len(stated))
    return (
        (None if given.space else _against_stated_size(labels, stated))
        or coordinates.against_fractions(labels, tolerated if given.space else 1)
        or (None if given.box else _against_box_form(labels, tolerated))
        or coordinates.against_extent(labels, tolerated, bool(given.space), bool(given.box))
        or (None if given.space else _against_guessed_space(labels, layout))
    )


def _against_box_form(labels: Labels, tolerated: int) -> Contradiction | None:
    other = labels._replace(box=labels.other_box)
    is_sound_otherwise = ~other.overhang() & ~(other.unordered() & (other.box == "xyxy"))
    impossible = np.flatnonzero(_impossible(labels) & is_sound_otherwise)
    # A box that would be stretched over much of its screen gives false hits, so one is enough.
    if len(impossible) >= (1 if labels.box == "xywh" else tolerated):
        why = f"that is no box on its screenshot as {BOX_FORMS[labels.box]}, but is one as {BOX_FORMS[other.box]}"
        return Contradiction(int(impossible[0]), why)
    return coordinates.against_box(labels, as_a_whole=True)


def _against_stated_size(labels: Labels, stated: np.ndarray) -> Contradiction | None:
    """A screenshot may have been resized since its box was drawn. Or its box was resized too, or its size is wrong."""
    if labels.space != STATED_SIZE:
        return None
    differs, scales = coordinates.other_size(stated, labels.sizes), stated / labels.sizes
    is_distorted = np.abs(scales[:, 0] / scales[:, 1] - 1) > 0.02
    is_shrunk = differs & (scales[:, 0] > 1)
    needs_stated_size = (labels._replace(extents=labels.sizes).overhang() & is_shrunk).any()
    unclear = np.flatnonzero(is_distorted | (differs & labels.overhang()) | (is_shrunk & ~needs_stated_size))
    return coordinates.size_contradiction(stated, labels.sizes, int(unclear[0])) if unclear.size else None


def _against_guessed_space(labels: Labels, layout: str) -> Contradiction | None:
    if labels.space == "0-1":
        beyond = np.flatnonzero(labels.places.max(1) > 2)
        return Contradiction(int(beyond[0]), "the other rows are in the space 0-1") if beyond.size else None
    if _PUBLISHED.get(layout, _USUAL)[0] == "0-1":  # so it takes evidence to read it in pixels
        thousandths = labels._replace(space="0-1000", extents=np.full_like(labels.extents, 1000))
        if not thousandths.overhang().any() and not (labels.extents == 1000).all():
            return Contradiction(0, "that is not in the layout's space 0-1, and could be in pixels or in 0-1000")
    return coordinates.against_larger_space(labels)
