"""What the stores share: a listed file, their errors, and retrying through an outage."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from jori.infra.errors import RunError, UserError


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # changes with the content: an ETag, or the size and time of a local file
    modified: float
    content: bytes | None = None  # if it was preloaded


def changed_while_read(file: File) -> RunError:
    return RunError(f"{file.path} changed during the run. Start the run again once it is complete.")


Result = TypeVar("Result")
OUTAGE_TIMEOUT_SECONDS = 75.0
_FIRST_CONTACT_TIMEOUT_SECONDS = 1.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 3.0

answered: set[str] = set()  # endpoints
_stores_exist = False


class TransientStoreError(OSError):
    """The same request may succeed later."""


class StoreDown(ConnectionError):
    """It was waited for already, so nobody need try again."""


def assume_stores_exist() -> None:
    """For a worker: its driver has heard from the store, even if this process starts during an outage."""
    global _stores_exist
    _stores_exist = True


def with_retries(endpoint: str, request: Callable[[], Result]) -> Result:
    """A store that has never answered is more likely a wrong address than an outage."""
    start, wait = time.monotonic(), _MIN_BACKOFF_SECONDS
    while True:
        try:
            return request()
        except TransientStoreError as error:
            known, waited = _stores_exist or endpoint in answered, time.monotonic() - start
            if not known and waited > _FIRST_CONTACT_TIMEOUT_SECONDS:
                raise UserError(
                    f"Cannot reach {error.filename}: the store at {endpoint} does not answer ({error.strerror}). "
                    "Check AWS_ENDPOINT_URL."
                ) from None
            if waited > OUTAGE_TIMEOUT_SECONDS:
                message = f"the store at {endpoint} has been failing for {waited:.0f} s ({error.strerror})"
                raise StoreDown(error.errno, f"{message}. The same command resumes.", error.filename) from None
        time.sleep(random.uniform(wait / 2, wait))  # so that workers do not all come back at once
        wait = min(2 * wait, _MAX_BACKOFF_SECONDS)
