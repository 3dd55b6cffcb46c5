"""The rows of GUI grounding benchmarks. What their numbers mean is settled for a whole file, in targets.py."""

import math
import re
from typing import Any

from jori.tasks.data.documents import read_picture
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
