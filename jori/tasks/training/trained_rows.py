"""Keeps the content keys of what a run has learned, beside its checkpoints, until they go into its model's folder."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from jori.infra import storage
from jori.tasks.training.data.content import image_key
from jori.tasks.training.job import Job
from jori.tasks.training.notes import Keys, UnknownTraining, check_training_is_known, trained_keys
from jori.tasks.training.packs import Pack


def _file(job: Job, step: int) -> str:
    """Holds the keys since the checkpoint before. That of step 0 has those of the model that the run began with."""
    return f"{job.checkpoint_folder}/trained-{step:09}.npy"


def keys_in(packs: Iterable[Pack]) -> np.ndarray:
    samples = [sample for pack in packs for sample in pack]
    images = [image_key(image.hash) for sample in samples for image in sample.images if image.hash]
    return np.array([*(key for sample in samples for key in sample.keys), *images], np.uint64)


def inherit_keys(job: Job, model_folder: str | None) -> None:
    if model_folder and not storage.stat(_file(job, 0)):
        with suppress(UnknownTraining):  # the plan says so
            check_training_is_known(model_folder)
            trained_keys(model_folder).write(_file(job, 0))


def inherited_keys(job: Job) -> Keys:
    return Keys.read(*filter(storage.stat, [_file(job, 0)]))


def store_keys(job: Job, step: int, keys: Iterable[np.ndarray]) -> None:
    """A run that was killed before its checkpoint was whole repeats the same rows, so what it left stays true."""
    earlier = Keys.read(*filter(storage.stat, [path := _file(job, step)]))
    Keys(earlier.sorted, *keys).write(path)


def all_keys(job: Job) -> Keys:
    files = storage.list_files(
        job.checkpoint_folder, lambda name: name.startswith("trained-") and name.endswith(".npy"), 1
    )
    return Keys.read(*(file.path for file in files))
