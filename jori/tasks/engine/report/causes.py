"""Rereads rejected examples from the source, to show the passages that broke the rule and not just the opening."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from jori.infra.runner import InProcess
from jori.schemas.manifest import Manifest
from jori.tasks.data.readers.formats import WARC_KINDS
from jori.tasks.data.readers.records import Part
from jori.tasks.data.readers.streams import compression
from jori.tasks.engine.report.fetch import fetch_rows, without_middle
from jori.tasks.engine.report.summary import Row
from jori.tasks.engine.reread import Span, StoredVersion
from jori.tasks.engine.run import Run

if TYPE_CHECKING:
    from jori.tasks.engine.recipe import Recipe

Passages = list[tuple[str, bool]]  # each with whether it is marked

SHOWN_CHARS = 3000
_OPENING_CHARS, _CONTEXT_CHARS = 120, 60
# So that a rerun stays quick, all examples together cost no more than reading this much plain JSON Lines.
_BUDGET_BYTES = 512 << 20
_PACKED_COST, _WARC_COST = 4, 40  # per stored byte
_MOST_SHARDS_TO_SEND = 10_000


def find_causes(run: Run, manifest: Manifest, rows: Iterable[Row]) -> dict[Row, Passages]:
    """For the first rejected rows that the budget allows."""
    parts = {name: part for part in run.source.parts for name in part.names}
    chosen, budget = [], _BUDGET_BYTES
    for row in dict.fromkeys(rows):
        if row.stage and (part := parts.get(row.source_file)) and (cost := _cost(part, run.chunk_bytes)) <= budget:
            chosen.append(row)
            budget -= cost
    if not chosen:
        return {}
    stored = StoredVersion(run.recipe, run.output, manifest)
    stored.source = run.source
    if run.lineage:
        stored.lineage = run.lineage
    # A worker has the kernels loaded already, which is worth more than sending it a short list of shards.
    runner = run.runner if len(parts) + len(stored.lineage.shards) <= _MOST_SHARDS_TO_SEND else InProcess()
    signals = fetch_rows(run.runner, run.output, manifest, [("signals", row.file, row.id) for row in chosen])
    (found,) = runner.map("report causes", partial(_reread, run.recipe, stored), [list(signals.values())])
    return {row: found[row.id] for row in chosen if row.id in found}


def _cost(part: Part, chunk_bytes: int) -> int:
    """A plain file is read from the row's chunk, and any other from its start."""
    size = part.size // len(part.files)
    if part.kind in WARC_KINDS:
        return size * _WARC_COST
    if compression(part.names[0]):
        return size * _PACKED_COST
    return min(size, chunk_bytes) if part.kind == "jsonl" else size


def _reread(recipe: "Recipe", stored: StoredVersion, rows: list[dict[str, Any]]) -> dict[str, Passages]:
    """Takes rows of the signals table."""
    signals = {(rule.stage, rule.reason): rule.signal for rule in recipe.rules()}
    found = {}
    for row in rows:
        with suppress(Exception):  # no example is worth a run, and its card then has the stored excerpt
            text, spans, signal = "", list[Span](), signals.get((row["stage"], row["reason"]))
            for label, piece, is_judged in _pieces(recipe.reread(stored, row)):
                text += "\n\n" * bool(text) + label
                marks = recipe.marks(stored, row, signal, piece) if signal and is_judged else ()
                spans += [(len(text) + start, len(text) + end) for start, end in marks]
                text += piece
            if text:
                found[row["id"]] = passages(text, spans)
    return found


def _pieces(content: Mapping[str, Any]) -> list[tuple[str, str, bool]]:
    """Each turn, or the whole document, with its label and whether the rules judge it."""
    if turns := content.get("messages"):
        return [(f"{turn['role']}: ", turn["content"], turn["role"] == "assistant") for turn in turns]
    return [("", "\n\n".join(filter(None, content.get("texts") or ())), True)]


def passages(text: str, spans: Sequence[Span]) -> Passages:
    """The opening, and the marked stretches with what is around them, up to about `SHOWN_CHARS`."""
    if not spans:
        return [(without_middle(text, SHOWN_CHARS), False)]
    shown: Passages = []
    place, room = 0, SHOWN_CHARS
    for start, end in sorted(spans):
        if room <= 0:
            break
        if end > place:
            gap, lead = text[place : max(start, place)], _CONTEXT_CHARS if shown else _OPENING_CHARS
            if len(gap) > lead + 2 * _CONTEXT_CHARS:
                gap = f"{gap[:lead]} […] {gap[-_CONTEXT_CHARS:]}"
            marked = without_middle(text[max(start, place) : end], SHOWN_CHARS // 2)
            if shown and gap == " ":  # neighbouring words make one mark
                shown[-1] = shown[-1][0] + gap + marked, True
            else:
                shown += [(gap, False), (marked, True)]
            place, room = end, room - len(gap) - len(marked)
    rest = text[place:]
    return [*shown, (rest if len(rest) <= 2 * _CONTEXT_CHARS else f"{rest[:_CONTEXT_CHARS]} […]", False)]
