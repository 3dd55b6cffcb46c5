"""From a pipeline's settings to the runs of its curation flows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra import storage, versions
from jori.infra.dotted import dotted
from jori.infra.errors import UserError, within
from jori.infra.settings import is_section, overridden, undotted
from jori.schemas.base import FlowSettings, merged
from jori.schemas.benchmarks import Benchmark, source_of
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.manifest import RELEASED_TRAITS, Manifest, TableTraits
from jori.schemas.pipeline import PipelineSettings, Step
from jori.schemas.recipe import ExcludeSettings
from jori.schemas.train import TrainSettings

Schemas = Callable[..., Any]  # a flow's class of settings, by its name and the step's plugins
Tables = Mapping[str, TableTraits]
DeclaredTables = Callable[[str], Tables | None]  # by a flow's name; None if they are known only once it has run
Excluded = Benchmark | str
_NOT_CURATION = (TrainSettings, EvaluateSettings, PipelineSettings)
BASE_EVALUATION = "evaluate-base"
_TAKEN = ("train", "evaluate", BASE_EVALUATION, "versions", "cache", "images", "pins", "checkpoints")


class Planned(NamedTuple):
    name: str
    flow: str
    source: str
    output: str
    settings: Any
    given: dict[str, Any]  # those that the step names, or the pipeline for it
    tables: Tables | None = None
    is_benchmark: bool = False

    @property
    def prefix(self) -> str:
        """The prefix of its settings' names in the pipeline."""
        return f"curate.{self.name}.settings."


def plan_steps(
    source: str | None,
    output: str,
    settings: PipelineSettings,
    schemas: Schemas,
    tables: DeclaredTables = RELEASED_TRAITS.get,
) -> list[Planned]:
    """Benchmarks come first, so that they can be kept out of the training data."""
    if not settings.curate:
        raise UserError("A pipeline needs a step, such as --set curate.interleaved.source=posts/.")
    steps = []
    for name, step in settings.curate.items():
        with within(f"the step {name}"):
            planned = _plan(name, step, source, output, settings, schemas)
        declared = tables(planned.flow)
        steps.append(planned._replace(tables=declared, is_benchmark=is_test_set(name, declared or {}, settings)))
    if len({step.output for step in steps}) < len(steps):
        raise UserError("Two steps have one output.")
    # One list of models may serve several pipelines, so a built-in role is accepted even if no step has it.
    roles = {role for flow in {*RELEASED_TRAITS, *(step.flow for step in steps)} for role in _roles(schemas(flow))}
    if unknown := sorted(settings.models.keys() - roles):
        raise UserError(f"No flow has the role models.{unknown[0]}. The roles are: {', '.join(sorted(roles))}.")
    return sorted(steps, key=lambda step: not step.is_benchmark)


def is_test_set(name: str, tables: Tables, settings: PipelineSettings) -> bool:
    """By its flow, or because its questions are scored and no mixture names it."""
    train = settings.train
    mixtures = [stage.mixture or train.mixture for stage in train.stages] or [train.mixture]
    is_trained_on = any(entry.source == name for mixture in mixtures for entry in mixture)
    is_scored = any(entry.source == name and _is_asked(entry, tables) for entry in settings.evaluate.benchmarks)
    return any(traits.test_only for traits in tables.values()) or (is_scored and not is_trained_on)


def _is_asked(benchmark: Benchmark, tables: Tables) -> bool:
    """Whether an OUTPUT's rows are questions to score. A loss is taken only on rows that training holds out."""
    return benchmark.layout != "loss" and any(traits.evaluation_layout for traits in tables.values())


def check_steps(settings: PipelineSettings, schemas: Schemas) -> None:
    """What needs no source. To the pipeline's own schema a step's settings are any JSON, a pasted key included."""
    for name, step in settings.curate.items():
        with within(f"the step {name}"):
            overridden(schema_of(name, step, schemas), {}, [step.settings])


def schema_of(name: str, step: Step, schemas: Schemas) -> Any:
    return schemas(_flow_of(name, step, schemas))


def _flow_of(name: str, step: Step, schemas: Schemas) -> str:
    try:
        schema = schemas(flow := step.flow or name, step.settings.get("plugins"))
    except UserError as error:
        raise UserError(f"Set its flow to one that curates data. {error}") from None
    if issubclass(schema, _NOT_CURATION):
        raise UserError(f"Set its flow to one that curates data, which {flow} does not.")
    if name in _TAKEN:
        raise UserError("The pipeline has a folder of its own with that name. Choose another.")
    return flow


def _roles(schema: Any) -> list[str]:
    models = schema.model_fields.get("models")
    return [
        name for name in (type(models.default).model_fields if models else ()) if is_section(schema, f"models.{name}")
    ]


