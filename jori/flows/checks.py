"""All that a flow can refuse before it does any work. The command line calls these before any engine starts."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from jori.flows.catalog import declared_tables, load, settings_class, use_plugins
from jori.infra import storage
from jori.infra.cluster import check_address, is_private
from jori.infra.errors import UserError, check_installed, reading_input, within
from jori.infra.overrides import overrides_of
from jori.infra.plurals import count_of
from jori.infra.progress import console
from jori.schemas.ablation import AblationSettings
from jori.schemas.base import FlowSettings
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.pipeline import PipelineSettings
from jori.schemas.train import TrainSettings

if TYPE_CHECKING:
    from jori.tasks.engine.run import Run

_TINY_SOURCE_BYTES = 256 << 10


class Checked(NamedTuple):
    source: str | None
    output: str
    files: int | None = None  # in the source
    is_unchanged: bool = False  # as far as can be told at once: the images that a source names may have changed
    is_tiny: bool = False  # done sooner than Ray starts


def check(flow: str, source: str | None, output: str, settings: Any) -> Checked:
    check_address()
    storage.output_folder(output)
    with reading_input():
        checked = load(flow, "check")(flow, source, output, settings)
        storage.check_writable(checked.output)
        return checked


def check_aloud(flow: str, source: str | None, output: str, settings: Any) -> Checked:
    """For a run that is about to start."""
    checked = check(flow, source, output, settings)
    if checked.files is not None:
        console.print(f"Reading {count_of(checked.files, 'files')} from {checked.source}")
    return checked


def prepare(flow: str, source: str | None, output: str, settings: FlowSettings) -> "Run":
    from jori.tasks.engine.run import prepare_recipe, prepare_run

    use_plugins(getattr(settings, "plugins", ()))  # of two recipes with one name, this run's
    if recipe := load(flow, "recipe"):
        return prepare_recipe(recipe, source or "", output, settings)
    return prepare_run(flow, source or "", output, settings, partial(load(flow, "find"), settings=settings))


def _prepare_with_source(flow: str, source: str | None, output: str, settings: FlowSettings) -> "Run":
    if not source:
        raise UserError(f"The {flow} flow needs --source: a file, folder or quoted glob, local or remote.")
    return prepare(flow, source, output, settings)


def check_curation(flow: str, source: str | None, output: str, settings: FlowSettings) -> Checked:
    from jori.tasks.engine.earlier import find_earlier

    run = _prepare_with_source(flow, source, output, settings)
    find_earlier(run.recipe, run.output)
    if run.settings.exclude.benchmarks:
        from jori.tasks.evaluation.benchmark_images import check_benchmarks

        check_benchmarks(run.settings.exclude.benchmarks, run.output)
    if run.recipe.has_later_steps:
        from jori.tasks.engine.plugin_signals import check_signals

        check_signals(run)
    run.recipe.check(run)
    _ = run.recipe.model_key  # refuses wrong prompts
    checked = Checked(run.source.given, run.output, len(run.source.stamps))
    if run.settings.plugins or not run.recipe.is_built_in():  # a plugin's crash must not take this process with it
        return checked
    size = sum(file.size for part in run.source.parts for file in part.files)
    is_tiny = size <= _TINY_SOURCE_BYTES and not (run.recipe.models or run.settings.workers)
    return checked._replace(is_unchanged=_is_unchanged(run), is_tiny=is_tiny)


def _is_unchanged(run: "Run") -> bool:
    if not (run.head and run.previous):
        return False
    made_from = run.previous.inputs, run.head.manifest.overrides
    return made_from == (run.source.stamps, overrides_of(run.settings))


def check_evaluation(flow: str, source: str | None, output: str, settings: EvaluateSettings) -> Checked:
    from jori.tasks.evaluation.version import check_input

    first = next((benchmark.source for benchmark in settings.benchmarks), None)
    check_input(run := _prepare_with_source(flow, source or first, output, settings))
    return Checked(run.source.given, run.output, files=len(run.source.stamps))


def check_mesh(settings: TrainSettings) -> None:
    check_installed(settings, "ray", "pandas")  # Ray Train imports pandas

    from jori.tasks.training.mesh import count_gpus, count_ranks

    # Another cluster's GPUs are known only once it is joined.
    if is_private() or settings.parallel.data:
        count_ranks(settings, count_gpus() if is_private() else 0)


def check_training(flow: str, source: str | None, output: str, settings: TrainSettings) -> Checked:
    check_mesh(settings)

    from jori.tasks.training.preparation import prepare_training

    run = prepare_training(source, output, settings)
    return Checked(run.job.source, run.job.output, is_unchanged=bool(run.finished))


def check_ablation(flow: str, source: str | None, output: str, settings: AblationSettings) -> Checked:
    """Every variant is checked before the first trains."""
    check_installed(settings.train)

    from jori.tasks.ablation.curation import plan_curation
    from jori.tasks.ablation.plan import list_variants, start_evaluation
    from jori.tasks.pipeline.learning import check_training_data
    from jori.tasks.training.models import resolve_model

    output = prepare(flow, None, output, settings).output
    variants = list_variants(source, settings, settings_class)
    if not settings.evaluate.benchmarks:
        raise UserError("An ablation needs something to score. List it in evaluate.benchmarks.")
    plan = plan_curation(source, output, settings, variants, settings_class, declared_tables)
    for variant in variants:
        with within(f"the variant {variant.name}", "train."):
            if settings.curate:  # its data does not exist yet
                check_mesh(variant.settings)
                resolve_model(variant.settings)
                check_training_data(output, settings.model_copy(update={"train": variant.settings}), plan.base)
            else:
                check("train", None, variant.output(output, settings.all_seeds[0], "train"), variant.settings)
    if given := [benchmark for benchmark in settings.evaluate.benchmarks if benchmark.source not in settings.curate]:
        changes = {"benchmarks": given} | ({"allow_shrink": True} if given != settings.evaluate.benchmarks else {})
        scoring = settings.model_copy(update={"evaluate": settings.evaluate.model_copy(update=changes)})
        with within("the evaluation", "evaluate."):
            check("evaluate", None, *start_evaluation(output, scoring, variants))
    for name, step, _ in plan.runs:
        with within(f"the step {name}", step.prefix):
            check(step.flow, step.source, step.output, step.settings)
    return Checked(source and storage.absolute(source), output)


def check_pipeline(flow: str, source: str | None, output: str, settings: PipelineSettings) -> Checked:
    """All that does not need a step's result, so that no mistake waits for the curation to end."""
    from jori.tasks.pipeline.steps import plan_steps
    from jori.tasks.pipeline.subflows import evaluating

    output = prepare(flow, None, output, settings).output
    steps = plan_steps(source, output, settings, settings_class, declared_tables)
    check_mesh(settings.train)

    from jori.tasks.pipeline.learning import check_training_data
    from jori.tasks.training.models import resolve_model

    with within("the training", "train."):
        model = resolve_model(settings.train)
    check_training_data(output, settings, steps)
    given = [benchmark for benchmark in settings.evaluate.benchmarks if benchmark.source not in settings.curate]
    scoring = settings.evaluate.model_copy(update={"benchmarks": given, "allow_shrink": True})
    scoring = evaluating(scoring, model.name, revision=model.revision)
    if given:
        with within("the evaluation", "evaluate."):
            check("evaluate", None, f"{output}/evaluate", scoring)
    for step in steps:
        with within(f"the step {step.name}", step.prefix):
            check(step.flow, step.source, step.output, step.settings)
    return Checked(source and storage.absolute(source), output)
