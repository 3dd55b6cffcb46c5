"""From a command to a job: what it trains, on what, and whether that is finished or half done."""

from importlib.util import find_spec
from typing import Any, NamedTuple

from pydantic import ValidationError

from jori.infra import storage, versions
from jori.infra.dotted import dotted
from jori.infra.errors import UserError, reading_input
from jori.infra.hashing import code_version, fingerprint
from jori.infra.progress import console
from jori.schemas.manifest import Manifest
from jori.schemas.train import TrainSettings
from jori.tasks.training import checkpoints
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.fitting import check_losses, fit_to_data
from jori.tasks.training.data.plan import plan_data
from jori.tasks.training.job import Job
from jori.tasks.training.methods.servers import check_servers
from jori.tasks.training.models import folder_stamp, notes_folder, resolve_model, trained_version
from jori.tasks.training.notes import UnknownTraining, all_datasets, check_training_is_known, read_notes
from jori.tasks.training.trained_rows import inherit_keys

_JOB = "job.json"


class TrainingRun(NamedTuple):
    job: Job
    head: versions.Head | None
    finished: Manifest | None
    warnings: list[str]


def prepare_training(source: str | None, output: str, settings: TrainSettings) -> TrainingRun:
    """Loads no weights and writes nothing."""
    output, source = storage.absolute(output), source and storage.absolute(source)
    with reading_input():
        head = versions.head_to_replace(output, "train")
        model = resolve_model(settings)
        if head and settings.model and not model.revision and storage.absolute(settings.model) == output:
            raise UserError(
                f"With {output} as both model and output, every rerun would train again. Name a new output."
            )
        plan, encoder = plan_data(source, output, settings), Encoder(model, settings)
        plan, earlier = fit_to_data(plan, encoder), notes_folder(model)
    version = fingerprint("train", code_version(), _deciding(settings), model, plan)[: versions.ID_LENGTH]
    job = Job(output=output, version=version, source=source, settings=settings, model=model, plan=plan)
    finished, notes = versions.finished(output, version), list[str]()
    if not finished:
        with reading_input():
            job, notes = _resumed(_with_history(job, earlier))
            check_losses(job.plan, encoder, settings)
        if settings.grpo.url and any(stage.method == "grpo" for stage in plan.stages):
            check_servers(job)
    if not find_spec("tensorboard"):
        notes.append("No TensorBoard logs are written, since tensorboard is not installed.")
    return TrainingRun(job, head, finished, [*job.plan.warnings, *notes])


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


def _deciding(settings: TrainSettings) -> dict[str, Any]:
    return dotted(settings.model_dump(mode="json", exclude=settings.OPERATIONAL))


def _stopped_jobs(output: str) -> list[Job]:
    """Those with a checkpoint to go on from, latest first."""
    found = []
    files = storage.list_files(f"{output}/checkpoints", lambda name: name.endswith(f"/{_JOB}"), 2)
    for file in sorted(files, key=lambda file: -file.modified):
        try:
            job = Job.model_validate_json(storage.read(file.path))
        except ValidationError:  # from a jori whose checkpoints this one cannot use
            continue
        job.output = output  # it may have been moved
        if not versions.finished(output, job.version) and checkpoints.last_progress(job):
            found.append(job)
    return found


def _resumed(fresh: Job) -> tuple[Job, list[str]]:
    """The same command goes on with the run that it started, even if a source or jori has a newer version by now."""
    stopped = _stopped_jobs(fresh.output)
    if not stopped or any(job.version == fresh.version for job in stopped):
        return fresh, []
    for job in stopped:
        if not _obstacle(job, fresh):
            return job.model_copy(update={"settings": fresh.settings}), [
                f"The data, the model or jori has a newer version than when run {job.version} was stopped. That run "
                "goes on with the data and model that it began with; after it, the same command trains on the new ones."
            ]
    return fresh, [
        f"Training starts anew, and not from the checkpoints of the stopped run {stopped[0].version}, because "
        f"{_obstacle(stopped[0], fresh)}. They stay until `jori gc` removes them."
    ]


def _obstacle(stopped: Job, fresh: Job) -> str | None:
    before, now = ({"--source": job.source} | _deciding(job.settings) for job in (stopped, fresh))
    if fresh.settings.max_length is None:  # the stopped run's plan has its length
        del before["max_length"]
    if changed := [f"{name} was {value}" for name, value in before.items() if now[name] != value]:
        return " and ".join(changed)
    if stopped.model.stamp and folder_stamp(stopped.model.name) != stopped.model.stamp:
        return f"the files of {stopped.model.name} have changed"
    for one in stopped.plan.datasets:
        if one not in fresh.plan.datasets and not (one.version and versions.finished(one.source, one.version)):
            return f"{one.source} no longer holds the data that it read"
    return None


def begin(run: TrainingRun) -> None:
    """Pins what the run reads, and notes what it is for a later command to resume."""
    job = run.job
    read = [(one.source, one.version) for one in job.plan.datasets if one.version] + trained_version(job.model)
    for output, version in dict.fromkeys(read):
        try:
            versions.pin(output, version, f"{job.output} was trained from it.")
        except OSError as error:
            run.warnings.append(
                f"Version {version} of {output} could not be pinned ({error.strerror}), so `jori gc` may remove it."
            )
    if run.finished:
        return console.print(f"Version {job.version} is trained already.")
    storage.write(f"{job.checkpoint_folder}/{_JOB}", job.model_dump_json().encode())
    inherit_keys(job, notes_folder(job.model))
    for warning in run.warnings:  # the end of the run may be days away
        console.print(f"jori: warning: {warning}")
    progress = checkpoints.last_progress(job)
    since = f", from the checkpoint of step {progress.step:,}" if progress else ""
    console.print(f"Training {job.model.name} for {job.steps:,} steps{since}")
