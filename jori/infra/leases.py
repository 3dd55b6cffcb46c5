"""Keeps runs and `jori gc` apart, with files alone. Each side leaves its mark first, and then looks for the other's.

A run goes first: it ends the claim of a gc, and waits only for deletions that are under way.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from jori.infra import storage
from jori.infra.storage.outages import StoreDown

_SECONDS_A_SIGN_OF_LIFE = 3600
_SECONDS_A_DELETION = 300  # a mark that stays longer is that of a gc that was killed


def new_scratch(output: str) -> str:
    return f"{output}/cache/scratch/{uuid.uuid4().hex}"


@contextmanager
def lease(output: str, scratch: str) -> Iterator[str]:
    """While a run works, a fresh file in its scratch folder keeps gc away. Yields that file."""
    alive, done, reachable = f"{scratch}/alive", threading.Event(), True

    def keep_fresh() -> None:
        while not done.wait(_SECONDS_A_SIGN_OF_LIFE):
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
    deadline = time.monotonic() + _SECONDS_A_DELETION
    for deleting in {f"{mark.path.rpartition('.')[0]}.deleting" for mark in marks}:
        while mark := storage.stat(deleting):
            if time.monotonic() > deadline or time.time() - mark.modified > _SECONDS_A_SIGN_OF_LIFE:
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
