"""GroundCUA, in pixels: files of instructions, and a file of elements for each screenshot."""

import codecs
import itertools
import re
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from jori.infra import storage
from jori.tasks.data.readers.records import BadRow
from jori.tasks.recipes.gui.layouts.questions import Fields, Layout, Question, each, read_place, read_text

_CENTRES = ("coordinate", "cordinate")  # some published files have the second spelling
_IMAGE_FIELDS = ("image", "images", "image_path", "img_filename", "file_name")
_SNIFFED_BYTES, _SNIFFED_FILES, _MOST_ELEMENT_BYTES = 4096, 8, 16 << 20
_OF_ANOTHER_LAYOUT = re.compile(rb'(instructions?|conversations|messages|prompt_to_evaluate|img_filename)"\s*:')


def _recognises(fields: Fields) -> bool:
    """Benchmarks have a platform and a box too. But they name their screenshot, where these rows imply it."""
    implied = f"{fields.get('platform')}/{fields.get('id')}.png"
    if any(fields.get(name) and not str(fields[name]).endswith(implied) for name in _IMAGE_FIELDS):
        return False
    return "elements" in fields or ("platform" in fields and any(name in fields for name in ("bbox", *_CENTRES)))


def _questions(fields: Fields) -> Sequence[Question | BadRow]:
    if isinstance(elements := fields.get("elements"), list) and isinstance(fields.get("path"), str):
        path = PurePosixPath(fields["path"])
        return each(partial(_element, f"{path.parent.name}/{path.stem}.png"), elements)
    if not isinstance(fields.get("platform"), str) or fields.get("id") is None:
        raise BadRow("no_image", "The row has no platform and id to name its screenshot.")
    instruction = fields.get("instruction")
    if not instruction and isinstance(variants := fields.get("all_instructions"), dict):
        instruction = next(filter(None, variants.values()), None)
    centre = next(filter(None, map(fields.get, _CENTRES)), None)
    place = read_place(fields["bbox"], 4) if fields.get("bbox") else read_place(centre, 2)
    image = f"{fields['platform']}/{fields['id']}.png"
    return [Question(image, "grounding", read_text(instruction, "instruction"), "pixels", place, domain="desktop")]


def _element(image: str, element: Any) -> list[Question]:
    if not isinstance(element, dict):
        raise BadRow("not_an_object", "The element is not a JSON object.")
    text, box = read_text(element.get("text"), "element's text"), read_place(element.get("bbox"), 4)
    return [Question(image, "grounding", text, "pixels", box, domain="desktop")]


GROUNDCUA = Layout(_recognises, _questions)


def element_files(files: Sequence[storage.File]) -> list[storage.File]:
    """There are tens of thousands, so a few stand for their folder where they agree."""
    small = (file for file in files if file.path.endswith(".json") and file.size <= _MOST_ELEMENT_BYTES)
    found = []
    for folder, group in itertools.groupby(sorted(small, key=_folder), _folder):
        neighbours = list(group)
        sample = neighbours[:: max(len(neighbours) // _SNIFFED_FILES, 1)]
        verdicts = set(storage.overlapped(folder, _holds_elements, sample)) - {None}
        if verdicts == {True}:
            found += neighbours
        elif True in verdicts:
            found += itertools.compress(neighbours, storage.overlapped(folder, _holds_elements, neighbours))
    return sorted(found)


def _folder(file: storage.File) -> str:
    return file.path.rpartition("/")[0]


def _holds_elements(file: storage.File) -> bool | None:
    """None for an empty file, which could be anything."""
    opening = storage.read(file.path, 0, _SNIFFED_BYTES).removeprefix(codecs.BOM_UTF8) if file.size else b""
    if not opening.strip(b"[] \t\r\n"):
        return None
    has_fields = b'"bbox"' in opening and re.search(rb'"text"\s*:', opening) is not None
    return opening.lstrip().startswith(b"[") and has_fields and not _OF_ANOTHER_LAYOUT.search(opening)
