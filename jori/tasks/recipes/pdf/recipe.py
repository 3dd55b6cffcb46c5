"""Turns PDFs or page images into Markdown and verified questions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from jori.infra import versions
from jori.schemas.manifest import Estimate, Manifest
from jori.schemas.pdf import DocumentSettings, PdfSettings
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.models import check_servers
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.report.page import Report
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.pdf.answering import ask_questions
from jori.tasks.recipes.pdf.chunk_questions import TABLES, chunk_questioning, seal_questions
from jori.tasks.recipes.pdf.gate import check_gate_files, choose_gates, gate_stamps
from jori.tasks.recipes.pdf.judge import judge
from jori.tasks.recipes.pdf.purge import clean_kinds, purge_rejected
from jori.tasks.recipes.pdf.reading import has_unread, read_documents
from jori.tasks.recipes.pdf.report import report
from jori.tasks.recipes.pdf.rules import all_rules, all_stages
from jori.tasks.recipes.pdf.setup import PROMPTS, Setup, set_up
from jori.tasks.recipes.pdf.sources import find_documents
from jori.tasks.recipes.pdf.staging import warm_up
from jori.tasks.recipes.pdf.tune import decide_again
from jori.tasks.recipes.pdf.version import estimate_by_pages, version_of

SettingsType = TypeVar("SettingsType", bound=DocumentSettings)


class DocumentRecipe(Recipe[SettingsType]):
    prompt_folder = PROMPTS
    revisions = {"pages": 1, "questions": 1, "tables": 1}
    warm_up = staticmethod(warm_up)

    @property
    def stages(self) -> Mapping[str, str]:
        return all_stages(self.settings)

    @cached_property
    def setup(self) -> Setup:
        return set_up(self.settings)

    @property
    def roles(self) -> Sequence[str]:
        return list(self.setup.roles)

    def rules(self) -> list[Rule]:
        return all_rules(self.settings)

    def report(self, run: Run[SettingsType], manifest: Manifest) -> Report:
        return report(run, manifest)

    def forecast(self, forecast: Forecast) -> None:
        decide_again(self.settings, forecast)

    def find(self, source: str, output: str) -> Source:
        return find_documents(source, output, self.settings)

    def check(self, run: Run[SettingsType]) -> None:
        """A run that has nothing to read may need no server at all, and checks each when it first does."""
        if has_unread(run, self.setup):
            check_servers(run, self.models)

    def estimate(self, run: Run[SettingsType], trial: Manifest, measured: Measured | None) -> Estimate:
        return estimate_by_pages(run, trial.usage)


class Pdf(DocumentRecipe[PdfSettings]):
    name = "pdf"
    Settings = PdfSettings
    tables = TABLES

    def check(self, run: Run[PdfSettings]) -> None:
        check_gate_files(self.settings.edu)
        super().check(run)

    def steps(self, run: Run[PdfSettings]) -> Manifest:
        setup = self.setup
        version = version_of(run, setup, gate_stamps(run.settings.edu))
        made = versions.finished(run.output, version)
        was_clean_of = clean_kinds(run, will_ask=made is None)
        if made:
            run.step(read_documents, run, setup, True)
        while not made:  # again if a question gives a personal number away
            documents = run.step(read_documents, run, setup, False)
            groups = run.step(judge, run.runner, run.output, run.scratch, documents, setup.settings, setup.benchmarks)
            gates = run.step(choose_gates, run, setup, version, groups)
            if written := run.step(ask_questions, run, setup, version, groups, chunk_questioning(run, setup, gates)):
                made = run.step(seal_questions, run, setup, version, written, gates)
        purge_rejected(run, made, was_clean_of)
        return made
