"""The rows of a benchmark file, with jori's names for their fields, whatever the file's format."""

import base64
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from jori.infra import storage
from jori.infra.errors import UserError
from jori.schemas.benchmarks import Benchmark
from jori.tasks.data.fields import as_id, has_field, is_blank, pop_field
from jori.tasks.data.readers.formats import IMAGE_ENDING, read_chunks
from jori.tasks.data.readers.jsonl import parse_object
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.evaluation.items import Fields, as_list
from jori.tasks.evaluation.layouts import recognise

Rows = Iterator[tuple[int, Fields | BadRow]]  # each with its number in the file
Hold = Callable[[bytes], str]  # stores an image, and returns what stands for it in the row

_CHUNK_BYTES = 32 << 20
_LISTED_FIELDS = 30
_LONGEST_INDEX = 64  # as in VLMEvalKit, a longer `image` is no row's index
_BASE64 = re.compile(r"(?:data:image/[\w.+-]+;base64,)?([\w+/=\s-]+)", re.ASCII)
_IMAGE_PATH = re.compile(f"{IMAGE_ENDING}$", re.IGNORECASE)
# A mapped field takes the place of these, which a layout might read first.
_OTHER_NAMES = {
    "question": ("prompt_to_evaluate", "query"),
    "answer": ("answers", "label"),
    "options": ("choices",),
    "image": ("images", "image_list", "image_path", "img_filename", "file_name"),
}


def read_rows(part: Part, given: Benchmark, hold: Hold, notes: list[str]) -> Rows:
    mapping = given.columns.model_dump(exclude_none=True)
    rows = _in_one_object(part, given.source, bool(mapping))
    rows = records(part) if rows is None else rows
    if mapping:
        rows = _mapped(rows, mapping, part.files[0].path)
    if part.kind == "delimited":
        return _with_images_of_table(rows, hold, part.names[0], notes)
    return _with_llava_references(rows, part.files[0].path)


def records(part: Part) -> Rows:
    before = 0
    for chunk in read_chunks(part, itertools.count(), _CHUNK_BYTES):
        yield from ((before + record.row, record.fields) for record in chunk.records)
        before += chunk.span


def _in_one_object(part: Part, source: str, is_mapped: bool) -> Rows | None:
    """A JSON object may list rows under `data`, as DocVQA does, or by their ids, as MM-Vet does. One that does neither
    and is no row itself, such as the table of categories beside OSWorld-G, has none. None for any other file."""
    file = part.files[0]
    if part.kind != "jsonl" or not file.path.lower().endswith(".json") or file.size > _CHUNK_BYTES:
        return None
    whole = parse_object(storage.read(file.path))
    if not isinstance(whole, dict) or recognise(whole, file.path):
        return None
    listed = whole.get("data") or whole.get("questions")
    if not isinstance(listed, list):
        listed = [{"id": id} | row if isinstance(row, dict) else row for id, row in whole.items()]
    if not listed or not isinstance(listed[0], dict):
        return None if is_mapped else iter(())
    if not (is_mapped or source == file.path or recognise(listed[0], file.path)):
        return iter(())
    return enumerate(
        (row if isinstance(row, dict) else BadRow("not_an_object", "It is no object.") for row in listed), 1
    )


def _mapped(rows: Rows, mapping: dict[str, Any], path: str) -> Rows:
    unseen = {name: setting for setting, names in mapping.items() for name in _listed(names)}
    seen: dict[str, None] = {}
    opening = []
    # Any row may lack a field, but one that no row has is misspelt.
    for number, fields in rows:
        opening.append((number, fields))
        if isinstance(fields, dict):
            seen |= dict.fromkeys(fields)
            unseen = {name: setting for name, setting in unseen.items() if not has_field(fields, name)}
            if not unseen:
                break
    if unseen and seen:
        name, setting = next(iter(unseen.items()))
        raise UserError(
            f"{path} has no field {name}, which columns.{setting} names. "
            f"Its fields are: {', '.join(list(seen)[:_LISTED_FIELDS])}. A dot reaches into an object, as in meta.key."
        )
    for number, fields in itertools.chain(opening, rows):
        yield number, _renamed(fields, mapping) if isinstance(fields, dict) else fields


