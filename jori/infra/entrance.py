"""What a Ray node runs first. This module travels by value, so it works on a node that has another jori, or none."""

import pickle
import socket
from typing import Any


class Refusal(Exception):
    """A node cannot take part in the run."""


def refusal(reason: str) -> Refusal:
    return Refusal(f"The Ray node {socket.gethostname()} {reason}")


def enter(version: str | None, call: bytes) -> Any:
    """The call stays pickled until it is known to mean the same here. A version of None is not checked."""
    try:
        from jori.infra.hashing import code_version
    except ImportError as error:
        raise refusal(f"cannot load jori ({error}). Install this machine's jori on every node.") from None
    if version and code_version() != version:
        raise refusal(
            f"has another version of jori: its code is {code_version()[:8]}, and this machine's is {version[:8]}. "
            "Install the same on every node."
        )
    return pickle.loads(call)()


class Resident:
    """An actor, which enters at its first call."""

    def __init__(self, version: str | None, make_host: bytes) -> None:
        self._entry, self._host = (version, make_host), None

    def call(self, call: bytes) -> Any:
        host = self._host = self._host or enter(*self._entry)
        return host.call(*pickle.loads(call))
