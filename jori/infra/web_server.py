"""The sockets that jori's web servers listen on, and a thread that runs an application on one."""

import errno
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jori.infra.errors import UserError

_SHUTDOWN_SECONDS = 3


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


def report_link(server: str, run_id: object, report: str) -> str:
    return f"{server.rstrip('/')}/runs/{run_id}/{report}"


@contextmanager
def serving(app: Any, listener: socket.socket) -> Iterator[None]:
    """Runs an ASGI application. Requests are not logged, since an address may hold a token."""
    import uvicorn

    quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
    config = uvicorn.Config(app, ws="none", lifespan="off", timeout_graceful_shutdown=_SHUTDOWN_SECONDS, **quiet)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="web server", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(_SHUTDOWN_SECONDS + 1)
