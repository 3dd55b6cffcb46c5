"""Plans the curation of an ablation's variants, and points their trainings at the versions that it makes.

All variants of a step run into one OUTPUT, each as a version of it. They thus share its step cache and its stored
replies, and a row is measured only by the first variant that needs it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra import storage, versions
from jori.infra.dotted import dotted
from jori.infra.errors import UserError, within
from jori.schemas.ablation import AblationSettings
from jori.schemas.manifest import Manifest
from jori.schemas.train import Ingredient, TrainSettings
from jori.tasks.ablation.plan import Variant, refuse_loss_on_training_data
from jori.tasks.engine.run import Run
from jori.tasks.pipeline.learning import training
from jori.tasks.pipeline.steps import DeclaredTables, Planned, Schemas, plan_steps, sparing_benchmarks
from jori.tasks.pipeline.subflows import Done

_NEVER_TRAINED_ON = ("signals", "rejected")


class StepRun(NamedTuple):
    name: str  # the step's, and after a comma that of the first variant with these settings, unless that is the base
    step: Planned
    own_exclude: bool


class CurationPlan(NamedTuple):
    base: list[Planned]
    runs: list[StepRun]  # no two are alike
    run_names: dict[str, dict[str, str]]  # by variant and step
    borrowed: frozenset[str] = frozenset()  # the steps that name an `output` of their own

    def becomes_current(self, run: StepRun) -> bool:
        """Others may be reading an OUTPUT that was there before, so its current version stays."""
        return run.name == run.step.name and not (run.name in self.borrowed and versions.read_head(run.step.output))


def plan_curation(
    source: str | None,
    output: str,
    settings: AblationSettings,
    variants: Sequence[Variant],
    schemas: Schemas,
    tables: DeclaredTables,
) -> CurationPlan:
    if not settings.curate:
        return CurationPlan([], [], {variant.name: {} for variant in variants})
    if "runs" in settings.curate:
        raise UserError("An ablation has a folder of its own named `runs`. Give that step another name.")
    base = plan_steps(source, output, settings, schemas, tables)
    scored = {benchmark.source for benchmark in settings.evaluate.benchmarks}
    scored = {step.name for step in base if step.is_benchmark or step.name in scored}
    borrowed = frozenset(name for name, step in settings.curate.items() if step.output)
    if both := scored & borrowed:
        raise UserError(
            f"The step {min(both)} is scored, so it cannot name an output. List that in evaluate.benchmarks."
        )
    runs = [StepRun(step.name, step, False) for step in base]
    run_names: dict[str, dict[str, str]] = {}
    for variant in variants:
        with within(f"the variant {variant.name}"):
            if both := scored & variant.steps.keys():
                raise UserError(
                    f"The step {min(both)} is scored, so it cannot vary: all variants must be scored on the same rows."
                )
            _refuse_varying_a_source(variant, base)
            varied = settings.model_copy(update={"curate": {**settings.curate, **variant.steps}})
            steps = plan_steps(source, output, varied, schemas, tables) if variant.steps else base
        for step in steps:
            wanted = StepRun(f"{step.name}, {variant.name}", step, step.name in variant.own_exclude)
            if not (run := next((run for run in runs if _what_it_does(run) == _what_it_does(wanted)), None)):
                runs.append(run := wanted)
            run_names.setdefault(variant.name, {})[step.name] = run.name
    return CurationPlan(base, runs, run_names, borrowed)


def _refuse_varying_a_source(variant: Variant, steps: Sequence[Planned]) -> None:
    """A step reads the current version of an OUTPUT, and a variant's version never becomes current."""
    for varied in (step for step in steps if step.name in variant.steps):
        for reader in steps:
            if f"{reader.source}/".startswith(f"{varied.output}/"):
                raise UserError(
                    f"The step {varied.name} cannot vary, since the step {reader.name} reads its output. "
                    f"Vary {reader.name} instead."
                )


def _what_it_does(run: StepRun) -> tuple[Any, ...]:
    return run.step.name, run.step.source, run.step.settings.model_dump(), run.own_exclude


