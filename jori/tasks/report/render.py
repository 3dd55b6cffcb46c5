"""Fills a template that extends base.html.jinja, and writes it as report.html: one page that needs nothing else."""

from collections.abc import Sequence
from typing import Any

from jori.infra.dotted import dotted
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.report import histogram
from jori.tasks.report.summary import SIMILARITY, Summary
from jori.tasks.report.templating import write_page
from jori.tasks.report.thresholds import signals_of
from jori.tasks.rules import Rule

_DEDUP_SETTING = "dedup.threshold"


def render_report(
    output: str, manifest: Manifest, rules: Sequence[Rule], summary: Summary, template: str, **own: Any
) -> None:
    settings = dotted({k: v for k, v in manifest.settings.items() if k not in FlowSettings.OPERATIONAL})
    dedup = Rule(_DEDUP_SETTING, SIMILARITY, "duplicate", settings.get(_DEDUP_SETTING))
    reasons = {stage.name: stage.reasons for stage in manifest.stages}
    shared = {
        "settings": settings,
        "reasons": reasons,
        "signals": signals_of(manifest, rules, summary),
        "rule_anchors": {(rule.stage, rule.reason): f"signal-{rule.signal}" for rule in rules},
        "dedup": dedup,
        "similarity": histogram.chart(summary.histograms[SIMILARITY], [dedup]),
        "unread": [(reason, rows, summary.shown("unread", reason)) for reason, rows in reasons["read"].items()],
    }
    write_page(output, manifest, template, **shared, **own)
