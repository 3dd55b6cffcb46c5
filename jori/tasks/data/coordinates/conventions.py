"""Places as a model counts and spells them: written for its training, and read from its replies."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra.errors import UserError
from jori.tasks.data.coordinates.profiles import ANY_PLACE, first_place
from jori.tasks.data.images.load import smart_resize

_MARK = re.compile(r"<(point|box)>([-+0-9.e, ]+)</\1>")
_LOOKS_LIKE_ONE = re.compile(r"<(?=/?(?:point|box)>)")


def mark(place: Sequence[float]) -> str:
    name = "point" if len(place) == 2 else "box"
    return f"<{name}>{', '.join(f'{round(value, 4) + 0.0:.10g}' for value in place)}</{name}>"


def unmarked(text: str) -> str:
    """For a user's text, which must not pass for a place."""
    return _LOOKS_LIKE_ONE.sub("< ", text)


def rewrite(text: str, write: Callable[[list[float]], str]) -> str:
    return _MARK.sub(lambda found: write(_numbers(found)), text)


def places(text: str) -> list[list[float]]:
    return [_numbers(found) for found in _MARK.finditer(text)]


def _numbers(found: re.Match[str]) -> list[float]:
    return [float(value) for value in found[2].split(",")]


CONVENTIONS = {
    "qwen3-vl": "thousandths of each axis, in Qwen's JSON",
    "qwen2.5-vl": "pixels of the resized image, in Qwen's JSON",
    "0-1": "fractions of each axis, in point and box tags",
}
CHOICES = "; ".join(f"{name} ({meaning})" for name, meaning in CONVENTIONS.items())
_FACTOR, _MIN_PIXELS, _MAX_PIXELS = 28, 3_136, 12_845_056  # of Qwen2.5-VL's processor


class Convention(NamedTuple):
    name: str
    max_pixels: int = 2_116_800  # for qwen2.5-vl; this holds a 1080p screen

    @property
    def counts_pixels(self) -> bool:
        return self.name == "qwen2.5-vl"

    def frame(self, width: int, height: int) -> tuple[int, int]:
        """The size that the image must have for its places to hold."""
        if not self.counts_pixels:
            return width, height
        return smart_resize(width, height, _FACTOR, _MIN_PIXELS, self.max_pixels)

    def corner(self, width: int, height: int) -> tuple[int, int]:
        """What its numbers count to."""
        return self.frame(width, height) if self.counts_pixels else (1, 1) if self.name == "0-1" else (1000, 1000)

    def numbers(self, place: Sequence[float], width: int, height: int) -> list[float]:
        """From axes of 0 to 1."""
        corner, digits = self.corner(width, height), 4 if self.name == "0-1" else None
        return [round(value * corner[index % 2], digits) for index, value in enumerate(place)]

    def spelled(self, place: Sequence[float], width: int, height: int) -> str:
        if self.name == "0-1":
            return mark(place)
        return json.dumps({"point_2d" if len(place) == 2 else "bbox_2d": self.numbers(place, width, height)})


def choose_convention(name: str, max_pixels: int | None = None) -> Convention:
    if name not in CONVENTIONS:
        raise UserError(f"There are no coordinates {name!r}. Choose one of: {CHOICES}.")
    if max_pixels is None:
        return Convention(name)
    if not Convention(name).counts_pixels:
        raise UserError(f"The coordinates {name} hold at any size, so the most pixels apply only to qwen2.5-vl.")
    if not _MIN_PIXELS <= max_pixels <= _MAX_PIXELS:
        raise UserError(f"Qwen2.5-VL takes {_MIN_PIXELS:,} to {_MAX_PIXELS:,} pixels an image, not {max_pixels:,}.")
    return Convention(name, max_pixels)


def in_convention(row: Mapping[str, Any], convention: Convention) -> dict[str, Any]:
    """`width` and `height` become the convention's frame, and `target` stays from 0 to 1."""
    if convention.name == "0-1":
        return dict(row)
    width, height = convention.frame(row["width"], row["height"])

    def as_json(place: list[float]) -> str:
        return convention.spelled(place, row["width"], row["height"])

    def rewritten(text: str) -> str:
        # Qwen answers with a list of what it found.
        is_one_place = len(places(text)) == 1 and not rewrite(text, lambda _: "")
        return f"[{rewrite(text, as_json)}]" if is_one_place else rewrite(text, as_json)

    messages = [message | {"content": rewritten(message["content"])} for message in row["messages"]]
    return {**row, "messages": messages, "width": width, "height": height}


def read_place(reply: str, convention: Convention, width: int, height: int) -> list[float] | None:
    """The reply's first point or box, on axes of 0 to 1. It may lie outside the image."""
    place, corner = first_place(ANY_PLACE, reply), convention.corner(width, height)
    return place and [value / corner[index % 2] for index, value in enumerate(place)]


# A verifier's point is None if it was not asked, and empty if it gave none.
Point = Sequence[float] | None


def distance_to(label: Sequence[float], point: Point) -> float:
    """A point outside the image is a miss, however close."""
    if not point or not (0 <= point[0] <= 1 and 0 <= point[1] <= 1):
        return math.inf
    if len(label) == 2:
        return math.dist(label, point)
    left, top, right, bottom = label
    if left <= point[0] <= right and top <= point[1] <= bottom:
        return 0.0
    return math.dist(((left + right) / 2, (top + bottom) / 2), point)
