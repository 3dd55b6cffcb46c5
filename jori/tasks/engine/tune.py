"""`jori tune`: what other thresholds would keep, from stored signals alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Manifest, Stage
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.rules import Reasons, Rule, apply_rules, count_reasons, funnel, revoke_rules

_ALWAYS_TUNABLE = ("workers", "allow_shrink", "unnamed_settings", "signals")


class Forecast:
    """Collects the verdicts that a recipe would give to the rows of a version under other settings."""

    def __init__(self, recipe: Recipe, output: str, manifest: Manifest) -> None:
        self.output, self.manifest, self._recipe = output, manifest, recipe
        self.before: Any = type(recipe.settings).model_validate(manifest.settings)
        self.reasons: dict[str, Reasons] = defaultdict(Counter)  # by unit; add here the rows that have no id yet
        self.unknown: list[str] = []  # a sentence per cause; empty where the counts are exact

    def add(self, verdicts: pa.Table) -> None:
        """Takes the columns id, stage and reason, and unit if the recipe counts several."""
        for unit, reasons in count_reasons(verdicts).items():
            self.reasons[unit].update(reasons)

    def signals(self, *columns: str) -> Iterator[pa.Table]:
        """The version's signals, file by file: id, stage, reason and these columns."""
        wanted = list(dict.fromkeys(["id", "stage", "reason", *columns]))
        for name in self.manifest.tables["signals"].files:
            yield read_columns(f"{self.output}/{name}", wanted)

    def reapply(self, rules: Sequence[Rule]) -> None:
        """For a recipe that measures every signal before it applies any rule."""
        self.allow_only(*(rule.setting for rule in rules))
        for signals in self.signals(*(rule.signal for rule in rules)):
            self.add(apply_rules(revoke_rules(signals, rules), rules))

    def allow_only(self, *tunable: str) -> None:
        """Refuses a change to any other setting. Takes the dotted names of settings, or of whole sections."""
        free = tuple(f"{name}." for name in (*_ALWAYS_TUNABLE, *tunable))
        before, after = (
            {name: value for name, value in dotted(settings.model_dump()).items() if not f"{name}.".startswith(free)}
            for settings in (self.before, self._recipe.settings)
        )
        refuse_changes(before, after)

    @contextmanager
    def lineage(self) -> Iterator[Lineage]:
        """For a recipe that reads the step cache. Within it, a missing file is taken for an entry that has gone."""
        lineage = versions.read_lineage(self.output, self.manifest.version)
        gone = UserError(
            f"{self.output} has no stored signals from this release of jori. Run the flow once more, then tune."
        )
        cached_steps = self._recipe.revisions.keys() - {"tables"}
        if lineage is None or any(lineage.revisions.get(step) != self._recipe.revisions[step] for step in cached_steps):
            raise gone
        try:
            yield lineage
        except FileNotFoundError:
            raise gone from None


def refuse_changes(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    """Takes what the stored signals depend on, by name."""
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            raise UserError(
                f"Stored signals cannot tell what another {name} would keep: it changes what is measured, not a "
                "threshold. Use `jori run`."
            )


class Tuned(NamedTuple):
    """The funnel under other settings."""

    stages: list[Stage]
    unknown: list[str]  # a sentence per thing that only a run can tell; empty where the counts are exact


def tune(recipe: Recipe, output: str, manifest: Manifest) -> Tuned:
    recipe.forecast(forecast := Forecast(recipe, output, manifest))
    return Tuned(funnel(recipe.stages, forecast.reasons), forecast.unknown)
