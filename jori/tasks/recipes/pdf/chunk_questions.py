"""What the pdf flow does with a document that stays: one verified question a chunk."""

from functools import partial

from jori.schemas.manifest import Manifest, released_traits
from jori.schemas.pdf import PdfSettings
from jori.schemas.tables import REJECTED
from jori.tasks.engine.run import Run
from jori.tasks.engine.tables import TableSpec, Written
from jori.tasks.recipes.pdf.answering import Questioning
from jori.tasks.recipes.pdf.gate import Gates, gated_topics
from jori.tasks.recipes.pdf.questions import question_chunk
from jori.tasks.recipes.pdf.rows import chunk_rows
from jori.tasks.recipes.pdf.setup import Setup
from jori.tasks.recipes.pdf.tables import CHUNKS, PAGES, PDF_DOCUMENTS, PDF_SIGNALS, QUESTIONS
from jori.tasks.recipes.pdf.version import seal_documents

_TABLES = {
    "kept": QUESTIONS,
    "rejected": REJECTED,
    "signals": PDF_SIGNALS,
    "documents": PDF_DOCUMENTS,
    "pages": PAGES,
    "chunks": CHUNKS,
}
TABLES = {name: TableSpec(schema, released_traits("pdf", name)) for name, schema in _TABLES.items()}


def chunk_questioning(run: Run[PdfSettings], setup: Setup, gates: Gates) -> Questioning:
    least = run.settings.edu.min_score
    topics = partial(gated_topics, run.output, run.settings, gates.by_language)
    return Questioning(topics, partial(question_chunk, least), partial(chunk_rows, setup), least, _TABLES)


def seal_questions(run: Run[PdfSettings], setup: Setup, version: str, written: Written, gates: Gates) -> Manifest:
    written.bill.update(gates.bill)
    chosen = list(gates.by_language.values())
    return seal_documents(run, setup, version, written, gates=chosen)
