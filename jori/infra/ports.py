"""The socket of a server that a command starts."""

import errno
import socket

from jori.infra.errors import UserError


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise UserError(f"Cannot listen on {host}: {error.strerror}.") from None
        why = "is taken" if error.errno == errno.EADDRINUSE else "needs privileges"
        raise UserError(f"Port {port} {why}. Choose another with {flag}, or 0 for any free one.") from None
    # Connections inherit this. Without it, a reply that is written in two parts waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """As this machine reaches it."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
