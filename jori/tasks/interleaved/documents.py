"""An interleaved document, whatever layout it was read from."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jori.tasks.text.normal import nfc

MAX_CHARS = 5_000_000
MAX_IMAGES = 10_000
BETWEEN_BLOCKS = "\n\n"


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
