"""An interleaved document, whatever layout it was read from."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson
import xxhash

from jori.tasks.readers.records import BadRow
from jori.tasks.text.normal import nfc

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
