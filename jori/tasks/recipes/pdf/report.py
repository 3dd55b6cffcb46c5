"""The report of the pdf and benchmark flows, from a version's tables alone."""

from pathlib import Path

from jori.schemas.manifest import Manifest
from jori.schemas.pdf import QUESTION_TYPES
from jori.tasks.engine.report.fetch import duplicate_pairs
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.page import Report, nearest_rows
from jori.tasks.engine.report.summary import Row, summarise
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.report_examples import fetch_examples, sample_pages
from jori.tasks.recipes.pdf.report_survey import SURVEY


def report(run: Run, manifest: Manifest) -> Report:
    runner, output, rules = run.runner, run.output, run.recipe.rules()
    summary = summarise(runner, output, manifest.tables["signals"], rules, SURVEY)
    # An item that awaits review is shown with its type, and a low score with its threshold.
    rejected = {
        stage.name: {
            reason: summary.shown(stage.name, reason)
            for reason in stage.reasons
            if reason not in ("awaiting_review", "low_score")
        }
        for stage in manifest.stages
    }

    def rejected_at(*stages: str) -> list[Row]:
        return [row for stage in stages for rows in rejected.get(stage, {}).values() for row in rows]

    names = ("reasoning", "basic", *QUESTION_TYPES)
    verified = {name: rows for name in names if (rows := summary.shown("verified", name))}
    questions = [row for rows in verified.values() for row in rows] + rejected_at("questions", "review")
    pairs, documents = duplicate_pairs(runner, output, manifest, summary), summary.shown("documents")
    cards = [row for pair in pairs for row in pair] + nearest_rows(manifest, rules, summary)
    cards += rejected_at("pages", "markdown", "exclude", "edu")
    examples = fetch_examples(runner, output, manifest, [*documents, *questions, *cards])
    pages = sample_pages(runner, output, manifest, documents, examples)

    large = [[page.picture] for page in pages] + [list(examples[row.id].evidence.values()) for row in questions]
    readable = make_thumbnails(runner, output, large, READABLE)
    small = [[picture for picture in group if picture.location not in readable] for group in large]
    small += [list(examples[row.id].opening.values()) for row in cards]
    values = {
        "tallies": summary.tallies,
        "types": QUESTION_TYPES,
        "pages": pages,
        "verified": verified,
        "rejected": rejected,
        "pairs": pairs,
        "examples": examples,
        "readable": readable,
        "thumbnails": make_thumbnails(runner, output, small),
    }
    return Report(Path(__file__).with_name("report.html.jinja"), summary, values)
