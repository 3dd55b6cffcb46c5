"""WebDataset: tar files in which adjacent members with one key form a sample, and a sample is a record."""

import codecs
import io
import itertools
import struct
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

from PIL.TiffImagePlugin import TiffImageFile

from jori.infra.errors import UserError
from jori.infra.storage import File
from jori.tasks.data.images.formats import MAX_PIXELS
from jori.tasks.data.readers.jsonl import parse_json, parse_object
from jori.tasks.data.readers.records import (
    MAX_RECORD_BYTES,
    BadRow,
    Chunk,
    Part,
    Record,
    cut_short,
    decoded,
    is_utf8,
    too_large,
)
from jori.tasks.data.readers.streams import Stream, open_stream


class CutShort(Exception):
    pass


class Member(NamedTuple):
    name: str
    offset: int  # in the uncompressed archive
    size: int
    read: Callable[[], bytes]  # only until the next member is taken


class _BadHeader(Exception):
    pass


class _StrictHeader(tarfile.TarInfo):
    """tarfile passes over a damaged header in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise _BadHeader(str(error)) from None


def members(stream: Stream, path: str) -> Iterator[Member]:
    """Regular files, without hidden ones. Taking or reading one raises CutShort where the archive stops early."""
    try:
        # Archives that were joined have end markers in the middle.
        with tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, ignore_zeros=True, errors="replace") as archive:
            end = 0
            while header := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would remember every header
                end = archive.offset
                name = header.name.removeprefix("./")
                if header.isreg() and not name.rpartition("/")[2].startswith("."):
                    yield Member(name, header.offset, header.size, partial(_read, stream, header.size))
            if archive.offset == end:  # no end marker
                raise CutShort
    except (tarfile.TarError, _BadHeader) as error:
        if isinstance(error, tarfile.TarError) and not stream.peek(1):
            raise CutShort from None
        raise UserError(f"{path} is damaged, or is not a tar file: {error}.") from None


def _read(stream: Stream, size: int) -> bytes:
    content = stream.read(size)
    if len(content) < size:
        raise CutShort
    return content


_IMAGE_ENDINGS = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff", "avif", "svg", "heic"}
_TEXT_FIELDS = ("json", "txt")
_LISTS_OF_TEXT = ("texts", "text_list")
_PEEKED_MEMBERS = 200
_MAX_FRAME_BYTES = 4 * MAX_RECORD_BYTES


@dataclass
class _Sample:
    key: str
    contents: dict[str, bytes] = field(default_factory=dict)  # by field: what follows the key, in lower case
    size: int = 0
    problem: BadRow | None = None

    def add(self, name: str, member: Member) -> None:
        self.size += member.size
        if self.problem:
            return
        if name in self.contents:
            self.problem, self.contents = BadRow("repeated_field", "The sample has two members of one name."), {}
        elif self.size > MAX_RECORD_BYTES:
            self.problem, self.contents = too_large("sample"), {}
        else:
            self.contents[name] = member.read()


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    """A chunk takes samples until it spans `chunk_bytes`, so headers alone say where each one starts."""
    (name,), (file,) = part.names, part.files
    numbers = iter(numbers)
    if (wanted := next(numbers, None)) is None:
        return
    samples: list[_Sample] = []
    number, start, cut = 0, 0, False
    with open_stream(file) as stream:
        try:
            for member in members(stream, file.path) if file.size else ():
                key, field_name = _split(member.name)
                if not field_name:
                    continue
                if not samples or key != samples[-1].key:
                    if samples and member.offset - start >= chunk_bytes:
                        if number == wanted:
                            yield Chunk(number, len(samples), False, _records(name, samples))
                            if (wanted := next(numbers, None)) is None:
                                return
                        number, start, samples = number + 1, member.offset, []
                    samples.append(_Sample(key))
                if number == wanted:
                    samples[-1].add(field_name, member)
        except CutShort:
            if number == 0 and len(samples) < 2:
                raise UserError(f"{file.path} is cut short before its first whole sample, or is no tar file.") from None
            # Nothing tells whether the last sample had more members.
            samples[-1].problem, cut = cut_short(), True
    if number == wanted:
        yield Chunk(number, len(samples), True, _records(name, samples), cut)


def holds_samples(file: File) -> bool:
    """Tells a shard from an archive of something else, such as the images of the files beside it."""
    with open_stream(file) as stream, suppress(CutShort):
        first = itertools.islice(members(stream, file.path), _PEEKED_MEMBERS)
        return any(_split(member.name)[1] in _TEXT_FIELDS for member in first)
    return False


def _split(name: str) -> tuple[str, str]:
    """The key ends at the first dot of the file's own name."""
    folder, slash, base_name = name.rpartition("/")
    key, _, field_name = base_name.partition(".")
    return folder + slash + key, field_name.lower()


def _records(name: str, samples: list[_Sample]) -> Iterator[Record]:
    for row, sample in enumerate(samples, 1):
        fields: dict[str, Any] | BadRow
        try:
            fields = sample.problem or _fields(sample)
        except BadRow as bad:
            fields = bad
        yield Record(name, row, fields)


