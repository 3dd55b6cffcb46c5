"""What the pdf flow does with a document that stays: one verified question a chunk."""

from functools import partial

from jori.schemas.manifest import Manifest
from jori.schemas.pdf import PdfSettings
from jori.schemas.pdf_tables import CHUNKS, PAGES, PDF_DOCUMENTS, PDF_SIGNALS, QUESTIONS
from jori.schemas.tables import REJECTED
from jori.tasks.pdf import version
from jori.tasks.pdf.answering import Recipe
from jori.tasks.pdf.gate import Gates, check_gate_files, gated_topics
from jori.tasks.pdf.questions import question_chunk
from jori.tasks.pdf.rows import chunk_rows
from jori.tasks.pdf.setup import Setup
from jori.tasks.pieces import Piece
from jori.tasks.rules import Rule
from jori.tasks.run import Run

STAGES = {"edu": "chunks", "questions": "chunks"}
_TABLES = {
    "kept": QUESTIONS,
    "rejected": REJECTED,
    "signals": PDF_SIGNALS,
    "documents": PDF_DOCUMENTS,
    "pages": PAGES,
    "chunks": CHUNKS,
}


def all_rules(settings: PdfSettings) -> list[Rule]:
    unread, confidence = version.document_rules(settings)
    return [unread, Rule("edu.min_score", "edu_score", "low_score", settings.edu.min_score), confidence]


def check_input(run: Run[PdfSettings]) -> None:
    check_gate_files(run.settings.edu)
    version.check_input(run)


def question_recipe(run: Run[PdfSettings], setup: Setup, gates: Gates) -> Recipe:
    least = run.settings.edu.min_score
    topics = partial(gated_topics, run.output, run.settings, gates.by_language)
    return Recipe(topics, partial(question_chunk, least), partial(chunk_rows, setup), least, _TABLES)


def seal_questions(run: Run[PdfSettings], setup: Setup, id: str, written: Piece, gates: Gates) -> Manifest:
    written.bill.update(gates.bill)
    chosen = list(gates.by_language.values())
    return version.seal_documents(run, setup, id, written, STAGES, all_rules(run.settings), gates=chosen)