def _plan(
    name: str, step: Step, root: str | None, output: str, settings: PipelineSettings, schemas: Schemas
) -> Planned:
    flow = _flow_of(name, step, schemas)
    if not (source := step.source or root):
        raise UserError("It has no source, and there is no --source.")
    if root and step.source and not step.source.startswith("~"):
        source = storage.resolve(storage.absolute(root), step.source)
    schema = schemas(flow)
    shared = settings.model_dump(include=set(FlowSettings.model_fields), exclude_defaults=True)
    # A recipe whose only role is that of plugin signals has no use for the default model.
    wanted = set(_roles(schema)) - ({"default"} if len(_roles(schema)) == 2 else set())
    roles = settings.model_dump(include={"models": wanted}, exclude_unset=True).get("models")
    # A step that names a model does so in full, so that one server's key never goes to another.
    given_alone = overridden(schema, {}, [step.settings])
    lent = {role: given for role, given in (roles or {}).items() if not getattr(given_alone.models, role).url}
    given = merged(shared | ({"models": lent} if lent else {}), undotted(schema, step.settings))
    step_output = storage.output_folder(step.output or f"{output}/{name}")
    return Planned(name, flow, storage.absolute(source), step_output, overridden(schema, given, []), given)


def previous_version(step: Planned, pipeline_output: str) -> Manifest | None:
    """That of the step's OUTPUT or, if the step has been given a new one, that of its last."""
    if head := versions.head_to_replace(step.output, step.flow):
        return head.manifest
    pipeline = versions.read_head(pipeline_output)
    for part in pipeline.manifest.parts if pipeline else ():
        if (part.name, part.flow) == (step.name, step.flow):
            head = versions.read_head(storage.resolve(pipeline_output, part.output))
    return head.manifest if head else None


def sparing_benchmarks(step: Planned, steps: Sequence[Planned], output: str, settings: PipelineSettings) -> Any:
    """The step's settings, with all the benchmarks that it leaves out."""
    benchmarks = _benchmarks_to_exclude(step, steps, settings)
    if step.settings.unnamed_settings == "keep":
        benchmarks += benchmarks_no_longer_excluded(step, steps, output, settings)
    before = _excluded_before(step, output)
    if set(before) == set(benchmarks):  # another order would make another version, and so train again
        benchmarks = before
    exclude = step.settings.exclude.model_copy(update={"benchmarks": benchmarks})
    return step.settings.model_copy(update={"exclude": exclude})


def _benchmarks_to_exclude(step: Planned, steps: Sequence[Planned], settings: PipelineSettings) -> list[Excluded]:
    """A step leaves out every benchmark that the pipeline makes or scores."""
    if step.is_benchmark:
        return list(step.settings.exclude.benchmarks)
    made = [other.output for other in steps if other.is_benchmark]
    scored = (_as_excluded(entry) for entry in settings.evaluate.benchmarks if entry.source not in settings.curate)
    return list(dict.fromkeys([*step.settings.exclude.benchmarks, *made, *filter(None, scored)]))


def _as_excluded(scored: Benchmark) -> Excluded | None:
    source = storage.absolute(scored.source)
    if manifest := versions.manifest_if_output(source):
        return source if manifest.is_benchmark or _is_asked(scored, manifest.traits) else None
    root = scored.image_root and storage.absolute(scored.image_root)
    # Its name in the scores changes no row.
    benchmark = scored.model_copy(update={"source": source, "image_root": root, "name": None})
    return source if benchmark == Benchmark(source=source) else benchmark


def _excluded_before(step: Planned, output: str) -> list[Excluded]:
    previous = previous_version(step, output)
    return _entries(previous.settings.get("exclude", {}).get("benchmarks", []) if previous else [])


def _entries(value: Any) -> list[Excluded]:
    return ExcludeSettings(benchmarks=value).benchmarks


def _absolute(benchmark: Excluded) -> str:
    return storage.absolute(source_of(benchmark))


def benchmarks_no_longer_excluded(
    step: Planned, steps: Sequence[Planned], output: str, settings: PipelineSettings
) -> list[Excluded]:
    """Those that the step's last version left out and this run would not, unless the user took them off its list."""
    accounted_for = set(map(_absolute, _benchmarks_to_exclude(step, steps, settings)))
    before = _excluded_before(step, output)
    if head := versions.read_head(output):
        old = head.manifest.settings
        if "benchmarks" in step.given.get("exclude", {}) and step.name in old.get("curate", ()):
            listed = dotted(old["curate"][step.name]["settings"]).get("exclude.benchmarks", [])
            accounted_for.update(map(_absolute, _entries(listed)))
        # If the pipeline's folder was moved, so were the benchmarks in it.
        moved = tuple(
            f"/{part.output}"
            for part in head.manifest.parts
            if part.is_inside and f"{output}/{part.output}" in accounted_for - set(map(source_of, before))
        )
        accounted_for.update(source for source in map(source_of, before) if source.endswith(moved))
    return [benchmark for benchmark in before if _absolute(benchmark) not in accounted_for]
