"""Finds the records of a WARC from any offset, and finds them again after damage.

The WARC libraries read a file from its start and stop at its first bad byte. Here a frame is a plain record, or a gzip
member or zstd frame with records in it. A reader searches for a frame's signature and checks what it finds.
"""

import math
import re
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from jori.infra.zstandard import zstd
from jori.tasks.data.readers.streams import DAMAGE, DECOMPRESSORS

MAX_RECORD_BYTES = 16 << 20  # of a longer one, only the head is read
_HEAD_BYTES = _PIECE_BYTES = 64 << 10
_INFLATED_PIECE_BYTES = 1 << 20
_MEMBER_REACH = 256 << 10
_SIGNATURE, _GZIP, _ZSTD, _DICTIONARY = b"WARC/", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\x5d\x2a\x4d\x18"
_HEADER = re.compile(rb"WARC/\d\.\d+\r?\n(?:[^\r\n]++\r?\n){1,500}+\r?\n")
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*(\d{1,18})\s*\n", re.IGNORECASE)
_PADDING = b"\r\n\0"


class RawRecord(NamedTuple):
    offset: int  # of its frame
    inner_offset: int  # within a compressed frame
    content: bytes
    is_whole: bool
    following: bytes  # the next record, if it could be read


class Damage(NamedTuple):
    offset: int
    ends_file: bool


class _Frame(NamedTuple):
    start: int
    end: int | None  # unknown for a long plain record
    content: bytes
    is_whole: bool


class _Window:
    """Any slice of a file or of an inflated stream. Moving back beyond `history` inflates a stream again."""

    def __init__(self, pieces: Callable[[int], Iterator[bytes]], size: float, history: int) -> None:
        self._open, self.size, self._history = pieces, size, history
        self._pieces, self._start, self._held = pieces(0), 0, bytearray()

    def _hold(self, start: int, end: int) -> None:
        can_jump = self.size != math.inf
        if start < self._start or (can_jump and start > self._start + len(self._held)):
            self._start = start if can_jump else 0
            self._pieces, self._held = self._open(self._start), bytearray()
        while self._start + len(self._held) < end and (piece := next(self._pieces, None)) is not None:
            self._held += piece
            if (old := min(start - self._start, len(self._held) - self._history)) > 0:
                del self._held[:old]
                self._start += old

    def get(self, start: int, length: int) -> bytes:
        self._hold(start, start + length)
        return bytes(memoryview(self._held)[start - self._start : start - self._start + length])

    def find(self, signature: bytes, start: int, stop: float) -> int | None:
        while start < stop:
            end = int(min(start + _PIECE_BYTES, stop)) + len(signature) - 1
            self._hold(start, end)
            if (found := self._held.find(signature, start - self._start, end - self._start)) >= 0:
                return self._start + found
            if self._start + len(self._held) < end:
                break
            start += _PIECE_BYTES
        return None

    def after_padding(self, start: int) -> int:
        while (piece := self.get(start, 256)) and (padding := len(piece) - len(piece.lstrip(_PADDING))):
            start += padding
        return start


