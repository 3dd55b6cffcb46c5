"""The rows of GUI grounding benchmarks."""

import math
import re
from collections.abc import Sequence
from typing import Any

from jori.tasks.evaluation.items import Fields, Item, Target, as_list, groups_of, text_field
from jori.tasks.interleaved.layouts import read_picture
from jori.tasks.readers.records import BadRow

_PLATFORM = re.compile(r"mobile|desktop|web|pc(?=_)")
_ROUNDING = 1e-3


def _numbers(fields: Fields, name: str, count: int | None) -> list[float]:
    values = as_list(fields.get(name))
    are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in values)
    if not are_numbers or len(values) != (count or len(values)):
        raise BadRow("bad_target", f"`{name}` is not a list of {count or 'finite'} numbers.")
    return [float(value) for value in values]


def _size(fields: Fields, name: str) -> list[float] | None:
    size = None if fields.get(name) is None else _numbers(fields, name, 2)
    if size and min(size) <= 0:
        raise BadRow("bad_target", f"`{name}` is not a width and a height.")
    return size


def _box(corners: Sequence[float], size: Sequence[float] | None) -> Target:
    (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
    return Target("box", [left, top, right, bottom], size)


def _corner_and_size(numbers: Sequence[float], size: Sequence[float] | None) -> Target:
    left, top, width, height = numbers
    return _box([left, top, left + width, top + height], size)


def _item(fields: Fields, instruction: str, image: str, target: Target, folder: str = "", /, **groups: Any) -> Item:
    # Copies on the Hugging Face Hub hold the screenshot itself.
    held = fields.get("image") and read_picture(fields["image"]).source
    reference = held if isinstance(held, bytes) else folder + text_field(fields, image)
    return Item("point", text_field(fields, instruction), "", [reference], target=target, groups=groups_of(**groups))


def _crossed(*values: Any) -> str | None:
    return "/".join(map(str, values)) if all(values) else None


def screenspot_v2(fields: Fields, file: str) -> Item:
    named = _PLATFORM.search(file.rpartition("/")[2].lower()) or _PLATFORM.match(str(fields.get("img_filename")))
    platform, type = named and named[0].replace("pc", "desktop"), fields.get("data_type")
    target = _corner_and_size(_numbers(fields, "bbox", 4), None)
    groups = {"platform": platform, "type": type, "platform/type": _crossed(platform, type)}
    return _item(fields, "instruction", "img_filename", target, **groups)


def screenspot_pro(fields: Fields, file: str) -> Item:
    target = _box(_numbers(fields, "bbox", 4), _size(fields, "img_size"))
    domain, type = fields.get("group"), fields.get("ui_type")
    groups = {"domain": domain, "platform": fields.get("platform"), "type": type, "domain/type": _crossed(domain, type)}
    return _item(fields, "instruction", "img_filename", target, **groups)


def osworld_g(fields: Fields, file: str) -> Item:
    shape, size = text_field(fields, "box_type"), _size(fields, "image_size")
    if shape == "bbox":
        target = _corner_and_size(_numbers(fields, "box_coordinates", 4), size)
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
    corners, platform, type = _numbers(fields, "bbox", 4), text_field(fields, "platform"), fields.get("grounding_type")
    if max(corners) > 1 + _ROUNDING and min(corners[2:]) > 1 + _ROUNDING:
        raise BadRow("bad_target", "`bbox` is not from 0 to 1.")
    folder = "" if str(fields.get("image_path")).startswith(f"{platform}/") else f"{platform}/"
    groups = {"platform": platform, "type": type, "platform/type": _crossed(platform, type)}
    return _item(fields, "instruction", "image_path", _box(corners, (1, 1)), folder, **groups)


def ui_vision(fields: Fields, file: str) -> Item:
    target = _box(_numbers(fields, "bbox", 4), _size(fields, "image_size"))
    groups = {"domain": fields.get("category"), "platform": fields.get("platform"), "type": fields.get("element_type")}
    return _item(fields, "prompt_to_evaluate", "image_path", target, **groups)


def ui_vision_layout(fields: Fields, file: str) -> Item:
    described = f"{text_field(fields, 'name')}: {text_field(fields, 'explanation')}"
    return ui_vision(fields | {"prompt_to_evaluate": described}, file)._replace(kind="box")
