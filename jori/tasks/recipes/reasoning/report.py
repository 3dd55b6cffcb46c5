"""The report of the reasoning flow, from a version's tables alone."""

from pathlib import Path

from jori.schemas.manifest import Manifest
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.page import Report, nearest_rows
from jori.tasks.engine.report.summary import summarise
from jori.tasks.engine.run import Run
from jori.tasks.recipes.reasoning.records import LETTERS
from jori.tasks.recipes.reasoning.report_examples import fetch_examples, fetch_texts
from jori.tasks.recipes.reasoning.report_survey import SURVEY, by_times_solved, count_by


def report(run: Run, manifest: Manifest) -> Report:
    runner, output, rules = run.runner, run.output, run.recipe.rules()
    tables = manifest.tables
    summary = summarise(runner, output, tables["signals"], rules, SURVEY)
    with_thresholds = {rule.reason for rule in rules}
    rejects = [
        (stage, reason, count, summary.shown(stage.name, reason))
        for stage in manifest.stages
        for reason, count in stage.reasons.items()
        if reason not in with_thresholds
    ]
    images = summary.shown("images")
    cards = nearest_rows(manifest, rules, summary) + [row for *_, rows in rejects for row in rows]
    values = {
        "tallies": summary.tallies,
        "solved": by_times_solved(summary.tallies["solve_rates"], manifest.settings["rollouts"]["count"]),
        "letters": LETTERS,
        "answers": count_by(runner, output, tables["problems"], "answer", "level"),
        "pairs": count_by(runner, output, tables["preferences"], "kind", "level"),
        "examples": fetch_examples(runner, output, manifest, images),
        "rejects": rejects,
        "texts": fetch_texts(runner, output, manifest, cards),
        "readable": make_thumbnails(runner, output, [row.pictures for row in images], READABLE),
        "thumbnails": make_thumbnails(runner, output, [row.pictures for row in cards]),
    }
    return Report(Path(__file__).with_name("report.html.jinja"), summary, values)