class Frames:
    """Plain records.

    A payload may itself hold a WARC. A frame of up to `reach` bytes hides what is in it, and every reader starts that
    far back. A longer one is searched by all readers alike. So what is found does not depend on where one starts.
    """

    signature, reach = _SIGNATURE, MAX_RECORD_BYTES + _HEAD_BYTES

    def __init__(self, window: _Window, first: int = 0) -> None:
        self.window, self._first, self._position = window, first, first
        self._last_read: tuple[int, _Frame | None] = -1, None

    def records(self, start: int, stop: float) -> Iterator[RawRecord | Damage]:
        """Those whose frame starts in this range, and the damage that follows them. Later calls take later ranges."""
        if start == 0:
            yield from self._damage_at(self.window.after_padding(self._first))
        self._position = max(self._position, start - self.reach)
        while frame := self._next_frame(self._position, stop):
            if frame.start >= start:
                following = None if frame.end is None else self._frame_at(frame.end)
                yield from self._records_in(frame, following.content if following else b"")
                yield from () if frame.end is None else self._damage_at(frame.end)
            is_short = frame.end is not None and frame.end - frame.start <= self.reach
            self._position = frame.end if frame.end and is_short else frame.start + 1

    def has_any(self) -> bool:
        return not self.window.get(0, 1) or self._next_frame(0, math.inf) is not None

    def record_at(self, offset: int, inner_offset: int) -> bytes:
        frame = self._frame_at(offset)
        return frame.content if frame else b""

    def _records_in(self, frame: _Frame, following: bytes) -> Iterator[RawRecord | Damage]:
        yield RawRecord(frame.start, 0, frame.content, frame.is_whole, following)

    def _damage_at(self, offset: int) -> Iterator[Damage]:
        if not self._frame_at(offset) and self.window.get(offset, 1):
            yield Damage(offset, not self._next_frame(offset + 1, math.inf))

    def _next_frame(self, start: int, stop: float) -> _Frame | None:
        while (found := self.window.find(self.signature, start, stop)) is not None:
            if frame := self._frame_at(found):
                return frame
            start = found + 1
        return None

    def _frame_at(self, start: int) -> _Frame | None:
        if self._last_read[0] != start:
            self._last_read = start, self._read(start)
        return self._last_read[1]

    def _read(self, start: int) -> _Frame | None:
        if (length := _record_length(self.window.get(start, 2048))) is None:
            length = _record_length(self.window.get(start, _HEAD_BYTES))
        if length is None or start + length > self.window.size:
            return None
        if length > MAX_RECORD_BYTES:
            return _Frame(start, None, self.window.get(start, _HEAD_BYTES), False)
        ending = self.window.get(start + length - 1, 16)
        follows = ending[1:].lstrip(_PADDING)[: len(_SIGNATURE)]
        if not ending or not (ending.startswith(b"\r\n\r\n", 1) or _SIGNATURE.startswith(follows)):
            return None
        return _Frame(start, self.window.after_padding(start + length), self.window.get(start, length), True)


def _record_length(opening: bytes) -> int | None:
    """Of the header and the block."""
    header = _HEADER.match(opening)
    length = header and _LENGTH.search(header[0])
    return header.end() + int(length[1]) if header and length else None


