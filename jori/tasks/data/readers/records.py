"""What every reader takes and gives."""

import codecs
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from jori.infra import storage
from jori.infra.storage import File

MAX_RECORD_BYTES = 64 << 20


class BadRow(Exception):
    """Costs only its own row. `detail` is stored, so it never quotes the row."""

    def __init__(self, reason: str, detail: str, id: str | None = None) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail, self.id = reason, detail, id


class ImageFolder(NamedTuple):
    """Where the image paths in a table start, if not at the source's folder."""

    path: str
    fields: str  # a pattern for the names of the fields that hold them


class Part(NamedTuple):
    """One source file, a bundle of files that each hold one record, or the page images of one document."""

    kind: str
    names: tuple[str, ...]  # below the source's folder
    files: tuple[File, ...]
    name: str = ""  # a document's id
    images: ImageFolder | None = None
    language: str | None = None  # if given, a crawled page that is plainly in another is left `Unparsed`

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Unparsed(dict[str, Any]):
    """The fields of a page in another language: its id and URL, and no text."""


class Record(NamedTuple):
    file: str
    row: int  # from 1, within its chunk; blank lines count
    fields: dict[str, Any] | BadRow


class Chunk(NamedTuple):
    """A stretch of a part, the same however many tasks share the part. Use its records before taking the next."""

    number: int
    span: int  # the rows of its file that it covers
    last: bool
    records: Iterator[Record]
    cut_short: bool = False
    attachment: bytes | bytearray = b""  # is cached with its rows; complete once its records have been taken
    records_from: Callable[[int], Iterator[Record]] | None = None  # starts at a row, if the format can skip parsing


def too_large(what: str) -> BadRow:
    return BadRow("too_large", f"The {what} is over the limit of {MAX_RECORD_BYTES >> 20} MiB.")


def cut_short() -> BadRow:
    return BadRow("file_cut_short", "The file ends in mid-stream; whatever followed this row is lost.")


def one_chunk(numbers: Iterable[int], records: Iterator[Record]) -> Iterator[Chunk]:
    """For a part that is not divided. `records` must be lazy, since its chunk may not be asked for."""
    if 0 in itertools.islice(numbers, 1):
        yield Chunk(0, 1, True, records)


_SAMPLE_BYTES = 1 << 16
_WITHIN_A_CHARACTER = bytes(range(0x30, 0x100))


def is_utf8(content: bytes) -> bool:
    """A last character that was cut in two does not count against it; the NULs of UTF-16 do."""
    try:
        codecs.utf_8_decode(content, "strict", False)
    except UnicodeDecodeError:
        return False
    return b"\0" not in content[:4]


def decoded(content: bytes, what: str) -> str:
    if not is_utf8(content):
        raise BadRow("not_utf8", f"The {what} {other_encoding(content)}")
    return content.decode("utf-8-sig", "replace")


def other_encoding(content: bytes) -> str:
    """The end of a sentence that begins with the file's name."""
    import charset_normalizer

    # A sample that ends in mid-character would fit no encoding.
    sample = content[:_SAMPLE_BYTES]
    if b"\0" in sample or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        sample, likely = sample[: len(sample) // 4 * 4], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
    else:
        sample, likely = sample.rstrip(_WITHIN_A_CHARACTER) or sample, ["cp949", "cp932", "gb18030", "cp1252"]
    guess = charset_normalizer.from_bytes(sample, cp_isolation=likely, preemptive_behaviour=False).best()
    name = guess.encoding.upper().replace("_", "-").replace("CP949", "CP949 (EUC-KR)") if guess else "binary data"
    return f"is not UTF-8: it looks like {name}. Save it as UTF-8."


Content = TypeVar("Content")


def read_files(part: Part, read: Callable[[storage.File], Content]) -> Iterator[tuple[str, storage.File, Content]]:
    """Each with its name. A few are read at once, and only those are held in memory."""
    for start in range(0, len(part.files), storage.REQUESTS_AT_ONCE):
        batch = slice(start, start + storage.REQUESTS_AT_ONCE)
        files = part.files[batch]
        yield from zip(part.names[batch], files, storage.overlapped(files[0].path, read, files), strict=True)
