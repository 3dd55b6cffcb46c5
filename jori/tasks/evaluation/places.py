"""Scores a point or a box against its target."""

from collections.abc import Sequence

from jori.tasks.evaluation.items import Target

_DIGITS = 9  # a point on an edge must survive the way to fractions and back


def in_space(place: Sequence[float], size: Sequence[float]) -> list[float]:
    return [round(value * size[index % 2], _DIGITS) for index, value in enumerate(place)]


def hits(place: Sequence[float], target: Target) -> bool:
    """A box counts by its centre."""
    x, y = (place[0] + place[-2]) / 2, (place[1] + place[-1]) / 2
    if target.shape == "refusal":
        return x < 0 and y < 0
    if target.shape == "box":
        left, top, right, bottom = target.numbers
        return left <= x <= right and top <= y <= bottom
    corners = list(zip(target.numbers[::2], target.numbers[1::2], strict=True))
    crossings = sum(
        (y1 > y) != (y2 > y) and x < x1 + (x2 - x1) * (y - y1) / (y2 - y1)
        for (x1, y1), (x2, y2) in zip(corners, corners[1:] + corners[:1], strict=True)
    )
    return crossings % 2 == 1


def _area(box: Sequence[float]) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def box_scores(box: Sequence[float], true: Sequence[float]) -> dict[str, float]:
    """UI-Vision's scorer divides precision by the true area and recall by the predicted one, and so does this."""
    shared = _area([*map(max, box[:2], true[:2]), *map(min, box[2:], true[2:])])
    wholes = {"iou": _area(box) + _area(true) - shared, "precision": _area(true), "recall": _area(box)}
    return {metric: shared / whole if shared else 0.0 for metric, whole in wholes.items()}
