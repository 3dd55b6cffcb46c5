"""COCO's annotation files of one split, joined into one record an image: `id`, `image`, `captions` and `objects`."""

import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.readers.records import MAX_RECORD_BYTES, BadRow, Chunk, Part, Record, one_chunk, other_encoding
from jori.tasks.data.readers.streams import open_stream

_BLOCK_CHARS = 1 << 18
_LOOKAHEAD_CHARS = 64  # a number that ends nearer than this to the end of a block may go on
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


class NotJson(Exception):
    """The end of a sentence that begins with the file's name."""


class _JsonCursor:
    def __init__(self, stream: IO[str]) -> None:
        self.stream, self.text, self.at, self.passed = stream, "", 0, 0

    def _read_on(self) -> bool:
        rest = self.text[self.at :]
        # Doubling keeps the parses of one long value linear.
        more = self.stream.read(max(len(rest), _BLOCK_CHARS)) if len(rest) < MAX_RECORD_BYTES else ""
        if more:
            self.text, self.at, self.passed = rest + more, 0, self.passed + self.at
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_on():
                return self.text[self.at : self.at + 1]

    def fault(self) -> NotJson:
        return NotJson(f"is cut short, or is not one valid JSON object, from character {self.passed + self.at + 1:,}.")

    def take(self, expected: str) -> None:
        if self.peek() != expected:
            raise self.fault()
        self.at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError):
                if not self._read_on():
                    raise self.fault() from None
            else:
                if end + _LOOKAHEAD_CHARS < len(self.text) or not self._read_on():
                    self.at = end
                    return value

    def entries(self, opener: str, closer: str) -> Iterator[None]:
        """Stops before each entry, for the caller to read it."""
        self.take(opener)
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self.take(",")
        self.take(closer)


def list_elements(stream: IO[str]) -> Iterator[tuple[Any, Any]]:
    """Streams the elements of the lists in one large JSON object, each with the name of its list.

    ijson needs a pass per list, which takes almost twice as long, and refuses the NaN that Python's encoder writes.
    """
    cursor = _JsonCursor(stream)
    for _ in cursor.entries("{", "}"):
        name = cursor.value()
        cursor.take(":")
        if cursor.peek() == "[":
            yield from ((name, cursor.value()) for _ in cursor.entries("[", "]"))
        else:
            cursor.value()
    if cursor.peek():
        raise cursor.fault()


def elements(file: storage.File, errors: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with io.TextIOWrapper(open_stream(file), "utf-8-sig", errors, newline="") as text:
        yield from ((name, element) for name, element in list_elements(text) if isinstance(element, dict))


def checked_elements(file: storage.File) -> Iterator[tuple[str, dict[str, Any]]]:
    """What follows a fault could belong to any image, so a fault costs the whole file."""
    try:
        yield from elements(file, "strict")
    except NotJson as fault:
        raise UserError(f"{file.path} {fault}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file.path} {other_encoding(error.object[error.start :])}") from None


def is_coco(file: storage.File) -> bool:
    with suppress(NotJson):
        for name, element in elements(file, "replace"):
            if name in ("images", "annotations"):
                return "id" in element and bool(_path(element)) if name == "images" else "image_id" in element
    return False


def first_images(part: Part, count: int) -> list[str]:
    """Reads no further than it has to."""
    paths = (_path(element) for name, element in checked_elements(part.files[0]) if name == "images")
    return [path for path in itertools.islice(paths, count) if path and isinstance(path, str)]


def _path(image: dict[str, Any]) -> Any:
    """LVIS has only a URL, which ends in the folder and the name."""
    return image.get("file_name") or "/".join(str(image.get("coco_url") or "").split("/")[-2:])


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """One chunk, since annotations come in any order."""
    return one_chunk(numbers, _records(part))


def _records(part: Part) -> Iterator[Record]:
    # By the text of their ids, since tools mix 7 and "7".
    images: dict[str, tuple[Any, Any]] = {}
    tags: dict[str, Any] = {}
    captions, boxes = defaultdict(list), defaultdict(list)
    has_boxes = any(name.rpartition("/")[2].startswith("instances") for name in part.names)
    for file in part.files:
        for name, element in checked_elements(file):
            if name == "images":
                id, path = element.get("id"), _path(element)
                images.setdefault(str(path if id is None else id), (id, path))
            elif name == "categories":
                tags[str(element.get("id"))] = element.get("name")
            elif name == "annotations":
                image = str(element.get("image_id"))
                if "bbox" in element:
                    has_boxes = True
                    if element.get("iscrowd") not in (1, "1"):
                        boxes[image].append((element.get("category_id"), element["bbox"]))
                elif "caption" in element:
                    captions[image].append(element["caption"])

    for row, (key, (id, path)) in enumerate(images.items(), 1):
        fields: dict[str, Any] | BadRow
        try:
            objects = [_object(tags, *box) for box in boxes.pop(key, ())] if has_boxes else None
            fields = {"id": id, "image": path, "captions": captions.pop(key, None), "objects": objects}
        except BadRow as bad:
            fields = BadRow(bad.reason, bad.detail, id=key)
        yield Record(part.names[0], row, fields)


def _object(tags: dict[str, Any], category: Any, box: Any) -> dict[str, Any]:
    if str(category) not in tags:
        raise BadRow("no_tag", "An annotation's category_id is not among the file's categories.")
    try:
        left, top, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError, OverflowError):
        raise BadRow("invalid_box", "An annotation's bbox is not [x, y, width, height].") from None
    return {"tag": tags[str(category)], "box": [left, top, left + width, top + height]}
