"""What the chosen documents, pages and questions say and show."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.engine.report.fetch import fetch_rows, find_rows, shortened
from jori.tasks.engine.report.summary import Picture, Row
from jori.tasks.recipes.pdf.chunks import page_id
from jori.tasks.recipes.pdf.report_markdown import rendered
from jori.tasks.recipes.pdf.report_survey import PAGES_SHOWN

_MARKDOWN_CHARS, _EXCERPT_CHARS, _SAID_CHARS = 8000, 300, 1500
_PICTURES_AN_EXAMPLE = 4


class Example(NamedTuple):
    """A row of the signals table in full."""

    document: str
    pictures: dict[int, Picture]  # by page number
    attempts: list[dict[str, Any]]
    excerpt: str = ""

    @property
    def opening(self) -> dict[int, Picture]:
        return dict(itertools.islice(self.pictures.items(), _PICTURES_AN_EXAMPLE))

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
    withheld = _withheld(runner, output, manifest, {one.document: files[id] for id, one in examples.items()})
    # A rejected row has an excerpt, and the others have the Markdown of their first page.
    sources = {
        row.id: ("rejected", row.file, row.id)
        if row.stage
        else ("pages", row.file, page_id(examples[row.id].document, min(examples[row.id].pictures)))
        for row in rows
    }
    excerpts = fetch_rows(runner, output, manifest, sources.values(), ("id", "excerpt", "markdown"), _excerpt)
    return {
        id: Example(one.document, {}, [])
        if one.document in withheld
        else one._replace(excerpt=excerpts.get(sources[id][2], ""))
        for id, one in examples.items()
    }


def _example(row: dict[str, Any]) -> Example:
    pictures = dict(zip(row["pages"], map(Picture.of, row["images"]), strict=True))
    attempts = [
        {name: shortened(value, _SAID_CHARS) if isinstance(value, str) else value for name, value in attempt.items()}
        for attempt in row["attempts"] or ()
    ]
    return Example(row["document"], {page: one for page, one in pictures.items() if one.location}, attempts)


def _excerpt(row: dict[str, Any]) -> str:
    return row.get("excerpt") or shortened(row.get("markdown") or "", _EXCERPT_CHARS)


def _withheld(runner: Runner, output: str, manifest: Manifest, files: dict[str, str]) -> set[str]:
    """Duplicates of a document in which the writer or the verifier went on to find personal data."""
    wanted = [("signals", file, id) for id, file in files.items()]
    documents = fetch_rows(runner, output, manifest, wanted, ("id", "duplicate_of"))
    copies = {id: row["duplicate_of"] for id, row in documents.items() if row["duplicate_of"]}
    originals = find_rows(runner, output, manifest.tables["signals"], set(copies.values()))
    return {id for id, original in copies.items() if originals[original].stage == "pii"}


def sample_pages(
    runner: Runner, output: str, manifest: Manifest, documents: Sequence[Row], examples: dict[str, Example]
) -> list[ReadPage]:
    """Every document gives one page before any gives a second, and blank pages only fill what is left."""
    drawn = [_drawn(examples[row.id]) for row in documents]
    wanted = [("pages", row.file, id) for row, own in zip(documents, drawn, strict=True) for id in own]
    found = fetch_rows(runner, output, manifest, wanted, ("id", "method"))
    ranks = [
        (found[id]["method"] == "blank", turn, row.id, own[id], row.file)
        for row, own in zip(documents, drawn, strict=True)
        for turn, id in enumerate(sorted(own, key=lambda id: found[id]["method"] == "blank"))
    ]
    chosen = sorted(rank[2:] for rank in sorted(ranks)[:PAGES_SHOWN])
    wanted = [("pages", file, page_id(document, number)) for document, number, file in chosen]
    rows = fetch_rows(runner, output, manifest, wanted, ("id", "document", "page", "method", "rotation", "markdown"))
    return [_read_page(rows[id], examples) for _, _, id in wanted]


def _drawn(document: Example) -> dict[str, int]:
    """The ids and numbers of as many of its read pages as could be needed, in an order that looks random."""
    read = {page_id(document.document, page): page for page, one in document.pictures.items() if not one.problem}
    return {id: read[id] for id in sorted(read, key=fingerprint)[:PAGES_SHOWN]}


def _read_page(row: dict[str, Any], examples: dict[str, Example]) -> ReadPage:
    picture, text = examples[row["document"]].pictures[row["page"]], shortened(row["markdown"], _MARKDOWN_CHARS)
    return ReadPage(row["id"], row["page"], picture, row["method"], row["rotation"], text, rendered(text))
