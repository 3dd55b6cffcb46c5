"""A value over the steps of a training run, in a bounded number of points."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from jori.tasks.report.histogram import HEIGHT, WIDTH

_MOST_POINTS = 400


class Curve(NamedTuple):
    lines: list[list[tuple[float, float]]]  # one a stage, since each has its own data
    low: float
    high: float
    averaged: int  # values in a point


def curve(values: Sequence[tuple[int, int, float]], steps: int) -> Curve | None:
    """Takes each value after its stage and step."""
    if not values:
        return None
    size, lines = math.ceil(len(values) / _MOST_POINTS), []
    for _, group in itertools.groupby(values, lambda value: value[0]):
        own = list(group)
        runs = [own[first : first + size] for first in range(0, len(own), size)]
        lines.append([(fmean(one[1] for one in run), fmean(one[2] for one in run)) for run in runs])
    low, high = (extreme(y for line in lines for _, y in line) for extreme in (min, max))

    def place(step: float, value: float) -> tuple[float, float]:
        return round(WIDTH * step / steps, 1), round(HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1)

    return Curve([[place(*point) for point in line] for line in lines], low, high, size)
