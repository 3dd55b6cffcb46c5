"""Recognises a row by its content, in any file, folder or OUTPUT, and also after its images were encoded again."""

import functools
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from jori.infra import storage
from jori.infra.errors import RunError
from jori.schemas.train import Method
from jori.tasks.data.conversations.conversation import Conversation, Message
from jori.tasks.data.conversations.reader import read_conversation, read_pair, read_prompt
from jori.tasks.data.image_hashes import file_beside
from jori.tasks.data.readers.parquet import open_parquet
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.datasets import Dataset, Entry, Row, column_names, table_files
from jori.tasks.training.data.images import PERCEPTUAL_BITS, image_hash, perceptual_hashes
from jori.tasks.training.packs import RowKeys, Sample

# From this length, equal text means the same row even with other image bytes, as after re-encoding.
_DISTINCTIVE_CHARS = 200
_PII_TOKEN = re.compile(r"[\[<{(][^\W\d]{2,40}[\]>})]")
_NUMBERS_AND_MARKUP = re.compile(r"point_2d|bbox_2d|</\w+>|<|[^\w<]+|\d+")
_SHINGLE_CHARS, _SKETCH_SIZE = 24, 8
_SHINGLE_FACTORS = np.array([xxhash.xxh3_64_intdigest(bytes([n])) | 1 for n in range(_SHINGLE_CHARS)], np.uint64)
_AS_PREFIX = 0x9E3779B97F4A7C15  # keeps the key of an opening apart from that of a whole row
_MAX_HAMMING_DISTANCE = 6


class Content(NamedTuple):
    """The texts have no whitespace, since layouts differ in the spaces around marks and blocks."""

    questions: str
    answers: str
    images: list[str | bytes]
    prefixes: tuple[tuple[int, int, int], ...] = ()  # the lengths of those three before each later question

    @property
    def first_question(self) -> str:
        return self.questions[: self.prefixes[0][0]] if self.prefixes else self.questions


def key_of(kind: str, *values: str) -> int:
    return xxhash.xxh3_64_intdigest("\0".join((kind, *values)).encode(errors="replace"))


def image_key(hash: str) -> int:
    return key_of("image", hash)


def conversations_of(method: Method, row: Row) -> tuple[Conversation, ...]:
    if isinstance(row, BadRow):
        raise row
    return read_pair(row) if method == "dpo" else ((read_prompt if method == "grpo" else read_conversation)(row),)


def is_document(dataset: Dataset) -> bool:
    return dataset.traits.kind == "documents"


def content_of(dataset: Dataset, method: Method, row: Row) -> Content | None:
    """None for a row that cannot be read. A document is known by its text, since logos and the like recur."""
    if isinstance(row, dict) and is_document(dataset):
        return Content(_without_spaces(row["texts"]), "", [])
    try:
        first, *others = conversations_of(method, row)
    except BadRow:
        return None
    questions, answers, images, prefixes = "", "", 0, []
    for message in first.messages:
        if message.role == "user":
            prefixes += [(len(questions), len(answers), images)] * bool(answers)
            questions += _without_spaces(message.parts)
        answers += _reply_text(message)
        images += message.parts.count(None)
    answers += "".join(_reply_text(message) for side in others for message in side.messages)
    return Content(questions, answers, [picture.source for picture in first.images], tuple(prefixes))


def _reply_text(message: Message) -> str:
    is_reply = message.role == "assistant"
    return _without_spaces([message.text, *(call.as_json() for call in message.tool_calls)]) if is_reply else ""


def _without_spaces(texts: Iterable[str | None]) -> str:
    return "".join("".join(filter(None, texts)).split())


def _group_value(dataset: Dataset, row: dict[str, Any]) -> str | None:
    columns = [dataset.traits.group_by] if dataset.is_table else ["document", "episode"]
    return next((str(row[column]) for column in columns if column and row.get(column) not in (None, "")), None)


def group_key(dataset: Dataset, entry: Entry, content: Content) -> int:
    """Equal for the rows that are held out together: those on one document or image, and a pair of twins."""
    return _group(dataset, entry, content)[0]


