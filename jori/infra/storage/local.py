"""The local store. It works on path strings, since pathlib costs more than reading a small file."""

import errno
import fcntl
import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from stat import S_ISREG
from typing import Any

from jori.infra.storage.base import File, changed_while_read


def describe(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}", status.st_mtime)


def stat(path: str) -> File | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return describe(path, status) if S_ISREG(status.st_mode) else None


def list_files(folder: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[File]:
    def walk(below: str, ancestors: tuple[str, ...]) -> Iterator[File]:
        real = os.path.realpath(f"{folder}/{below}")
        if real in ancestors:  # a link back up
            return
        try:
            entries = list(os.scandir(f"{folder}/{below}"))
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "lost+found":
                continue
            if entry.is_dir():
                if depth is None or len(ancestors) + 1 < depth:
                    yield from walk(f"{below}{entry.name}/", (*ancestors, real))
            elif wanted(below + entry.name):
                try:
                    yield describe(entry.path, entry.stat())
                except FileNotFoundError:
                    # A file may go while it is listed, but a dangling link is data that should be there.
                    if entry.is_symlink():
                        raise

    return walk("", ())


def read(path: str, start: int, length: int) -> bytes:
    with open(path, "rb") as stream:
        if start:
            stream.seek(start)
        return stream.read(length)


class _Unchanged(io.FileIO):
    def __init__(self, file: File) -> None:
        super().__init__(file.path)
        self.file = file

    def _check(self, result: Any) -> Any:
        if describe(self.file.path, os.fstat(self.fileno())).stamp != self.file.stamp:
            raise changed_while_read(self.file)
        return result

    def read(self, size: int | None = -1) -> bytes:
        return self._check(super().read(size))

    def readinto(self, buffer: Any) -> int:
        return self._check(super().readinto(buffer))


def open_file(file: File) -> io.FileIO:
    return _Unchanged(file)


@contextmanager
def _appearing_at(path: str) -> Iterator[str]:
    """Yields a name to fill, which then takes the place of `path`. Parquet readers skip names that start with _."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    hidden = f"{folder}/_{uuid.uuid4().hex}.partial"
    try:
        yield hidden
        os.replace(hidden, path)
    except OSError as error:
        if error.filename in (None, hidden):  # a full disk names no file
            error.filename = path
        raise
    finally:
        with suppress(FileNotFoundError):
            os.unlink(hidden)


def write(path: str, content: bytes | memoryview, durable: bool) -> None:
    with _appearing_at(path) as hidden, open(hidden, "wb") as stream:
        stream.write(content)
        if durable:
            stream.flush()
            os.fsync(stream.fileno())


def append(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with open(path, "ab") as stream:
            stream.write(content)
    except OSError as error:
        error.filename = path
        raise


def check_writable(folder: str) -> None:
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if not os.path.isdir(folder):
        raise OSError(errno.ENOTDIR, "it is not a folder", folder)
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(errno.EACCES, "it is read-only", folder)


def swap(path: str, content: bytes, expected: bytes | None) -> bool:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/.{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (read(path, 0, -1) if stat(path) else None) != expected:
            return False
        write(path, content, durable=True)
        return True


def link(source: str, target: str) -> None:
    with _appearing_at(target) as hidden:
        try:
            os.link(source, hidden)
        except OSError:  # some file systems have no hard links
            shutil.copyfile(source, hidden)


def delete(paths: Sequence[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)
    for folder in sorted({os.path.dirname(path) for path in paths}, reverse=True):  # inner ones first
        with suppress(OSError):  # it still holds files
            os.rmdir(folder)


def delete_folder(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
