"""Drops empty screenshots, and the GUI labels that two grounding models do not bear out."""

from collections.abc import Sequence
from functools import cached_property

from jori.infra import versions
from jori.schemas.gui import GuiSettings
from jori.schemas.manifest import Manifest
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.report.page import Report
from jori.tasks.engine.row_groups import group_rows
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import peek_at_source
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.gui import memory
from jori.tasks.recipes.gui.cross_check import cross_check
from jori.tasks.recipes.gui.label_check import check_labels
from jori.tasks.recipes.gui.predictions import find_predictions, join_predictions
from jori.tasks.recipes.gui.reading import read_samples, reading_recipe
from jori.tasks.recipes.gui.report import report
from jori.tasks.recipes.gui.rules import STAGES, all_rules
from jori.tasks.recipes.gui.screens import gather_screens
from jori.tasks.recipes.gui.screenshot import warm_up
from jori.tasks.recipes.gui.setup import PROMPTS, Setup, set_up
from jori.tasks.recipes.gui.sources import find_datasets
from jori.tasks.recipes.gui.tune import decide_again
from jori.tasks.recipes.gui.version import seal_samples, version_of
from jori.tasks.recipes.gui.write import TABLES, write_samples

_ROWS_PER_FILE = 50_000


class Gui(Recipe[GuiSettings]):
    name = "gui"
    Settings = GuiSettings
    prompt_folder = PROMPTS
    revisions = {"signals": 1, "screenshots": memory.REVISION, "tables": 1}
    stages = dict.fromkeys(STAGES, "samples")
    tables = TABLES
    warm_up = staticmethod(warm_up)

    @cached_property
    def setup(self) -> Setup:
        return set_up(self.settings)

    @property
    def roles(self) -> Sequence[str]:
        return list(self.setup.roles)

    def rules(self) -> list[Rule]:
        return all_rules(self.settings)

    def report(self, run: Run[GuiSettings], manifest: Manifest) -> Report:
        return report(run, manifest)

    def forecast(self, forecast: Forecast) -> None:
        decide_again(self.settings, forecast)

    def find(self, source: str, output: str) -> Source:
        return find_datasets(source, output, self.settings)

    def check(self, run: Run[GuiSettings]) -> None:
        find_predictions(run, self.setup)
        peek_at_source(run, reading_recipe(run), even_unchanged=True)
        check_servers_for_new_input(run, self.models)

    def steps(self, run: Run[GuiSettings]) -> Manifest:
        setup = self.setup
        measured = run.step(read_samples, run)
        groups = run.step(group_rows, run, measured, _ROWS_PER_FILE)
        predictions = find_predictions(run, setup)
        joined = run.step(join_predictions, run, setup, predictions, groups)
        partitions = run.step(gather_screens, run, setup, groups, measured.fresh, joined)
        version = version_of(run, setup, predictions, partitions)
        if made := versions.finished(run.output, version):
            return made
        checked = run.step(cross_check, run, setup, groups, partitions)
        run.step(check_labels, run, measured, groups, checked.decisions)
        written = run.step(write_samples, run, setup, version, groups, checked)
        return run.step(seal_samples, run, version, measured, written)
