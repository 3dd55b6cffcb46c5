"""The rows that documents, pages and questions give in each table."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jori.infra.hashing import fingerprint
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.conversation import exchange, page_label
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.data.prompts import fill_one_of
from jori.tasks.engine.rules import Reasons, Verdict
from jori.tasks.recipes.pdf.chunks import chunk_id, page_id
from jori.tasks.recipes.pdf.records import Document, Outcome, Page, Topic
from jori.tasks.recipes.pdf.setup import Setup

Row = tuple[str, dict[str, Any]]  # its table, and its columns


def verdict_rows(
    id: str, unit: str, document: Document, pages: Sequence[Page], verdict: Verdict | None, **signals: Any
) -> Iterator[Row]:
    """In `signals`, and in `rejected` if there is a verdict."""
    place = {"id": id, "source_file": document.source_file, "source_row": pages[0].number if pages else 1}
    place |= verdict.model_dump() if verdict else {"stage": None, "reason": None}
    shown = {"pages": [page.number for page in pages], "images": list(map(_image, pages))}
    yield "signals", place | shown | signals | {"unit": unit, "document": document.id}
    if verdict:
        texts = [page.markdown for page in pages if page.markdown]
        yield "rejected", place | {"excerpt": default_excerpt(texts) if texts else None}


def _image(page: Page) -> dict[str, Any]:
    hash = page.image and page.image.rpartition("/")[2].partition(".")[0]
    problem = page.verdict and page.verdict.reason
    return {"location": page.image, "hash": hash, "width": page.width, "height": page.height, "problem": problem}


def count_rows(signals: Iterable[dict[str, Any]]) -> dict[str, Reasons]:
    """A page with Markdown has no row of its own there."""
    reasons: dict[str, Reasons] = defaultdict(Counter)
    for row in signals:
        reasons[row["unit"]][row["stage"], row["reason"]] += 1
        if row["unit"] == "documents":
            reasons["pages"][None, None] += sum(image["problem"] is None for image in row["images"])
    return reasons


def document_rows(setup: Setup, document: Document) -> Iterator[Row]:
    share = document.unread_share
    yield from verdict_rows(document.id, "documents", document, document.pages, document.verdict, unread_share=share)
    for page in document.pages:
        id = page_id(document.id, page.number)
        if page.verdict:
            yield from verdict_rows(id, "pages", document, [page], page.verdict)
        elif not document.verdict:
            instruction = fill_one_of(
                setup.prompts, "instructions", document.language, int(fingerprint(page.image), 16)
            )
            yield (
                "pages",
                page.model_dump(include={"markdown", "method", "rotation"})
                | {
                    "id": id,
                    "messages": exchange([IMAGE_MARK], instruction, page.markdown or ""),
                    "images": [page.image],
                    "document": document.id,
                    "page": page.number,
                    "reader": setup.roles["reader"].name if page.method == "reader" else None,
                },
            )
    if not document.verdict:
        described = document.metadata.model_dump() if document.metadata else {}
        yield (
            "documents",
            document.model_dump(include={"id", "source_file", "language"})
            | described
            | {
                "page_count": len(document.pages),
                "images": [None if page.verdict else page.image for page in document.pages],
            },
        )


def question_row(setup: Setup, id: str, document: Document, outcome: Outcome, shown: Sequence[Page]) -> dict[str, Any]:
    passed = outcome.attempts[-1]
    marks = [line for page in shown for line in (page_label(page.number, document.language), IMAGE_MARK)]
    return passed.model_dump() | {
        "id": id,
        "messages": exchange(marks, passed.question or "", passed.answer or ""),
        "images": [page.image for page in shown],
        "document": document.id,
        "source_file": document.source_file,
        "pages": outcome.pages,
        "language": document.language,
        "writer": setup.roles["writer"].name,
        "verifier": setup.roles["verifier"].name,
    }


def question_signals(outcome: Outcome) -> dict[str, Any]:
    confidence = outcome.attempts[-1].confidence if outcome.attempts else None
    return {"confidence": confidence, "attempts": [attempt.model_dump() for attempt in outcome.attempts]}


def chunk_rows(setup: Setup, document: Document, settled: list[tuple[Topic, Outcome]]) -> Iterator[Row]:
    for topic, outcome in settled:
        id, pages = chunk_id(document, outcome.pages), document.at(outcome.pages)
        score = outcome.label if topic.needs_label else topic.edu_score
        scored_by = None if score is None else "writer" if topic.needs_label else "scorer"
        yield (
            "chunks",
            {"id": id, "document": document.id, "pages": outcome.pages, "edu_score": score, "scored_by": scored_by},
        )
        yield from verdict_rows(
            id, "chunks", document, pages, outcome.verdict, edu_score=score, **question_signals(outcome)
        )
        if not outcome.verdict:
            yield "kept", question_row(setup, id, document, outcome, pages)
