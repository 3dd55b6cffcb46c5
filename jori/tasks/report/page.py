"""report.html: one page that needs nothing else."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from jori.infra import storage
from jori.infra.runner import Runner
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.report import histogram, images
from jori.tasks.report.examples import fetch_contents, find_rows
from jori.tasks.report.images import Picture
from jori.tasks.report.summary import SIMILARITY, Row, Summary, summarise
from jori.tasks.report.thumbnails import make_thumbnails
from jori.tasks.rules import Rule

_DEDUP_SETTING = "dedup.threshold"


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


class ImageProblem(NamedTuple):
    name: str
    images: int
    setting: str | None
    dropped: list[Picture]
    spared: list[Picture]


def write_report(runner: Runner, output: str, manifest: Manifest, rules: Sequence[Rule]) -> None:
    summary = summarise(runner, output, manifest.tables["signals"], rules)
    signals, problems = _signals(manifest, rules, summary), _image_problems(summary)
    sample, duplicates = summary.shown("sample"), summary.shown("duplicates")
    originals = find_rows(runner, output, manifest.tables["signals"], {row.duplicate_of for row in duplicates})
    pairs = [(row, originals[row.duplicate_of]) for row in duplicates]

    # The pictures may not stretch to all, so the rules that rejected most come first.
    thresholds = sorted((one for signal in signals for one in signal.thresholds), key=lambda one: -one.rejected)
    cards = [row for pair in pairs for row in pair] + [row for one in thresholds for row in one.breaks + one.passes]
    contents = fetch_contents(runner, output, manifest, [*sample, *cards])
    pictures = [
        *([picture] for problem in problems for picture in problem.dropped + problem.spared),
        *([block for block in contents[row.id].blocks if isinstance(block, Picture)] for row in sample),
        *(row.pictures for row in cards),
    ]

    settings = dict(_flattened({k: v for k, v in manifest.settings.items() if k not in FlowSettings.OPERATIONAL}))
    dedup = Rule(_DEDUP_SETTING, SIMILARITY, "duplicate", settings.get(_DEDUP_SETTING))
    unread = next((stage.reasons for stage in manifest.stages if stage.name == "read"), {})
    page = _template().render(
        manifest=manifest,
        settings=settings,
        signals=signals,
        anchors={(rule.stage, rule.reason): rule.signal for rule in rules},
        dedup=dedup,
        similarity=histogram.chart(summary.histograms[SIMILARITY], [dedup]),
        pairs=pairs,
        unread=[(reason, rows, summary.shown("unread", reason)) for reason, rows in unread.items()],
        images_seen=summary.image_problems.total(),
        problems=problems,
        sample=sample,
        contents=contents,
        thumbnails=make_thumbnails(runner, output, pictures),
    )
    storage.write(f"{output}/{manifest.report}", page.encode(errors="replace"))


def _signals(manifest: Manifest, rules: Sequence[Rule], summary: Summary) -> list[Signal]:
    reasons = {stage.name: stage.reasons for stage in manifest.stages}
    thresholds = defaultdict(list)
    for rule in rules:
        rejected = reasons[rule.stage].get(rule.reason, 0)
        counts = summary.breaking[rule.setting], summary.breaking_alone[rule.setting], rejected
        # Each example costs a row group, so a rule that rejected nothing gets only the nearest.
        sides = [summary.shown(side, rule.setting)[: None if rejected else 1] for side in ("breaks", "passes")]
        thresholds[rule.signal].append(Threshold(rule, *counts, *sides))
    return [
        Signal(name, own[0].rule.stage, histogram.chart(summary.histograms[name], [one.rule for one in own]), own)
        for name, own in thresholds.items()
    ]


def _image_problems(summary: Summary) -> list[ImageProblem]:
    commonest = sorted((-count, name) for name, count in summary.image_problems.items() if name)
    return [
        ImageProblem(
            name, -negated, images.SETTINGS.get(name), summary.shown("dropped", name), summary.shown("spared", name)
        )
        for negated, name in commonest
    ]


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from _flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]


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
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, percent=_percent, as_typed=_as_typed)
    environment.globals.update(WIDTH=histogram.WIDTH, HEIGHT=histogram.HEIGHT)
    return environment.get_template("page.html.jinja")
