"""How long a request waits for a store that is away or overloaded."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from jori.infra.errors import UserError

Result = TypeVar("Result")
PATIENCE_SECONDS = 75.0
_SECONDS_FOR_A_STRANGER = 1.0
_FIRST_WAIT, _LONGEST_WAIT = 0.05, 3.0

answered: set[str] = set()  # endpoints
_vouched_for = False


class Hiccup(OSError):
    """The same request may succeed later."""


class StoreDown(ConnectionError):
    """It was waited for already, so nobody need try again."""


def vouch_for_stores() -> None:
    """For a worker: its driver has heard from the store, even if this process starts during an outage."""
    global _vouched_for
    _vouched_for = True


def patiently(endpoint: str, request: Callable[[], Result]) -> Result:
    """A store that has never answered is more likely a wrong address than an outage."""
    start, wait = time.monotonic(), _FIRST_WAIT
    while True:
        try:
            return request()
        except Hiccup as hiccup:
            known, waited = _vouched_for or endpoint in answered, time.monotonic() - start
            if not known and waited > _SECONDS_FOR_A_STRANGER:
                raise UserError(
                    f"Cannot reach {hiccup.filename}: the store at {endpoint} does not answer ({hiccup.strerror}). "
                    "Check AWS_ENDPOINT_URL."
                ) from None
            if waited > PATIENCE_SECONDS:
                message = f"the store at {endpoint} has been failing for {waited:.0f} s ({hiccup.strerror})"
                raise StoreDown(hiccup.errno, f"{message}. The same command resumes.", hiccup.filename) from None
        time.sleep(random.uniform(wait / 2, wait))  # so that workers do not all come back at once
        wait = min(2 * wait, _LONGEST_WAIT)
