"""Each signal's histogram, with its rules, their counts, and the rows nearest to them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jori.schemas.manifest import Manifest
from jori.tasks.report import histogram
from jori.tasks.report.summary import Row, Summary
from jori.tasks.rules import Rule


class Threshold(NamedTuple):
    rule: Rule
    breaking: int
    breaking_alone: int
    rejected: int
    breaks: list[Row]
    passes: list[Row]


class Signal(NamedTuple):
    name: str
    stage: str
    chart: histogram.Chart
    thresholds: list[Threshold]


def signals_of(manifest: Manifest, rules: Sequence[Rule], summary: Summary) -> list[Signal]:
    reasons = {stage.name: stage.reasons for stage in manifest.stages}
    thresholds = defaultdict(list)
    for rule in rules:
        rejected = reasons[rule.stage].get(rule.reason, 0)
        counts = summary.tallies["breaking"][rule.setting], summary.tallies["breaking_alone"][rule.setting], rejected
        # Each example costs a row group, so a rule that rejected nothing gets only the nearest.
        sides = [summary.shown(side, rule.setting)[: None if rejected else 1] for side in ("breaks", "passes")]
        thresholds[rule.signal].append(Threshold(rule, *counts, *sides))
    return [
        Signal(name, own[0].rule.stage, histogram.chart(summary.histograms[name], [one.rule for one in own]), own)
        for name, own in thresholds.items()
    ]


def nearest_rows(manifest: Manifest, rules: Sequence[Rule], summary: Summary) -> list[Row]:
    """The pictures may not stretch to all, so those of the rules that rejected most come first."""
    thresholds = [one for signal in signals_of(manifest, rules, summary) for one in signal.thresholds]
    return [row for one in sorted(thresholds, key=lambda one: -one.rejected) for row in one.breaks + one.passes]
