"""Places within a conversation: <point>x, y</point> and <box>x1, y1, x2, y2</box>."""

import re
from collections.abc import Callable, Sequence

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
