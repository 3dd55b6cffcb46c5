"""Histograms, counted on one fine grid before any range is known, and drawn in coarser bars."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from jori.tasks.engine.rules import Rule

# Rows by the lower edge of their fine bin, and by whether they break a rule on the signal. Counts of shards add up.
Counts = Counter[tuple[float, bool]]

WIDTH, HEIGHT = 520, 96
# Every number of two digits. Each bar's edges are among these, so its count is exact.
_GRID = [0.0, *(float(f"{digits}e{power}") for power in range(-4, 9) for digits in range(10, 100))]
_STEPS = {0.1: 0.002, 0.25: 0.01, 0.5: 0.01, 1: 0.02, 2.5: 0.1, 5: 0.1, 10: 0.2, 25: 1, 50: 1, 100: 2}  # by axis end
_DECADE = (10, 13, 16, 20, 25, 32, 40, 50, 63, 80)
_SHOWN_SHARE = 0.995  # the rest joins the last bar, so that one outlier cannot squeeze the others
_LOWEST_BAR = 2


class Bar(NamedTuple):
    low: float
    high: float | None  # the last bar has no end
    passing: int
    breaking: int
    x: float
    width: float
    height: float
    breaking_height: float


class Chart(NamedTuple):
    rows: int
    bars: list[Bar]
    ticks: list[tuple[float, float]]  # x and value
    thresholds: list[tuple[float, Rule]]
    logarithmic: bool


def count(values: np.ndarray, breaking: np.ndarray) -> Counts:
    counts: Counts = Counter()
    for breaks, chosen in ((False, values[~breaking & ~np.isnan(values)]), (True, values[breaking])):
        sizes = np.diff(np.searchsorted(np.sort(chosen), _GRID[1:]), prepend=0, append=len(chosen))
        counts.update({(_GRID[index], breaks): int(sizes[index]) for index in np.flatnonzero(sizes)})
    return counts


def chart(counts: Counts, rules: Sequence[Rule]) -> Chart:
    limits = [(rule.threshold, rule) for rule in rules if rule.threshold is not None]
    thresholds = [threshold for threshold, _ in limits]
    whole = all(float(value).is_integer() for value in [*thresholds, *(edge for edge, _ in counts)])
    edges, ticks, logarithmic = _axis(max([_bulk_end(counts), *thresholds]), whole)
    scale: Callable[[float], float] = math.log1p if logarithmic else float

    def x(value: float) -> float:
        return round(WIDTH * min(scale(value) / scale(edges[-1]), 1), 1)

    sizes = [[0, 0] for _ in edges[1:]]
    for (edge, breaks), rows in counts.items():
        sizes[min(bisect.bisect_right(edges, edge), len(sizes)) - 1][breaks] += rows
    tallest = max(map(sum, sizes))
    bars = []
    for (low, high), (passing, breaking) in zip(itertools.pairwise(edges), sizes, strict=True):
        if rows := passing + breaking:
            # By square root, or the thin tail that a threshold cuts would not show.
            height = max(HEIGHT * math.sqrt(rows / tallest), _LOWEST_BAR)
            shape = x(low), x(high) - x(low) - 1, height, height * breaking / rows
            end = high if high < edges[-1] else None
            bars.append(Bar(low, end, passing, breaking, *(round(length, 1) for length in shape)))
    # A whole number's bar lies to its right, and a maximum lets that bar pass.
    lines = [(x(threshold + (whole and not rule.is_minimum)), rule) for threshold, rule in limits]
    return Chart(counts.total(), bars, [(x(tick), tick) for tick in ticks], lines, logarithmic)


def _bulk_end(counts: Counts) -> float:
    left = _SHOWN_SHARE * counts.total()
    for (edge, _), rows in sorted(counts.items()):
        left -= rows
        if left <= 0:
            return edge
    return 0


def _axis(highest: float, whole: bool) -> tuple[Sequence[float], Sequence[float], bool]:
    """The edges of the bars, the ticks, and whether the scale is logarithmic."""
    for end, step in _STEPS.items():
        if highest <= end and (end >= 10 or not whole) and (highest < end or end == 1):
            step = max(step, 1) if whole else step
            edges = [round(step * index, 3) for index in range(round(end / step) + 1)]
            return edges, [round(end * fifth / 5, 3) for fifth in range(6)], False
    decades = min(math.floor(math.log10(highest)), 8)
    edges = [0, 1, 2, 3, 4, 5, 6, 8, *(digits * 10**power for power in range(decades) for digits in _DECADE)]
    return [*edges, 10 ** (decades + 1)], [0, *(10**power for power in range(1, decades + 2))], True


_MOST_POINTS = 400


class Curve(NamedTuple):
    lines: list[list[tuple[float, float]]]  # one per stage, since each has its own data
    low: float
    high: float
    averaged: int  # values in a point


def curve(values: Sequence[tuple[int, int, float]], steps: int) -> Curve | None:
    """Takes each value after its stage and step."""
    if not values:
        return None
    size, lines = math.ceil(len(values) / _MOST_POINTS), []
    for _, group in itertools.groupby(values, lambda value: value[0]):
        points = list(group)
        runs = [points[first : first + size] for first in range(0, len(points), size)]
        lines.append([(fmean(point[1] for point in run), fmean(point[2] for point in run)) for run in runs])
    low, high = (extreme(y for line in lines for _, y in line) for extreme in (min, max))

    def place(step: float, value: float) -> tuple[float, float]:
        return round(WIDTH * step / steps, 1), round(HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1)

    return Curve([[place(*point) for point in line] for line in lines], low, high, size)
