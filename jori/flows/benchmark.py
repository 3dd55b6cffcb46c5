"""Draft a PDF test set over eight question types, and keep the items that two reviewers accept."""

from jori.flows.skeleton import committing, step
from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import BenchmarkSettings
from jori.tasks.engine.run import Run
from jori.tasks.recipes.benchmark.items import item_questioning
from jori.tasks.recipes.benchmark.reviews import read_reviews
from jori.tasks.recipes.pdf.answering import ask_questions
from jori.tasks.recipes.pdf.judge import judge
from jori.tasks.recipes.pdf.purge import clean_kinds, purge_rejected
from jori.tasks.recipes.pdf.reading import read_documents
from jori.tasks.recipes.pdf.setup import set_up
from jori.tasks.recipes.pdf.version import seal_documents, version_of


@committing
def make_version(run: Run[BenchmarkSettings]) -> Manifest:
    setup, reviews = set_up(run.settings), read_reviews(run.output)
    version = version_of(run, setup, reviews)
    made = versions.finished(run.output, version)
    was_clean_of = clean_kinds(run, will_ask=made is None)
    if made:
        step(read_documents, run, setup, True)
    while not made:  # again if a question gives a personal number away
        documents = step(read_documents, run, setup, False)
        groups = step(judge, run.runner, run.output, run.scratch, documents, setup.settings, setup.benchmarks)
        if written := step(ask_questions, run, setup, version, groups, item_questioning(run, setup, reviews)):
            made = step(seal_documents, run, setup, version, written)
    purge_rejected(run, made, was_clean_of)
    return made
