"""RAY_ADDRESS, judged without Ray, which would try a wrong one for minutes."""

import os
import socket
from urllib.parse import urlsplit

import psutil

from jori.infra.errors import UserError

SECONDS_TO_ANSWER = 3


def address() -> str:
    return os.environ.get("RAY_ADDRESS", "").strip()


def is_private() -> bool:
    return address() in ("", "local")


def is_loopback() -> bool:
    """Whether the cluster keeps to loopback. One that spans machines is also reached by 127.0.0.1 from its head."""
    wanted = {"--node_ip_address=127.0.0.1", f"--gcs-address={address().replace('localhost', '127.0.0.1')}"}
    return any(wanted <= set(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def unusable(reason: str) -> UserError:
    return UserError(f"Cannot use the Ray cluster at RAY_ADDRESS={address()}: {reason}.")


def check_address() -> None:
    if is_private() or address() == "auto":
        return
    try:
        parts = urlsplit(f"//{address()}")
        if not (parts.hostname and parts.port) or parts.netloc != address():
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), SECONDS_TO_ANSWER).close()
    except ValueError:
        raise unusable("it must be the head's HOST:PORT, such as ray-head:6379, or auto") from None
    except OSError as error:
        raise unusable(f"nothing answers there ({error.strerror or error})") from None
