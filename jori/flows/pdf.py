"""Turn PDFs or page images into Markdown and verified questions."""

from jori.flows.skeleton import committing, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import PdfSettings
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.answering import ask_questions
from jori.tasks.recipes.pdf.chunk_questions import chunk_questioning, seal_questions
from jori.tasks.recipes.pdf.gate import choose_gates, gate_stamps
from jori.tasks.recipes.pdf.judge import judge
from jori.tasks.recipes.pdf.purge import clean_kinds, purge_rejected
from jori.tasks.recipes.pdf.reading import read_documents
from jori.tasks.recipes.pdf.setup import set_up
from jori.tasks.recipes.pdf.version import version_of


@committing
def make_version(run: Run[PdfSettings]) -> Manifest:
    setup = set_up(run.settings)
    version = version_of(run, setup, gate_stamps(run.settings.edu))
    made = versions.finished(run.output, version)
    was_clean_of = clean_kinds(run, will_ask=made is None)
    if made:
        step(read_documents, run, setup, True)
    while not made:  # again if a question gives a personal number away
        documents = step(read_documents, run, setup, False)
        groups = step(judge, run.runner, run.output, run.scratch, documents, setup.settings, setup.benchmarks)
        gates = step(choose_gates, run, setup, version, groups)
        if written := step(ask_questions, run, setup, version, groups, chunk_questioning(run, setup, gates)):
            made = step(seal_questions, run, setup, version, written, gates)
    purge_rejected(run, made, was_clean_of)
    return made
