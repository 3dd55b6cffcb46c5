"""Finds an earlier run in OUTPUT that did the same job, or began it, so that no training is repeated."""

import functools
from datetime import datetime
from typing import Any

import orjson
import xxhash
from pydantic import ValidationError

from jori.infra import storage, versions
from jori.infra.dotted import dotted
from jori.infra.errors import RunError
from jori.infra.hashing import fingerprint
from jori.infra.progress import console
from jori.infra.storage import File
from jori.schemas.conversations import FULL_CONVERSATIONS
from jori.schemas.manifest import Manifest
from jori.schemas.train import TrainSettings
from jori.tasks.data.image_hashes import recorded_hash
from jori.tasks.training import checkpoints
from jori.tasks.training.data.content import document_pages
from jori.tasks.training.data.datasets import Dataset, all_rows, column_names, files_of, table_files
from jori.tasks.training.data.fitting import users_images
from jori.tasks.training.data.plan import DEFAULT_LENGTH, Plan
from jori.tasks.training.history import read_notes
from jori.tasks.training.job import Job, ModelFiles
from jori.tasks.training.models import folder_stamp, model_folder

# Raise this only if the weights of earlier trainings should no longer be used: every OUTPUT then trains again.
REVISION = 1
JOB_FILE = "job.json"
_DATASET_IDENTITY: Any = dict.fromkeys(("source", "table", "image_root", "stamps"), True) | {"traits": {"kind"}}
_RELEASED_PLAN_FIELDS = ("stages", "datasets", "seed", "lanes", "held_out", "reply_tokens")


def training_id(settings: TrainSettings, model: ModelFiles, plan: Plan) -> str:
    """The plan pins the data: an OUTPUT by its version, and a user's files by their stamps."""
    data = plan.model_dump(mode="json", exclude={"warnings"})
    return fingerprint("train", REVISION, _deciding(settings), model, data)[: versions.ID_LENGTH]


def _deciding(settings: TrainSettings) -> dict[str, Any]:
    return dotted(settings.model_dump(mode="json", exclude=settings.OPERATIONAL))


def finished_job(fresh: Job) -> Job | None:
    """The finished job with the same settings, model and rows, whichever jori ran it and whatever its id is."""
    output = fresh.output
    if versions.finished(output, fresh.version):
        return fresh
    remembered = storage.read(path).decode() if storage.stat(path := _reuse_file(output, fresh.version)) else None
    sealed = storage.list_files(f"{output}/versions", lambda name: name.endswith("/manifest.json"), 2)
    for file in sorted(sealed, key=lambda file: -file.modified):
        if not (manifest := versions.finished(output, file.path.split("/")[-2])):
            continue
        job = _stored_job(output, manifest.version) or _recovered_job(manifest, fresh)
        if job and (job.version == remembered or _is_same_job(job, fresh, manifest.created)):
            return job.model_copy(update={"settings": fresh.settings})
    return None


def remember_reuse(job: Job, requested_version: str) -> None:
    """Spares later runs the comparison of rows."""
    if job.version != requested_version and not storage.stat(path := _reuse_file(job.output, requested_version)):
        storage.write(path, job.version.encode())


def _reuse_file(output: str, version: str) -> str:
    return f"{output}/cache/reused/{version}"


def _stored_job(output: str, version: str) -> Job | None:
    for path in filter(storage.stat, (f"{output}/{part}/{version}/{JOB_FILE}" for part in ("versions", "checkpoints"))):
        try:
            job = Job.model_validate_json(storage.read(path))
        except ValidationError:  # from a jori whose checkpoints this one cannot use
            continue
        return job.model_copy(update={"output": output})  # it may have been moved
    return None


def _recovered_job(manifest: Manifest, fresh: Job) -> Job | None:
    """For a version that has no job file, once `jori gc` has removed its checkpoints.

    Nothing else records which weights a folder held. But the version's id was a hash of the job and the code, so
    computing it again for today's model and plan proves that they are the same.
    """
    notes = read_notes(f"{fresh.output}/{model_folder(manifest.version)}")
    lineage = versions.read_lineage(fresh.output, manifest.version)
    if not lineage or len(notes.get("datasets", ())) != len(fresh.plan.datasets):
        return None
    plan = fresh.plan.model_dump(mode="json") | {"datasets": notes["datasets"]}
    is_released = "all_rows_known" not in notes
    for stage, planned in zip(plan["stages"], fresh.plan.stages, strict=True):
        for ingredient, original in zip(stage["ingredients"], planned.ingredients, strict=True):
            ingredient["dataset"] = notes["datasets"][fresh.plan.datasets.index(original.dataset)]
        if is_released and stage.pop("may_grow"):
            stage["max_length"] = DEFAULT_LENGTH
    plan = {name: plan[name] for name in _RELEASED_PLAN_FIELDS} if is_released else plan
    settings, recorded = TrainSettings.model_validate(manifest.settings), dotted(manifest.settings)
    deciding = {name: value for name, value in _deciding(settings).items() if name in recorded}
    for count in range(len(manifest.warnings) + 1):  # the plan's warnings come first
        plan["warnings"] = manifest.warnings[:count]
        if fingerprint("train", lineage.code, deciding, fresh.model, plan).startswith(manifest.version):
            found = {"version": manifest.version, "settings": settings, "plan": Plan.model_validate(plan)}
            return fresh.model_copy(update=found | {"revision": 1})
    return None


def _outline(dataset: Dataset) -> dict[str, Any]:
    """A later commit on the Hub is the same data if the files' stamps are."""
    folders = {"source": storage.unpinned(dataset.source), "image_root": storage.unpinned(dataset.image_root)}
    return dataset.model_dump(include=_DATASET_IDENTITY) | folders


