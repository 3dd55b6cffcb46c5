"""`jori tune`: what other thresholds would keep, from stored signals alone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import create_model

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.infra.plurals import agreeing, count_of
from jori.schemas.base import Settings
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Manifest, Stage
from jori.schemas.recipe import RecipeSettings
from jori.tasks.engine.lookup import read_columns
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.row_groups import draws
from jori.tasks.engine.rules import (
    EXCLUDE_STAGE,
    ONLY_UNIT,
    PLUGIN_STAGE,
    REWRITE_STAGE,
    Reasons,
    Rule,
    apply_rules,
    count_reasons,
    funnel,
    revoke_rules,
    stored_rules,
    with_verdicts,
)

_ALWAYS_TUNABLE = ("workers", "allow_shrink", "unnamed_settings", "signals")
_LATER_STAGES = (PLUGIN_STAGE, REWRITE_STAGE)


class Forecast:
    """Collects the verdicts that a recipe would give to the rows of a version under other settings."""

    def __init__(self, recipe: Recipe, output: str, manifest: Manifest, plugins: "_PluginVerdicts | None") -> None:
        self._plugins = plugins
        self.output, self.manifest, self._recipe = output, manifest, recipe
        self.before: Any = type(recipe.settings).model_validate(manifest.settings)
        self.reasons: dict[str, Reasons] = defaultdict(Counter)  # by unit; add here the rows that have no id yet
        self.unknown: list[str] = []  # a sentence per cause; empty where the counts are exact

    def add(self, verdicts: pa.Table) -> None:
        """Takes the columns id, stage and reason, and unit if the recipe counts several."""
        for unit, reasons in count_reasons(verdicts).items():
            self.reasons[unit].update(reasons)
        if self._plugins:
            self._plugins.count(verdicts["id"].filter(verdicts["stage"].is_null()))

    def signals(self, *columns: str) -> Iterator[pa.Table]:
        """The version's signals, file by file: id, stage, reason and these columns."""
        wanted = list(dict.fromkeys(["id", "stage", "reason", *columns]))
        for name in self.manifest.tables["signals"].files:
            yield read_columns(f"{self.output}/{name}", wanted)

    def reapply(self, rules: Sequence[Rule]) -> None:
        """For a recipe that measures every signal before it applies any rule."""
        self.allow_only(*(rule.setting for rule in rules))
        for signals in self.signals(*(rule.signal for rule in rules)):
            if lacking := [rule for rule in rules if rule.signal not in signals.column_names]:
                raise UserError(f"This version did not store the signal of {lacking[0].setting}. Use `jori run`.")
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
    refuse_changes({"plugins": manifest.settings.get("plugins", [])}, {"plugins": recipe.settings.plugins})
    rules = _with_new_bounds(manifest, recipe.settings.signals)
    later = [stage.name for stage in manifest.stages if stage.name in _LATER_STAGES]
    plugins = _PluginVerdicts(output, manifest, rules) if later else None
    recipe.forecast(forecast := Forecast(recipe, output, _base_of(output, manifest) if later else manifest, plugins))
    stages = funnel(recipe.funnel_stages, forecast.reasons)
    is_excluded_last = stages[-1].name == EXCLUDE_STAGE and EXCLUDE_STAGE not in recipe.stages
    if is_excluded_last and recipe.settings != forecast.before:
        forecast.unknown.append("Only the rows that this version would have kept were compared with the benchmarks.")
    if plugins is None:
        return Tuned(stages, forecast.unknown)

    from jori.tasks.engine.plugin_signals import later_stages

    last_stages = {stage.unit: stage for stage in stages}
    counted = [stages[-1]] if manifest.stages[-1].unit == stages[-1].unit else last_stages.values()
    rows = sum(stage.entered - stage.rejected for stage in counted)
    if (unmeasured := rows - plugins.reasons.total()) > 0:
        forecast.unknown.append(
            f"{count_of(unmeasured, 'rows')} would now reach the stage {later[0]}, which has not been computed for "
            f"{agreeing(unmeasured, 'it', 'them')}. Such rows are counted as passing."
        )
    return Tuned([*stages, *later_stages(later, stages, rows, plugins.reasons)], forecast.unknown)


