from prefect import flow

from jori.flows.skeleton import announce, curation, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import PdfSettings
from jori.tasks.pdf.answering import ask_questions
from jori.tasks.pdf.gate import choose_gates, gate_stamps
from jori.tasks.pdf.judge import judge
from jori.tasks.pdf.reading import read_documents
from jori.tasks.pdf.recipe import question_recipe, seal_questions
from jori.tasks.pdf.setup import set_up
from jori.tasks.pdf.sources import find_documents
from jori.tasks.pdf.version import documents_version
from jori.tasks.publish import commit
from jori.tasks.run import Run


@flow(name="pdf", persist_result=False)
def pdf(source: str, output: str, settings: PdfSettings) -> Manifest:
    """Turn PDFs or page images into Markdown and verified questions."""
    with curation("pdf", source, output, settings, find_documents) as run:
        return announce(run.output, make_version(run))


def make_version(run: Run[PdfSettings]) -> Manifest:
    setup = set_up(run.settings)
    version = documents_version(run, setup, gate_stamps(run.settings.edu))
    manifest = versions.finished(run.output, version)
    documents = step(read_documents, run, setup, manifest is not None)
    if manifest is None:
        groups = step(judge, run.runner, run.output, run.scratch, documents, setup.settings, setup.benchmarks)
        gates = step(choose_gates, run, setup, version, groups)
        written = step(ask_questions, run, setup, version, groups, question_recipe(run, setup, gates))
        manifest = step(seal_questions, run, setup, version, written, gates)
    return step(commit, run, manifest)
