"""The report of the reasoning flow, from a version's tables alone: the paper's three measures, amounts and examples."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow.compute as pc

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest, Table
from jori.tasks.engine.lookup import read_columns, rows_with_ids
from jori.tasks.engine.report.fetch import fetch_rows, shortened
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.summary import Row, SignalsBatch, SummarySpec, counted, file_groups, summarise
from jori.tasks.engine.run import Run
from jori.tasks.recipes.reasoning.context import LETTERS
from jori.tasks.recipes.reasoning.options import BLIND_RULES
from jori.tasks.recipes.reasoning.tables import PROBLEM_TABLES, Columns

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report

_EXAMPLES, _CARDS_PER_REASON = 4, 3
_MAX_BOXES, _MAX_QUESTIONS, _MAX_CHARS = 30, 10, 2400
_SPREADS, _BEHAVIOURS = ("grounded_spread", "caption_spread"), ("short_behaviours", "long_behaviours")


def reasoning_report(run: Run, manifest: Manifest) -> "Report":
    from jori.tasks.engine.report.page import Report, nearest_rows  # workers need no Jinja

    runner, output, rules = run.runner, run.output, run.recipe.rules()
    tables = manifest.tables
    columns = ("unit", "images", "level", "kind", "blind_rules", "dropped_replies", *_SPREADS, *_BEHAVIOURS)
    spec = SummarySpec(_collect, columns, spread_over="image_id")
    summary = summarise(runner, output, tables["signals"], rules, spec)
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
        "solved": _by_times_solved(summary.tallies["solve_rates"], manifest.settings["rollouts"]["count"]),
        "letters": LETTERS,
        "answers": sum(
            (_count_by(runner, output, tables[name], "answer", "level") for name in PROBLEM_TABLES), Counter()
        ),
        "pairs": _count_by(runner, output, tables["preferences"], "kind", "level"),
        "examples": _fetch_examples(runner, output, manifest, images),
        "rejects": rejects,
        "texts": _fetch_texts(runner, output, manifest, cards),
        "readable": make_thumbnails(runner, output, [row.pictures for row in images], READABLE),
        "thumbnails": make_thumbnails(runner, output, [row.pictures for row in cards]),
    }
    return Report(Path(__file__).with_name("report.html.jinja"), summary, values)


def _collect(batch: SignalsBatch) -> None:
    table, tallies, is_kept = batch.table, batch.summary.tallies, batch.where("stage", None)
    traces, images = batch.where("unit", "traces") & is_kept, batch.where("unit", "images") & is_kept
    tallies["traces"] = counted(table.select(["kind", "level"]).filter(traces))
    # Problems that went as too easy count as well, or the threshold would hide them from the measure.
    tallies["solve_rates"] = counted(table.select(["level", "solve_rate"]).drop_null())
    is_problem = batch.where("unit", "problems")
    for name, among in (("blind_written", is_problem), ("blind_kept", is_problem & is_kept)):
        scores = table["blind_rules"].filter(among).drop_null()
        tallies[name].update({rule: pc.sum(pc.struct_field(scores, rule), min_count=0).as_py() for rule in BLIND_RULES})
        tallies[name]["problems"] += len(scores)
    for dropped in pc.list_flatten(table["dropped_replies"]).to_pylist():
        tallies["dropped"][dropped["purpose"], dropped["reason"]] += dropped["count"]
    for name in _SPREADS:
        for spread in table[name].drop_null().to_pylist():
            tallies[name].update(spread | {"images": 1, "repeats": round(spread["repeats"] * spread["questions"])})
    for name in _BEHAVIOURS:
        for counts in table[name].drop_null().to_pylist():
            tallies[name].update(counts | {"traces": 1, "all": sum(counts.values())})
    for stage in pc.unique(table["stage"]).drop_null().to_pylist():
        batch.choose_by_reason(stage, _CARDS_PER_REASON, stage)
    # The images with most to show come first.
    composed, traced = (
        images & pc.is_in(table["image_id"], pc.unique(table["image_id"].filter(among))).to_numpy()
        for among in (traces & batch.where("level", "composed"), traces)
    )
    batch.choose(("images", ""), _EXAMPLES, composed, traced & ~composed, images & ~traced, scores=batch.random_order)


def _count_by(runner: Runner, output: str, table: Table, *columns: str) -> Counter[tuple[Any, ...]]:
    return sum(runner.map("report counts", partial(_count, list(columns)), file_groups(output, table)), Counter())


def _count(columns: list[str], files: list[tuple[int, str]]) -> Counter[tuple[Any, ...]]:
    return sum((counted(read_columns(path, columns)) for _, path in files), Counter())


def _by_times_solved(solve_rates: Counter[tuple[str, float]], rollouts: int) -> dict[str, list[int]]:
    """For each level, how many problems were solved never, once, and so on."""
    problems = {level: [0] * (rollouts + 1) for level in ("single", "composed")}
    for (level, rate), count in solve_rates.items():
        problems[level][round(rate * rollouts)] += count
    return problems


class _Example(NamedTuple):
    row: Row
    caption: str
    objects: list[Columns]  # those asked about come first
    object_count: int
    singles: list[Columns]
    composed: Columns | None
    traces: list[Columns]  # one of each kind, with what the thinker `added`
    pair: Columns | None


def _fetch_examples(runner: Runner, output: str, manifest: Manifest, images: Sequence[Row]) -> list[_Example]:
    files = [
        {name: file for name, table in manifest.tables.items() for file in table.files if file.endswith(f"/{row.file}")}
        for row in images
    ]
    return list(runner.map("report examples", partial(_example, output), images, files))


def _example(output: str, row: Row, files: dict[str, str]) -> _Example:
    def rows_of(table: str) -> list[Columns]:
        return rows_with_ids(f"{output}/{files[table]}", [row.id], key="image_id") if table in files else []

    (image,) = rows_with_ids(f"{output}/{files['signals']}", [row.id], ["caption", "objects"])
    problems = {problem["id"]: problem for table in PROBLEM_TABLES for problem in rows_of(table)}
    singles = [problem for problem in problems.values() if problem["level"] == "single"]
    asked = [problem["object"] for problem in singles]
    objects = sorted(image["objects"], key=lambda object: object not in asked)
    composed = next((problem for problem in problems.values() if problem["level"] == "composed"), None)
    # An image's composed problems come last, so theirs are the ones that stay here.
    traces = {trace["kind"]: trace for trace in rows_of("kept")}
    pairs = rows_of("preferences")
    return _Example(
        row,
        shortened(image["caption"], _MAX_CHARS),
        objects[:_MAX_BOXES],
        len(objects),
        singles[:_MAX_QUESTIONS],
        composed,
        [_in_parts(traces[kind]) for kind in sorted(traces, reverse=True)],
        _as_texts(pairs[0]) if pairs else None,
    )


def _in_parts(trace: Columns) -> Columns:
    rest = trace["think"][len(trace["short"]) :]
    added = rest[rest.index(trace["cue"]) + len(trace["cue"]) :]
    return trace | {"short": _ends(trace["short"]), "added": _ends(added)}


def _as_texts(pair: Columns) -> Columns:
    return pair | {side: _ends(pair[side][0]["content"]) for side in ("chosen", "rejected")}


def _ends(text: str) -> str:
    """A chain of thought is judged by where it ends, so its middle gives way."""
    half = _MAX_CHARS // 2
    return text if len(text) <= _MAX_CHARS else f"{text[:half]} […] {text[-half:]}"


def _fetch_texts(runner: Runner, output: str, manifest: Manifest, cards: Sequence[Row]) -> dict[str, str]:
    """By id, for each card and for the question that it repeats, which is in the same file."""
    ids = [(row.file, id) for row in cards for id in (row.id, row.duplicate_of) if id]
    wanted = [(table, file, id) for table in (*PROBLEM_TABLES, "kept", "rejected") for file, id in ids]
    return fetch_rows(runner, output, manifest, wanted, ("id", "question", "excerpt"), _text)


def _text(row: Columns) -> str:
    return shortened(row.get("question") or row.get("excerpt") or "", _MAX_CHARS)
