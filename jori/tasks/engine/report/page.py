"""Fills a template that extends base.html.jinja, and writes it as report.html: one page that needs nothing else."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from jori.infra import storage
from jori.infra.dotted import dotted
from jori.infra.plurals import count_of
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.data.pii.record import DEFAULT_TOKENS
from jori.tasks.data.pii.references import mask_reference
from jori.tasks.engine.report import charts as histogram
from jori.tasks.engine.report.summary import SIMILARITY, Row, Summary
from jori.tasks.engine.rules import PLUGIN_STAGE, Rule, stored_rules
from jori.tasks.engine.run import Run

TEMPLATES = Path(__file__).with_name("templates")


def write_page(output: str, manifest: Manifest, template: Path, **values: Any) -> None:
    page = _environment(template.parent).get_template(template.name).render(manifest=manifest, **values)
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
def _environment(folder: Path) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, count_of=count_of, percent=_percent, as_typed=_as_typed)
    environment.globals.update(WIDTH=histogram.WIDTH, HEIGHT=histogram.HEIGHT)
    return environment


class Gain(NamedTuple):
    """How many more rows would be kept without a rule."""

    at_most: int  # those that it rejected, and that break no other rule
    expected: int
    stages_ahead: list[str]  # that they have yet to pass, and that have rejected others


def _gain(manifest: Manifest, rules: Sequence[Rule], summary: Summary, rule: Rule) -> Gain:
    """Where the freed rows have not been judged, they are taken to fare like the rows that have."""
    freed, judged = summary.tallies["freed"][rule.setting], {(other.stage, other.reason) for other in rules}
    place = [stage.name for stage in manifest.stages].index(rule.stage)
    expected, ahead = float(freed), []
    for stage in manifest.stages[place + 1 :] if freed else ():
        lost = sum(
            count * summary.tallies["unmeasured"][rule.setting, stage.name, reason] / freed
            if (stage.name, reason) in judged
            else count
            for reason, count in stage.reasons.items()
        )
        if lost and stage.unit == manifest.stages[place].unit:
            expected *= 1 - lost / stage.entered
            ahead.append(stage.name)
    return Gain(freed, round(expected), ahead)


class Threshold(NamedTuple):
    rule: Rule
    breaking: int
    rejected: int
    gain: Gain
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
        counts = summary.tallies["breaking"][rule.setting], rejected, _gain(manifest, rules, summary, rule)
        # Each example costs a row group, so a rule that rejected nothing gets only the nearest.
        sides = [summary.shown(side, rule.setting)[: None if rejected else 1] for side in ("breaks", "passes")]
        thresholds[rule.signal].append(Threshold(rule, *counts, *sides))
    return [
        Signal(
            name,
            bounds[0].rule.stage,
            histogram.chart(summary.histograms[name], [bound.rule for bound in bounds]),
            bounds,
        )
        for name, bounds in thresholds.items()
    ]


def nearest_rows(manifest: Manifest, rules: Sequence[Rule], summary: Summary) -> list[Row]:
    """The pictures may not stretch to all, so those of the rules that rejected most come first."""
    thresholds = [threshold for signal in signals_of(manifest, rules, summary) for threshold in signal.thresholds]
    return [
        row
        for threshold in sorted(thresholds, key=lambda threshold: -threshold.rejected)
        for row in threshold.breaks + threshold.passes
    ]


_DEDUP_SETTING = "dedup.threshold"


class Report(NamedTuple):
    """A recipe's sections: a template that extends base.html.jinja, and what it is filled with."""

    template: Path
    summary: Summary
    values: dict[str, Any]


def write_report(run: Run, manifest: Manifest, report: Report) -> None:
    manifest.warnings = list(run.warnings)
    if manifest.tables["kept"].traits.pii_masked:
        manifest = manifest.model_copy(update={"source": mask_reference(manifest.source, DEFAULT_TOKENS)})
    rules, summary = run.recipe.rules(), report.summary
    left_out = [*FlowSettings.OPERATIONAL, *["models"] * (not manifest.usage and "limit" not in manifest.settings)]
    settings = dotted({name: value for name, value in manifest.settings.items() if name not in left_out})
    dedup = Rule(_DEDUP_SETTING, SIMILARITY, "duplicate", settings.get(_DEDUP_SETTING))
    reasons = {stage.name: stage.reasons for stage in manifest.stages}
    shared: dict[str, Any] = {
        "settings": settings,
        "reasons": reasons,
        "signals": signals_of(manifest, rules, summary),
        "rule_anchors": {
            (rule.stage, rule.reason): f"signal-{rule.signal}" for rule in [*rules, *stored_rules(manifest)]
        },
        "dedup": dedup,
        "overlaps": summary.shown("overlaps"),
        "similarity": histogram.chart(summary.histograms[SIMILARITY], [dedup]),
        "unread": [(reason, rows, summary.shown("unread", reason)) for reason, rows in reasons["read"].items()],
    }
    if plugin_rules := [rule for rule in stored_rules(manifest) if rule.stage == PLUGIN_STAGE]:
        from jori.tasks.engine.report.default import plugin_values

        values = plugin_values(run, manifest, plugin_rules)
        shared["plugin_section"] = Markup(
            _environment(TEMPLATES).get_template("plugins.html.jinja").render(shared | values)
        )
    write_page(run.output, manifest, report.template, **shared, **report.values)
