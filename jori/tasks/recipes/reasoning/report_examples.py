"""The images that the reasoning flow's report shows in full, and the texts of its cards."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.engine.lookup import rows_with_ids
from jori.tasks.engine.report.fetch import fetch_rows, shortened
from jori.tasks.engine.report.summary import Row

Columns = dict[str, Any]
_MOST_BOXES, _MOST_QUESTIONS = 30, 10
_LONGEST_TEXT = 2400


class Example(NamedTuple):
    row: Row
    caption: str
    objects: list[Columns]  # those asked about come first
    object_count: int
    singles: list[Columns]
    composed: Columns | None  # with its `parts` as rows
    traces: list[Columns]  # one of each kind, with what the thinker `added`
    pair: Columns | None


def fetch_examples(runner: Runner, output: str, manifest: Manifest, images: Sequence[Row]) -> list[Example]:
    files = [
        {name: file for name, table in manifest.tables.items() for file in table.files if file.endswith(f"/{row.file}")}
        for row in images
    ]
    return list(runner.map("report examples", partial(_example, output), images, files))


def _example(output: str, row: Row, files: dict[str, str]) -> Example:
    def rows_of(table: str) -> list[Columns]:
        return rows_with_ids(f"{output}/{files[table]}", [row.id], key="image_id") if table in files else []

    (image,) = rows_with_ids(f"{output}/{files['signals']}", [row.id], ["caption", "objects"])
    problems = {one["id"]: one for one in rows_of("problems")}
    singles = [one for one in problems.values() if one["level"] == "single"]
    asked = [one["object"] for one in singles]
    objects = sorted(image["objects"], key=lambda one: one not in asked)
    composed = next((one for one in problems.values() if one["level"] == "composed"), None)
    if composed:
        # A part may have been rejected since, as too easy.
        composed = composed | {"parts": [problems.get(id, {"id": id}) for id in composed["parts"]]}
    # An image's composed problems come last, so theirs are the ones that stay here.
    traces = {one["kind"]: one for one in rows_of("kept")}
    pairs = rows_of("preferences")
    return Example(
        row,
        shortened(image["caption"], _LONGEST_TEXT),
        objects[:_MOST_BOXES],
        len(objects),
        singles[:_MOST_QUESTIONS],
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
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} […] {text[-half:]}"


def fetch_texts(runner: Runner, output: str, manifest: Manifest, cards: Sequence[Row]) -> dict[str, str]:
    """By id, for each card and for the question that it repeats, which is in the same file."""
    ids = [(row.file, id) for row in cards for id in (row.id, row.duplicate_of) if id]
    wanted = [(table, *place) for table in ("problems", "rejected") for place in ids]
    return fetch_rows(runner, output, manifest, wanted, ("id", "question", "excerpt"), _text)


def _text(row: Columns) -> str:
    return shortened(row.get("question") or row.get("excerpt") or "", _LONGEST_TEXT)
