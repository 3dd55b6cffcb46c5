"""Drafts a PDF test set over eight question types, and keeps the items that two reviewers accept."""

from jori.infra import versions
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import BenchmarkSettings
from jori.tasks.engine.run import Run
from jori.tasks.recipes.benchmark.items import TABLES, item_questioning
from jori.tasks.recipes.benchmark.reviews import read_reviews
from jori.tasks.recipes.pdf.answering import ask_questions
from jori.tasks.recipes.pdf.judge import judge
from jori.tasks.recipes.pdf.purge import clean_kinds, purge_rejected
from jori.tasks.recipes.pdf.reading import read_documents
from jori.tasks.recipes.pdf.recipe import DocumentRecipe
from jori.tasks.recipes.pdf.version import seal_documents, version_of


class Benchmark(DocumentRecipe[BenchmarkSettings]):
    name = "benchmark"
    Settings = BenchmarkSettings
    tables = TABLES

    def steps(self, run: Run[BenchmarkSettings]) -> Manifest:
        setup, reviews = self.setup, read_reviews(run.output)
        version = version_of(run, setup, reviews)
        made = versions.finished(run.output, version)
        was_clean_of = clean_kinds(run, will_ask=made is None)
        if made:
            run.step(read_documents, run, setup, True)
        while not made:  # again if a question gives a personal number away
            documents = run.step(read_documents, run, setup, False)
            groups = run.step(judge, run.runner, run.output, run.scratch, documents, setup.settings, setup.benchmarks)
            if written := run.step(ask_questions, run, setup, version, groups, item_questioning(run, setup, reviews)):
                made = run.step(seal_documents, run, setup, version, written)
        purge_rejected(run, made, was_clean_of)
        return made
