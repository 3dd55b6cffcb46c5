"""Fills a template that extends base.html.jinja, and writes it as report.html: one page that needs nothing else."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from jori.infra import storage
from jori.infra.dotted import dotted
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.report import histogram
from jori.tasks.report.summary import SIMILARITY, Summary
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
        "manifest": manifest,
        "settings": settings,
        "reasons": reasons,
        "signals": signals_of(manifest, rules, summary),
        "rule_anchors": {(rule.stage, rule.reason): f"signal-{rule.signal}" for rule in rules},
        "dedup": dedup,
        "similarity": histogram.chart(summary.histograms[SIMILARITY], [dedup]),
        "unread": [(reason, rows, summary.shown("unread", reason)) for reason, rows in reasons["read"].items()],
    }
    page = _environment().get_template(template).render(**shared, **own)
    storage.write(f"{output}/{manifest.report}", page.encode(errors="replace"))


def _number(value: float, unlike: float | None = None) -> str:
    """Short, but with enough digits to tell it from the threshold that it is `unlike`."""
    if value == round(value):
        return f"{value:,.0f}"
    digits = next((n for n in range(3, 17) if value == unlike or round(value, n) != unlike), 17)
    return f"{value:,.{digits}f}".rstrip("0").rstrip(".")


def _percent(part: int, whole: int) -> str:
    share = part / whole if whole else 0
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _as_typed(value: Any) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, percent=_percent, as_typed=_as_typed)
    environment.globals.update(WIDTH=histogram.WIDTH, HEIGHT=histogram.HEIGHT)
    return environment
