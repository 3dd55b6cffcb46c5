"""Turns photos into hard visual problems, long reasoning traces and preference pairs."""

from collections.abc import Sequence
from functools import cached_property

from jori.infra import versions
from jori.infra.errors import check_torch
from jori.schemas.manifest import Estimate, Manifest
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.report.page import Report
from jori.tasks.engine.row_groups import group_rows
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, peek_at_source
from jori.tasks.engine.tune import Forecast
from jori.tasks.engine.usage import estimate_by_rows
from jori.tasks.recipes.reasoning.reading import read_photos, reading_recipe
from jori.tasks.recipes.reasoning.report import report
from jori.tasks.recipes.reasoning.rules import STAGES, all_rules
from jori.tasks.recipes.reasoning.setup import PROMPTS, Setup, set_up
from jori.tasks.recipes.reasoning.sources import find_photo_files
from jori.tasks.recipes.reasoning.streaming import TABLES, find_photos, study_photos
from jori.tasks.recipes.reasoning.tune import decide_again

_ROWS_PER_TASK = 10_000


class Reasoning(Recipe[ReasoningSettings]):
    name = "reasoning"
    Settings = ReasoningSettings
    prompt_folder = PROMPTS
    revisions = {"signals": 1, "studies": 1, "tables": 1}
    stages = STAGES
    tables = TABLES

    @cached_property
    def setup(self) -> Setup:
        return set_up(self.settings)

    @property
    def roles(self) -> Sequence[str]:
        return list(self.setup.roles)

    def rules(self) -> list[Rule]:
        return all_rules(self.settings)

    def report(self, run: Run[ReasoningSettings], manifest: Manifest) -> Report:
        return report(run, manifest)

    def forecast(self, forecast: Forecast) -> None:
        decide_again(self.settings, forecast)

    def find(self, source: str, output: str) -> Source:
        return find_photo_files(source, output, self.settings)

    def check(self, run: Run[ReasoningSettings]) -> None:
        models = self.models
        if run.settings.dedup.max_similarity is not None or run.settings.measures.images:
            check_torch("The embedder")
        peek_at_source(run, reading_recipe(run), even_unchanged=True)
        check_servers_for_new_input(run, models)

    @staticmethod
    def warm_up() -> None:
        """Unpickling this imports the recipe, and with it all that a worker will need."""

    def steps(self, run: Run[ReasoningSettings]) -> Manifest:
        measured = run.step(read_photos, run)
        batches = run.step(find_photos, run, self.setup, run.step(group_rows, run, measured, _ROWS_PER_TASK))
        version = self.version_id(run, self.setup.depends_on, str(sum(batch.digest for batch in batches)))
        if made := versions.finished(run.output, version):
            return made
        written = run.step(study_photos, run, self.setup, version, batches)
        return run.step(self.seal, run, version, written, measured)

    def estimate(self, run: Run[ReasoningSettings], trial: Manifest, measured: Measured | None) -> Estimate:
        assert measured
        return estimate_by_rows(trial, measured.shards, measure=self.settings.measures.images)
