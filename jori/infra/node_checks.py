"""What a Ray worker checks before it runs a call: that its node has the driver's jori, and sees the driver's files.

This module is pickled by value and imports jori only inside functions, so it also runs on a node that lacks jori.
"""

import functools
import os
import pickle
import socket
from typing import Any

# The driver's code version (None is not checked), the paths that the node must see, and the pickled calls.
PackedCall = tuple[str | None, tuple[str, ...], list[bytes]]


class UnusableNodeError(Exception):
    """A node cannot take part in the run."""


def run_call(call: PackedCall) -> Any:
    """The call stays pickled until it is known to mean the same here."""
    version, probe_paths, pickled = call
    try:
        from jori.infra.hashing import code_version
    except ImportError as error:
        raise _unusable(f"cannot load jori ({error}). Install this machine's jori on every node.") from None
    if version and code_version() != version:
        raise _unusable(
            f"has another version of jori: its code is {code_version()[:8]}, and this machine's is {version[:8]}. "
            "Install the same on every node."
        )
    from jori.infra import memory, node_checks  # the node's copy of this module remembers the paths that it has seen

    memory.tune_worker()
    node_checks.check_paths(probe_paths)
    return [pickle.loads(call)() for call in pickled][-1]  # those before the last load what it needs


class HostActor:
    """Actor that checks its node and makes its `Host` on first use."""

    def __init__(self, make_host: PackedCall) -> None:
        self._make_host, self._host = make_host, None

    def call(self, pickled: bytes) -> Any:
        host = self._host = self._host or run_call(self._make_host)
        return host.call(*pickle.loads(pickled))


class RankActor(HostActor):
    """A training process, which `ps` and Ray's tools show under this name."""


def probe_path(location: str) -> str | None:
    """The path by which a node shows that it sees a file or folder. An empty mount point would pass for the folder."""
    from jori.infra import storage

    if storage.stat(location):
        return location
    if storage.is_remote(location) or not os.path.isdir(location):  # noqa: PTH112
        return None
    with os.scandir(location) as entries:
        return next((entry.path for entry in entries if not entry.name.startswith((".", "_"))), None)


@functools.cache
def check_paths(paths: tuple[str, ...]) -> None:
    from jori.infra import storage
    from jori.infra.errors import describe
    from jori.infra.storage.base import StoreDown, assume_stores_exist

    assume_stores_exist()
    for path in paths:
        remote = storage.is_remote(path)
        try:
            seen = storage.stat(path) if remote else os.path.lexists(path)
        except StoreDown:
            raise
        except OSError as error:
            raise _unusable(f"cannot read {describe(error)}") from None
        if not seen:
            shared = "Keep the run's files on s3://, or in folders that every node mounts at the same path."
            raise _unusable(f"cannot see {path}. {'Give it the same settings for that store.' if remote else shared}")


def _unusable(reason: str) -> UnusableNodeError:
    return UnusableNodeError(f"The Ray node {socket.gethostname()} {reason}")
