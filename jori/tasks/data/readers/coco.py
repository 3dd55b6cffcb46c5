"""COCO's annotation files of one split, joined into one record an image: `id`, `image`, `captions` and `objects`."""

import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.readers.json_members import NotJson, list_elements
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record, one_chunk, other_encoding
from jori.tasks.data.readers.streams import open_stream


def _elements(file: storage.File, errors: str) -> Iterator[tuple[str, dict[str, Any]]]:
    with io.TextIOWrapper(open_stream(file), "utf-8-sig", errors, newline="") as text:
        yield from ((name, element) for name, element in list_elements(text) if isinstance(element, dict))


def _checked_elements(file: storage.File) -> Iterator[tuple[str, dict[str, Any]]]:
    """What follows a fault could belong to any image, so a fault costs the whole file."""
    try:
        yield from _elements(file, "strict")
    except NotJson as fault:
        raise UserError(f"{file.path} {fault}") from None
    except UnicodeDecodeError as error:
        raise UserError(f"{file.path} {other_encoding(error.object[error.start :])}") from None


def is_coco(file: storage.File) -> bool:
    with suppress(NotJson):
        for name, element in _elements(file, "replace"):
            if name in ("images", "annotations"):
                return "id" in element and bool(_path(element)) if name == "images" else "image_id" in element
    return False


def first_images(part: Part, count: int) -> list[str]:
    """Reads no further than it has to."""
    paths = (_path(element) for name, element in _checked_elements(part.files[0]) if name == "images")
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
        for name, element in _checked_elements(file):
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
            objects = [_object(tags, *one) for one in boxes.pop(key, ())] if has_boxes else None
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