def _is_same_job(earlier: Job, fresh: Job, finished_at: str | None = None) -> bool:
    before, now = _deciding(earlier.settings), _deciding(fresh.settings)
    is_released = earlier.plan.split_by == "path"
    if is_released and (before["max_length"], now["max_length"]) == (DEFAULT_LENGTH, None):  # both are the default
        before["max_length"] = None
    if (earlier.revision, earlier.model, before) != (fresh.revision, fresh.model, now):
        return False
    if not is_released and earlier.plan.image_stamps != fresh.plan.image_stamps:
        return False
    if is_released and finished_at:  # it kept no stamps of users' images
        limit = datetime.fromisoformat(finished_at).timestamp() + 1
        if any(isinstance(file, File) and file.modified > limit for file in users_images(fresh.plan)):
            return False
    old, new = earlier.plan.datasets, fresh.plan.datasets
    outlines = [list(map(_outline, datasets)) for datasets in (old, new)]
    tables = [pair for pair in zip(old, new, strict=False) if pair[0].version != pair[1].version]
    # Rows are read only if all else is the same, so new data costs no comparison.
    is_alike = outlines[0] == outlines[1] and all(first.rows == second.rows for first, second in tables)
    return is_alike and all(_has_same_rows(*pair) for pair in tables)


@functools.lru_cache(64)
def _has_same_rows(old: Dataset, new: Dataset) -> bool:
    """Of two versions of a table, in any order, and with the same image contents."""
    try:
        if _file_stamps(old) == _file_stamps(new):  # a version links the files that did not change
            return True
        console.print(f"Comparing {new.name} with version {old.version}, which was trained on")
        # A column that an upgrade added or removed is provenance, unless it is one that training reads.
        columns = column_names(files_of(old)[0]) & column_names(files_of(new)[0]) | set(FULL_CONVERSATIONS.names)
        return _digest(old, columns) == _digest(new, columns)
    except RunError:  # the old version has gone
        return False


def _file_stamps(dataset: Dataset) -> list[str]:
    """The stamps of its table's files, and of the tables that describe its images."""
    if not (manifest := versions.finished(dataset.source, dataset.version or "")):
        return [dataset.version or ""]
    names = manifest.tables.keys() & {dataset.table, "signals", dataset.traits.documents_table}
    return [file.stamp for name in sorted(names) for file in table_files(dataset, name)]


def _digest(dataset: Dataset, columns: set[str]) -> int:
    total, group_by = 0, dataset.traits.documents_table and dataset.traits.group_by
    for file in files_of(dataset):
        for _, row in all_rows([file]):
            if isinstance(row, dict):
                hashes = [recorded_hash(file.path, image) for image in row.get("images") or () if image]
                pages = document_pages(dataset, file.path, row[group_by]) if group_by else None
                values = _without_nulls({name: row.get(name) for name in columns}), hashes, pages
                total += xxhash.xxh3_128_intdigest(orjson.dumps(values, default=str, option=orjson.OPT_SORT_KEYS))
    return total


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def resumed_job(fresh: Job) -> tuple[Job, list[str]]:
    """The same command goes on with the run that it started, even if a source or jori has a newer version by now."""
    stopped = _stopped_jobs(fresh.output)
    if not stopped or any(job.version == fresh.version for job in stopped):
        return fresh, []
    for job in stopped:
        if not _why_not_resumable(job, fresh):
            warning = (
                f"The data or the model has a newer version than when run {job.version} was stopped. That run "
                "goes on with the data and model that it began with; after it, the same command trains on the new ones."
            )
            return job.model_copy(update={"settings": fresh.settings}), [] if _is_same_job(job, fresh) else [warning]
    return fresh, [
        f"Training starts anew, and not from the checkpoints of the stopped run {stopped[0].version}, because "
        f"{_why_not_resumable(stopped[0], fresh)}. They stay until `jori gc` removes them."
    ]


def _stopped_jobs(output: str) -> list[Job]:
    """Those with a checkpoint to go on from, latest first."""
    files = storage.list_files(f"{output}/checkpoints", lambda name: name.endswith(f"/{JOB_FILE}"), 2)
    jobs = (_stored_job(output, file.path.split("/")[-2]) for file in sorted(files, key=lambda file: -file.modified))
    return [
        job for job in jobs if job and not versions.finished(output, job.version) and checkpoints.last_progress(job)
    ]


def _named_versions(settings: TrainSettings) -> list[str | None]:
    mixtures = [settings.mixture, *(stage.mixture or () for stage in settings.stages)]
    return [entry.version for mixture in mixtures for entry in mixture]


def _why_not_resumable(stopped: Job, fresh: Job) -> str | None:
    before, now = ({"--source": job.source} | _deciding(job.settings) for job in (stopped, fresh))
    if fresh.settings.max_length is None:  # the stopped run's plan has its length
        del before["max_length"]
    if changed := [f"{name} was {value}" for name, value in before.items() if now[name] != value]:
        return " and ".join(changed)
    if _named_versions(stopped.settings) != _named_versions(fresh.settings) and not _is_same_job(stopped, fresh):
        return "its mixture named other versions of the data"
    if stopped.model.stamp and folder_stamp(stopped.model.name) != stopped.model.stamp:
        return f"the files of {stopped.model.name} have changed"
    for dataset in stopped.plan.datasets:
        if dataset not in fresh.plan.datasets and not (
            dataset.version and versions.finished(dataset.source, dataset.version)
        ):
            return f"{dataset.source} no longer holds the data that it read"
    return None
