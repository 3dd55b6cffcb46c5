"""Web archives. A record is an HTML page, and its row is its byte offset. Images only have their places noted."""

import io
import itertools
import math
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

import xxhash
from fastwarc.stream_io import BrotliReader, ChunkedReader
from fastwarc.warc import WarcRecord
from isal import igzip_lib

from jori.infra import storage
from jori.infra.errors import UserError
from jori.tasks.data.readers.formats import SOLID_WARC, WARC, stored_chunk_bytes
from jori.tasks.data.readers.prefilter import identified_as_other, lacks_script
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record, Unparsed, cut_short
from jori.tasks.data.readers.streams import DAMAGE, DECOMPRESSORS, compression
from jori.tasks.data.readers.warc_framing import (
    MAX_RECORD_BYTES,
    Damage,
    Frames,
    RawRecord,
    inflated,
    is_solid,
    open_frames,
)
from jori.tasks.data.url_list import ascii_host

# An image in a chunk's attachment: the key of its URL, then its offsets, or else the key of the URL that stands for it.
IMAGE_PLACE = struct.Struct("<4Q")
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 256 << 10, 2 << 20
_HTML = ("text/html", "application/xhtml+xml")
_UNTYPED = ("", "application/octet-stream", "binary/octet-stream")
_HTML_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html|head)", re.IGNORECASE)
_MAY_BE_PDF, _PDF_SEARCH_BYTES = re.compile(rb"%PDF-|(?i:application/(x-)?pdf|\.pdf)"), 16 << 10
_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_CHUNK_SIZE = re.compile(rb"[0-9a-fA-F]+[ \t]*(;[^\r\n]*)?\r\n")
_ORIGIN = re.compile(r"(?:https?:)?//([^/?#]*?)(?::80|:443)?(?:/|$|(?=[?#]))([^#]*)", re.IGNORECASE)


@contextmanager
def opened(file: storage.File, kind: str = WARC, chunk_bytes: int = 0) -> Iterator[Frames]:
    read_bytes = _REMOTE_READ_BYTES if storage.is_remote(file.path) else _LOCAL_READ_BYTES
    with storage.open_file(file) as stream:
        frames = open_frames(stream, file.size, compression(file.path), read_bytes)  # type: ignore[arg-type]
        yield inflated(frames, chunk_bytes) if kind == SOLID_WARC else frames


def kind_of(file: storage.File) -> str:
    with opened(file) as frames:
        if frames.window.get(0, 100).startswith(b"version https://git-lfs"):
            raise UserError(f"{file.path} is a Git LFS pointer, not the data. Run git lfs pull.")
        if is_solid(frames):
            return SOLID_WARC
        if not frames.has_any():
            raise UserError(f"{file.path} is not a WARC, or is cut short or damaged from its start.")
        return WARC


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    size = stored_chunk_bytes(part, chunk_bytes)
    with opened(part.files[0], part.kind, size) as frames:
        for number in numbers:
            start, stop = number * size, (number + 1) * size
            if number and not _reaches(frames, start):
                return
            places = bytearray()
            records = _records(part, start, frames.records(start, stop), places)
            yield Chunk(number, size, not _reaches(frames, stop), records, attachment=places)


def _reaches(frames: Frames, offset: int) -> bool:
    return bool(frames.window.get(offset, 1)) if frames.window.size == math.inf else offset < frames.window.size


def _records(part: Part, start: int, found: Iterator[RawRecord | Damage], places: bytearray) -> Iterator[Record]:
    for raw in found:
        fields: dict[str, Any] | BadRow | None
        if isinstance(raw, Damage):
            fields = cut_short() if raw.ends_file else _damaged("The bytes from here to the next record are damaged.")
        else:
            try:
                fields = _read(raw, part.language, places)
            except BadRow as bad:
                fields = bad
        if fields is not None:
            yield Record(part.names[0], raw.offset - start, fields)


