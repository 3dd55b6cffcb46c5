"""Drafts a PDF test set over eight question types, and keeps the items that two reviewers accept."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import pyarrow as pa
from pydantic import BaseModel

from jori.infra.hashing import fingerprint
from jori.infra.models.service import BadReply
from jori.schemas.manifest import TableTraits, Usage
from jori.schemas.pdf import QUESTION_TYPES, BasicType, BenchmarkSettings
from jori.schemas.tables import REJECTED, extended
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.tables import TableSpec
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.benchmark.reviews import Review, read_reviews, standing
from jori.tasks.recipes.pdf.recipe import ABOUT_DOCUMENTS, DOCUMENT_STAGES, DocumentRecipe
from jori.tasks.recipes.pdf.records import Attempt, Document, Outcome, Topic
from jori.tasks.recipes.pdf.replies import ModelReplies, Replies, StoredReplies, take_draft
from jori.tasks.recipes.pdf.tables import (
    PAGES,
    PDF_DOCUMENTS,
    PDF_SIGNALS,
    QUESTIONS,
    Row,
    question_row,
    question_signals,
    verdict_rows,
    without_rows,
)

# `messages` and `images` of an item cover its whole document, and `pages` is the chunk that it was written from.
# Reviews go by `review_key`, which changes with the question, the answer or the pages.
ITEMS = extended(
    QUESTIONS,
    image_pages=pa.list_(pa.int32()),
    review_key=pa.string(),
    accepted_by=pa.list_(pa.string()),
    rejected_by=pa.list_(pa.string()),
)
_TEST_RECORDS = TableTraits(test_only=True)
_TEST_PAGES = ABOUT_DOCUMENTS.model_copy(update={"test_only": True})
_TEST_ITEMS = _TEST_PAGES.model_copy(update={"evaluation_layout": "pdf"})
# What a chunk should have for a question of this type.
_SUITABLE = {
    "table_or_figure": re.compile(r"^\||<table|!\[", re.MULTILINE),
    "list_or_count": re.compile(r"^(?:[-*] |\d+[.)] |\|)", re.MULTILINE),
    "calculation": re.compile(r"\d[,.]\d|\d ?%"),
}
_MAX_ANSWER_CHARS = 200  # exact match and ANLS mean nothing for prose


class Item(BaseModel):
    possible: bool = True
    question: str
    answer: str


class Benchmark(DocumentRecipe[BenchmarkSettings]):
    name = "benchmark"
    Settings = BenchmarkSettings
    stages = DOCUMENT_STAGES | {"questions": "items", "review": "items"}
    tables = {
        "kept": TableSpec(ITEMS, _TEST_ITEMS),
        "rejected": TableSpec(REJECTED, _TEST_RECORDS),
        "signals": TableSpec(PDF_SIGNALS, _TEST_RECORDS),
        "documents": TableSpec(PDF_DOCUMENTS, _TEST_RECORDS),
        "pages": TableSpec(PAGES, _TEST_PAGES),
        "items": TableSpec(ITEMS, _TEST_ITEMS),
    }
    unknowns = {
        "new": "Documents that now stay, but were never asked about: {:,}. Their items are counted as awaiting review."
    }
    reviews: Mapping[str, list[Review]] = {}  # by review key

    def load_other_inputs(self, output: str) -> Any:
        self.reviews = read_reviews(output)
        return self.reviews

    def topics(self, document: Document, stored: StoredReplies | None = None) -> list[Topic]:
        """Each type starts at another chunk, so that the items spread over the document."""
        chunks, wanted = document.chunks(self.settings.chunks.max_pages), self.settings.items
        offset = int(fingerprint(document.written_pages[0].image), 16)
        topics = []
        for index, type in enumerate(QUESTION_TYPES):
            start = (offset + index * max(len(chunks) // len(QUESTION_TYPES), 1)) % len(chunks)
            in_turn = sorted(chunks[start:] + chunks[:start], key=partial(_is_unsuitable, document, type))
            topics += [Topic(pages, type) for pages in in_turn[: wanted.per_type] if type in wanted.types]
        return topics

    async def ask(self, replies: Replies, topic: Topic) -> list[Outcome]:
        attempt = Attempt(kind="basic" if topic.type in get_args(BasicType) else "reasoning", type=topic.type)
        verdict = await self.try_question(replies, attempt, topic.pages)
        return [Outcome(pages=topic.pages, attempts=[attempt], verdict=verdict)]

    async def write_question(
        self, models: ModelReplies, attempt: Attempt, pages: list[int], earlier: Sequence[Attempt]
    ) -> None:
        wanted = models.prompt(f"item_{attempt.type}")
        take_draft(attempt, await models.ask_writer(pages, ["item"], Item, wanted=wanted))
        if len(str(attempt.answer)) > _MAX_ANSWER_CHARS:
            raise BadReply("long_answer", f"An answer of over {_MAX_ANSWER_CHARS} characters cannot be scored.")

    def problem_of(self, verified: Attempt, pages: list[int]) -> str | None:
        """An item is asked with its whole document."""
        return super().problem_of(verified, pages) or (None if verified.standalone else "not_standalone")

    def question_rows(self, document: Document, outcomes: Iterable[tuple[Topic, Outcome]]) -> Iterator[Row]:
        shown = document.read_pages
        asked: dict[str, str] = {}
        for topic, outcome in outcomes:
            id = f"{document.chunk_id(outcome.pages)}&type={topic.type}"
            attempt, verdict = outcome.last, outcome.verdict
            if not verdict and (first := asked.setdefault(attempt.wording, id)) != id:
                verdict = Verdict(stage="questions", reason="repeated", detail=f"{first} asks the same.")
            if not verdict:
                key = fingerprint(attempt.question, attempt.answer, [page.image for page in shown])
                reviews = self.reviews.get(key, [])
                row = question_row(self, id, document, outcome, shown) | {
                    "image_pages": [page.number for page in shown],
                    "review_key": key,
                    "accepted_by": [review.reviewer for review in reviews if review.accepted],
                    "rejected_by": [review.reviewer for review in reviews if not review.accepted],
                }
                yield "items", row
                if not (verdict := _review_verdict(reviews)):
                    yield "kept", row
            pages = document.at(outcome.pages)
            yield from verdict_rows(id, "items", document, pages, verdict, **question_signals(outcome))

    def usage_factor(self, usage: Usage, by_documents: float, by_pages: float) -> float:
        return by_pages if usage.purpose == "markdown" else by_documents

    def forecast(self, forecast: Forecast) -> None:
        self.load_other_inputs(forecast.output)
        super().forecast(forecast)

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        """An evaluation of unreviewed items reads `items`."""
        return without_rows(tables, "items", rejected)


def _is_unsuitable(document: Document, type: str, pages: list[int]) -> bool:
    return type in _SUITABLE and not any(_SUITABLE[type].search(page.markdown or "") for page in document.at(pages))


def _review_verdict(reviews: Sequence[Review]) -> Verdict | None:
    if (state := standing(reviews)) == "rejected":
        notes = [f"{review.reviewer}: {review.note or 'rejected'}" for review in reviews if not review.accepted]
        return Verdict(stage="review", reason="reviewer_rejected", detail="; ".join(notes))
    if state == "pending":
        return Verdict(stage="review", reason="awaiting_review", detail=f"{len(reviews)} of two reviewers accepted it.")
    return None
