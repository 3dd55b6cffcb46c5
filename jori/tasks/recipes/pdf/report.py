"""The report of the pdf and benchmark flows, from a version's tables alone."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from markdown_it import MarkdownIt
from markupsafe import Markup

from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import QUESTION_TYPES
from jori.tasks.engine.report.fetch import duplicate_pairs, fetch_rows, shortened
from jori.tasks.engine.report.images import READABLE, make_thumbnails
from jori.tasks.engine.report.summary import Picture, Row, SignalsBatch, SummarySpec, summarise
from jori.tasks.engine.rules import PLUGIN_STAGE
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.records import KINDS, page_id

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report

PAGES_SHOWN = 16
_SHOWN_PER_KIND, _SHOWN_PER_TYPE = dict.fromkeys(KINDS, 4) | {"reasoning": 8}, 2
_SHOWN_PER_REASON = {
    "pii": 20,
    "pages": 4,
    "markdown": 4,
    "exclude": 4,
    "edu": 2,
    "questions": 2,
    "review": 2,
    PLUGIN_STAGE: 2,
}
_TALLIED = ("kind", "type", "difficulty", "trace")


def _collect(batch: SignalsBatch) -> None:
    staying = batch.where("unit", "documents") & batch.where("stage", None)
    batch.choose(("documents", ""), PAGES_SHOWN, staying)
    for stage, size in _SHOWN_PER_REASON.items():
        batch.choose_by_reason(stage, size, stage)

    # A row that reviewers or a plugin's signal stopped has passed the verifier.
    by_plugin = batch.where("stage", PLUGIN_STAGE)
    questions, items = batch.where("unit", "questions"), batch.where("unit", "items")
    verified = (questions | items) & (batch.where("stage", None) | batch.where("stage", "review") | by_plugin)
    attempts = batch.table["attempts"].filter(verified).combine_chunks()
    last = attempts.flatten().take(np.cumsum(pc.list_value_length(attempts).to_numpy()) - 1)
    for name in _TALLIED:
        batch.summary.tallies[name] = Counter(last.field(name).to_pylist())
    reasons = pc.if_else(by_plugin, None, batch.table["reason"]).filter(verified).to_pylist()
    batch.summary.tallies["standing"] = Counter(zip(last.field("type").to_pylist(), reasons, strict=True))

    def having(name: str, value: str) -> np.ndarray:
        found = verified.copy()
        found[verified] = pc.equal(last.field(name), value).to_numpy(zero_copy_only=False)
        return found & ~by_plugin

    for kind, size in _SHOWN_PER_KIND.items():
        batch.choose(("verified", kind), size, questions & having("kind", kind))
    items = items & ~batch.where("reason", "reviewer_rejected")
    for type in QUESTION_TYPES:
        batch.choose(("verified", type), _SHOWN_PER_TYPE, items & having("type", type))


_SUMMARY = SummarySpec(
    _collect, ("unit", *(f"attempts.list.element.{name}" for name in _TALLIED)), spread_over="document"
)


# Raw HTML, links and images stay text.
_INERT = MarkdownIt("js-default", {"html": False, "breaks": True}).disable(["link", "image", "autolink", "reference"])
_MAX_HTML_CHARS = 40_000  # a short text can spell a table of very many empty cells


def rendered(markdown: str) -> Markup | None:
    """A model's Markdown as HTML that cannot run, load or link to anything."""
    html = _INERT.render(markdown)
    return Markup(html) if len(html) <= _MAX_HTML_CHARS else None


_MARKDOWN_CHARS, _EXCERPT_CHARS, _REPLY_CHARS = 8000, 300, 1500
_PICTURES_PER_EXAMPLE = 4


class Example(NamedTuple):
    """A row of the signals table in full."""

    document: str
    pictures: dict[int, Picture]  # by page number
    attempts: list[dict[str, Any]]
    excerpt: str = ""

    @property
    def opening(self) -> dict[int, Picture]:
        return dict(itertools.islice(self.pictures.items(), _PICTURES_PER_EXAMPLE))

    @property
    def evidence(self) -> dict[int, Picture]:
        """What the verifier names for the last question; failing that, what it was shown."""
        named = (self.attempts[-1]["evidence_pages"] if self.attempts else None) or ()
        pictures = {page: self.pictures[page] for page in named if page in self.pictures}
        return self._replace(pictures=pictures or self.pictures).opening


class ReadPage(NamedTuple):
    id: str
    number: int
    picture: Picture
    method: str
    rotation: int
    markdown: str
    html: Markup | None


