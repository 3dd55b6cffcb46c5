"""Arrow schemas of the tables that the pdf and benchmark flows write. Pages count from 1, within their document."""

import pyarrow as pa

from jori.schemas.conversations import CONVERSATIONS
from jori.schemas.tables import IMAGE, VERDICT, extended

_NUMBERS = pa.list_(pa.int32())

# `images` has one entry a page, null where a page was not read, and so not searched for personal data.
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
    "correct": pa.bool_(),
    "evidence_pages": _NUMBERS,
    "confidence": pa.float64(),
    "difficulty": pa.string(),
    "standalone": pa.bool_(),
    "check": pa.string(),
}
# One question and its verdict, as far as it got. `problem` is null if it passed.
ATTEMPT = pa.struct(_QUESTION | {"problem": pa.string()})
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
# `messages` and `images` of an item cover its whole document, and `pages` is the chunk that it was written from.
# Reviews go by `review_key`, which changes with the question, the answer or the pages.
ITEMS = extended(
    QUESTIONS,
    image_pages=_NUMBERS,
    review_key=pa.string(),
    accepted_by=pa.list_(pa.string()),
    rejected_by=pa.list_(pa.string()),
)

# A row for each document, each page without Markdown, and each chunk or item; `unit` says which, as the funnel does.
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
