"""COCO's caption annotations, a record per caption, and Karpathy's splits of them, a record per image."""

import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from jori.infra.storage import File
from jori.tasks.data.readers.coco import NotJson, checked_elements, elements
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record

_BYTES_PER_RECORD = 512
# These are too large to open only to find that they hold no captions.
_OTHER_TASKS = re.compile(r"/(instances|person_keypoints|stuff|panoptic|image_info)_(train|val|test|unlabeled)[^/]*$")


def has_captions(file: File) -> bool | None:
    """None if it is no COCO file at all."""
    is_coco = False
    with suppress(NotJson):
        for name, element in elements(file, "replace"):
            if name == "annotations":
                return "caption" in element if "image_id" in element else None
            if name == "images" and not is_coco:
                if "sentences" in element:
                    return True
                if "id" not in element or not element.keys() & {"file_name", "coco_url"}:
                    return None
                if _OTHER_TASKS.search(file.path):
                    return False
                is_coco = True
        return False if is_coco else None
    return None


def first_images(file: File, count: int) -> tuple[str, list[str]]:
    """The field that says where an image is, and the paths of the first images."""
    listed = (element for name, element in checked_elements(file) if name == "images")
    images = list(itertools.islice(listed, count))
    field = next((name for name in ("file_name", "filepath") if images and name in images[0]), "filename")
    paths = ((image.get("filepath"), image.get("file_name") or image.get("filename")) for image in images)
    return field, ["/".join(map(str, filter(None, path))) for path in paths]


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """Annotations may come before their images, so the whole file is held."""
    (name,), (file,) = part.names, part.files
    images: dict[str, dict[str, Any]] = {}  # by the text of their ids, since tools mix 7 and "7"
    rows = []
    for list_name, element in checked_elements(file):
        if list_name == "annotations" or (list_name == "images" and "sentences" in element):
            rows.append(element)
        elif list_name == "images":
            images[str(element.pop("id", None))] = element
    size = max(chunk_bytes // _BYTES_PER_RECORD, 1)
    for number in itertools.takewhile(lambda number: not number or number * size < len(rows), numbers):
        taken = rows[number * size : (number + 1) * size]
        records = (Record(name, row, _joined(element, images)) for row, element in enumerate(taken, 1))
        yield Chunk(number, len(taken), (number + 1) * size >= len(rows), records)


def _joined(row: dict[str, Any], images: dict[str, dict[str, Any]]) -> dict[str, Any] | BadRow:
    if "sentences" in row:
        return row
    if (image := images.get(str(row.get("image_id")))) is None:
        id = row.get("id")
        return BadRow("no_image", "The caption's image_id is not among the file's images.", id and str(id))
    return image | row