def _damaged(detail: str) -> BadRow:
    return BadRow("damaged_record", detail)


class _Response(NamedTuple):
    record: WarcRecord
    url: str
    status: int
    content_type: str

    def header(self, name: str) -> str:
        return (self.record.http_headers.get(name) or "") if self.record.is_http_parsed else ""

    @property
    def media_type(self) -> str:
        stated = self.content_type.partition(";")[0].strip().lower()
        return stated or (self.record.headers.get("WARC-Identified-Payload-Type") or "")


def _response(content: bytes) -> _Response | None:
    """None for a record that holds nothing fetched from the web."""
    try:
        record = WarcRecord.from_reader(io.BytesIO(content), quirks_mode=True)
        kind, url = record.headers.get("WARC-Type"), _address(record.headers.get("WARC-Target-URI"))
        if len(record.headers.get_multiple("WARC-Type")) != 1 or (kind == "response" and not url):
            raise ValueError
        if kind not in ("response", "resource", "revisit") or not url.lower().startswith(("http://", "https://")):
            return None
        if kind == "resource" or not record.is_http or not record.content_length:
            return _Response(record, url, 200, record.headers.get("Content-Type") or "")
        record.parse_http("none", 64 << 10, quirks_mode=True, strict_mode=False)
        headers = record.http_headers
        return _Response(record, url, headers.status_code or 200, headers.get("Content-Type") or "")
    except (OSError, ValueError):
        raise _damaged("The record's headers cannot be read.") from None


def _address(header: str | None) -> str:
    """wget writes brackets around it."""
    return (header or "").removeprefix("<").removesuffix(">")


def _read(raw: RawRecord, language: str | None, places: bytearray) -> dict[str, Any] | None:
    """The fields of a page. Any other record that may serve as an image is added to `places`."""
    if not (response := _response(raw.content)):
        return None
    headers, url, media_type = response.record.headers, response.url, response.media_type
    if 300 <= response.status < 400 or headers.get("WARC-Type") == "revisit":
        other = response.header("Location") if response.status >= 300 else headers.get("WARC-Refers-To-Target-URI")
        if other and (key := url_key(url)) != (target := url_key(_joined(url, _address(other)))):
            places += IMAGE_PLACE.pack(key, 0, 0, target)
        return None
    if media_type not in _HTML:
        if media_type in _UNTYPED and raw.is_whole and _HTML_OPENING.match(_payload_or_nothing(raw.content)):
            return _page(raw, response, language)
        if response.status == 200 and raw.is_whole and (media_type.startswith("image/") or media_type in _UNTYPED):
            places += IMAGE_PLACE.pack(url_key(url), raw.offset, raw.inner_offset, 0)
        return None
    return _page(raw, response, language)


def _joined(url: str, other: str) -> str:
    try:
        return urljoin(url, other)
    except ValueError:
        return other


def _page(raw: RawRecord, response: _Response, language: str | None) -> dict[str, Any]:
    from jori.tasks.data.readers.posts import page_fields

    headers, url = response.record.headers, response.url
    about = {"warc_record_id": _address(headers.get("WARC-Record-ID")), "warc_date": headers.get("WARC-Date")}
    about["warc_truncated"] = headers.get("WARC-Truncated")
    try:
        if response.status not in (200, 203):
            raise BadRow("http_error", f"The server answered with status {response.status}.")
        if not raw.is_whole:
            raise _too_large()
        if language and identified_as_other(language, headers.get("WARC-Identified-Content-Language"), raw.following):
            return Unparsed(id=url, url=url, texts=[])
        content = _payload(response)
        if language and lacks_script(language, content):
            return Unparsed(id=url, url=url, texts=[])
        charset = _CHARSET.search(response.content_type)
        fields = page_fields(url, content, charset[1] if charset else None)
    except BadRow as bad:
        raise BadRow(bad.reason, bad.detail, id=url) from None
    fields["metadata"] |= {name: value for name, value in about.items() if value}
    return fields


