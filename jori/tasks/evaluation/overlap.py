"""Finds benchmark items in the training data. A task holds the benchmark's keys and one chunk of training rows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from jori.infra import storage
from jori.infra.errors import RunError, UserError, describe
from jori.infra.runner import Runner, shares
from jori.infra.storage import File
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.reader import read_conversation
from jori.tasks.data.image_hashes import content_hash, recorded_hash
from jori.tasks.data.images.find import locate_files
from jori.tasks.data.readers.records import BadRow
from jori.tasks.evaluation.answers import words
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


def training_data(model: Model, trained_on: Sequence[str], output: str) -> list[Dataset]:
    """Also that of the checkpoints that this one was trained from."""
    datasets = [dataset for source in trained_on for dataset in plan_data(source, output, TrainSettings()).datasets]
    return list(dict.fromkeys([*datasets, *all_datasets(model.notes)]))


def find_overlap(
    runner: Runner, items: Sequence[Item], datasets: Sequence[Dataset], model: Model
) -> tuple[dict[int, str], list[str]]:
    """By an item's place, `question` if it was asked on the same image or document, else `image`; and warnings."""
    found: dict[int, str] = {}
    if not (items and datasets):
        return found, []
    places = defaultdict(list)
    for place, item in enumerate(items):
        keys = [image.hash for image in item.shown if not image.page] + [_document_key(item.document or "")] * bool(
            item.document
        )
        for key in keys or [_line_key(item.question)]:
            places[key].append(place)
    questions = [_plain(item.question) for item in items]
    wanted = _Wanted(dict(places), questions, {image.file.size for item in items for image in item.shown})
    warnings = []
    for dataset in datasets:
        try:
            tasks = shares(files_of(dataset), lambda file: file.size, _BYTES_PER_TASK, runner.workers)
        except (RunError, UserError, OSError) as error:
            warnings.append(f"Overlap with {dataset.name} is unknown: {describe(error)}")
            continue
        for place, how in itertools.chain(*runner.map("overlap", partial(_search, wanted, dataset), tasks)):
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


def _plain(text: str) -> str:
    return words(text.replace(IMAGE_MARK, " "))


def _document_key(name: str) -> str:
    return f"document{words(name.rpartition('/')[2].lower().removesuffix('.pdf'))}"


def _line_key(question: str) -> str:
    return "line" + words(question.strip().partition("\n")[0])


def _search(wanted: _Wanted, dataset: Dataset, files: list[File]) -> set[tuple[int, str]]:
    found: set[tuple[int, str]] = set()
    for file in files:
        hash_of = lru_cache(1 << 16)(partial(_image_hash, dataset, file.path, wanted.sizes))
        matches = partial(_matches, wanted, hash_of)
        rows = (row for _, row in all_rows([file]) if isinstance(row, dict))
        while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            found.update(*storage.overlapped(dataset.image_root, matches, batch))
    return found


def _matches(wanted: _Wanted, hash_of: Callable[[str], str | None], row: dict[str, Any]) -> list[tuple[int, str]]:
    try:
        conversation = read_conversation(row)
        images = [picture.source for picture in conversation.images]
        asked = [" ".join(filter(None, turn.parts)) for turn in conversation.messages if turn.role == "user"]
    except BadRow:  # an interleaved document, or a pair that holds its prompt twice
        images = [image for image in as_list(row.get("images") or row.get("image")) if isinstance(image, str)]
        asked = list(_texts(row))
    keys = [content_hash(image) if isinstance(image, bytes) else hash_of(image) for image in images]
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


def _image_hash(dataset: Dataset, table_file: str, sizes: set[int], image: str) -> str | None:
    if dataset.is_table and (recorded := recorded_hash(table_file, image)):
        return recorded
    root = dataset.image_root
    file = storage.stat(storage.resolve(root, image)) if dataset.is_table else locate_files(root, [image])[image]
    return content_hash(storage.read(file.path)) if isinstance(file, File) and file.size in sizes else None
