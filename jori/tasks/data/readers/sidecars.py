"""Images with their captions in files beside them: a.txt or a.caption, and img2dataset's a.json."""

import codecs
from collections.abc import Container, Iterable, Iterator
from typing import Any

from jori.infra import storage
from jori.tasks.data.readers.formats import is_image_file
from jori.tasks.data.readers.jsonl import parse_object
from jori.tasks.data.readers.records import MAX_RECORD_BYTES, BadRow, Chunk, Part, Record, decoded, one_chunk, too_large
from jori.tasks.data.readers.webdataset import put_field

_FIELDS = {"json": "", "txt": "text", "caption": "caption"}  # by ending; the JSON has fields of its own


def sidecars_of(image: str, names: Container[str]) -> dict[str, str]:
    """By their endings. Tools write either a.txt or a.jpg.txt."""
    stems = image.rpartition(".")[0], image
    spellings = ((end, f"{stem}.{spelt}") for end in _FIELDS for stem in stems for spelt in (end.upper(), end))
    return {ending: name for ending, name in spellings if name in names}


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """A bundle of images and their sidecars. An image is a record, which only names it."""
    return one_chunk(numbers, _records(part))


def _records(part: Part) -> Iterator[Record]:
    files = dict(zip(part.names, part.files, strict=True))

    def record(image: str) -> Record:
        try:
            sidecars = {ending: files[name] for ending, name in sidecars_of(image, files).items()}
            return Record(image, 1, _fields(image, sidecars))
        except BadRow as bad:
            return Record(image, 1, BadRow(bad.reason, bad.detail, image))

    images = list(filter(is_image_file, part.names))
    for start in range(0, len(images), storage.REQUESTS_AT_ONCE):
        yield from storage.overlapped(part.files[0].path, record, images[start : start + storage.REQUESTS_AT_ONCE])


def _fields(image: str, sidecars: dict[str, storage.File]) -> dict[str, Any]:
    if sum(file.size for file in sidecars.values()) > MAX_RECORD_BYTES:
        raise too_large("caption")
    contents = {ending: storage.read(file.path) for ending, file in sidecars.items()}
    fields = parse_object(contents.pop("json", b"{}").removeprefix(codecs.BOM_UTF8))
    if isinstance(fields, BadRow):
        raise fields
    for ending, content in contents.items():
        put_field(fields, _FIELDS[ending], decoded(content, "caption").replace("\r\n", "\n").rstrip())
    if not fields.get("images"):
        put_field(fields, "image", image)
    if fields.get("id") in (None, ""):
        fields["id"] = image
    fields.setdefault("text", None)
    return fields
