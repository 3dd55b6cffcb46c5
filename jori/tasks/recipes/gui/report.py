"""The report of the gui flow, from a version's tables alone."""

from pathlib import Path
from typing import Any

from jori.schemas.manifest import Manifest
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.engine.report.fetch import fetch_rows
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.page import Report, nearest_rows
from jori.tasks.engine.report.summary import summarise
from jori.tasks.engine.run import Run
from jori.tasks.recipes.gui.report_amounts import count_amounts
from jori.tasks.recipes.gui.report_survey import OUTCOMES, SURVEY, shares_by_dataset

_SHOWN = ("id", "dataset", "task", "instruction", "target", "type", "first_point", "second_point", "distance")


def report(run: Run, manifest: Manifest) -> Report:
    runner, output, rules = run.runner, run.output, run.recipe.rules()
    signals = manifest.tables["signals"]
    summary = summarise(runner, output, signals, rules, SURVEY)
    examples = {name: rows for name in OUTCOMES if (rows := summary.shown("outcome", name))}
    thresholds = {rule.reason for rule in rules}
    unusable = [
        (reason, count, summary.shown(stage.name, reason))
        for stage in manifest.stages
        if stage.name in ("screenshot", "label")
        for reason, count in stage.reasons.items()
        if reason not in thresholds
    ]
    groups = [*examples.values(), nearest_rows(manifest, rules, summary)]
    wanted = [("signals", row.file, row.id) for rows in groups for row in rows]
    pictures = [[picture for row in rows for picture in row.pictures] for rows in groups]
    readable = make_thumbnails(runner, output, pictures, READABLE)
    others = [[picture for picture in group if picture.location not in readable] for group in pictures]
    values = {
        "amounts": count_amounts(runner, output, signals),
        "unchecked": summary.tallies["unchecked"],
        "shares": shares_by_dataset(summary),
        "examples": examples,
        "unusable": unusable,
        "samples": fetch_rows(runner, output, manifest, wanted, _SHOWN, _masked),
        "pictures": readable | make_thumbnails(runner, output, others),
    }
    return Report(Path(__file__).with_name("report.html.jinja"), summary, values)


def _masked(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"instruction": default_excerpt([sample["instruction"] or ""])}
