"""The tables of the pdf and benchmark flows, and their rows. Pages count from 1, within their document."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jori.infra.hashing import fingerprint
from jori.schemas.conversations import CONVERSATIONS, IMAGE_MARK
from jori.schemas.tables import IMAGE, VERDICT, extended
from jori.tasks.data.conversations.conversation import exchange, page_label, without_marks
from jori.tasks.data.pii.record import default_excerpt
from jori.tasks.data.prompts import fill_one_of
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.records import Document, Outcome, Page, page_id

_WHOLE_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)\d{1,5}(?!\d|\.\d|%)")
_NUMBERS = pa.list_(pa.int32())

# `images` has one entry per page, null where a page was not read, and so not searched for personal data.
PDF_DOCUMENTS = pa.schema(
    {
        "id": pa.string(),
        "source_file": pa.string(),
        "page_count": pa.int32(),
        "language": pa.string(),
        "expected_reader": pa.string(),
        "domain": pa.string(),
        "author_expertise": pa.string(),
        "images": pa.list_(pa.string()),
    }
)
# `method` is reader, text_layer or blank. `rotation` is how far the image was turned clockwise before it was read.
PAGES = extended(
    CONVERSATIONS,
    document=pa.string(),
    page=pa.int32(),
    markdown=pa.string(),
    method=pa.string(),
    rotation=pa.int32(),
    reader=pa.string(),
)
# `scored_by` is writer or scorer.
CHUNKS = pa.schema(
    {
        "id": pa.string(),
        "document": pa.string(),
        "pages": _NUMBERS,
        "edu_score": pa.float64(),
        "scored_by": pa.string(),
    }
)

_QUESTION = {
    "kind": pa.string(),
    "type": pa.string(),
    "question": pa.string(),
    "answer": pa.string(),
    "solution": pa.string(),
    "correct": pa.bool_(),
    "evidence_pages": _NUMBERS,
    "confidence": pa.float64(),
    "difficulty": pa.string(),
    "standalone": pa.bool_(),
    "check": pa.string(),
}
# One question and its verdict, as far as it got. `problem` is null if it passed. `trace` is kept, or why `think`
# is not.
ATTEMPT = pa.struct(
    _QUESTION
    | {"number": pa.int32(), "solution_pages": _NUMBERS, "agrees": pa.bool_()}
    | dict.fromkeys(("problem", "think", "trace"), pa.string())
)
QUESTIONS = extended(
    CONVERSATIONS,
    document=pa.string(),
    source_file=pa.string(),
    pages=_NUMBERS,
    language=pa.string(),
    **_QUESTION,
    writer=pa.string(),
    verifier=pa.string(),
)
# `twin_of` is the id of the question that an unanswerable one was made from. Where a row is too long to train
# on, pages may be left out that are not among its `required_pages`. That is null if none may.
PDF_QUESTIONS = extended(QUESTIONS, twin_of=pa.string(), required_pages=_NUMBERS)
# The questions whose trace passed. In `messages`, the answer follows `think`.
TRACES = extended(PDF_QUESTIONS, think=pa.string(), thinker=pa.string())

# A row for each document, each page without Markdown, and each chunk, question or item; `unit` says which.
# `images` runs parallel to `pages`, and both are empty for a document that shows personal data.
PDF_SIGNALS = extended(
    VERDICT,
    unit=pa.string(),
    document=pa.string(),
    pages=_NUMBERS,
    images=pa.list_(IMAGE),
    unread_share=pa.float64(),
    edu_score=pa.float64(),
    confidence=pa.float64(),
    attempts=pa.list_(ATTEMPT),
)


Row = tuple[str, dict[str, Any]]  # its table, and its columns


def verdict_rows(
    id: str, unit: str, document: Document, pages: Sequence[Page], verdict: Verdict | None, **signals: Any
) -> Iterator[Row]:
    """In `signals`, and in `rejected` if there is a verdict."""
    common = {"id": id, "source_file": document.source_file, "source_row": pages[0].number if pages else 1}
    common |= verdict.model_dump() if verdict else {"stage": None, "reason": None}
    shown = {"pages": [page.number for page in pages], "images": list(map(_image, pages))}
    yield "signals", common | shown | signals | {"unit": unit, "document": document.id}
    if verdict:
        texts = [page.markdown for page in pages if page.markdown]
        yield "rejected", common | {"excerpt": default_excerpt(texts) if texts else None}


def _image(page: Page) -> dict[str, Any]:
    hash = page.image and page.image.rpartition("/")[2].partition(".")[0]
    problem = page.verdict and page.verdict.reason
    return {"location": page.image, "hash": hash, "width": page.width, "height": page.height, "problem": problem}


def document_verdict_rows(document: Document) -> Iterator[Row]:
    """Its own, and those of its pages that could not be read."""
    share = document.unread_share
    yield from verdict_rows(document.id, "documents", document, document.pages, document.verdict, unread_share=share)
    for page in document.pages:
        if page.verdict:
            yield from verdict_rows(page_id(document.id, page.number), "pages", document, [page], page.verdict)


def document_rows(recipe: Recipe, document: Document) -> Iterator[Row]:
    """Of a document that stays, in `pages` and `documents`."""
    for page in document.read_pages:
        instruction = fill_one_of(recipe.prompts, "instructions", document.language, int(fingerprint(page.image), 16))
        row = page.model_dump(include={"markdown", "method", "rotation"}) | {
            "id": page_id(document.id, page.number),
            "messages": exchange([IMAGE_MARK], instruction, page.markdown or ""),
            "images": [page.image],
            "document": document.id,
            "page": page.number,
            "reader": recipe.models["reader"].name if page.method == "reader" else None,
        }
        yield "pages", row
    row = document.model_dump(include={"id", "source_file", "language"}) | dict(document.metadata or ())
    images = [None if page.verdict else page.image for page in document.pages]
    yield "documents", row | {"page_count": len(images), "images": images}


def question_row(
    recipe: Recipe, id: str, document: Document, outcome: Outcome, shown: Sequence[Page]
) -> dict[str, Any]:
    passed = outcome.last
    marks = [line for page in shown for line in (page_label(page.number, document.language), IMAGE_MARK)]
    return passed.model_dump() | {
        "id": id,
        "messages": exchange(marks, passed.question or "", passed.answer or ""),
        "images": [page.image for page in shown],
        "document": document.id,
        "source_file": document.source_file,
        "pages": outcome.pages,
        "language": document.language,
        "writer": recipe.models["writer"].name,
        "verifier": recipe.models["verifier"].name,
    }


def required_pages(outcome: Outcome) -> list[int]:
    """All that the verifier named. A twin has no answer on any of its pages, so one will do."""
    named = {*(outcome.last.evidence_pages or ()), *(outcome.last.solution_pages or ())}
    return [page for page in outcome.pages if page in named] or outcome.pages[:1]


def trace_row(recipe: Recipe, question: dict[str, Any]) -> dict[str, Any]:
    asked, answer = question["messages"]
    content = f"<think>\n{without_marks(question['think'])}\n</think>\n\n{answer['content']}"
    row = question | {"messages": [asked, answer | {"content": content}], "thinker": recipe.models["thinker"].name}
    if required := question["required_pages"]:  # any number in the trace may name a page
        named = {*required, *map(int, _WHOLE_NUMBER.findall(question["think"]))}
        row["required_pages"] = [page for page in question["pages"] if page in named]
    return row


def without_rows(tables: dict[str, pa.Table], name: str, rejected: pa.Table) -> dict[str, pa.Table]:
    """For a table that repeats rows of `kept` under the same ids."""
    if name not in tables:  # a table has no file where it has no rows
        return tables
    is_gone = pc.is_in(tables[name]["id"], rejected["id"].combine_chunks())
    return tables | {name: tables[name].filter(pc.invert(is_gone))}


def question_signals(outcome: Outcome) -> dict[str, Any]:
    return {"confidence": outcome.last.confidence, "attempts": [attempt.model_dump() for attempt in outcome.attempts]}
