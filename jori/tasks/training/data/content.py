"""Knows a row by its content: the same row has the same keys in any file, folder or OUTPUT."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.errors import RunError
from jori.schemas.train import Method
from jori.tasks.data.conversations.conversation import Conversation
from jori.tasks.data.conversations.reader import read_conversation, read_pair, read_prompt
from jori.tasks.data.image_hashes import file_beside
from jori.tasks.data.readers.parquet import open_parquet
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.files import Dataset, Row, column_names, table_files
from jori.tasks.training.data.images import image_hash
from jori.tasks.training.data.order import Entry

# From this length, equal text means the same row even with other image bytes, as after re-encoding.
_TELLING_CHARS = 200


class Content(NamedTuple):
    questions: str
    answers: str
    images: list[str | bytes]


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
        return Content(_squeezed(row["texts"]), "", [])
    with suppress(BadRow):
        sides = conversations_of(method, row)
        asked = [part for message in sides[0].messages if message.role == "user" for part in message.parts]
        replies = [message for side in sides for message in side.messages if message.role == "assistant"]
        answers = [message.text + "".join(call.as_json() for call in message.tool_calls) for message in replies]
        return Content(_squeezed(asked), _squeezed(answers), [picture.source for picture in sides[0].images])
    return None


def _squeezed(texts: Iterable[str | None]) -> str:
    """Layouts differ in the spaces around marks and blocks."""
    return "".join("".join(filter(None, texts)).split())


def group_key(dataset: Dataset, entry: Entry, content: Content) -> int:
    """Equal for the rows that are held out together: those on one document or image, and a pair of twins."""
    row = entry.row
    assert isinstance(row, dict)
    column = dataset.traits.group_by if dataset.is_table else "document"
    if column and (value := row.get(column)) not in (None, ""):
        return (
            _pdf_key(dataset, entry.file, value) if dataset.traits.documents_table else key_of("document", str(value))
        )
    if counterpart := row.get("counterpart"):
        if dataset.is_table and (first_image := _twins_first_images(entry.file).get(row["id"])):
            return key_of("subject", first_image)
        return key_of("pair", min(str(row.get("id")), str(counterpart)))
    return _subject_key(dataset, entry, content)


@functools.lru_cache(4096)
def _pdf_key(dataset: Dataset, table_file: str, document: str) -> int:
    pages = filter(None, document_pages(dataset, table_file, document))
    return key_of("document", *(image_hash(dataset, table_file, page) for page in pages))


def _subject_key(dataset: Dataset, entry: Entry, content: Content) -> int:
    subject = image_hash(dataset, entry.file, content.images[0]) if content.images else content.questions
    return key_of("subject", subject)


def row_keys(dataset: Dataset, entry: Entry, content: Content) -> tuple[int, ...]:
    """The first is that of the row, and the second that of its group.

    A row that shares any with a trained one is not held-out data.
    """
    hashes = [image_hash(dataset, entry.file, image) for image in content.images]
    keys = [key_of("row", content.questions, content.answers, *hashes)]
    keys += [group_key(dataset, entry, content), _subject_key(dataset, entry, content)]
    if len(content.answers) >= _TELLING_CHARS:
        keys.append(key_of("text", content.questions, content.answers))
    return tuple(dict.fromkeys(keys))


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