def final_settings(run: Run[AblationSettings], plan: CurationPlan, planned: StepRun) -> Any:
    """A step leaves out the benchmarks that are scored, unless a variant says itself which to leave out."""
    if planned.own_exclude:
        return planned.step.settings
    return sparing_benchmarks(planned.step, plan.base, run.output, run.settings)


class Curated(NamedTuple):
    settings: AblationSettings  # in which a scored step is named by its OUTPUT
    runs: list[Done]
    steps: dict[str, dict[str, Manifest]]  # by variant and step
    variants: list[Variant]
    same_as: dict[str, str]  # a variant that would repeat the training of an earlier one
    all_settings: dict[str, dict[str, Any]]  # by variant, with dots; a step's begin with its name

    @property
    def to_train(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.name not in self.same_as]

    @property
    def kept(self) -> dict[str, dict[str, int]]:
        return {
            variant: {step: made.tables["kept"].rows for step, made in steps.items()}
            for variant, steps in self.steps.items()
            if steps
        }


def with_curated_data(
    run: Run[AblationSettings], variants: Sequence[Variant], plan: CurationPlan, runs: list[Done]
) -> Curated:
    made = {name: (output, manifest) for name, output, manifest in runs}
    steps = {
        variant: {step: made[name][1] for step, name in names.items()} for variant, names in plan.run_names.items()
    }
    all_settings = {variant.name: _all_settings(variant, steps[variant.name]) for variant in variants}
    if not runs:
        return Curated(run.settings, runs, steps, list(variants), {}, all_settings)

    first_with_rows: dict[tuple[str, ...], str] = {}
    version_to_read = {
        name: first_with_rows.setdefault((output, *_row_digests(output, manifest)), manifest.version)
        for name, output, manifest in runs
    }
    located: list[Variant] = []
    same_as = {}
    for variant in variants:
        names = plan.run_names[variant.name]
        varied = run.settings.model_copy(update={"train": variant.settings})
        alone: Run[Any] = dataclasses.replace(run, settings=varied)
        with within(f"the variant {variant.name}"):
            train = training(alone, [(step, *made[name]) for step, name in names.items()])
        train = _with_versions(train, {made[name][0]: version_to_read[name] for name in names.values()})
        if earlier := next((other for other in located if other.settings == train), None):
            same_as[variant.name] = earlier.name
        located.append(variant._replace(settings=train))
    settings = _scoring_steps(run.settings, {step.name: made[step.name][0] for step in plan.base})
    refuse_loss_on_training_data(settings, located)
    return Curated(settings, runs, steps, located, same_as, all_settings)


def _all_settings(variant: Variant, steps: Mapping[str, Manifest]) -> dict[str, Any]:
    """A step's are taken from its manifest, which also has the default bounds of its signals."""
    flat = dotted(variant.settings.model_dump(mode="json"))
    for name, manifest in steps.items():
        flat |= dotted(manifest.settings | {"source": manifest.source}, f"{name}.")
    return flat


def _row_digests(output: str, manifest: Manifest) -> list[str]:
    """Equal for two versions that keep the same rows, though their settings differ."""
    files = {file for name, table in manifest.tables.items() if name not in _NEVER_TRAINED_ON for file in table.files}
    lineage = versions.read_lineage(output, manifest.version)
    digests = {file: digest for digest, file in lineage.files.items()} if lineage else {}
    return sorted(digests.get(file, file) for file in files)


def _with_versions(train: TrainSettings, by_output: Mapping[str, str]) -> TrainSettings:
    def pinned(mixture: Sequence[Ingredient]) -> list[Ingredient]:
        return [
            entry.model_copy(update={"version": entry.version or by_output.get(storage.absolute(entry.source))})
            for entry in mixture
        ]

    stages = [stage.model_copy(update={"mixture": stage.mixture and pinned(stage.mixture)}) for stage in train.stages]
    return train.model_copy(update={"mixture": pinned(train.mixture), "stages": stages})


def _scoring_steps(settings: AblationSettings, outputs: Mapping[str, str]) -> AblationSettings:
    benchmarks = [
        given.model_copy(update={"name": given.name or given.source, "source": outputs[given.source]})
        if given.source in outputs
        else given
        for given in settings.evaluate.benchmarks
    ]
    return settings.model_copy(update={"evaluate": settings.evaluate.model_copy(update={"benchmarks": benchmarks})})
