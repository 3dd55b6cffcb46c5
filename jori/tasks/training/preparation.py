"""From a command to a job that is ready to start: planned, checked, and safe from `jori gc` and from a second run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from jori.infra import storage, versions
from jori.infra.errors import UserError, reading_input
from jori.infra.locks import folder_lock, lease, new_scratch
from jori.infra.plurals import count_of
from jori.infra.progress import console
from jori.schemas.manifest import Manifest
from jori.schemas.train import TrainSettings
from jori.tasks.engine.run import leasing_inputs
from jori.tasks.training import checkpoints
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import check_skipped_rows, fit_to_data, held_out_warnings
from jori.tasks.training.data.plan import plan_data
from jori.tasks.training.history import (
    UnknownTraining,
    all_datasets,
    check_training_is_known,
    inherit_keys,
    inherited_keys,
    read_notes,
)
from jori.tasks.training.job import Job
from jori.tasks.training.methods.sampling import check_servers
from jori.tasks.training.models import notes_folder, resolve_model, trained_version
from jori.tasks.training.reuse import JOB_FILE, REVISION, finished_job, remember_reuse, resumed_job, training_id
from jori.tasks.training.tracking import check_tracker


class TrainingRun(NamedTuple):
    job: Job
    head: versions.Head | None
    finished: Manifest | None
    warnings: list[str]
    requested_version: str  # the job's own differs if an earlier run is reused or resumed


def plan_job(source: str | None, output: str, settings: TrainSettings) -> tuple[Job, Encoder]:
    """The job as it would start today, whatever is in OUTPUT."""
    model = resolve_model(settings)
    plan, encoder = plan_data(source, output, settings), Encoder(model, settings)
    plan = fit_to_data(plan, encoder)
    version = training_id(settings, model, plan)
    job = Job(
        output=output, version=version, source=source, settings=settings, model=model, plan=plan, revision=REVISION
    )
    return job, encoder


def prepare_training(source: str | None, output: str, settings: TrainSettings) -> TrainingRun:
    """Loads no weights and writes nothing."""
    output, source = storage.absolute(output), source and storage.absolute(source)
    with reading_input():
        head = versions.head_to_replace(output, "train")
        fresh, encoder = plan_job(source, output, settings)
        if head and settings.model and not fresh.model.revision and storage.absolute(settings.model) == output:
            raise UserError(
                f"With {output} as both model and output, every rerun would train again. Name a new output."
            )
        if job := finished_job(fresh):
            finished, notes = versions.finished(output, job.version), list[str]()
        else:
            finished, (job, notes) = None, resumed_job(_with_history(fresh, notes_folder(fresh.model)))
            check_skipped_rows(job.plan, encoder, settings)
    if not finished and settings.grpo.url and any(stage.method == "grpo" for stage in job.plan.stages):
        check_servers(job)
    if not finished:
        check_tracker(settings.tracking)
    if not find_spec("tensorboard"):
        notes.append("No TensorBoard logs are written, since tensorboard is not installed.")
    return TrainingRun(job, head, finished, [*job.plan.warnings, *notes], fresh.version)


def _with_history(job: Job, earlier: str | None) -> Job:
    """`earlier` is the folder that tells what its model has learned already."""
    if earlier is None:
        return job
    job = job.model_copy(update={"earlier_datasets": all_datasets(read_notes(earlier))}, deep=True)
    try:
        check_training_is_known(earlier)
    except UnknownTraining as error:
        job.plan.knows_earlier_rows = False
        job.plan.warnings.append(f"No held-out figures are measured, since the model may have learned any row. {error}")
    return job


def begin(run: TrainingRun) -> None:
    """Pins what the run reads, and notes what it is for a later command to resume."""
    job = run.job
    read = [(dataset.source, dataset.version) for dataset in job.plan.datasets if dataset.version] + trained_version(
        job.model
    )
    for output, version in dict.fromkeys(read):
        try:
            versions.pin(output, version, f"{job.output} was trained from it.")
        except OSError as error:
            run.warnings.append(
                f"Version {version} of {output} could not be pinned ({error.strerror}), so `jori gc` may remove it."
            )
    if run.finished:
        remember_reuse(job, run.requested_version)
        return console.print(f"Version {job.version} is trained already.")
    storage.write(f"{job.checkpoint_folder}/{JOB_FILE}", job.model_dump_json().encode())
    inherit_keys(job, notes_folder(job.model))
    run.warnings.extend(held_out_warnings(job.plan, Encoder(job.model, job.settings), inherited_keys(job)))
    for warning in run.warnings:  # the end of the run may be days away
        console.print(f"jori: warning: {warning}")
    progress = checkpoints.last_progress(job)
    since = f", from the checkpoint of step {progress.step:,}" if progress else ""
    console.print(f"Training {job.model.name} for {count_of(job.steps, 'steps')}{since}")


@contextmanager
def reserved_training(source: str | None, output: str, settings: TrainSettings) -> Iterator[tuple[TrainingRun, str]]:
    """Yields the prepared run, and the file of its lease."""
    output = storage.absolute(output)
    with leasing_inputs(source, settings), ExitStack() as stack:
        # An earlier run must be safe from gc before it is chosen. A new folder is written to only after the checks.
        has_runs = versions.head_to_replace(output, "train") or storage.list_files(f"{output}/checkpoints", depth=2)
        alive = stack.enter_context(lease(output, new_scratch(output))) if has_runs else None
        run = prepare_training(source, output, settings)
        alive = alive or stack.enter_context(lease(output, new_scratch(output)))
        if not run.finished:
            try:
                stack.enter_context(folder_lock(f"{output}/cache/locks/{run.job.version}"))
            except UserError:
                raise UserError(
                    f"Another run is training version {run.job.version} into {output}, and the two would overwrite "
                    "each other's checkpoints. Wait for it, or stop it."
                ) from None
        yield run, alive
