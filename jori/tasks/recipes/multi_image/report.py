"""The report of the multi-image flow, from a version's tables alone."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest, Table
from jori.schemas.multi_image import METHODS
from jori.tasks.engine.report.fetch import fetch_rows, shortened
from jori.tasks.engine.report.images import make_thumbnails
from jori.tasks.engine.report.page import render_report
from jori.tasks.engine.report.summary import Picture, Row, Stretch, Summary, Survey, summarise
from jori.tasks.recipes.multi_image import guessers
from jori.tasks.recipes.multi_image.reading import TWIN_SUFFIX

_OF_A_METHOD, _OF_A_REASON = 4, 3
_MOST_PICTURES, _MOST_CHARS = 8, 1500
_LATER_STAGES = ("images", "twin", "verify")


class Side(NamedTuple):
    """One of a pair, cut down to the turn that its twin asks."""

    id: str
    question: str
    answer: str | None
    pictures: list[Picture]
    images: int
    signals: dict[str, Any]


def _look(stretch: Stretch) -> None:
    twins, kept = stretch.table["twin"].to_numpy(), stretch.where("stage", None)
    made = stretch.table.select(["method", "stage", "language"]).filter(twins).to_pydict()
    stretch.summary.tallies["methods"] = Counter(zip(made["method"], made["stage"], strict=True))
    stretch.summary.tallies["languages"] = Counter(zip(*made.values(), strict=True))
    stretch.summary.tallies["hits"] = guessers.expected_hits(stretch.table)
    for method in METHODS:
        among = twins & kept & stretch.where("method", method)
        stretch.choose(("kept", method), _OF_A_METHOD, among, scores=stretch.luck)
    for stage in _LATER_STAGES:
        stretch.choose_by_reason(stage, _OF_A_REASON, stage)


def summarise_signals(runner: Runner, output: str, signals: Table) -> Summary:
    return summarise(runner, output, signals, (), Survey(_look, ("twin", "method", "language", *guessers.COLUMNS)))


def write_report(runner: Runner, output: str, manifest: Manifest, summary: Summary) -> None:
    reasons = {stage.name: stage.reasons for stage in manifest.stages}
    rejected = {
        name: {reason: summary.shown(name, reason) for reason in reasons.get(name, ())} for name in _LATER_STAGES
    }
    kept = {method: rows for method in METHODS if (rows := summary.shown("kept", method))}
    twins = [row for rows in (*kept.values(), *rejected["verify"].values()) for row in rows]
    pairs = _pairs(runner, output, manifest, twins)
    unmade = [("rejected", row.file, row.id) for rows in rejected["twin"].values() for row in rows]
    render_report(
        output,
        manifest,
        (),
        summary,
        Path(__file__).with_name("report.html.jinja"),
        tallies=summary.tallies,
        methods=METHODS,
        guessers=guessers.GUESSERS,
        margin=guessers.MARGIN,
        examples=kept,
        rejected=rejected,
        pairs=pairs,
        excerpts=fetch_rows(runner, output, manifest, unmade, ("id", "excerpt")),
        thumbnails=make_thumbnails(runner, output, [side.pictures for pair in pairs.values() for side in pair]),
    )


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
        answer = answer and shortened(answer, _MOST_CHARS)
        return Side(id, shortened(question, _MOST_CHARS), answer, pictures, len(images), signals[id])

    return {row.id: (side(signals[row.id]["counterpart"], signals[row.id]["turn"]), side(row.id, 1)) for row in twins}
