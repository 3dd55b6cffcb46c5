"""Chooses the objects of an image to ask about, and words them for a model that reads only text."""

from collections import defaultdict
from collections.abc import Sequence

from jori.infra.runner import by_turns
from jori.schemas.reasoning import ObjectSettings
from jori.tasks.recipes.reasoning.records import Object

_MOST_LISTED = 50


def usable(objects: Sequence[Object], corner: tuple[int, int], min_area: float) -> list[Object]:
    """From 0 to 1, largest first. `corner` is what the far corner of the image counts."""
    boxes = [
        [round(min(max(value / corner[place % 2], 0), 1), 3) for place, value in enumerate(one.box)] for one in objects
    ]
    scaled = [Object(tag=one.tag, box=box) for one, box in zip(objects, boxes, strict=True)]
    return sorted((one for one in scaled if _area(one) > 0 and _area(one) >= min_area), key=_area, reverse=True)[
        :_MOST_LISTED
    ]


def _area(one: Object) -> float:
    return (one.box[2] - one.box[0]) * (one.box[3] - one.box[1])


def to_ask_about(objects: Sequence[Object], settings: ObjectSettings) -> list[Object]:
    """Each tag gets its first object before any gets a second."""
    by_tag = defaultdict(list)
    for one in objects:
        by_tag[one.tag].append(one)
    return by_turns(by_tag.values())[: settings.per_image]


def worded(objects: Sequence[Object]) -> str:
    return "\n".join(f"- {one.tag} {one.box}" for one in objects)
