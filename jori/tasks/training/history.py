"""What a checkpoint has been trained on: its jori.json, and the content keys of every row that it has learned.

Both cover the checkpoints that it came from, so it can be moved and they can be deleted. This needs no torch.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import orjson

from jori.infra import storage, versions
from jori.infra.errors import RunError, UserError, describe
from jori.tasks.training.data.content import KeySet, content_of, image_key, keys_to_store, row_keys
from jori.tasks.training.data.datasets import Dataset, Entry, all_rows, files_of
from jori.tasks.training.data.images import image_hash, image_info, perceptual_hashes
from jori.tasks.training.data.split import Split
from jori.tasks.training.job import Job
from jori.tasks.training.packs import Pack, UnreadableImage

NOTES_FILE, KEYS_FILE = "jori.json", "jori-trained-rows.npy"
Notes = dict[str, Any]
_MAX_ANCESTORS = 32
_ROWS_PER_BATCH = 256
_CHECKPOINT = re.compile(r"/versions/[0-9a-f]{16}/model$")


class UnknownTraining(UserError):
    """What a checkpoint was trained on can no longer be told."""


def read_object(path: str) -> dict[str, Any]:
    try:
        return dict(orjson.loads(storage.read(path)))
    except (ValueError, TypeError):
        raise UserError(f"{path} is not a JSON object.") from None


def read_notes(folder: str) -> Notes:
    notes = read_object(f"{folder}/{NOTES_FILE}") if storage.stat(f"{folder}/{NOTES_FILE}") else {}
    # Older checkpoints have their split only in the manifest of their version.
    if notes and "held_out" not in notes and (head := versions.read_head(folder.rpartition("/")[0])):
        settings = head.manifest.settings
        if head.manifest.version == notes.get("version"):
            notes["held_out"] = {"share": settings["held_out"]["share"], "seed": settings["seed"]}
    return notes


def _with_ancestors(folder: str, notes: Notes) -> Iterator[tuple[str, Notes]]:
    """Up to the first that speaks for its own ancestors, as every checkpoint with keys does."""
    for _ in range(_MAX_ANCESTORS):
        if notes:
            yield folder, notes
        folder = notes.get("base_model") or ""
        if "all_rows_known" in notes or not (folder.startswith("/") or storage.is_remote(folder)):
            return
        notes = read_notes(folder)


def all_datasets(notes: Notes) -> list[Dataset]:
    """Also those of the checkpoints that it was trained from."""
    chain = [earlier for _, earlier in _with_ancestors("", notes)]
    listed = [dataset for run in chain for name in ("datasets", "earlier_datasets") for dataset in run.get(name, ())]
    return list(dict.fromkeys(map(Dataset.model_validate, listed)))


def check_training_is_known(folder: str) -> None:
    """Raises UnknownTraining where `trained_keys` would miss rows. Reads no rows."""
    chain = list(_with_ancestors(folder, read_notes(folder)))
    for checkpoint, notes in chain:
        if notes.get("all_rows_known") is False:
            raise UnknownTraining(f"The data of a checkpoint before {checkpoint} had gone when that was trained.")
        if notes.get("all_rows_known") and not storage.stat(f"{checkpoint}/{KEYS_FILE}"):
            raise UnknownTraining(f"{checkpoint} lacks its file {KEYS_FILE}.")
        for dataset in () if "all_rows_known" in notes else notes.get("datasets", ()):
            try:
                files_of(Dataset.model_validate(dataset))
            except (RunError, UserError, FileNotFoundError) as error:
                raise UnknownTraining(
                    f"{checkpoint} lists no rows, and its data is not as it was. {describe(error)}"
                ) from None
    if (
        chain
        and "all_rows_known" not in (oldest := chain[-1][1])
        and _CHECKPOINT.search(oldest.get("base_model") or "")
    ):
        raise UnknownTraining(f"{chain[-1][0]} was trained from {oldest['base_model']}, which has gone.")


def trained_keys(folder: str) -> KeySet:
    """A checkpoint of output format 1 carries none, so its data is read again."""
    found = []
    for checkpoint, notes in _with_ancestors(folder, read_notes(folder)):
        if "all_rows_known" in notes:
            found.append(carried_keys(checkpoint).sorted)
        else:
            held_out = notes.get("held_out") or {"share": 0, "seed": 0}
            datasets = map(Dataset.model_validate, notes.get("datasets", ()))
            found.append(keys_of_datasets(datasets, Split(held_out["share"], held_out["seed"], "path")).sorted)
    return KeySet(*found)


def carried_keys(folder: str) -> KeySet:
    return KeySet.read(f"{folder}/{KEYS_FILE}")


def keys_of_datasets(datasets: Iterable[Dataset], split: Split) -> KeySet:
    """The keys of all rows that the split does not hold out."""
    return KeySet(key for dataset in datasets for key in _keys_of_dataset(dataset, split))


def _keys_of_dataset(dataset: Dataset, split: Split) -> Iterator[int]:
    entries = (Entry(file.path, name, row) for file in files_of(dataset) for name, row in all_rows([file]))
    trained = (entry for entry in entries if not split.holds_out(dataset, entry, None))
    while batch := list(itertools.islice(trained, _ROWS_PER_BATCH)):
        yield from itertools.chain(
            *storage.overlapped(dataset.image_root, partial(_keys_by_any_method, dataset), batch)
        )


def _keys_by_any_method(dataset: Dataset, entry: Entry) -> list[int]:
    keys: list[int] = []
    for content in filter(None, (content_of(dataset, method, entry.row) for method in ("sft", "dpo"))):
        paths = []
        for image in content.images:
            keys.append(image_key(image_hash(dataset, entry.file, image)))
            with suppress(UnreadableImage):
                paths.append(image_info(dataset, entry.file, image).path)
        keys += keys_to_store(row_keys(dataset, entry, content), perceptual_hashes(paths))
    return keys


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