def _group(dataset: Dataset, entry: Entry, content: Content) -> tuple[int, bool]:
    """The key, and whether it is that of a label and not of content."""
    row = entry.row
    assert isinstance(row, dict)
    if value := _group_value(dataset, row):
        if dataset.traits.documents_table:
            return _pdf_key(dataset, entry.file, value), False
        return key_of("document", value), True
    if counterpart := row.get("counterpart"):
        if dataset.is_table and (first_image := _twins_first_images(entry.file).get(row["id"])):
            return key_of("subject", first_image), False
        return key_of("pair", min(str(row.get("id")), str(counterpart))), True
    return _subject_key(dataset, entry, content), False


@functools.lru_cache(4096)
def _pdf_key(dataset: Dataset, table_file: str, document: str) -> int:
    pages = filter(None, document_pages(dataset, table_file, document))
    return key_of("document", *(image_hash(dataset, table_file, page) for page in pages))


def _subject_key(dataset: Dataset, entry: Entry, content: Content) -> int:
    subject = image_hash(dataset, entry.file, content.images[0]) if content.images else content.first_question
    return key_of("subject", subject)


def row_keys(dataset: Dataset, entry: Entry, content: Content) -> RowKeys:
    assert isinstance(entry.row, dict)
    questions, answers = content.questions, content.answers
    hashes = [image_hash(dataset, entry.file, image) for image in content.images]
    group, is_label = _group(dataset, entry, content)
    # Two runs of a flow may mask personal data with different tokens.
    plain = [_PII_TOKEN.sub("", text) for text in (questions, answers)]
    related = [_subject_key(dataset, entry, content), key_of("row", *plain, *hashes), *[group] * (not is_label)]
    if len(answers) >= _DISTINCTIVE_CHARS:
        related.append(key_of("text", questions, answers))
    if value := _group_value(dataset, entry.row):
        # The perceptual hash of a nearly blank page can change with the size at which it is rendered.
        related.append(key_of("document row", value, *plain))
    contexts = []
    if hashes:
        # Letters alone, since an export may give coordinates in another convention.
        contexts.append(key_of("wording", _NUMBERS_AND_MARKUP.sub("", "".join(plain))))
        contexts += [key_of("document", value)] if value else []
    is_long = is_document(dataset) or len(questions) + len(answers) >= _DISTINCTIVE_CHARS
    return RowKeys(
        dataset=dataset.name,
        row=key_of("row", questions, answers, *hashes),
        group=group,
        related=tuple(related),
        label=group if is_label else None,
        prefixes=tuple(
            key_of("row", questions[:asked], answers[:answered], *hashes[:shown])
            for asked, answered, shown in content.prefixes
        ),
        shingles=_sketch("".join(plain)) if is_long else (),
        is_document=is_document(dataset),
        image_contexts=tuple(contexts),
    )


def _sketch(text: str) -> tuple[int, ...]:
    """The smallest hashes of its character shingles. Two texts share about their Jaccard similarity of them."""
    if len(text) < _SHINGLE_CHARS:
        return ()
    characters = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    hashes = np.correlate(characters, _SHINGLE_FACTORS)
    hashes = np.sort((hashes ^ (hashes >> np.uint64(32))) * _SHINGLE_FACTORS[0])
    smallest = hashes[np.append(True, hashes[1:] != hashes[:-1])][:_SKETCH_SIZE]
    # Hashed again, since a KeySet needs its keys spread over the whole range.
    return tuple(key_of("shingle", str(value)) for value in smallest.tolist())


def keys_to_store(keys: RowKeys, perceptual: Iterable[int]) -> Iterator[int]:
    """What a KeySet must hold to recognise the row and its relatives. `perceptual` has the hashes of its images."""
    yield from (keys.group, *keys.related, *(prefix ^ _AS_PREFIX for prefix in keys.prefixes))
    yield from keys_of_copies(keys, perceptual)


def keys_of_copies(keys: RowKeys, perceptual: Iterable[int]) -> Iterator[int]:
    """What a KeySet must hold to recognise the row and its near copies."""
    yield from (keys.row, *keys.shingles)
    yield from (_range_of(context).start | hash for hash in perceptual for context in keys.image_contexts)


