"""Interleaved documents and captions, from the rows of any layout."""

import base64
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson
import xxhash

from jori.schemas.interleaved import ColumnSettings
from jori.schemas.tables import IMAGE_INFO
from jori.tasks.data.fields import as_id, has_field, parsed, pop_field
from jori.tasks.data.readers.records import BadRow, decoded
from jori.tasks.data.text.normal import nfc

MAX_CHARS = 5_000_000
MAX_IMAGES = 10_000
BETWEEN_BLOCKS = "\n\n"
_CANONICAL = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS


class Picture(NamedTuple):
    source: str | bytes  # a reference, or the file itself
    alt: str | None = None
    metadata: Any = None
    url: str | None = None  # where to download it if the reference finds no file


class Document(NamedTuple):
    blocks: list[str | Picture]
    url: str | None
    metadata: dict[str, Any]

    @property
    def texts(self) -> list[str]:
        return [block for block in self.blocks if isinstance(block, str)]

    @property
    def pictures(self) -> list[Picture]:
        return [block for block in self.blocks if not isinstance(block, str)]


def normalised(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return nfc(text)


def joined(texts: Iterable[str]) -> str:
    return BETWEEN_BLOCKS.join(map(normalised, texts))


def canonical(document: Document) -> bytes:
    """Everything but the text, as bytes to hash."""
    shapes = [len(block) if isinstance(block, str) else [*block] for block in document.blocks]
    try:
        return orjson.dumps([shapes, document.url, document.metadata], _opaque, _CANONICAL)
    except TypeError:
        raise BadRow(
            "too_large", "The row is nested over the limit of 250 levels, or has a map with binary keys."
        ) from None


def _opaque(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(value) if isinstance(value, bytes) else str(value)


Block = str | Picture

_CAPTIONS = ("txt", "caption")
_IMAGE_FILES = ("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "img", "image_bytes", "image_data")
_OWN_IMAGE_INFO = {field.name for field in IMAGE_INFO}


def read_id(fields: dict[str, Any], columns: ColumnSettings) -> str | None:
    return as_id(pop_field(dict(fields), columns.id) if "." in columns.id else fields.get(columns.id))


def read_document(fields: dict[str, Any], columns: ColumnSettings) -> Document:
    """The fields that no layout reads become the metadata."""
    rest = dict(fields)
    if isinstance(id := pop_field(rest, columns.id), dict | list) and as_id(id) is None:
        rest = dict(fields)  # no use as an id, so it is carried
    blocks = _blocks(rest, columns)
    if blocks is None:
        if any(
            has_field(fields, name) for name in (columns.texts, "text_list", columns.text, *_captions(fields, columns))
        ):
            raise BadRow("no_text", "The row's text is null.")
        raise BadRow("unknown_layout", f"The row has none of the fields {columns.texts}, text_list and {columns.text}.")

    filled: list[Block] = []
    chars = images = 0
    for block in blocks:
        if not isinstance(block, str):
            filled.append(block)
            images += 1
        elif block and not block.isspace():
            filled.append(block)
            chars += len(block)
    if chars > MAX_CHARS:
        raise BadRow("too_large", f"The text is over the limit of {MAX_CHARS:,} characters.")
    if images > MAX_IMAGES:
        raise BadRow("too_large", f"The document is over the limit of {MAX_IMAGES:,} images.")
    return Document(filled, *_url_and_metadata(rest, columns)) if rest else Document(filled, None, rest)


def _url_and_metadata(rest: dict[str, Any], columns: ColumnSettings) -> tuple[str | None, dict[str, Any]]:
    # Parquet gives every row every column, so a null must mean the same as no field.
    rest = {name: value for name, value in rest.items() if value is not None}
    for name in ("metadata", "general_metadata", "meta"):
        if name in rest:
            rest[name] = parsed(rest[name])
    url = _url(rest, columns.url)
    if isinstance(rest.get("metadata"), dict) and rest["metadata"].keys() & rest.keys() <= {"metadata"}:
        inner = rest.pop("metadata")
        rest |= {name: value for name, value in inner.items() if value is not None}
    if url is None:
        url = _url(rest, columns.url, "general_metadata.url", "meta.url")
    return url, rest


def _blocks(rest: dict[str, Any], columns: ColumnSettings) -> list[Block] | None:
    # A field that the user named comes before one that merely has the usual name.
    if columns.text != "text" and columns.texts == "texts" and (text := pop_field(rest, columns.text)) is not None:
        return _plain_text(text, rest, columns)
    if (texts := pop_field(rest, columns.texts)) is not None:
        return _parallel_lists(texts, rest, columns)
    if (sentences := rest.pop("text_list", None)) is not None:
        return _mmc4(sentences, rest)
    if (text := pop_field(rest, columns.text)) is not None:
        return _plain_text(text, rest, columns)
    for name in _captions(rest, columns):
        if (text := pop_field(rest, name)) is not None:
            return _plain_text(text, rest, columns)
    return None


def _captions(fields: dict[str, Any], columns: ColumnSettings) -> tuple[str, ...]:
    """Only beside an image is a caption the row's text."""
    return () if fields.keys().isdisjoint((columns.images, "image", *_IMAGE_FILES)) else _CAPTIONS


def _listed(value: Any, name: str) -> list[Any]:
    value = parsed(value)
    if not isinstance(value, list | None):
        raise BadRow("wrong_type", f"{name} is not a list.")
    return value or []


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRow("wrong_type", f"{name} holds a value of type {type(value).__name__}, not text.")
    return value


def _url(rest: dict[str, Any], *names: str) -> str | None:
    for name in names:
        if isinstance(url := pop_field(dict(rest), name), str):
            rest.pop(name, None)
            return url
    return None


def read_picture(image: Any, metadata: Any = None, alt: Any = None) -> Picture:
    """An image is a reference, a data URI, the file's bytes, or an object that holds one of those."""
    url = None
    stored_info = metadata if isinstance(metadata, dict) and metadata.keys() == _OWN_IMAGE_INFO else None
    if isinstance(image, dict):
        content, url = image.get("bytes"), image.get("url")
        metadata = {name: value for name, value in image.items() if name != "bytes"} | (
            metadata if isinstance(metadata, dict) else {}
        )
        if content and isinstance(content, str | bytes):
            image = _from_base64(content)  # JSON has no other way to hold bytes
        else:
            image = next((image[name] for name in ("path", "url", "src") if image.get(name)), "")
        metadata = {name: value for name, value in metadata.items() if value is not image}
    if stored_info:  # jori wrote this: the size is measured again, and a path within an export says nothing
        alt, metadata = alt or stored_info["alt"], parsed(stored_info["metadata"])
    elif isinstance(metadata, dict):
        metadata = {name: value for name, value in metadata.items() if value is not None}
        alt = alt or metadata.pop("alt_text", None) or metadata.pop("alt", None)
    if not isinstance(image, bytes) and _text(image, "images")[:5].lower() == "data:":
        image = _from_base64(image.partition(";base64,")[2])
    return Picture(
        image, alt if isinstance(alt, str) and alt else None, metadata or None, url if isinstance(url, str) else None
    )


def holds_images(value: Any, images: Sequence[str | bytes]) -> bool:
    """Whether a field is the one that these images came from, and so no metadata."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict):
        return bool(first.get("bytes")) or first.get("path") in images
    return isinstance(first, str | bytes) and (first in images or first[:5] == "data:")


def _from_base64(content: str | bytes) -> bytes:
    try:
        return content if isinstance(content, bytes) else base64.b64decode(content + "==")
    except ValueError:
        return b""  # dropped later as not an image


def _parallel_lists(texts: Any, rest: dict[str, Any], columns: ColumnSettings) -> list[Block]:
    """OBELICS and MINT-1T, and jori's own tables."""
    texts, images = _listed(texts, columns.texts), _listed(pop_field(rest, columns.images), columns.images)
    if images and len(images) != len(texts):
        raise BadRow("unequal_lists", f"{columns.texts} has {len(texts)} entries, {columns.images} {len(images)}.")
    places = [place for place, image in enumerate(images) if image]

    def by_place(name: str) -> dict[int, Any]:
        """A list about the images has an entry for every place, or only for those with an image."""
        entries = parsed(pop_field(dict(rest), name)) if has_field(rest, name) else None
        if not isinstance(entries, list) or len(entries) not in (len(texts), len(places)):
            return {}
        if len(entries) == len(texts) and any(entries[place] for place in set(range(len(texts))) - set(places)):
            return {}
        pop_field(rest, name)
        return dict(enumerate(entries) if len(entries) == len(texts) else zip(places, entries, strict=True))

    alts = by_place(columns.alts)
    about = by_place("image_info") or by_place("image_metadata") or by_place("metadata")
    blocks: list[Block] = []
    for place, (text, image) in enumerate(itertools.zip_longest(texts, images)):
        if text is not None:
            blocks.append(_text(text, columns.texts))
        if image:
            blocks.append(read_picture(image, about.get(place), alts.get(place)))
    return blocks


def _mmc4(sentences: Any, rest: dict[str, Any]) -> list[Block]:
    """Each image stands before the sentence that it was matched with."""
    sentences = [_text(sentence, "text_list") for sentence in _listed(sentences, "text_list")]
    rest.pop("similarity_matrix", None)  # its rows would no longer line up with the images
    before: dict[int, list[Picture]] = {}
    for info in _listed(rest.pop("image_info", None), "image_info"):
        place = info.get("matched_text_index") if isinstance(info, dict) else None
        if not isinstance(place, int) or not 0 <= place < len(sentences):
            raise BadRow("wrong_type", "An entry of image_info has no matched_text_index within text_list.")
        url = info["raw_url"] if isinstance(info.get("raw_url"), str) else None
        about = dict(info)
        content = about.pop("image_base64", None)
        content = about.pop("bytes", None) or content
        image = {"bytes": content} if content else info.get("image_name") or url or ""
        before.setdefault(place, []).append(read_picture(image, about)._replace(url=url))
    blocks: list[Block] = []
    for start, end in itertools.pairwise(sorted({0, *before, len(sentences)})):
        blocks += [*before.get(start, ()), " ".join(sentences[start:end])]
    return blocks


def _plain_text(text: Any, rest: dict[str, Any], columns: ColumnSettings) -> list[Block]:
    """datatrove's rows, and captions. Nothing places their images, so those come first."""
    text = decoded(text, "text") if isinstance(text, bytes) else text
    return [*(_loose_pictures(rest, columns) if rest else ()), _text(text, columns.text)]


def _loose_pictures(rest: dict[str, Any], columns: ColumnSettings) -> Iterator[Picture]:
    images = parsed(pop_field(rest, columns.images)) or _image_files(rest) or rest.pop("image", None) or []
    images = images if isinstance(images, list) else [images]
    alts = parsed(pop_field(dict(rest), columns.alts)) if images else None
    alts = [alts] if isinstance(alts, str) else alts
    if isinstance(alts, list) and len(alts) == len(images):
        pop_field(rest, columns.alts)
    else:
        alts = [None] * len(images)
    yield from (read_picture(image, None, alt) for image, alt in zip(images, alts, strict=True) if image)
    others = []
    for media in rest.pop("media") if isinstance(rest.get("media"), list) else ():
        if isinstance(media, dict) and media.get("type") == 0:
            media = dict(media)
            media["bytes"] = media.pop("media_bytes", None)
            if media.get("offset") is not None:  # then its path names a pack of many images
                media["pack"] = media.pop("path", None)
            yield read_picture(media)
        else:
            others.append(media)
    if others:
        rest["media"] = others


def _image_files(rest: dict[str, Any]) -> list[Any]:
    """img2dataset, and WebDataset turned into Parquet, name an image's column after its format."""
    if rest.keys().isdisjoint(_IMAGE_FILES):
        return []
    found = ((name, rest[name]) for name in _IMAGE_FILES if name in rest)
    return [rest.pop(name) for name, value in found if _holds_bytes(value)]


def _holds_bytes(value: Any) -> bool:
    return isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)