class _Members(Frames):
    """Gzip members or zstd frames. The standard puts one record in each, or in a few, but any number is read."""

    reach = _MEMBER_REACH

    def __init__(self, window: _Window, suffix: str) -> None:
        opening, first = window.get(0, 8), 0
        self.signature, self._decompressor = _GZIP, DECOMPRESSORS[".gz"]
        if suffix != ".gz":
            self.signature, self._decompressor = _ZSTD, DECOMPRESSORS[".zst"]
        if opening.startswith(_DICTIONARY):  # https://iipc.github.io/warc-specifications/specifications/warc-zstd/
            first = 8 + min(int.from_bytes(opening[4:], "little"), MAX_RECORD_BYTES)
            self._decompressor = _with_dictionary(window.get(8, first - 8))
        super().__init__(window, first)

    def inflate(self, start: int) -> Generator[bytes, None, int | None]:
        """Returns where the member ends, or None if it is cut or damaged."""
        member, position = self._decompressor(), start
        while not member.eof:
            packed = self.window.get(position, _PIECE_BYTES) if member.needs_input else b""
            starved = member.needs_input and not packed
            position += len(packed)
            try:
                piece = member.decompress(packed, _INFLATED_PIECE_BYTES)
            except DAMAGE:
                return None
            if piece:
                yield piece
            elif starved and not member.eof:
                return None
        return self.window.after_padding(position - len(member.unused_data))

    def _inflate_record(self, start: int) -> Generator[bytes, None, int | None]:
        """Likewise, but goes on into the next members for as long as they continue the first record."""
        opening, size = b"", 0
        while True:
            pieces = self.inflate(start)
            try:
                while True:
                    yield (piece := next(pieces))
                    opening, size = opening + piece[: _HEAD_BYTES - len(opening)], size + len(piece)
            except StopIteration as ended:
                start = ended.value
            if start is None or size >= (_record_length(opening) or 0):
                return start
            if next(self.inflate(start), _SIGNATURE).startswith(_SIGNATURE):
                return start

    def inflate_all(self) -> Iterator[bytes]:
        start: int | None = self._first
        while start is not None and self.window.get(start, 1):
            if (end := (yield from self.inflate(start))) is None:
                yield b"\xff"  # which is no record, so the loss shows even if it falls between two
            start = end or self.window.find(self.signature, start + 1, math.inf)

    def has_one_record_each(self) -> bool:
        """By the first member. If that one is damaged, this is the safer guess, since it loses least."""
        opening = next(self.inflate(self._first), b"")
        if (length := _record_length(opening)) is None:
            return True
        if len(opening) < length:
            frame = self._collect(self._first, self.inflate(self._first))
            return not (frame and frame.is_whole and len(frame.content) < length)
        return not opening[length:].lstrip(_PADDING).startswith(_SIGNATURE)

    def record_at(self, offset: int, inner_offset: int) -> bytes:
        frame = self._frame_at(offset)
        return self._inside(frame).record_at(inner_offset, 0) if frame else b""

    def _inside(self, frame: _Frame) -> Frames:
        if frame.is_whole:
            return Frames(_Window(lambda start: iter([frame.content[start:]]), len(frame.content), MAX_RECORD_BYTES))
        return Frames(_Window(lambda _: self._inflate_record(frame.start), math.inf, 3 * MAX_RECORD_BYTES))

    def _records_in(self, frame: _Frame, following: bytes) -> Iterator[RawRecord | Damage]:
        length = _record_length(frame.content[:_HEAD_BYTES]) or math.inf
        if frame.is_whole and 0 <= len(frame.content) - length <= 4:  # the usual case, without another copy
            yield RawRecord(frame.start, 0, frame.content, True, following)
            return
        for record in self._inside(frame).records(0, math.inf):
            if isinstance(record, Damage):
                yield Damage(frame.start, False)
            else:
                yield RawRecord(frame.start, record.offset, *record[2:4], record.following or following)

    def _read(self, start: int) -> _Frame | None:
        return self._collect(start, self._inflate_record(start))

    def _collect(self, start: int, pieces: Generator[bytes, None, int | None]) -> _Frame | None:
        size = 0
        held: list[bytes] = []
        while True:
            try:
                piece = next(pieces)
            except StopIteration as ended:
                return ended.value and _Frame(start, ended.value, b"".join(held), size <= MAX_RECORD_BYTES)
            if not size and not _SIGNATURE.startswith(piece[: 1 << 10].lstrip(_PADDING)[: len(_SIGNATURE)]):
                return None
            size += len(piece)
            held += [piece] * (size <= MAX_RECORD_BYTES)


def _with_dictionary(content: bytes) -> Callable[[], Any]:
    """Where the dictionary is damaged, so is every frame that needs it."""
    try:
        if content.startswith(_ZSTD):
            content = zstd.ZstdDecompressor().decompress(content, MAX_RECORD_BYTES)
        decompressor = partial(zstd.ZstdDecompressor, zstd.ZstdDict(content))
        decompressor()
    except (zstd.ZstdError, ValueError):
        return zstd.ZstdDecompressor
    return decompressor


def open_frames(stream: BinaryIO, size: int, suffix: str | None, read_bytes: int) -> Frames:
    """Offsets are those of the file."""

    def pieces(start: int) -> Iterator[bytes]:
        """They start small, since many readers want only the file's opening or one record."""
        stream.seek(start)
        length = min(2 * _PIECE_BYTES, read_bytes)
        while piece := stream.read(length):
            yield piece
            length = min(4 * length, read_bytes)

    window = _Window(pieces, size, 2 * (_MEMBER_REACH if suffix else MAX_RECORD_BYTES) + read_bytes)
    # A browser that downloads a .warc.gz may inflate it and keep the name.
    return _Members(window, suffix) if suffix and window.get(0, len(_SIGNATURE)) != _SIGNATURE else Frames(window)


def is_solid(frames: Frames) -> bool:
    """Whether the file was compressed as a whole, and so can be read only from its start."""
    return isinstance(frames, _Members) and not frames.has_one_record_each()


def inflated(frames: Frames, history: int) -> Frames:
    """For a solid file. Offsets are those of its uncompressed bytes."""
    assert isinstance(frames, _Members)
    return Frames(_Window(lambda _: frames.inflate_all(), math.inf, history + 3 * MAX_RECORD_BYTES))
