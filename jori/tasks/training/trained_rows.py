"""Keeps the content keys of what a run has learned, beside its checkpoints, until they go into its model's folder."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np

from jori.infra import storage
from jori.tasks.training.data.content import KeySet, image_key, keys_to_store
from jori.tasks.training.job import Job
from jori.tasks.training.notes import UnknownTraining, check_training_is_known, trained_keys
from jori.tasks.training.packs import Pack


def _file(job: Job, step: int) -> str:
    """Holds the keys since the checkpoint before. That of step 0 has those of the model that the run began with."""
    return f"{job.checkpoint_folder}/trained-{step:09}.npy"


def keys_in(packs: Iterable[Pack], perceptual_hashes: Mapping[str, int]) -> np.ndarray:
    """`perceptual_hashes` has the images that this rank loaded. The other ranks add theirs."""
    keys: list[int] = []
    for sample in (sample for pack in packs for sample in pack):
        loaded = (perceptual_hashes.get(image.hash or image.path) for image in sample.images)
        keys += keys_to_store(sample.keys, (hash for hash in loaded if hash is not None)) if sample.keys else ()
        keys += [image_key(image.hash) for image in sample.images if image.hash]
    return np.array(keys, np.uint64)


def inherit_keys(job: Job, model_folder: str | None) -> None:
    if model_folder and not storage.stat(_file(job, 0)):
        with suppress(UnknownTraining):  # the plan says so
            check_training_is_known(model_folder)
            trained_keys(model_folder).write(_file(job, 0))


def inherited_keys(job: Job) -> KeySet:
    return KeySet.read(_file(job, 0))


def store_keys(job: Job, step: int, keys: Iterable[np.ndarray]) -> None:
    """A run that was killed before its checkpoint was whole repeats the same rows, so what it left stays true."""
    earlier = KeySet.read(path := _file(job, step))
    KeySet(earlier.sorted, *keys).write(path)


def all_keys(job: Job) -> KeySet:
    files = storage.list_files(
        job.checkpoint_folder, lambda name: name.startswith("trained-") and name.endswith(".npy"), 1
    )
    return KeySet.read(*(file.path for file in files))
