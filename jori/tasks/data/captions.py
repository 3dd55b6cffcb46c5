"""The one reader of captions. docs/captions.md lists the layouts and the fields."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jori.infra.errors import UserError
from jori.schemas.captions import CaptionColumns
from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.conversations.reader import MAX_IMAGES, QUESTION_FIELDS, has_conversation, refuse_unsupported
from jori.tasks.data.documents import MAX_CHARS, Picture, read_picture
from jori.tasks.data.fields import Fields, as_id, first_of, has_field, is_blank, parsed, pop_field
from jori.tasks.data.readers.caption_fields import ANSWERS, CAPTIONS, IMAGE_URLS, IMAGES
from jori.tasks.data.readers.records import BadRow, Record, decoded

MAX_CAPTIONS = 10_000
_LISTED_FIELDS = 30
_TEXT_OF_ENTRY = ("raw", "caption", "text")
_WEB_URL = re.compile("https?://", re.IGNORECASE)
_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|UklGR|R0lGOD)[\w+/=\s]{40}")


class Caption(NamedTuple):
    texts: list[str]  # at least one; "" where the row has no caption
    pictures: list[Picture]  # at least one, unless there is a question
    url: str | None
    metadata: dict[str, Any]  # every other field
    question: str | None = None
    id: str | None = None

    def metadata_of(self, index: int) -> dict[str, Any]:
        """Without the `caption_info` of the other texts."""
        info = self.metadata.get("caption_info")
        if isinstance(info, list) and len(info) == len(self.texts):
            return self.metadata | {"caption_info": info[index : index + 1]}
        return self.metadata


def read_caption(fields: Fields, columns: CaptionColumns) -> Caption | None:
    """None for a row in another layout, such as a conversation. A BadRow that it raises has the row's id."""
    mapped = {setting: _field_name(fields, name) for setting, name in vars(columns).items() if name}
    if not mapped.keys() & {"text", "question"} and _is_other_layout(fields):
        return None
    rest = dict(fields)
    if (id := as_id(pop_field(rest, _id_field(fields, columns)))) is None:
        rest = dict(fields)  # no use as an id, so it is carried
    try:
        caption = _read(rest, mapped)
    except BadRow as bad:
        raise BadRow(bad.reason, bad.detail, id) from None
    return caption and caption._replace(id=id)


def caption_id(fields: Fields, columns: CaptionColumns) -> str | None:
    """The id of a row in any layout."""
    return as_id(pop_field(dict(fields), _id_field(fields, columns)))


def _id_field(fields: Fields, columns: CaptionColumns) -> str:
    if columns.id:
        return _field_name(fields, columns.id)
    return "id" if "id" in fields else "ID" if "ID" in fields else "Id"


def check_columns(records: Iterator[Record], columns: CaptionColumns) -> Iterator[Record]:
    """Passes on a file's opening records. Any row may lack a mapped field, but one that none has is misspelt."""
    missing = {setting: name for setting, name in columns if name}
    opening: list[Record] = []
    seen: dict[str, None] = {}
    for record in records if missing else ():
        opening.append(record)
        if isinstance(row := record.fields, dict):
            seen |= dict.fromkeys(row)
            missing = {setting: name for setting, name in missing.items() if not has_field(row, _field_name(row, name))}
            if not missing:
                break
    if missing and seen:
        setting, name = next(iter(missing.items()))
        raise UserError(
            f"{opening[0].file} has no field {name}, which columns.{setting} names. "
            f"Its fields are: {', '.join(list(seen)[:_LISTED_FIELDS])}. A dot reaches into an object, as in meta.key."
        )
    return itertools.chain(opening, records)


def _field_name(fields: Fields, name: str) -> str:
    is_position = name.isdecimal() and name not in fields and 0 < int(name) <= len(fields)
    return list(fields)[int(name) - 1] if is_position else name


def _is_other_layout(fields: Fields) -> bool:
    if has_conversation(fields) or first_of(fields, "texts", "text_list", "chosen", "rejected") is not None:
        return True
    return first_of(fields, *QUESTION_FIELDS) is not None and first_of(fields, *ANSWERS) is not None