def _too_large() -> BadRow:
    return BadRow("too_large", f"The page is over the limit of {MAX_RECORD_BYTES >> 20} MiB.")


def _payload(response: _Response) -> bytes:
    """Some crawlers undo an encoding and leave its header, so a body that does not look encoded is taken as it is."""
    content = response.record.reader.read()
    named = f"{response.header('Content-Encoding')},{response.header('Transfer-Encoding')}".lower().split(",")
    for coding in reversed([name.strip().removeprefix("x-") for name in named if name.strip()][-4:]):
        try:
            content = _decoded(content, coding)
        except DAMAGE:
            if not content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
                raise _damaged("The page's HTTP encoding cannot be undone.") from None
        if len(content) > MAX_RECORD_BYTES:
            raise _too_large()
    return content


def _decoded(content: bytes, coding: str) -> bytes:
    most = MAX_RECORD_BYTES + 1
    if coding == "chunked" and _CHUNK_SIZE.match(content):
        return _dechunked(content)
    if coding == "gzip" and content.startswith(b"\x1f\x8b"):
        return DECOMPRESSORS[".gz"]().decompress(content, most)
    if coding == "zstd" and content.startswith(b"\x28\xb5\x2f\xfd"):
        return DECOMPRESSORS[".zst"]().decompress(content, most)
    if coding == "deflate" and not _HTML_OPENING.match(content):  # servers disagree on whether it has zlib's header
        has_header = content[:1] and content[0] & 15 == 8 and int.from_bytes(content[:2]) % 31 == 0
        flag = igzip_lib.DECOMP_ZLIB if has_header else igzip_lib.DECOMP_DEFLATE
        return igzip_lib.IgzipDecompressor(flag=flag).decompress(content, most)
    return BrotliReader(io.BytesIO(content)).read(most) if coding == "br" else content


def _dechunked(content: bytes) -> bytes:
    """A crawler may have cut the body short, and then what it has is used."""
    reader, pieces = ChunkedReader(io.BytesIO(content)), []
    try:
        while piece := reader.read(4096):
            pieces.append(piece)
    except OSError:
        if not pieces:
            raise
    return b"".join(pieces)


def _payload_or_nothing(record: bytes) -> bytes:
    try:
        return _payload(response) if (response := _response(record)) else b""
    except BadRow:
        return b""


def url_key(url: str) -> int:
    """The same for the ways in which a page and a crawler spell one address. Never 0."""
    if found := _ORIGIN.match(url):
        url = f"{ascii_host(found[1].lower())}/{unquote(found[2], errors='surrogateescape')}"
    return xxhash.xxh3_64_intdigest(url.encode(errors="surrogatepass")) or 1


def read_images(file: storage.File, kind: str, places: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Takes the offsets that a chunk noted, best in rising order."""
    with opened(file, kind) as frames:
        yield from map(_payload_or_nothing, itertools.starmap(frames.record_at, places))


class ArchivedPdf(NamedTuple):
    url: str
    content: bytes
    is_truncated: bool  # by the crawler


def archived_pdf(record: bytes) -> ArchivedPdf | None:
    """None for a record of anything else. Servers send PDFs under any media type, so the first bytes count too."""
    if not _MAY_BE_PDF.search(record, 0, _PDF_SEARCH_BYTES) or not (response := _response(record)):
        return None
    headers = response.record.headers
    if response.status not in (200, 203) or headers.get("WARC-Type") == "revisit":
        return None
    content = _payload(response)
    is_named = "application/pdf" in (response.media_type, headers.get("WARC-Identified-Payload-Type"))
    if not is_named and not content[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-"):
        return None
    # Common Crawl cuts at 1 MiB or 5 MiB, and its older crawls do not say so.
    is_cut = len(content) in (1 << 20, 5 << 20) and b"%%EOF" not in content[-1024:]
    return ArchivedPdf(response.url, content, is_cut or bool(headers.get("WARC-Truncated")))
