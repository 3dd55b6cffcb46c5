"""The files in a tar stream, telling a cut archive from a whole one and from a damaged one."""

import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Self

from jori.infra.errors import UserError
from jori.tasks.readers.streams import Stream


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
