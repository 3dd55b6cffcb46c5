"""Keeps `jori gc` away from the version that an export reads, and other exports away from the folder that it writes."""

import errno
import fcntl
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.leases import lease, new_scratch

_LOCK = ".jori-export-lock"
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_HEARTBEAT_SECONDS = 2.0
_EXPIRY_SECONDS = 30.0

# Raises if the lock has been lost.
Confirm = Callable[[], None]


@contextmanager
def version_lease(output: str) -> Iterator[None]:
    """While this is held, gc removes nothing. An OUTPUT that cannot be written to is read without a lease."""
    with ExitStack() as stack:
        try:
            stack.enter_context(lease(output, new_scratch(output)))
        except OSError as error:
            if error.errno not in _CANNOT_WRITE:
                raise
        yield


def folder_lock(to: str) -> AbstractContextManager[Confirm]:
    """Refuses a folder that another export is writing to."""
    return _object_lock(to) if storage.is_remote(to) else _file_lock(to)


def _busy(to: str) -> UserError:
    return UserError(f"Another export is writing to {to}. Wait until it ends, or export to another folder.")


@contextmanager
def _file_lock(to: str) -> Iterator[Confirm]:
    """The kernel releases this lock when its process dies, so a killed export holds nobody up."""
    path = Path(to, _LOCK)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have removed the file after it was opened here.
            is_held = os.path.samestat(os.fstat(file.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_held = False
        if not is_held:
            raise _busy(to)
        try:
            yield lambda: None
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def _object_lock(to: str) -> Iterator[Confirm]:
    """Each export writes an object, and keeps rewriting it. It holds the lock if it then finds no other."""
    mark, released = f"{to}/{_LOCK}/{uuid.uuid4().hex}", threading.Event()

    def other_marks() -> list[storage.File]:
        return [file for file in storage.list_files(f"{to}/{_LOCK}") if file.path != mark]

    def heartbeat() -> None:
        while not released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                if storage.stat(mark):
                    storage.write(mark, uuid.uuid4().bytes)

    def confirm() -> None:
        if not storage.stat(mark):
            raise RunError(f"This export stalled for so long that another one took over {to}.")

    beating = threading.Thread(target=heartbeat, daemon=True)
    try:
        storage.write(mark, b"")
        while others := other_marks():
            storage.delete([mark])
            _wait_until_gone(to, others[0])
            time.sleep(random.uniform(0, _HEARTBEAT_SECONDS))  # two exports that started together must not meet again
            storage.write(mark, b"")
        beating.start()
        yield confirm
    finally:
        released.set()
        if beating.is_alive():
            beating.join(_HEARTBEAT_SECONDS)
        with suppress(OSError):
            storage.delete([mark])


def _wait_until_gone(to: str, mark: storage.File) -> None:
    """Removes the mark of a killed export. It is watched, since the store's clock may differ from this machine's."""
    deadline = time.monotonic() + _EXPIRY_SECONDS
    while current := storage.stat(mark.path):
        if current.stamp != mark.stamp:
            raise _busy(to)
        if time.monotonic() > deadline:
            return storage.delete([mark.path])
        time.sleep(_HEARTBEAT_SECONDS / 4)
