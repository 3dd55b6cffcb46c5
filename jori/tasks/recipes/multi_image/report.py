"""The report of the multi-image flow, and whether the options of its questions give the answers away."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.runner import Runner, by_turns
from jori.schemas.manifest import Manifest
from jori.schemas.multi_image import METHODS
from jori.tasks.engine.report.fetch import fetch_rows, without_middle
from jori.tasks.engine.report.images import SMALL, make_thumbnails
from jori.tasks.engine.report.page import Report
from jori.tasks.engine.report.summary import Picture, Row, SignalsBatch, SummarySpec, summarise
from jori.tasks.engine.run import Run
from jori.tasks.recipes.multi_image.rows import TWIN_SUFFIX

_OPTION_COLUMNS = ("options", "right_option", "none_option", "shortened")
MARGIN = 0.05
_DEVIATIONS = 4  # among a few hundred questions, chance alone can pass the margin
GUESSERS = (
    'Pick "none" when it is offered',
    "Always the last option",
    "Always the first option",
    "Pick nothing when the list is one short",
)


def expected_hits(signals: pa.Table) -> Counter[str]:
    """How well each guesser does from the options alone, besides `questions` and `chance`.

    Where its rule says nothing, a guesser picks at random.
    """
    table = signals.filter(pc.and_(signals["options"].is_valid(), signals["stage"].is_null()))
    count, right, none = (table[name].fill_null(0).to_numpy() for name in _OPTION_COLUMNS[:3])
    at_random = (right > 0) / count
    hits = (
        np.where(none > 0, right == none, at_random),
        right == count,
        right == 1,
        np.where(table["shortened"].to_numpy() & (none == 0), right == 0, at_random),
    )
    sums = {name: counts.sum() for name, counts in zip(GUESSERS, hits, strict=True)} | {"chance": (1 / count).sum()}
    return Counter({name: float(counts) for name, counts in sums.items()} | {"questions": len(table)})


def warnings_about(hits: Mapping[str, float]) -> list[str]:
    questions = hits["questions"]
    return [
        f"The options give answers away: the rule '{name}' scores {hits[name] / questions:.1%}, and chance is "
        f"{hits['chance'] / questions:.1%}. Lower share, and leave options.shuffle and options.disguise on."
        for name in GUESSERS
        if hits[name] > hits["chance"] + max(MARGIN * questions, _DEVIATIONS * hits["chance"] ** 0.5)
    ]


_PER_METHOD, _PER_REASON = 4, 3
_MOST_PICTURES, _MOST_CHARS = 64, 4500
_THUMBNAILS = SMALL._replace(showings=400)  # a pair shows most pictures twice
_LATER_STAGES = ("images", "twin", "verify")


class Side(NamedTuple):
    """One of a pair, cut down to the turn that its twin asks."""

    id: str
    question: str
    answer: str | None
    pictures: list[Picture]
    images: int
    signals: dict[str, Any]


def _collect(batch: SignalsBatch) -> None:
    twins, kept = batch.table["twin"].to_numpy(), batch.where("stage", None)
    made = batch.table.select(["method", "stage", "language"]).filter(twins).to_pydict()
    batch.summary.tallies["methods"] = Counter(zip(made["method"], made["stage"], strict=True))
    batch.summary.tallies["languages"] = Counter(zip(*made.values(), strict=True))
    batch.summary.tallies["hits"] = expected_hits(batch.table)
    for method in METHODS:
        among = twins & kept & batch.where("method", method)
        batch.choose(("kept", method), _PER_METHOD, among, scores=batch.random_order)
    for stage in _LATER_STAGES:
        batch.choose_by_reason(stage, _PER_REASON, stage)


def twins_report(run: Run, manifest: Manifest) -> Report:
    runner, output, columns = run.runner, run.output, ("twin", "method", "language", *_OPTION_COLUMNS)
    summary = summarise(runner, output, manifest.tables["signals"], (), SummarySpec(_collect, columns))
    run.warnings += [warning for warning in warnings_about(summary.tallies["hits"]) if warning not in run.warnings]
    reasons = {stage.name: stage.reasons for stage in manifest.stages}
    rejected = {
        name: {reason: summary.shown(name, reason) for reason in reasons.get(name, ())} for name in _LATER_STAGES
    }
    kept = {method: rows for method in METHODS if (rows := summary.shown("kept", method))}
    twins = list(by_turns([*kept.values(), *rejected["verify"].values()]))
    pairs = _pairs(runner, output, manifest, twins)
    unmade = [("rejected", row.file, row.id) for rows in rejected["twin"].values() for row in rows]
    values = {
        "tallies": summary.tallies,
        "methods": METHODS,
        "guessers": GUESSERS,
        "margin": MARGIN,
        "examples": kept,
        "rejected": rejected,
        "pairs": pairs,
        "excerpts": fetch_rows(runner, output, manifest, unmade, ("id", "excerpt")),
        "thumbnails": make_thumbnails(runner, output, _whole_pairs_first(pairs.values()), _THUMBNAILS),
    }
    return Report(Path(__file__).with_name("report.html.jinja"), summary, values)


def _whole_pairs_first(pairs: Iterable[tuple[Side, Side]]) -> list[list[Picture]]:
    """A twin can be judged only with all its images, so the budget goes to one pair after another."""
    return [[picture for pair in pairs for side in pair for picture in side.pictures]]


def _pairs(runner: Runner, output: str, manifest: Manifest, twins: list[Row]) -> dict[str, tuple[Side, Side]]:
    """By the twin's id. Both lie in files of one name."""
    ids = [(row.file, id) for row in twins for id in (row.id, row.id.removesuffix(TWIN_SUFFIX))]
    signals = fetch_rows(runner, output, manifest, [("signals", *place) for place in ids])
    wanted = [(table, *place) for table in ("kept", "rejected") for place in ids]
    texts = fetch_rows(runner, output, manifest, wanted, ("id", "messages", "excerpt"))

    def side(id: str, turn: int) -> Side:
        said = [message["content"] for message in texts[id].get("messages", ()) if message["role"] != "system"]
        question, answer = said[2 * turn - 2 : 2 * turn] or (texts[id]["excerpt"], None)
        images = signals[id]["images"]
        pictures = list(map(Picture.of, images[:_MOST_PICTURES]))
        answer = answer and without_middle(answer, _MOST_CHARS)
        return Side(id, without_middle(question, _MOST_CHARS), answer, pictures, len(images), signals[id])

    return {row.id: (side(signals[row.id]["counterpart"], signals[row.id]["turn"]), side(row.id, 1)) for row in twins}