def _range_of(context: int) -> range:
    """An image's key is the upper bits of its context, followed by its perceptual hash."""
    start = context >> PERCEPTUAL_BITS << PERCEPTUAL_BITS
    return range(start, start + (1 << PERCEPTUAL_BITS))


class KeySet:
    """A set of content keys, at 8 bytes each."""

    def __init__(self, *parts: np.ndarray | Iterable[int]) -> None:
        arrays = [part if isinstance(part, np.ndarray) else np.fromiter(part, np.uint64) for part in parts]
        self.sorted = np.unique(np.concatenate([np.empty(0, np.uint64), *arrays]))

    def __contains__(self, key: int) -> bool:
        index = self.sorted.searchsorted(wanted := np.uint64(key))
        return bool(index < len(self.sorted) and self.sorted[index] == wanted)

    def has_row(self, keys: RowKeys) -> bool:
        """The row itself, a longer or shorter form of it, or one that it is related to by content."""
        if not len(self.sorted):
            return False
        if any(key in self for key in (keys.row, keys.row ^ _AS_PREFIX, *keys.prefixes, *keys.related)):
            return True
        # Not for conversations, which may be mostly a template.
        return keys.is_document and 2 * sum(key in self for key in keys.shingles) >= max(len(keys.shingles), 1)

    def has_near_copy(self, sample: Sample) -> bool:
        """A row with the same wording or document name, on an image that looks the same. This may decode images."""
        if not (len(self.sorted) and sample.keys and sample.keys.image_contexts):
            return False
        stored = np.concatenate([self._within(_range_of(context)) for context in sample.keys.image_contexts])
        hashes = perceptual_hashes(image.path for image in sample.images) if len(stored) else ()
        return any(np.bitwise_count(stored ^ np.uint64(hash)).min() <= _MAX_HAMMING_DISTANCE for hash in hashes)

    def _within(self, keys: range) -> np.ndarray:
        """The offsets of the keys in this range."""
        first, last = np.uint64(keys[0]), np.uint64(keys[-1])
        return self.sorted[self.sorted.searchsorted(first) : self.sorted.searchsorted(last, "right")] - first

    def write(self, path: str) -> None:
        np.save(file := io.BytesIO(), self.sorted)
        storage.write(path, file.getbuffer())

    @classmethod
    def read(cls, *paths: str) -> "KeySet":
        """A file that does not exist counts as empty."""
        return cls(*(np.load(io.BytesIO(storage.read(path))) for path in paths if storage.stat(path)))


def document_pages(dataset: Dataset, table_file: str, document: str) -> list[str | None]:
    """The page images of a document. They are usually listed in the file that has the same name as its row's."""
    table = dataset.traits.documents_table or ""
    if document in (pages := _pages_by_document(file_beside(table_file, table))):
        return pages[document]
    for file in table_files(dataset, table):
        if document in (pages := _pages_by_document(file.path)):
            return pages[document]
    raise RunError(f"The table `{table}` of {dataset.source} does not list {document}. Run its flow again.")


@functools.lru_cache(256)
def _pages_by_document(path: str) -> dict[str, list[str | None]]:
    if not (file := storage.stat(path)):
        return {}
    with open_parquet(file) as parquet:
        return dict(zip(*parquet.read(["id", "images"]).to_pydict().values(), strict=True))


@functools.lru_cache(64)
def _twins_first_images(table_file: str) -> dict[str, str]:
    """For each twin that the flow made, and for its original, the hash of the original's first image."""
    if not (file := storage.stat(file_beside(table_file, "signals"))) or "twin" not in column_names(file):
        return {}
    with open_parquet(file) as parquet:
        signals = parquet.read(["id", "twin", "counterpart", "images"])
    paired = signals.filter(signals["counterpart"].is_valid()).to_pylist()
    first_images = {row["id"]: row["images"][0]["hash"] for row in paired if not row["twin"] and row["images"]}
    twins = [row for row in paired if row["twin"] and row["counterpart"] in first_images]
    return {id: first_images[row["counterpart"]] for row in twins for id in (row["id"], row["counterpart"])}
