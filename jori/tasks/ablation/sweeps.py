"""Finds the variants that differ in one number only, and lays out the plots of their scores against it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jori.schemas.manifest import Ablation, Comparison

_WIDTH, _LEFT, _TOP, _BOTTOM = 520, 64, 10, 210
_MOST_TICKS = 6


class Sweep(NamedTuple):
    setting: str
    variants: dict[float | None, str]  # by value, in the order of the axis
    beside: str  # the other settings in which these variants differ from the baseline


def find_sweeps(settings: Mapping[str, Mapping[str, Any]]) -> list[Sweep]:
    """Takes each variant's settings with dots, the baseline's first."""
    baseline = next(iter(settings.values()))
    names = dict.fromkeys(name for flat in settings.values() for name in flat)
    varied = [name for name in names if any(flat.get(name) != baseline.get(name) for flat in settings.values())]
    sweeps = []
    for setting in varied:
        series: dict[str, dict[float | None, str]] = defaultdict(dict)
        for variant, flat in settings.items():
            if setting in flat and type(flat[setting]) in (int, float, type(None)):
                others = (name for name in varied if name != setting and flat.get(name) != baseline.get(name))
                beside = ", ".join(f"{name}={json.dumps(flat.get(name), ensure_ascii=False)}" for name in others)
                series[beside].setdefault(flat[setting], variant)
        # A rule that is off is the loosest: below every minimum, and above every other limit.
        off = -math.inf if setting.rpartition(".")[2].startswith("min") else math.inf
        for beside, variants in series.items():
            if len(variants) > 1:
                values = sorted(variants, key=lambda value: off if value is None else value)
                sweeps.append(Sweep(setting, {value: variants[value] for value in values}, beside))
    return sweeps


class Point(NamedTuple):
    """Its coordinates are those of the SVG."""

    label: str
    score: Comparison
    kept: int | None
    x: float
    y: float
    low: float
    high: float


class Plot(NamedTuple):
    benchmark: str
    metric: str
    setting: str
    beside: str
    points: list[Point]
    ticks: list[tuple[float, str]]
    width: int = _WIDTH
    left: int = _LEFT
    bottom: int = _BOTTOM


def plot_sweeps(sweeps: Sequence[Sweep], ablation: Ablation) -> list[Plot]:
    """One per sweep and verdict. Values are evenly spaced, which suits null and powers of ten alike."""
    plots: list[Plot] = []
    for verdict in ablation.verdicts:
        key = verdict.benchmark, verdict.metric
        scores = {row.variant: row for row in ablation.scores if (row.benchmark, row.metric) == key}
        plots += _plots([sweep for sweep in sweeps if scores.keys() >= {*sweep.variants.values()}], scores, ablation)
    return plots


def _plots(sweeps: Sequence[Sweep], scores: Mapping[str, Comparison], ablation: Ablation) -> Iterator[Plot]:
    """They share one scale, so that they can be compared."""
    if not (shown := [scores[variant] for sweep in sweeps for variant in sweep.variants.values()]):
        return
    ticks = _ticks([end for row in shown for end in _ends(row)])

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    for setting, variants, beside in sweeps:
        points = []
        for place, (value, variant) in enumerate(variants.items()):
            row, kept = scores[variant], ablation.kept.get(variant, {}).get(setting.partition(".")[0])
            x = round(_LEFT + (_WIDTH - _LEFT) * (place + 0.5) / len(variants), 1)
            label = "null" if value is None else f"{value:g}"
            points.append(Point(label, row, kept, x, y_of(row.value), *map(y_of, _ends(row))))
        yield Plot(row.benchmark, row.metric, setting, beside, points, [(y_of(tick), f"{tick:g}") for tick in ticks])


def _ends(row: Comparison) -> tuple[float, float]:
    return (row.value, row.value) if row.low is None or row.high is None else (row.low, row.high)


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers, from at most the least value to at least the greatest."""
    least = min(values)
    most = max(*values, least + 0.001)
    power = 10 ** math.floor(math.log10((most - least) / _MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if (most - least) / (power * factor) <= _MOST_TICKS)
    return [round(step * count, 6) for count in range(math.floor(least / step), math.ceil(most / step) + 1)]
