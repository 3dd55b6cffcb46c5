"""Finds benchmark items in the training data. A task holds the benchmark's keys and one chunk of training rows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jori.infra import storage
from jori.infra.errors import RunError, UserError, describe
from jori.infra.exchange import Inbox, gather
from jori.infra.runner import shares
from jori.infra.storage import File
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.evaluate import EvaluateSettings
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.reader import read_conversation
from jori.tasks.data.dedup import simhash
from jori.tasks.data.image_hashes import content_hash, recorded_hash
from jori.tasks.data.images.find import locate_files
from jori.tasks.data.images.formats import MAX_BYTES
from jori.tasks.data.images.near_copies import fingerprint_image
from jori.tasks.data.readers.records import BadRow
from jori.tasks.engine.exclude import find_overlaps
from jori.tasks.engine.fingerprints import USES, file_name
from jori.tasks.engine.near_copies import find_near_copies
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.answers import words
from jori.tasks.evaluation.benchmark_images import BenchmarkFile, fingerprint_benchmarks
from jori.tasks.evaluation.items import Item, as_list
from jori.tasks.evaluation.model import Model
from jori.tasks.training.data.content import image_key
from jori.tasks.training.data.datasets import Dataset, all_rows, files_of
from jori.tasks.training.data.plan import plan_data
from jori.tasks.training.history import all_datasets, carried_keys

_BYTES_PER_TASK, _ROWS_AT_ONCE = 256 << 20, 256


class _Wanted(NamedTuple):
    places: dict[str, list[int]]  # of the items, by image, document or first line
    questions: list[str]
    sizes: set[int]  # a file of another size need not be read


class _Task(NamedTuple):
    dataset: Dataset
    files: list[File]

    def batches(self) -> Iterator[tuple[File, list[tuple[int, dict[str, Any]]]]]:
        """Its rows, numbered throughout."""
        numbers = itertools.count()
        for file in self.files:
            rows = ((next(numbers), row) for _, row in all_rows([file]) if isinstance(row, dict))
            while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                yield file, batch


def training_data(model: Model, trained_on: Sequence[str], output: str) -> list[Dataset]:
    """Also that of the checkpoints that this one was trained from."""
    datasets = [dataset for source in trained_on for dataset in plan_data(source, output, TrainSettings()).datasets]
    return list(dict.fromkeys([*datasets, *all_datasets(model.notes)]))


def find_overlap(
    run: Run[EvaluateSettings], items: Sequence[Item], datasets: Sequence[Dataset], model: Model
) -> tuple[dict[int, str], list[str]]:
    """By an item's place, `question` if it was asked on the same image or document, else `image`; and warnings."""
    found: dict[int, str] = {}
    if not (items and datasets):
        return found, []
    places: dict[str, list[int]] = defaultdict(list)
    for place, item in enumerate(items):
        keys = [image.hash for image in item.shown if not image.page] + [_document_key(item.document or "")] * bool(
            item.document
        )
        for key in keys or [_line_key(item.question)]:
            places[key].append(place)
    warnings: list[str] = []
    tasks: list[_Task] = []
    for dataset in datasets:
        try:
            chunks = shares(files_of(dataset), lambda file: file.size, _BYTES_PER_TASK, run.runner.workers)
            tasks += [_Task(dataset, files) for files in chunks]
        except (RunError, UserError, OSError) as error:
            warnings.append(f"Overlap with {dataset.name} is unknown: {describe(error)}")
    copies = _find_copies(run, items, tasks, places)
    questions = [_plain(item.question) for item in items]
    wanted = _Wanted(dict(places), questions, {image.file.size for item in items for image in item.shown})
    for place, how in itertools.chain(*run.runner.map("overlap", partial(_search, wanted), tasks, copies)):
        found[place] = max(how, found.get(place, how))
    # The checkpoint itself knows the images that it has learned from, wherever its data has gone.
    learned = carried_keys(model.name) if model.notes else ()
    for place, item in enumerate(items):
        if any(image_key(image.hash) in learned for image in item.shown):
            found.setdefault(place, "image")
    counts = Counter((items[place].benchmark, how) for place, how in found.items())
    warnings += [
        f"{name} overlaps the training data: of its {total:,} items, {counts[name, 'question']:,} are in it, and "
        f"{counts[name, 'image']:,} more share an image or a document with it. See the column `overlap` of `replies`."
        for name, total in Counter(item.benchmark for item in items).items()
        if counts[name, "question"] or counts[name, "image"]
    ]
    return found, warnings