def _fields(sample: _Sample) -> dict[str, Any]:
    contents = sample.contents
    if not any(name in contents for name in _TEXT_FIELDS):
        advice = "A sample's members must be adjacent, as tar --sort=name puts them."
        raise BadRow("no_text_member", f"The sample has no .json or .txt member. {advice}")
    fields = parse_object(contents.get("json", b"{}").removeprefix(codecs.BOM_UTF8))
    if isinstance(fields, BadRow):
        raise fields
    used = _embed_images(fields, sample)
    for name, content in contents.items():
        if name == "txt":
            put_field(fields, "text", decoded(content, "text").rstrip())
        elif name != "json" and name not in used:
            put_field(fields, name, _carried(name, content))
    if fields.get("id") in (None, ""):
        fields["id"] = sample.key
    return fields


def put_field(fields: dict[str, Any], name: str, value: Any) -> None:
    """A member takes its name from a field of the JSON, which moves aside."""
    if fields.get(name) not in (None, "", [], value):
        put_field(fields, f"json_{name}", fields[name])
    fields[name] = value


def _carried(name: str, content: bytes) -> Any:
    if _is_image(name) or b"\0" in content or not is_utf8(content):
        return content
    if name.endswith(".json") and not isinstance(value := parse_json(content.removeprefix(codecs.BOM_UTF8)), BadRow):
        return value
    return decoded(content, "member").rstrip()


def _is_image(name: str) -> bool:
    return name.rpartition(".")[2] in _IMAGE_ENDINGS


def _embed_images(fields: dict[str, Any], sample: _Sample) -> Collection[str | None]:
    """Put members' bytes where the JSON names them, and say which. Entries that name none stay references."""
    images = {name: content for name, content in sample.contents.items() if _is_image(name)}
    if not images:
        return ()
    # Column settings may give the list of images any name.
    lists = ["images"] if fields.get("images") else [name for name in fields if name not in _LISTS_OF_TEXT]
    for name in lists:
        if not isinstance(entries := fields[name], list):
            continue
        named = {place: _member_named(entry, sample.key, images) for place, entry in enumerate(entries) if entry}
        tiff = next((ending for ending in ("tiff", "tif") if ending in images), None)
        if tiff and name == "images" and set(named.values()) <= {tiff, None}:
            found = dict(zip(named, _frames(images[tiff], len(named)), strict=True))
            named = dict.fromkeys(named, tiff)
        else:
            found = {place: images[member] for place, member in named.items() if member}
        for place, content in found.items():
            entry = entries[place]
            entries[place] = (entry if isinstance(entry, dict) else {"path": entry}) | {"bytes": content}
        if found:
            return set(named.values())
    if any(name in fields for name in _LISTS_OF_TEXT):
        return ()
    put_field(fields, "images", list(images.values()))
    return images


def _member_named(entry: Any, key: str, images: dict[str, bytes]) -> str | None:
    """An entry may be a member's field, with or without its ending, or its whole name."""
    path = entry.get("path") or entry.get("image_name") if isinstance(entry, dict) else entry
    if not isinstance(path, str):
        return None
    name = path.lower().removeprefix("./")
    name = name.removeprefix(f"{key.lower()}.") if name not in images else name
    name = name.removeprefix(f"{key.lower().rpartition('/')[2]}.") if name not in images else name
    return next((full for full in (name, *(f"{name}.{end}" for end in sorted(_IMAGE_ENDINGS))) if full in images), None)


def _frames(tiff: bytes, count: int) -> Iterator[bytes]:

    size = 0
    for frame in frames(tiff, count):
        size += len(frame)
        if size > _MAX_FRAME_BYTES:
            raise BadRow("too_large", f"The TIFF's frames are over the limit of {_MAX_FRAME_BYTES >> 20} MiB.")
        yield frame


# A frame that cannot be had becomes a stand-in, which the image stage drops with the right reason.
_BROKEN = b"II*\0"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def frames(content: bytes, count: int) -> Iterator[bytes]:
    image = None
    for number in range(count):
        try:
            image = image or TiffImageFile(io.BytesIO(content))
            image.seek(number)
            frame = _empty_png(*image.size) if image.width * image.height > MAX_PIXELS else _encoded(image)
        except Exception:  # Pillow raises a dozen unrelated types on bad data.
            image, frame = None, _BROKEN
        yield frame


def _encoded(image: TiffImageFile) -> bytes:
    file = io.BytesIO()
    # A JPEG has lost detail already, and would grow severalfold as a PNG.
    if image.info.get("compression") in ("jpeg", "tiff_jpeg"):
        image.convert("RGB").save(file, "JPEG", quality=95, subsampling=0)
    else:
        # Pillow leaves the profile of an earlier frame in `info`.
        pixels = image if image.mode in _PNG_MODES else image.convert("RGB")
        pixels.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()


def _empty_png(width: int, height: int) -> bytes:
    chunks = (b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
