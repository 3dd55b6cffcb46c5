"""Turns photos into hard visual problems, long reasoning traces and preference pairs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from jori.infra import versions
from jori.infra.errors import UserError, check_torch
from jori.infra.plurals import count_of
from jori.schemas.manifest import Estimate, Manifest
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.data.readers.sources import Source
from jori.tasks.engine.exclude import exclude_rows, located_uses
from jori.tasks.engine.models import check_servers_for_new_input
from jori.tasks.engine.originals import drop_copies
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.reread import StoredVersion
from jori.tasks.engine.row_groups import group_rows
from jori.tasks.engine.rules import Rule
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, measure_source, peek_at_source
from jori.tasks.engine.tune import Forecast
from jori.tasks.engine.usage import estimate_by_rows
from jori.tasks.recipes.reasoning.context import needs_embedder, threshold_verdict
from jori.tasks.recipes.reasoning.generate import generate_and_write, locate_photos
from jori.tasks.recipes.reasoning.report import reasoning_report
from jori.tasks.recipes.reasoning.reread import reread_reasoning
from jori.tasks.recipes.reasoning.sources import find_photo_files, photo_reader
from jori.tasks.recipes.reasoning.tables import TABLES, problem_of_trace, without_dependents

if TYPE_CHECKING:
    from jori.tasks.engine.report.page import Report

_ROWS_PER_GROUP = 10_000
_LOST_AS_STEPS = "{} would now fail a check. The chains of those images would be composed anew, but count as now."
_WITHOUT_TRACES = " Such problems are counted as passing, without traces."
# What `jori tune` cannot know, by the reason that a problem gains or loses.
_UNKNOWN = {
    ("gains", "near_duplicate"): "{} would now be rejected by dedup. The other questions on those images would be "
    "compared, composed and solved anew, but are counted as they are now.",
    ("loses", "inconsistent"): "{} from composition would come back, with no rollouts." + _WITHOUT_TRACES,
    ("gains", "solved_blind"): _LOST_AS_STEPS,
    ("gains", "not_in_image"): _LOST_AS_STEPS,
    ("loses", "solved_blind"): "{} solved blind would come back, with no later check or rollout." + _WITHOUT_TRACES,
    ("loses", "not_in_image"): "{} that the verifier doubted would come back, with no rollouts." + _WITHOUT_TRACES,
    ("loses", "too_easy"): "{} would come back whose traces were never written. Those traces are not counted.",
}


class Reasoning(Recipe[ReasoningSettings]):
    name = "reasoning"
    Settings = ReasoningSettings
    prompt_folder = Path(__file__).with_name("prompts")
    revisions = {"signals": 2, "studies": 3, "tables": 2}
    stages = (
        dict.fromkeys(("read", "image", "objects", "caption"), "images")
        | dict.fromkeys(("questions", "dedup", "blind", "compose", "verify", "rollouts"), "problems")
        | {"traces": "traces"}
    )
    tables = TABLES
    excludes_after = "image"

    @property
    def roles(self) -> Sequence[str]:
        """Where every image has a dense caption, no captioner is needed; if one turns out to be, the run says so."""
        models = self.settings.models
        captioner = ["captioner"] if models.captioner.url or models.default.url else []
        return [*captioner, "writer", "solver", "thinker", *["verifier"] * bool(self.settings.verify.checks)]

    def rules(self) -> list[Rule]:
        return [
            self.rule("dedup.max_similarity", "similarity", "near_duplicate"),
            self.rule("blind.max_solve_rate", "blind_solve_rate", "solved_blind"),
            self.rule("compose.min_agreement", "agreement", "inconsistent"),
            self.rule("verify.min_agreement", "image_agreement", "not_in_image"),
            self.rule("rollouts.max_solve_rate", "solve_rate", "too_easy"),
        ]

    def find(self, source: str, output: str) -> Source:
        return find_photo_files(source, output, self.settings)

    def check(self, run: Run[ReasoningSettings]) -> None:
        _ = self.model_key  # refuses a missing model or a wrong prompt file
        if needs_embedder(self.settings):
            check_torch("The embedder")
        peek_at_source(run, photo_reader(run), even_unchanged=True)
        check_servers_for_new_input(run, self.models)

    @staticmethod
    def warm_up() -> None:
        """Unpickling this imports the recipe, and with it all that a worker will need."""

    def steps(self, run: Run[ReasoningSettings]) -> Manifest:
        measured = run.step(measure_source, run, photo_reader(run))
        groups = run.step(group_rows, run, measured, _ROWS_PER_GROUP)
        if run.benchmarks:
            groups = run.step(exclude_rows, run, groups, located_uses)
        if self.settings.dedup.near_copies:
            groups = run.step(drop_copies, run, groups)
        batches = run.step(locate_photos, run, groups)
        version = self.version_id(run, str(sum(batch.digest for batch in batches)))
        if made := versions.finished(run.output, version):
            return made
        written = run.step(generate_and_write, run, version, batches)
        return run.step(self.seal, run, version, written, measured)

    def report(self, run: Run[ReasoningSettings], manifest: Manifest) -> "Report":
        return reasoning_report(run, manifest)

    def estimate(self, run: Run[ReasoningSettings], trial: Manifest, measured: Measured | None) -> Estimate:
        assert measured
        return estimate_by_rows(trial, measured.shards, measure=self.settings.measures.images)

    def reread(self, stored: StoredVersion, signals: Mapping[str, Any]) -> dict[str, Any]:
        return reread_reasoning(stored, signals)

    def forecast(self, forecast: Forecast) -> None:
        rules = self.rules()
        forecast.allow_only(*(rule.setting for rule in rules))
        _refuse_looser_dedup(forecast.before.dedup.max_similarity, self.settings.dedup.max_similarity)
        changes: Counter[tuple[str, str]] = Counter()
        for signals in forecast.signals("unit", *(rule.signal for rule in rules)):
            forecast.add(_decide_again(rules, signals, changes))
        forecast.unknown += [
            text.format(count_of(changes[change], "problems")) for change, text in _UNKNOWN.items() if changes[change]
        ]

    def drop_dependents(self, tables: dict[str, pa.Table], rejected: pa.Table) -> dict[str, pa.Table]:
        return without_dependents(tables, rejected)


def _refuse_looser_dedup(before: float | None, after: float | None) -> None:
    if before != after and (before is None or after is None or after > before):
        raise UserError(
            "Stored signals can only tell what a lower dedup.max_similarity would keep, and only if the version was "
            "made with one. Use `jori run`."
        )


def _decide_again(rules: Sequence[Rule], signals: pa.Table, changes: Counter[tuple[str, str]]) -> pa.Table:
    """Leaves out the traces of rejected problems, which a run would not write, and counts `changes` of verdict."""
    rows, rejected_problems = [], set()
    rule_reasons = {rule.reason for rule in rules}
    for row in signals.to_pylist():
        if row["unit"] == "traces" and problem_of_trace(row["id"]) in rejected_problems:  # they follow it in its file
            continue
        if verdict := threshold_verdict(rules, row):
            changes["gains", verdict.reason] += verdict.reason != row["reason"]
            rejected_problems.add(row["id"])
            row.update(stage=verdict.stage, reason=verdict.reason)
        elif row["reason"] in rule_reasons:
            changes["loses", row["reason"]] += 1
            row.update(stage=None, reason=None)
        rows.append(row)
    return pa.Table.from_pylist(rows, signals.select(["id", "stage", "reason", "unit"]).schema)
