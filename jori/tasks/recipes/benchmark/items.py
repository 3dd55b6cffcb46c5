"""What the benchmark flow does with a document that stays: short-answer items of each type, for people to review."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from pydantic import BaseModel

from jori.infra.hashing import fingerprint
from jori.infra.models.service import BadReply
from jori.schemas.manifest import released_traits
from jori.schemas.pdf import QUESTION_TYPES, BenchmarkSettings
from jori.schemas.tables import REJECTED
from jori.tasks.data.prompts import fill
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import TableSpec
from jori.tasks.recipes.benchmark.reviews import Review, standing
from jori.tasks.recipes.pdf.answering import Questioning
from jori.tasks.recipes.pdf.chunks import chunk_id, chunks_of
from jori.tasks.recipes.pdf.questions import Sitting, kind_of
from jori.tasks.recipes.pdf.records import Attempt, Document, Outcome, Topic
from jori.tasks.recipes.pdf.rows import Row, question_row, question_signals, verdict_rows
from jori.tasks.recipes.pdf.setup import Setup
from jori.tasks.recipes.pdf.tables import ITEMS, PAGES, PDF_DOCUMENTS, PDF_SIGNALS

_TABLES = {
    "kept": ITEMS,
    "rejected": REJECTED,
    "signals": PDF_SIGNALS,
    "documents": PDF_DOCUMENTS,
    "pages": PAGES,
    "items": ITEMS,
}
TABLES = {name: TableSpec(schema, released_traits("benchmark", name)) for name, schema in _TABLES.items()}
# What a chunk should have for a question of this type.
_WANTS = {
    "table_or_figure": re.compile(r"^\||<table|!\[", re.MULTILINE),
    "list_or_count": re.compile(r"^(?:[-*] |\d+[.)] |\|)", re.MULTILINE),
    "calculation": re.compile(r"\d[,.]\d|\d ?%"),
}
_LONGEST_ANSWER = 200  # exact match and ANLS mean nothing for prose


class Item(BaseModel):
    possible: bool = True
    question: str
    answer: str


def item_questioning(run: Run[BenchmarkSettings], setup: Setup, reviews: Mapping[str, list[Review]]) -> Questioning:
    return Questioning(
        partial(item_topics, run.settings), write_item, partial(item_rows, setup, reviews), "items", _TABLES
    )


def item_topics(settings: BenchmarkSettings, document: Document) -> list[Topic]:
    """Each type starts at another chunk, so that the items spread over the document."""
    chunks = chunks_of(document, settings.chunks.max_pages)
    offset = int(fingerprint(document.written_pages[0].image), 16)
    topics = []
    for place, type in enumerate(QUESTION_TYPES):
        start = (offset + place * max(len(chunks) // len(QUESTION_TYPES), 1)) % len(chunks)
        in_turn = sorted(chunks[start:] + chunks[:start], key=partial(_lacks, document, type))
        topics += [Topic(pages, type) for pages in in_turn[: settings.items.per_type] if type in settings.items.types]
    return topics


def _lacks(document: Document, type: str, pages: list[int]) -> bool:
    return type in _WANTS and not any(_WANTS[type].search(page.markdown or "") for page in document.at(pages))


async def write_item(sitting: Sitting, topic: Topic) -> list[Outcome]:
    type, shown, detail = str(topic.type), sitting.shown(topic.pages), None
    attempt = Attempt(kind=kind_of(type), type=type)
    wanted = fill(sitting.setup.prompts, f"item_{type}", sitting.document.language)
    try:
        request = sitting.to_write(shown, topic.pages, "item", wanted=wanted)
        item = await sitting.client.ask_for(sitting.bill, "writer", request, Item)
        if not (item.possible and item.question.strip() and item.answer.strip()):
            raise BadReply("not_possible", "The writer finds nothing in these pages for a question of this type.")
        attempt.question, attempt.answer = nfc(item.question.strip()), nfc(item.answer.strip())
        if len(attempt.answer) > _LONGEST_ANSWER:
            raise BadReply("long_answer", f"An answer of over {_LONGEST_ANSWER} characters cannot be scored.")
        attempt = await sitting.verify(shown, topic.pages, attempt)
        attempt.problem = attempt.problem or needs_its_chunk(attempt)
    except BadReply as bad:
        attempt.problem, detail = bad.reason, bad.detail
    verdict = sitting.failure(attempt, detail) if attempt.problem else None
    return [Outcome(pages=topic.pages, attempts=[attempt], verdict=verdict)]


def needs_its_chunk(verified: Attempt) -> str | None:
    """An item is asked with its whole document."""
    return None if verified.standalone else "not_standalone"


def item_rows(
    setup: Setup, reviews: Mapping[str, list[Review]], document: Document, settled: list[tuple[Topic, Outcome]]
) -> Iterator[Row]:
    shown = [page for page in document.pages if not page.verdict]
    asked: dict[str, str] = {}
    for topic, outcome in settled:
        id, attempt, verdict = (
            f"{chunk_id(document, outcome.pages)}&type={topic.type}",
            outcome.attempts[-1],
            outcome.verdict,
        )
        if not verdict and (first := asked.setdefault(" ".join(str(attempt.question).casefold().split()), id)) != id:
            verdict = Verdict(stage="questions", reason="repeated", detail=f"{first} asks the same.")
        if not verdict:
            key = fingerprint(attempt.question, attempt.answer, [page.image for page in shown])
            own = reviews.get(key, [])
            row = question_row(setup, id, document, outcome, shown) | {
                "image_pages": [page.number for page in shown],
                "review_key": key,
                "accepted_by": [review.reviewer for review in own if review.accepted],
                "rejected_by": [review.reviewer for review in own if not review.accepted],
            }
            yield "items", row
            if not (verdict := _reviewed(own)):
                yield "kept", row
        yield from verdict_rows(id, "items", document, document.at(outcome.pages), verdict, **question_signals(outcome))


def _reviewed(reviews: Sequence[Review]) -> Verdict | None:
    if (state := standing(reviews)) == "rejected":
        notes = [f"{review.reviewer}: {review.note or 'rejected'}" for review in reviews if not review.accepted]
        return Verdict(stage="review", reason="reviewer_rejected", detail="; ".join(notes))
    if state == "pending":
        return Verdict(stage="review", reason="awaiting_review", detail=f"{len(reviews)} of two reviewers accepted it.")
    return None
