from prefect import flow

from jori.flows.skeleton import announce, curation, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import BenchmarkSettings
from jori.tasks.benchmark.items import STAGES, item_recipe
from jori.tasks.benchmark.reviews import read_reviews
from jori.tasks.pdf.answering import ask_questions
from jori.tasks.pdf.judge import judge
from jori.tasks.pdf.reading import read_documents
from jori.tasks.pdf.setup import set_up
from jori.tasks.pdf.sources import find_documents
from jori.tasks.pdf.version import document_rules, documents_version, seal_documents
from jori.tasks.publish import commit
from jori.tasks.run import Run


@flow(name="benchmark", persist_result=False)
def benchmark(source: str, output: str, settings: BenchmarkSettings) -> Manifest:
    """Draft a PDF test set over eight question types, and keep the items that two reviewers accept."""
    with curation("benchmark", source, output, settings, find_documents) as run:
        return announce(run.output, make_version(run))


def make_version(run: Run[BenchmarkSettings]) -> Manifest:
    setup, reviews = set_up(run.settings), read_reviews(run.output)
    version = documents_version(run, setup, reviews)
    manifest = versions.finished(run.output, version)
    documents = step(read_documents, run, setup, manifest is not None)
    if manifest is None:
        groups = step(judge, run.runner, run.output, run.scratch, documents, setup.settings, setup.benchmarks)
        written = step(ask_questions, run, setup, version, groups, item_recipe(run, setup, reviews))
        manifest = step(seal_documents, run, setup, version, written, STAGES, document_rules(run.settings))
    return step(commit, run, manifest)