def _read(rest: dict[str, Any], mapped: dict[str, str]) -> Caption | None:
    """Takes from `rest` what it reads."""
    given = {setting: pop_field(rest, name) for setting, name in mapped.items() if setting != "id"}
    spellings = {str(name).lower(): name for name in reversed(rest)}

    def present(names: tuple[str, ...]) -> list[str]:
        return [spellings[name] for name in names if name in spellings]

    has_question = "question" in given
    image_fields, text_fields = present(IMAGES + IMAGE_URLS), present(ANSWERS + CAPTIONS if has_question else CAPTIONS)
    if not (image_fields or "image" in given or has_question):
        return None
    is_bare_image = rest.keys() <= {"image"}
    if not (text_fields or "text" in given or is_bare_image):
        return None
    # A weight or a KTO label changes how the caption is learned; a class label does not.
    refuse_unsupported({name: value for name, value in rest.items() if name != "label"})

    url = next((rest.pop(name) for name in present(("url",)) if isinstance(rest[name], str)), None)
    image = given["image"] if "image" in given else _take_image(rest, image_fields) or url
    fallback = next((rest[name] for name in present(IMAGE_URLS) if isinstance(rest.get(name), str)), None)
    pictures = _pictures(image, fallback)
    if not pictures and not has_question:
        raise BadRow("no_image", "The row's image field is empty.")

    texts = _texts(given["text"] if "text" in given else _take_first(rest, text_fields), rest)
    for name in text_fields:  # img2dataset repeats the caption in its JSON
        if is_blank(value := rest.get(name)) or (isinstance(value, str) and value.strip() == texts[0].strip()):
            rest.pop(name, None)
    if not has_question:
        texts = [_without_outer_marks(text) for text in texts]
    question = _text(given["question"]) if has_question else None
    if sum(map(len, texts)) + len(question or "") > MAX_CHARS:
        raise BadRow("too_large", f"The text is over the limit of {MAX_CHARS:,} characters.")
    if not url and len(pictures) == 1 and isinstance(source := pictures[0].source, str) and _WEB_URL.match(source):
        url = source  # once the image is downloaded, nothing else says where it came from
    return Caption(texts, pictures, url or None, _metadata(rest), question)


def _without_outer_marks(text: str) -> str:
    """Sets for pre-training write the image's place into the caption: "<image>\\nA dog."."""
    return text.strip().removeprefix(IMAGE_MARK).removesuffix(IMAGE_MARK).strip() if IMAGE_MARK in text else text


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):  # `datasets` writes a missing image as an object of nulls
        return not any(value.values())
    return is_blank(value) or value in ([], b"")


def _take_first(rest: dict[str, Any], names: list[str]) -> Any:
    # "nan" may be a caption, and the text rules judge it.
    name = next((name for name in names if name in rest and (rest[name] == "nan" or not _is_empty(rest[name]))), None)
    return rest.pop(name) if name else None


def _take_image(rest: dict[str, Any], names: list[str]) -> Any:
    """The file itself comes before a name of it, which may only say where it came from."""
    usable = [name for name in names if isinstance(rest.get(name), str | bytes | dict | list)]
    usable.sort(key=lambda name: not _holds_bytes(rest[name]))
    folder, file_name = rest.get("filepath"), rest.get("filename")
    image = _take_first(rest, usable)
    if image is file_name and isinstance(folder, str) and isinstance(image, str) and "." not in folder[-5:]:
        return f"{rest.pop('filepath')}/{image}" if folder else image  # Karpathy's splits
    return image


def _holds_bytes(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first.get("bytes") if isinstance(first, dict) else first, bytes)


def _pictures(image: Any, fallback_url: str | None) -> list[Picture]:
    images = [] if _is_empty(image := parsed(image)) else image if isinstance(image, list) else [image]
    if len(images) > MAX_IMAGES:
        raise BadRow("too_large", f"The row is over the limit of {MAX_IMAGES:,} images.")
    pictures = [read_picture(_spelled_out(entry)) for entry in images]
    if len(pictures) == 1 and fallback_url and not pictures[0].url:
        return [pictures[0]._replace(url=fallback_url)]
    return pictures


def _spelled_out(image: Any) -> Any:
    if isinstance(image, str):
        return {"bytes": image} if _BASE64_IMAGE.match(image) and "." not in image else image.strip()
    return "" if image is None else image


def _texts(value: Any, rest: dict[str, Any]) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    if len(entries) > MAX_CAPTIONS:
        raise BadRow("too_large", f"The row is over the limit of {MAX_CAPTIONS:,} captions.")
    texts, details = [], []
    for entry in entries:
        if isinstance(entry, dict) and (name := next((name for name in _TEXT_OF_ENTRY if name in entry), None)):
            details.append({key: inner for key, inner in entry.items() if key != name})
            entry = entry[name]
        texts.append(_text(entry))
    if any(details):
        rest["caption_info"] = details
    return texts or [""]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return decoded(value, "caption")
    if isinstance(value, list | dict):
        raise BadRow("wrong_type", f"A caption or a question is a value of type {type(value).__name__}, not text.")
    return "" if is_blank(value) else str(value)  # an answer may be a number


def _metadata(rest: dict[str, Any]) -> dict[str, Any]:
    """As in documents, a null is no field, and an object named `metadata` is taken apart."""
    metadata = {name: value for name, value in rest.items() if value is not None}
    inner = parsed(metadata.get("metadata"))
    if isinstance(inner, dict) and inner.keys() & metadata.keys() <= {"metadata"}:
        del metadata["metadata"]
        metadata |= {name: value for name, value in inner.items() if value is not None}
    # img2dataset copies each image's EXIF here, so the place would outlive its removal from the image.
    if "GPS" in str(metadata.get("exif")) and isinstance(tags := parsed(metadata["exif"]), dict):
        tags = {name: value for name, value in tags.items() if "GPS" not in str(name)}
        metadata["exif"] = json.dumps(tags, ensure_ascii=False) if isinstance(metadata["exif"], str) else tags
    return metadata
