"""ScaleCUA's meta file, which names each dataset with its annotations and the root of its images."""

import codecs
from typing import NamedTuple

from jori.infra import storage
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.data.readers.records import Part

_MOST_BYTES = 4 << 20


class Described(NamedTuple):
    name: str
    annotation: storage.File | None
    folder: str  # that its paths start from
    root: str


def read_meta(part: Part) -> list[Described]:
    """Nothing, unless it is a meta file."""
    file = part.files[0]
    if part.kind != "jsonl" or not file.path.lower().endswith(".json") or file.size > _MOST_BYTES:
        return []
    entries = parse_json(storage.read(file.path).removeprefix(codecs.BOM_UTF8))
    described = []
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        match entry:
            case {"annotation": str(annotation), "root": str(root)}:
                described.append(_located(file.path, name, annotation, root))
    return described


def _located(meta: str, name: str, annotation: str, root: str) -> Described:
    """Its trainer resolves paths from where it is started: beside the meta file, or a folder up."""
    beside = meta.rpartition("/")[0]
    for folder in (beside, beside.rpartition("/")[0]):
        if folder != "s3:/" and (file := storage.stat(storage.absolute(storage.resolve(folder, annotation)))):
            return Described(name, file, folder, root)
    return Described(name, None, beside, root)
