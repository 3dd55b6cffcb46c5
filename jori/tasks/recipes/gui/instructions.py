"""Takes out of a sample's prose what would give its label away, or would pass for an image or a place."""

import re
from collections.abc import Callable, Sequence

from jori.tasks.recipes.gui.actions import as_plain_text
from jori.tasks.recipes.gui.questions import NUMBERS, Place, place_of, without_images

_MAY_HOLD_A_PLACE = re.compile(r",(?<=[0-9],)")
_BETWEEN_AXES = re.compile(r"(?<=[0-9]) (?:and )?(?=y=)")
_SPELLED_PLACE = re.compile(
    r"(?: at)?(?: the)?(?: (?:coordinates?|position|location|point):?)? ?(?:<(?:point|box)>)?[\[({]{0,2}"
    rf"(?<![0-9.]){NUMBERS}[\])}}]{{0,2}}(?:</(?:point|box)>)?"
)
_PLAINLY_A_PLACE = re.compile(r"x1? ?[=:]|<(?:point|box)>|coordinate|(?:at|position|location|point):? [\[(]")


def without_label(text: str, places: Sequence[Place]) -> str:
    return _without(text, lambda found: _is_among(place_of(found), places))


def without_places(text: str, places: Sequence[Place]) -> str:
    """For a thought or an earlier step. Coordinates in prose would keep the source's space in any convention."""
    return _without(text, lambda found: bool(_PLAINLY_A_PLACE.search(found[0])) or _is_among(place_of(found), places))


def _without(text: str, goes: Callable[[re.Match[str]], bool]) -> str:
    if _MAY_HOLD_A_PLACE.search(spelled := _BETWEEN_AXES.sub(", ", text) if "y=" in text else text):
        cleaned = _SPELLED_PLACE.sub(lambda found: "" if goes(found) else found[0], spelled)
        text = text if cleaned == spelled else cleaned
    return as_plain_text(without_images(text))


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
