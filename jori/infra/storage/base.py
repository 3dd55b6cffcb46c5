"""What the stores share: a listed file, their errors, and retrying through an outage."""

import errno
import io
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from jori.infra.errors import RunError, UserError


class File(NamedTuple):
    path: str
    size: int
    stamp: str  # changes with the content: an ETag, or the size and time of a local file
    modified: float
    content: bytes | None = None  # if it was preloaded


def changed_while_read(file: File) -> RunError:
    return RunError(f"{file.path} changed during the run. Start the run again once it is complete.")


class RangeReader(io.RawIOBase):
    """A remote file as a seekable stream. `fetch` takes a start and a size."""

    def __init__(self, file: File, fetch: Callable[[int, int], bytes]) -> None:
        self.file, self.fetch, self.position = file, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        start, left = self.position, self.file.size - self.position
        size = left if size < 0 else min(size, left)
        if size <= 0:
            return b""
        content = self.fetch(start, size) if self.file.content is None else self.file.content[start : start + size]
        self.position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


Result = TypeVar("Result")
REQUESTS_AT_ONCE = 32
OUTAGE_TIMEOUT_SECONDS = 75.0
_FIRST_CONTACT_TIMEOUT_SECONDS = 1.0
_RATE_LIMIT_TIMEOUT_SECONDS = 3600.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 3.0

answered: set[str] = set()  # endpoints
_stores_exist = False


class TransientStoreError(OSError):
    """The same request may succeed later."""

    asked_wait = 0.0  # seconds, if the store said when to come back

    def after(self, seconds: float) -> Self:
        self.asked_wait = seconds
        return self


class StoreDown(ConnectionError):
    """It was waited for already, so nobody need try again."""


class StampMismatch(OSError):
    """The condition of a read or a write did not hold."""


_ERRNOS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 507: errno.ENOSPC}


def status_error(status: int, message: str, path: str, keys: str) -> OSError:
    """An object store's refusal, as the error that a disk would give. `keys` names the variables that log in."""
    if status in (409, 412):
        return StampMismatch(errno.ESTALE, message, path)
    # A copy can fail after its status was sent.
    if status in (200, 408, 429) or (status >= 500 and status not in (501, 507)):
        return TransientStoreError(errno.ECONNABORTED, f"{status} {message}", path)
    if status in (401, 403):
        message = f"{message.rstrip('.')}. Check {keys}, and what they may do."
    return OSError(_ERRNOS.get(status, errno.EINVAL), message, path)


def assume_stores_exist() -> None:
    """For a worker: its driver has heard from the store, even if this process starts during an outage."""
    global _stores_exist
    _stores_exist = True


def with_retries(endpoint: str, request: Callable[[], Result], settings: str) -> Result:
    """A store that has never answered is more likely wrong `settings` than an outage. Nor is a rate limit one."""
    start, wait, limited = time.monotonic(), _MIN_BACKOFF_SECONDS, 0.0
    while True:
        try:
            return request()
        except TransientStoreError as error:
            if 0 < error.asked_wait <= _RATE_LIMIT_TIMEOUT_SECONDS - limited:
                limited += error.asked_wait
                time.sleep(error.asked_wait)
            known, waited = _stores_exist or endpoint in answered, time.monotonic() - start - limited
            if not known and waited > _FIRST_CONTACT_TIMEOUT_SECONDS:
                raise UserError(
                    f"Cannot reach {error.filename}: the store at {endpoint} does not answer ({error.strerror}). "
                    f"Check {settings}."
                ) from None
            if waited > OUTAGE_TIMEOUT_SECONDS:
                message = f"the store at {endpoint} has been failing for {waited:.0f} s ({error.strerror})"
                raise StoreDown(error.errno, f"{message}. The same command resumes.", error.filename) from None
        time.sleep(random.uniform(wait / 2, wait))  # so that workers do not all come back at once
        wait = min(2 * wait, _MAX_BACKOFF_SECONDS)