def fetch_examples(runner: Runner, output: str, manifest: Manifest, rows: Sequence[Row]) -> dict[str, Example]:
    files = {row.id: row.file for row in rows}
    wanted = [("signals", file, id) for id, file in files.items()]
    examples: dict[str, Example] = fetch_rows(runner, output, manifest, wanted, digest=_example)
    # A rejected row has an excerpt, and the others have the Markdown of their first page.
    sources = {
        row.id: ("rejected", row.file, row.id)
        if row.stage
        else ("pages", row.file, page_id(examples[row.id].document, min(examples[row.id].pictures)))
        for row in rows
    }
    excerpts = fetch_rows(runner, output, manifest, sources.values(), ("id", "excerpt", "markdown"), _excerpt)
    return {id: example._replace(excerpt=excerpts.get(sources[id][2], "")) for id, example in examples.items()}


def _example(row: dict[str, Any]) -> Example:
    pictures = dict(zip(row["pages"], map(Picture.of, row["images"]), strict=True))
    attempts = [
        {name: shortened(value, _REPLY_CHARS) if isinstance(value, str) else value for name, value in attempt.items()}
        for attempt in row["attempts"] or ()
    ]
    return Example(row["document"], {page: picture for page, picture in pictures.items() if picture.location}, attempts)


def _excerpt(row: dict[str, Any]) -> str:
    return row.get("excerpt") or shortened(row.get("markdown") or "", _EXCERPT_CHARS)


def sample_pages(
    runner: Runner, output: str, manifest: Manifest, documents: Sequence[Row], examples: dict[str, Example]
) -> list[ReadPage]:
    """Every document gives one page before any gives a second, and blank pages only fill what is left."""
    candidates = [_candidate_pages(examples[row.id]) for row in documents]
    wanted = [("pages", row.file, id) for row, numbers in zip(documents, candidates, strict=True) for id in numbers]
    found = fetch_rows(runner, output, manifest, wanted, ("id", "method"))
    ranks = [
        (found[id]["method"] == "blank", turn, row.id, numbers[id], row.file)
        for row, numbers in zip(documents, candidates, strict=True)
        for turn, id in enumerate(sorted(numbers, key=lambda id: found[id]["method"] == "blank"))
    ]
    chosen = sorted(rank[2:] for rank in sorted(ranks)[:PAGES_SHOWN])
    wanted = [("pages", file, page_id(document, number)) for document, number, file in chosen]
    rows = fetch_rows(runner, output, manifest, wanted, ("id", "document", "page", "method", "rotation", "markdown"))
    return [_read_page(rows[id], examples) for _, _, id in wanted]


def _candidate_pages(document: Example) -> dict[str, int]:
    """The ids and numbers of as many of its read pages as could be needed, in an order that looks random."""
    read = {
        page_id(document.document, page): page for page, picture in document.pictures.items() if not picture.problem
    }
    return {id: read[id] for id in sorted(read, key=fingerprint)[:PAGES_SHOWN]}


def _read_page(row: dict[str, Any], examples: dict[str, Example]) -> ReadPage:
    picture, text = examples[row["document"]].pictures[row["page"]], shortened(row["markdown"], _MARKDOWN_CHARS)
    return ReadPage(row["id"], row["page"], picture, row["method"], row["rotation"], text, rendered(text))


def documents_report(run: Run, manifest: Manifest) -> "Report":
    from jori.tasks.engine.report.page import Report, nearest_rows  # workers need no Jinja

    runner, output, rules = run.runner, run.output, run.recipe.rules()
    summary = summarise(runner, output, manifest.tables["signals"], rules, _SUMMARY)
    # An item that awaits review is shown with its type, and a low score with its threshold.
    rejected = {
        stage.name: {
            reason: summary.shown(stage.name, reason)
            for reason in stage.reasons
            if (stage.name, reason) not in (("review", "awaiting_review"), ("edu", "low_score"))
        }
        for stage in manifest.stages
    }

    def rejected_at(*stages: str) -> list[Row]:
        return [row for stage in stages for rows in rejected.get(stage, {}).values() for row in rows]

    names = (*KINDS, *QUESTION_TYPES)
    verified = {name: rows for name in names if (rows := summary.shown("verified", name))}
    questions = [row for rows in verified.values() for row in rows] + rejected_at("questions", "review", PLUGIN_STAGE)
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
        "kinds": KINDS,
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