def _with_new_bounds(manifest: Manifest, bounds: Mapping[str, Mapping[Any, float | None]]) -> list[Rule]:
    rules = [rule for rule in stored_rules(manifest) if rule.stage == PLUGIN_STAGE]
    if unknown := bounds.keys() - (known := dict.fromkeys(rule.signal for rule in rules)).keys():
        raise UserError(f"This version has no signal {min(unknown)}. It has: {', '.join(known) or 'none'}.")
    return [
        rule._replace(threshold=bounds.get(rule.signal, {}).get(rule.setting.rpartition(".")[2], rule.threshold))
        for rule in rules
    ]


def _base_of(output: str, manifest: Manifest) -> Manifest:
    """The version before the plugin signals, which is all that its recipe knows of."""
    lineage = versions.read_lineage(output, manifest.version)
    if not (base := lineage and lineage.base and versions.finished(output, lineage.base)):
        raise UserError(f"The version that the plugins filtered has gone from {output}. Run the flow again, then tune.")
    return base.model_copy(update={"settings": manifest.settings})


def _judged_again(before: pa.Table, rules: Sequence[Rule]) -> pa.Table:
    """A row whose rewrite failed may now break a rule, which comes first."""
    failed = pc.equal(before["stage"], REWRITE_STAGE).fill_null(False).to_numpy()
    signals = apply_rules(revoke_rules(with_verdicts(before, failed, {"stage": None}), rules), rules)
    passes = signals["stage"].is_null().to_numpy()
    return with_verdicts(signals, failed & passes, {"stage": REWRITE_STAGE, "reason": before["reason"]})


class _PluginVerdicts:
    """What the plugin signals would say of each row that they were computed for, by a hash of its id."""

    def __init__(self, output: str, manifest: Manifest, rules: Sequence[Rule]) -> None:
        self.reasons: Reasons = Counter()
        columns = list(dict.fromkeys(["id", "stage", "reason", *(rule.signal for rule in rules)]))
        kept_unit = [stage.unit for stage in manifest.stages if stage.name not in _LATER_STAGES][-1]
        hashes, verdicts = [], []
        for name in manifest.tables["signals"].files:
            signals = read_columns(f"{output}/{name}", [*columns, "unit"])
            reached = pc.is_in(signals["stage"].fill_null(PLUGIN_STAGE), pa.array(_LATER_STAGES))
            if "unit" in signals.column_names:
                reached = pc.and_(reached, pc.equal(signals["unit"], kept_unit))
            signals = _judged_again(signals.filter(reached), rules)
            hashes.append(draws(signals["id"], 0))
            verdicts.append(signals.select(["stage", "reason"]))
        order = np.argsort(all_hashes := np.concatenate(hashes))
        self._hashes, self._verdicts = all_hashes[order], pa.concat_tables(verdicts).take(order).combine_chunks()

    def count(self, passing_ids: pa.ChunkedArray) -> None:
        hashes = draws(passing_ids, 0)
        rows = np.searchsorted(self._hashes, hashes)
        inside = rows < len(self._hashes)
        found = rows[inside][self._hashes[rows[inside]] == hashes[inside]]
        self.reasons.update(count_reasons(self._verdicts.take(found))[ONLY_UNIT])


def stored_recipe(manifest: Manifest) -> type[Recipe]:
    """Stands in for a plugin's recipe, so that opening an OUTPUT never runs code that the OUTPUT names."""
    if "process" not in (stages := {stage.name: stage.unit for stage in manifest.stages}):
        raise UserError(f"The recipe {manifest.flow} has steps of its own. To tune it, add --set plugins=FILE.")
    stages.pop(PLUGIN_STAGE, None)
    stored = [rule for rule in stored_rules(manifest) if rule.stage != PLUGIN_STAGE]

    def rules(recipe: Recipe) -> list[Rule]:
        return [recipe.rule(*rule[:3]) for rule in stored]

    def fields(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, dict) and value and all(re.fullmatch(r"[a-zA-Z]\w*", key) for key in value):
                section = create_model(name, __base__=Settings, **fields(value, f"{prefix}{name}."))
                result[name] = section, section()
            else:
                result[name] = int | float | None if prefix + name in {rule.setting for rule in stored} else Any, value
        return result

    own_settings = {name: value for name, value in manifest.settings.items() if name not in ("plugins", "signals")}
    settings = create_model("Settings", __base__=RecipeSettings, **fields(own_settings, ""))
    members = {"name": manifest.flow, "Settings": settings, "stages": stages, "rules": rules, "__module__": __name__}
    return type("StoredRecipe", (Recipe,), members)
