"""Stands between jori and an S3 server on loopback, and fails requests on demand."""

import random
import threading
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied.</Message></Error>"


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.endpoint = target.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.mend()

    def mend(self):
        self.down, self.read_only, self.busy_share = False, False, 0.0
        self.loses_answer = lambda request: False  # though the store has done what was asked
        self.quirk = lambda request, body: None  # may change its headers, or give a status and an error's code
        self.faults = Counter()

    def handle_error(self, request, client_address):
        """Killed clients break their connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if proxy.down:
            return self.hang_up("down")
        if random.random() < proxy.busy_share:
            proxy.faults["busy"] += 1
            return self.answer(503, {"Content-Length": len(_SLOW_DOWN)}, _SLOW_DOWN)
        if proxy.read_only and self.command not in ("GET", "HEAD"):
            return self.answer(403, {"Content-Length": len(_DENIED)}, _DENIED)
        if refusal := proxy.quirk(self, body):
            content = f"<Error><Code>{refusal[1]}</Code><Message>{refusal[1]}</Message></Error>".encode()
            return self.answer(refusal[0], {"Content-Length": len(content)}, content)
        with closing(HTTPConnection(proxy.target)) as store:
            store.request(self.command, self.path, body, dict(self.headers))
            reply = store.getresponse()
            content, headers = reply.read(), dict(reply.getheaders())
        if proxy.loses_answer(self):
            return self.hang_up("lost")
        headers.pop("Transfer-Encoding", None)
        self.answer(reply.status, {"Content-Length": len(content)} | headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def hang_up(self, why):
        self.server.faults[why] += 1
        self.close_connection = True

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextmanager
def store_proxy(target):
    with Proxy(target) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
