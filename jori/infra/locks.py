"""Locks made of files alone, which keep runs, exports and `jori gc` from disturbing each other.

A run or an export holds a lease on OUTPUT, and gc a claim. Each writes its file first, and then looks for the other's.
A lease has priority: it ends the claim, and waits only for deletions that are under way.
"""

import errno
import fcntl
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from jori.infra import storage
from jori.infra.errors import RunError, UserError
from jori.infra.storage.base import StoreDown

_LEASE_RENEWAL_SECONDS = 3600
_DELETION_TIMEOUT_SECONDS = 300  # a mark that stays longer is that of a gc that was killed


def new_scratch(output: str) -> str:
    return f"{output}/cache/scratch/{uuid.uuid4().hex}"


@contextmanager
def lease(output: str, scratch: str) -> Iterator[str]:
    """While a run works, a fresh file in its scratch folder keeps gc away. Yields that file."""
    alive, done, reachable = f"{scratch}/alive", threading.Event(), True

    def keep_fresh() -> None:
        while not done.wait(_LEASE_RENEWAL_SECONDS):
            with suppress(OSError):
                storage.write(alive, b"")

    try:
        storage.write(alive, b"")
        threading.Thread(target=keep_fresh, daemon=True).start()
        _end_claims(output)
        yield alive
    except StoreDown:
        reachable = False
        raise
    finally:
        done.set()
        if reachable:
            with suppress(OSError):  # `jori gc` takes what a failing store keeps
                storage.delete_folder(scratch)


def _end_claims(output: str) -> None:
    marks = storage.list_files(f"{output}/cache", lambda name: name.startswith("gc-"), depth=1)
    storage.delete([mark.path for mark in marks if mark.path.endswith(".claim")])
    deadline = time.monotonic() + _DELETION_TIMEOUT_SECONDS
    for deleting in {f"{mark.path.rpartition('.')[0]}.deleting" for mark in marks}:
        while mark := storage.stat(deleting):
            if time.monotonic() > deadline or time.time() - mark.modified > _LEASE_RENEWAL_SECONDS:
                storage.delete([deleting])
            time.sleep(0.1)


@contextmanager
def claim(output: str) -> Iterator[Callable[[Sequence[str]], bool]]:
    """Enter before looking for runs. Yields a function that deletes a few files, unless a run has started since."""
    name = f"{output}/cache/gc-{uuid.uuid4().hex}"  # an empty file in an old folder fits on a full disk

    def delete(paths: Sequence[str]) -> bool:
        storage.write(f"{name}.deleting", b"", durable=False)
        if unopposed := bool(storage.stat(f"{name}.claim")):
            storage.delete(paths)
        return unopposed

    try:
        storage.write(f"{name}.claim", b"", durable=False)
        yield delete
    finally:
        storage.delete([f"{name}.claim", f"{name}.deleting"])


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