def _find_copies(
    run: Run[EvaluateSettings], items: Sequence[Item], tasks: Sequence[_Task], places: dict[str, list[int]]
) -> Sequence[Inbox | None]:
    """For each task, the rows with a near copy of an item's image.

    A training image matches only one, so images of the benchmarks that are copies of each other pool their `places`.
    """
    files = dict.fromkeys(image.file for item in items for image in item.shown if not image.page)
    if not (files and tasks and run.settings.near_copies):
        return [None] * len(tasks)
    benchmarks = fingerprint_benchmarks(run.runner, run.workspace, [BenchmarkFile(file, "") for file in files])
    families: dict[str, set[str]] = defaultdict(set)
    for inbox in find_near_copies(run.runner, run.scratch, benchmarks.images):
        for row in gather(inbox).to_pylist():
            families[row["original"]].update((row["original"], row["hash"]))
    for hashes in families.values():
        pooled = [place for hash in hashes for place in places[hash]]
        places.update(dict.fromkeys(hashes, pooled))
    buckets = np.unique(np.concatenate([_buckets(gather(inbox)["fingerprint"]) for inbox in benchmarks.images]))
    return find_overlaps(run.runner, benchmarks, partial(_image_uses, run.scratch, buckets), tasks)


def _buckets(fingerprints: pa.ChunkedArray) -> np.ndarray:
    return simhash.band_keys(simhash.unpack(fingerprints)).ravel()


def _image_uses(scratch: str, buckets: np.ndarray, task: _Task) -> pa.Table:
    locate = lru_cache(1 << 16)(partial(_locate, task.dataset))

    def uses_of(numbered: tuple[int, dict[str, Any]]) -> list[dict[str, Any]]:
        uses = []
        for number, image in enumerate(_read(numbered[1])[0], 1):
            use = {"key": numbered[0], "number": number}
            if isinstance(image, str):
                uses += [use | {"name": file_name(file), "path": file.path}] if (file := locate(image)) else []
            elif _is_candidate(buckets, image):  # Only such an image is worth a file, in which it can be compared.
                storage.write(path := f"{scratch}/{(name := content_hash(image))}", image, durable=False)
                uses.append(use | {"name": name, "path": path})
        return uses

    found = (storage.overlapped(task.dataset.image_root, uses_of, batch) for _, batch in task.batches())
    return pa.Table.from_batches(
        [pa.RecordBatch.from_pylist(list(itertools.chain(*uses)), USES) for uses in found], USES
    )


def _is_candidate(sorted_buckets: np.ndarray, content: bytes) -> bool:
    if not (found := fingerprint_image(content)):
        return False
    keys = _buckets(pa.chunked_array([[found.data]]))
    return bool((sorted_buckets.take(np.searchsorted(sorted_buckets, keys), mode="clip") == keys).any())


def _plain(text: str) -> str:
    return words(text.replace(IMAGE_MARK, " "))


def _document_key(name: str) -> str:
    return f"document{words(name.rpartition('/')[2].lower().removesuffix('.pdf'))}"


def _line_key(question: str) -> str:
    return "line" + words(question.strip().partition("\n")[0])


def _search(wanted: _Wanted, task: _Task, copies: Inbox | None) -> set[tuple[int, str]]:
    copied = defaultdict(list)
    for use in gather(copies).to_pylist() if copies else ():
        copied[use["key"]].append(use["match"])
    hash_of = lru_cache(1 << 16)(partial(_image_hash, task.dataset, wanted.sizes))
    found: set[tuple[int, str]] = set()
    for file, batch in task.batches():
        matches = partial(_matches, wanted, partial(hash_of, file.path), copied)
        found.update(*storage.overlapped(task.dataset.image_root, matches, batch))
    return found


def _read(row: dict[str, Any]) -> tuple[list[str | bytes], list[str]]:
    """A row's images, and what it asks."""
    try:
        conversation = read_conversation(row)
        images = [picture.source for picture in conversation.images]
        asked = [" ".join(filter(None, turn.parts)) for turn in conversation.messages if turn.role == "user"]
    except BadRow:  # an interleaved document, or a pair that holds its prompt twice
        images = [image for image in as_list(row.get("images") or row.get("image")) if isinstance(image, str)]
        asked = list(_texts(row))
    return images, asked


def _matches(
    wanted: _Wanted,
    hash_of: Callable[[str], str | None],
    copied: Mapping[int, list[str]],
    numbered: tuple[int, dict[str, Any]],
) -> list[tuple[int, str]]:
    number, row = numbered
    images, asked = _read(row)
    keys = [content_hash(image) if isinstance(image, bytes) else hash_of(image) for image in images]
    keys += copied.get(number, [])
    keys += [_document_key(str(row["document"]))] if row.get("document") else []
    sharing = {place for key in keys for place in wanted.places.get(key or "", ())}
    alike = {place for text in asked if not images for place in wanted.places.get(_line_key(text), ())}
    text = _plain(" ".join(asked)) if sharing or alike else ""
    asked_there = {place for place in sharing | alike if wanted.questions[place] in text}
    return [(place, "question" if place in asked_there else "image") for place in sharing | asked_there]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _image_hash(dataset: Dataset, sizes: set[int], table_file: str, image: str) -> str | None:
    if dataset.is_table and (recorded := recorded_hash(table_file, image)):
        return recorded
    file = _locate(dataset, image)
    return content_hash(storage.read(file.path)) if file and file.size in sizes else None


def _locate(dataset: Dataset, image: str) -> File | None:
    root = dataset.image_root
    file = storage.stat(storage.resolve(root, image)) if dataset.is_table else locate_files(root, [image])[image]
    return file if isinstance(file, File) and file.size <= MAX_BYTES else None
