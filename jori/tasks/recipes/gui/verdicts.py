"""Decides one sample from its screenshot's statistics, its label and the verifiers' points."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.gui import GuiSettings, ScreenshotSettings
from jori.tasks.data.coordinates.conventions import Point, distance_to
from jori.tasks.data.images.load import smart_resize

_FACTOR, _LEAST_PIXELS = 28, 3136
_OVERHANG = 0.01  # the box of an element at the edge often runs a few pixels past it


class Decision(NamedTuple):
    stage: str | None = None
    reason: str | None = None
    value: float | None = None
    threshold: float | None = None
    type: str | None = None
    distance: float | None = None


OFF_SCREEN = Decision("label", "off_screen")


def too_plain(settings: ScreenshotSettings, std: float, entropy: float) -> Decision | None:
    if std < (settings.min_std or 0):
        return Decision("screenshot", "low_std", std, settings.min_std)
    if entropy < (settings.min_entropy or 0):
        return Decision("screenshot", "low_entropy", entropy, settings.min_entropy)
    return None


def extent(space: str, max_pixels: int, width: int, height: int) -> tuple[int, int]:
    """What the far corner of a screenshot counts in a space."""
    if space == "resized":
        return smart_resize(width, height, _FACTOR, _LEAST_PIXELS, max_pixels)
    return (width, height) if space == "pixels" else (1, 1)


def on_screen(place: Sequence[float], corner: tuple[int, int]) -> list[float] | None:
    """The place from 0 to 1, or None if it is off the screen."""
    if len(place) == 2:
        x, y = place[0] / corner[0], place[1] / corner[1]
        return [x, y] if 0 <= x <= 1 and 0 <= y <= 1 else None
    scaled = [value / corner[index % 2] for index, value in enumerate(place)]
    if scaled and (
        min(scaled) < -_OVERHANG or max(scaled) > 1 + _OVERHANG or max(scaled[:2]) > 1 or min(scaled[2:]) < 0
    ):
        return None
    return [min(max(value, 0.0), 1.0) for value in scaled]


def is_near(settings: GuiSettings, label: Sequence[float], point: Point) -> bool:
    # Rounded, so that 0.35 is within 0.05 of 0.3.
    return round(distance_to(label, point), 9) <= settings.cross_check.distance


def classify(settings: GuiSettings, label: Sequence[float], first: Point, second: Point) -> Decision:
    limit = settings.cross_check.distance
    distances = round(distance_to(label, first), 9), round(distance_to(label, second), 9)
    nearest = min(distances) if min(distances) < math.inf else None
    if min(distances) <= limit:
        return Decision(type="A/C" if second is None else "A" if max(distances) <= limit else "C", distance=nearest)
    if not first or not second:
        return Decision("cross_check", "unverified", distance=nearest)
    if distances[0] < math.inf and is_near(settings, first, second):
        kept = Decision(type="B", distance=nearest)
        return kept if settings.cross_check.keep_b else Decision("cross_check", "type_b", nearest, limit, "B", nearest)
    return Decision("cross_check", "type_d", nearest, limit, "D", nearest)
