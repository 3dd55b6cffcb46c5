"""Finds benchmark items in the training data. A task holds the benchmark's keys and one chunk of training rows."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.errors import RunError, UserError, describe
from jori.infra.runner import Runner, shares
from jori.infra.storage import File
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.train import TrainSettings
from jori.tasks.evaluation.answers import words
from jori.tasks.evaluation.items import Item, as_list
from jori.tasks.evaluation.model import Model
from jori.tasks.images.find import locate_files
from jori.tasks.training.data.files import Dataset, all_rows, files_of
from jori.tasks.training.data.layouts import Unfit, users_conversation
from jori.tasks.training.data.plan import plan_data
from jori.tasks.training.notes import with_ancestors

_NAMED_BY_HASH = re.compile(r"images/[0-9a-f]{2}/([0-9a-f]{32})\.\w+")
_BYTES_A_TASK, _ROWS_AT_ONCE = 256 << 20, 256


class _Wanted(NamedTuple):
    places: dict[str, list[int]]  # of the items, by image, document or first line
    questions: list[str]
    sizes: set[int]  # a file of another size need not be read


def training_data(model: Model, trained_on: Sequence[str], output: str) -> list[Dataset]:
    """Also that of the checkpoints that this one was trained from."""
    datasets = [one for source in trained_on for one in plan_data(source, output, TrainSettings()).datasets]
    datasets += [
        Dataset.model_validate(one) for notes in with_ancestors(model.notes) for one in notes.get("datasets", ())
    ]
    return list(dict.fromkeys(datasets))


def find_overlap(
    runner: Runner, items: Sequence[Item], datasets: Sequence[Dataset]
) -> tuple[dict[int, str], list[str]]:
    """By an item's place, `question` if it was asked on the same image or document, else `image`; and warnings."""
    found: dict[int, str] = {}
    if not (items and datasets):
        return found, []
    places = defaultdict(list)
    for place, item in enumerate(items):
        keys = [one.hash for one in item.shown if not one.page] + [_document_key(item.document or "")] * bool(
            item.document
        )
        for key in keys or [_line_key(item.question)]:
            places[key].append(place)
    questions = [_plain(item.question) for item in items]
    wanted = _Wanted(dict(places), questions, {one.file.size for item in items for one in item.shown})
    warnings = []
    for dataset in datasets:
        try:
            tasks = shares(files_of(dataset), lambda file: file.size, _BYTES_A_TASK, runner.workers)
        except (RunError, UserError, OSError) as error:
            warnings.append(f"Overlap with {dataset.name} is unknown: {describe(error)}")
            continue
        for place, how in itertools.chain(*runner.map("overlap", partial(_search, wanted, dataset), tasks)):
            found[place] = max(how, found.get(place, how))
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
    found = set()
    hash_of = lru_cache(1 << 16)(partial(_image_hash, dataset, wanted.sizes))
    rows = (row for _, row in all_rows(files) if isinstance(row, dict))
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for own in storage.overlapped(dataset.image_root, lambda row: list(_matches(wanted, hash_of, row)), batch):
            found.update(own)
    return found


def _matches(wanted: _Wanted, hash_of: Callable[[str], str | None], row: dict[str, Any]) -> Iterator[tuple[int, str]]:
    try:
        turns, images = users_conversation(row)
        asked = [" ".join(filter(None, turn.parts)) for turn in turns if turn.role == "user"]
    except Unfit:  # an interleaved document, a pair of preferences or a prompt alone
        images = [one for one in as_list(row.get("images") or row.get("image")) if isinstance(one, str)]
        asked = list(_texts(row))
    keys = [xxhash.xxh3_128_hexdigest(one) if isinstance(one, bytes) else hash_of(one) for one in images]
    keys += [_document_key(str(row["document"]))] if row.get("document") else []
    sharing = {place for key in keys for place in wanted.places.get(key or "", ())}
    alike = {place for text in asked if not images for place in wanted.places.get(_line_key(text), ())}
    text = _plain(" ".join(asked)) if sharing or alike else ""
    for place in sharing | alike:
        if wanted.questions[place] in text:
            yield place, "question"
        elif place in sharing:
            yield place, "image"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _image_hash(dataset: Dataset, sizes: set[int], image: str) -> str | None:
    if not dataset.flow:
        file = locate_files(dataset.image_root, [image])[image]
    elif named := _NAMED_BY_HASH.fullmatch(image):
        return named[1]
    else:
        file = storage.stat(storage.resolve(dataset.image_root, image)) or "missing"
    is_candidate = isinstance(file, File) and file.size in sizes
    return xxhash.xxh3_128_hexdigest(storage.read(file.path)) if is_candidate and isinstance(file, File) else None
