"""jori's web servers: the socket that each listens on, and the one that serves reports."""

import base64
import errno
import hmac
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from uuid import UUID

from jori.infra import storage
from jori.infra.errors import RunError, UserError, describe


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


# A report links to those of the outputs inside its headers. No part of the path may start with a dot.
_REPORT = re.compile(
    r"/runs/([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/((?:[^./\0][^/\0]*/)*versions/[\w-]+/report\.html)"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def report_link(server: str, run_id: object, report: str) -> str:
    return f"{server.rstrip('/')}/runs/{run_id}/{report}"


@contextmanager
def serving_reports(
    listener: socket.socket, output_of: Callable[[UUID], str | None], password: str | None
) -> Iterator[None]:
    """A browser follows no file:// link from Prefect, and a presigned URL is a credential, so reports are served.

    A reader needs Prefect's password, if it has one, and the run's random id, which no other web page knows.
    """
    login = password and b"Basic " + base64.b64encode(password.encode())

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def handle(self) -> None:
            with suppress(ConnectionError):  # a browser drops connections that it no longer needs
                super().handle()

        def do_GET(self) -> None:
            if login and not hmac.compare_digest(self.headers.get("Authorization", "").encode(), login):
                return self.answer(401, b"Log in with Prefect's user and password.")
            asked = _REPORT.fullmatch(unquote(self.path))
            try:
                output = asked and output_of(UUID(asked[1]))
                if not asked or not output or not storage.stat(path := f"{output}/{asked[2]}"):
                    return self.answer(404, b"No such report. It may be on another machine, or `jori gc` removed it.")
                report = storage.read(path)
            except (UserError, RunError, OSError) as error:
                return self.answer(502, describe(error).encode())
            self.answer(200, report)

        def answer(self, status: int, body: bytes) -> None:
            kind = "html" if status == 200 else "plain"
            headers = {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
            self.send_response(status)
            for name, value in (_HEADERS | headers).items():
                self.send_header(name, value)
            if status == 401:
                self.send_header("WWW-Authenticate", 'Basic realm="jori"')
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """Requests are not logged: a path is half of what it takes to read a report."""

    with ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, name="reports", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