def _listed(names: str | list[str]) -> list[str]:
    return names if isinstance(names, list) else [names]


def _renamed(fields: Fields, mapping: dict[str, Any]) -> Fields:
    rest, renamed = dict(fields), {}
    for setting, names in mapping.items():
        values = [pop_field(dict(fields), name) for name in _listed(names)]
        renamed[setting] = values if isinstance(names, list) else values[0]
        for name in _listed(names):
            pop_field(rest, name)
    replaced = {other for setting in mapping for other in _OTHER_NAMES.get(setting, ())}
    rest = {name: value for name, value in rest.items() if name not in replaced}
    if isinstance(mapping.get("image"), list):
        renamed["image"] = [image for image in renamed["image"] if not is_blank(image)]
    if "question" in renamed and "bbox" in rest | renamed and "answer" not in rest | renamed:
        renamed["instruction"] = renamed["question"]  # as GUI benchmarks call it
    return rest | renamed


def _with_images_of_table(rows: Rows, hold: Hold, name: str, notes: list[str]) -> Rows:
    """In VLMEvalKit's TSV, `image` is base64, a list of such, or the `index` of any other row that has the image."""
    read, images = [], dict[str | None, list[str]]()
    for number, fields in rows:
        if isinstance(fields, dict):
            try:
                fields = {column: value for column, value in fields.items() if value != "nan" or len(column) == 1}
                for column in fields.keys() & {"image", "image_path"}:
                    fields[column] = [_image(cell, hold) for cell in as_list(fields[column]) if not is_blank(cell)]
                if any(len(image) > _LONGEST_INDEX or not _could_be_index(image) for image in fields.get("image", ())):
                    images[_index(fields.get("index"))] = fields["image"]
            except BadRow as bad:
                fields = bad
        read.append((number, fields))
    skipped = 0
    for number, fields in read:
        if isinstance(fields, dict) and "index" in fields and images:
            if not (cells := fields.get("image")):
                skipped += 1
                continue
            if len(cells) == 1 and _could_be_index(cells[0]):
                shared = images.get(_index(cells[0]))
                lacking = BadRow("bad_image", f"Its `image` is {cells[0]}, and no row with that index has an image.")
                fields = fields | {"image": shared} if shared else lacking
        yield number, fields
    if skipped:
        notes.append(f"Rows of {name} without an image are left out, as in VLMEvalKit: {skipped:,}.")


def _index(cell: Any) -> str | None:
    """pandas writes 7.0 in a column of numbers that has a gap."""
    return (index := as_id(cell)) and index.strip().removesuffix(".0")


def _could_be_index(image: str) -> bool:
    return not _IMAGE_PATH.search(image) and "/" not in image


def _image(cell: Any, hold: Hold) -> str:
    text = str(cell).strip()
    if len(text) <= _LONGEST_INDEX or not (encoded := _BASE64.fullmatch(text)):
        return text
    try:
        return hold(base64.b64decode(encoded[1] + "==", altchars=b"-_" if "-" in text[30:] else None))
    except ValueError:
        raise BadRow("bad_image", "Its `image` is not whole base64. A spreadsheet cuts such long cells.") from None


def _with_llava_references(rows: Rows, path: str) -> Rows:
    """LLaVA-Bench keeps its reference answers and its captions in two files beside the questions."""
    folder, _, name = path.rpartition("/")
    if name != "questions.jsonl":
        return rows
    files = [storage.stat(f"{folder}/{name}") for name in ("answers_gpt4.jsonl", "context.jsonl")]
    if not all(files):
        return rows
    answers, captions = (
        [fields for _, fields in records(Part("jsonl", (file.path,), (file,))) if isinstance(fields, dict)]
        for file in filter(None, files)
    )
    answer_of = {as_id(row.get("question_id")): row.get("text") for row in answers}
    caption_of = {as_id(row.get("image")): row.get("caption") for row in captions}

    def joined(fields: Fields) -> Fields:
        answer, caption = answer_of.get(as_id(fields.get("question_id"))), caption_of.get(as_id(fields.get("image")))
        return {"question": fields.get("text"), "gpt_answer": answer, "caption": caption} | fields

    return ((number, joined(fields) if isinstance(fields, dict) else fields) for number, fields in rows)
