"""Shows that a node sees the same files as the driver, by a file in each place that a run uses."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from jori.infra import storage
from jori.infra.entrance import refusal
from jori.infra.errors import describe
from jori.infra.storage.outages import StoreDown, vouch_for_stores

Result = TypeVar("Result")


def witness_of(place: str) -> str | None:
    """An empty mount point would pass for a folder, so one of its entries stands for it."""
    if storage.stat(place):
        return place
    if storage.is_remote(place) or not os.path.isdir(place):  # noqa: PTH112
        return None
    with os.scandir(place) as entries:
        return next((entry.path for entry in entries if not entry.name.startswith((".", "_"))), None)


def witnessed(witnesses: tuple[str, ...], function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function in a worker, if that sees them all."""
    vouch_for_stores()
    _check(witnesses)
    return function(*arguments)


@functools.cache
def _check(witnesses: tuple[str, ...]) -> None:
    for path in witnesses:
        remote = storage.is_remote(path)
        try:
            seen = storage.stat(path) if remote else os.path.lexists(path)
        except StoreDown:
            raise
        except OSError as error:
            raise refusal(f"cannot read {describe(error)}") from None
        if not seen:
            shared = "Keep the run's files on s3://, or in folders that every node mounts at the same path."
            raise refusal(f"cannot see {path}. {'Give it the same AWS settings.' if remote else shared}")
