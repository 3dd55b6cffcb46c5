"""Source files as buffered streams of their uncompressed bytes."""

import bz2
import io
import lzma
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from isal import igzip_lib

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.zstandard import zstd

_LONG_WINDOWS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".gz": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    ".tgz": lambda: DECOMPRESSORS[".gz"](),
    ".zst": lambda: zstd.ZstdDecompressor(options=_LONG_WINDOWS),
    ".zstd": lambda: DECOMPRESSORS[".zst"](),
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
}
Stream: TypeAlias = "io.BufferedReader[Any]"
DAMAGE: tuple[Any, ...] = (igzip_lib.IsalError, zstd.ZstdError, lzma.LZMAError, OSError)
_BUFFER_BYTES = 1 << 18
_REMOTE_READ_BYTES = 8 << 20


def compression(path: str) -> str | None:
    suffix = PurePosixPath(path).suffix.lower()
    return suffix if suffix in DECOMPRESSORS else None


class _Inflated(io.RawIOBase):
    """Seeks forwards only. Unlike the libraries' file classes, it gives all that a cut file holds."""

    def __init__(self, packed: Stream, path: str, suffix: str) -> None:
        self.packed, self.path, self.suffix = packed, path, suffix
        self.member = DECOMPRESSORS[suffix]()
        self.position = 0
        self.cut_short = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self.packed.close()
        super().close()

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while self.position < offset and self._inflate(min(offset - self.position, _BUFFER_BYTES)):
            pass
        return self.position

    def readinto(self, buffer: Any) -> int:
        content = self._inflate(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def _inflate(self, size: int) -> bytes:
        while True:
            packed, starved = b"", False
            if self.member.eof:  # files that were joined hold several members, perhaps with padding
                packed = self.member.unused_data.lstrip(b"\0")
                while not packed and self.packed.peek(1):
                    packed = self.packed.read(_BUFFER_BYTES).lstrip(b"\0")
                if not packed:
                    return b""
                self.member = DECOMPRESSORS[self.suffix]()
            elif self.member.needs_input:
                packed = self.packed.read(_BUFFER_BYTES)
                starved = not packed
            try:
                content = self.member.decompress(packed, size)
            except DAMAGE as error:
                raise UserError(f"{self.path} is damaged, or is not a {self.suffix} file: {error}.") from None
            if content:
                self.position += len(content)
                return content
            if starved and not self.member.eof:
                self.cut_short = True
                return b""


def open_stream(file: storage.File) -> Stream:
    size = _REMOTE_READ_BYTES if storage.is_remote(file.path) else _BUFFER_BYTES
    stream = io.BufferedReader(storage.open_file(file), max(min(size, file.size), 1))
    if file.size and (suffix := compression(file.path)):
        return io.BufferedReader(_Inflated(stream, file.path, suffix), _BUFFER_BYTES)
    return stream


def ended_early(stream: Stream) -> bool:
    """Whether a compressed stream, read to its end, stopped short."""
    return getattr(stream.raw, "cut_short", False)
