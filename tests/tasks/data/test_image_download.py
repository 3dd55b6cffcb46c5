import asyncio
import gzip
import socket
import threading
import time
import tracemalloc
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

import pytest

from jori.tasks.data.images import download as module
from jori.tasks.data.images.download import CONNECTIONS_PER_HOST, MAX_REDIRECTS, download, is_public_address


class Handler(BaseHTTPRequestHandler):
    """Answers as the query string asks."""

    def do_GET(self):
        server, host, query = self.server, self.headers["Host"], dict(parse_qsl(urlsplit(self.path).query))
        with server.lock:
            server.requests.append(self.headers)
            server.hits[self.path] += 1
            server.active[host] += 1
            server.most_active = max(server.most_active, server.active[host])
        time.sleep(float(query.get("wait", 0)))
        with server.lock:
            server.active[host] -= 1
        with suppress(OSError):
            self.answer(query)

    def answer(self, query):
        if "garbage" in query:
            self.wfile.write(b"this is not HTTP\r\n\r\n")
            return
        statuses = query.get("status", "302" if "to" in query or "loop" in query else "200").split(",")
        self.send_response(int(statuses[min(self.server.hits[self.path], len(statuses)) - 1]))
        self.send_header("Set-Cookie", "visitor=1")
        self.send_header("Location", query.get("to", self.path))
        body = bytes(int(query["size"])) if "size" in query else self.path.encode()
        if "gzip" in query:
            body = gzip.compress(bytes(2**20)) * 64 if query["gzip"] == "bomb" else gzip.compress(body)
            self.send_header("Content-Encoding", "gzip")
        if "retry_after" in query:
            self.send_header("Retry-After", query["retry_after"])
        if "stream" not in query:
            self.send_header("Content-Length", query.get("claim", len(body)))
        self.end_headers()
        self.wfile.write(body)
        while "forever" in query:
            time.sleep(float(query["forever"]))
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock, self.hits, self.requests = threading.Lock(), Counter(), []
        self.active, self.most_active = Counter(), 0

    def url(self, query="", host="127.0.0.1"):
        return f"http://{host}:{self.server_port}/image?{query}"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(module, "RETRY_PAUSES_SECONDS", (0, 0))
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def names(monkeypatch):
    """Host names that resolve to the test's server, without asking DNS. Each has that address twice."""

    def resolve(host, port, *_, **__):
        if host == "unknown.test":
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", ("127.0.0.1", port))] * 2

    monkeypatch.setattr(socket, "getaddrinfo", resolve)


def fetch(urls, handle=None, **options):
    bodies = {}
    options = {"timeout": 20, "max_bytes": 1000, "allow_private": True} | options
    failures = download(urls, handle or bodies.__setitem__, **options)
    return bodies, failures


def test_each_url_ends_as_a_body_or_a_reason_and_is_fetched_once(server):
    good = [server.url(f"n={n}") for n in range(30)]
    bodies, failures = fetch([*good, server.url("status=404"), *good])
    assert bodies == {url: f"/image?n={n}".encode() for n, url in enumerate(good)}
    assert failures == {server.url("status=404"): "download_not_found"}
    assert set(server.hits.values()) == {1}


def test_no_urls():
    assert fetch([]) == ({}, {})


@pytest.mark.parametrize(
    ("query", "reason", "requests"),
    [
        ("size=1000", None, 1),
        ("size=1000&gzip=1", None, 1),
        ("size=1001", "download_too_large", 1),
        ("size=1001&stream=1", "download_too_large", 1),
        ("size=1001&gzip=1", "download_too_large", 1),
        ("claim=5000", "download_too_large", 1),
        ("stream=1&forever=0", "download_too_large", 1),
        ("claim=500", "download_failed", 1),
        ("garbage=1", "download_failed", 1),
        ("status=403", "download_failed", 1),
        ("status=206", "download_failed", 1),
        ("status=429,502,200", None, 3),
        ("status=503", "download_failed", 3),
        ("status=429,200&retry_after=soon", None, 2),
        ("to=/elsewhere", None, 2),
        ("to=file:///picture.png", "download_bad_url", 1),
        ("loop=1", "download_too_many_redirects", MAX_REDIRECTS + 1),
    ],
)
def test_replies(server, query, reason, requests):
    url = server.url(query)
    bodies, failures = fetch([url])
    assert (list(bodies), failures) == (([], {url: reason}) if reason else ([url], {}))
    assert len(server.requests) == requests


def test_retry_after_is_obeyed_up_to_a_limit(server, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    fetch([server.url(f"status=429,200&retry_after={seconds}") for seconds in (3, 86_400)])
    assert sorted(filter(None, pauses)) == [3, module.MAX_RETRY_AFTER_SECONDS]


def test_a_gzip_bomb_is_never_inflated_whole(server):
    url = server.url("gzip=bomb")
    tracemalloc.start()
    try:
        _, failures = fetch([url], max_bytes=2**20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert failures == {url: "download_too_large"}
    assert peak < 16 * 2**20


@pytest.mark.parametrize("query", ["wait=1", "size=1&stream=1&forever=0.05", "loop=1&wait=0.12"])
def test_the_timeout_covers_waiting_dripping_and_redirects(server, query):
    assert fetch([server.url(query)], timeout=0.3) == ({}, {server.url(query): "download_timeout"})


def test_waiting_for_a_slot_does_not_count_against_the_timeout(server):
    urls = [server.url(f"n={n}") for n in range(4)]
    assert fetch(urls, lambda url, body: time.sleep(0.4), timeout=1, concurrency=1)[1] == {}
    assert len(server.requests) == 4


def test_one_host_gets_few_connections_even_through_redirects(server, names):
    targets = [server.url(f"n={n}&wait=0.1") for n in range(24)]
    urls = [server.url(f"to={quote(target, safe='')}", host=f"{n}.test") for n, target in enumerate(targets)]
    assert len(fetch(urls)[0]) == 24
    assert 1 < server.most_active <= CONNECTIONS_PER_HOST


def test_a_slow_handler_holds_back_the_downloads(server, names):
    handled, waiting = [], []

    def handle(url, body):
        assert threading.current_thread() is not threading.main_thread()
        time.sleep(0.02)
        waiting.append(len(server.requests) - len(handled))
        handled.append(url)

    fetch([server.url(host=f"{n}.test") for n in range(20)], handle, concurrency=3)
    assert len(handled) == 20
    assert max(waiting) <= 3


@pytest.mark.parametrize("error", [OSError("disk full"), TimeoutError("store is down")])
def test_an_error_in_the_handler_fails_the_call(server, error):
    def handle(url, body):
        raise error

    with pytest.raises(type(error), match=str(error)):
        fetch([server.url(f"n={n}") for n in range(100)], handle)
    assert len(server.requests) < 100


@pytest.mark.parametrize(("hosts", "connection"), [(2, None), (40, "close")])
def test_connections_stay_open_only_while_hosts_are_few(server, names, hosts, connection):
    fetch([server.url(host=f"{n}.test") for n in range(hosts)])
    assert {headers["Connection"] for headers in server.requests} == {connection}


def test_it_works_inside_a_running_event_loop(server):
    async def caller():
        return fetch([server.url()])

    assert list(asyncio.run(caller())[0]) == [server.url()]


def test_requests_name_jori_and_carry_nothing_of_the_user(server, names, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine blog.test login made-up password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")
    fetch([server.url("to=/second", host="blog.test")])
    # A proxy would have been sent whole URLs.
    assert list(server.hits) == ["/image?to=/second", "/second"]
    for headers in server.requests:
        assert headers["User-Agent"].startswith("jori/")
        assert "Cookie" not in headers and "Authorization" not in headers


def test_only_web_urls_are_tried(server):
    own = f"127.0.0.1:{server.server_port}"
    urls = ["", "picture.png", "file:///picture.png", "data:,x", f"ftp://{own}/", f"ws://{own}/", "http://", "http://["]
    assert fetch(urls) == ({}, dict.fromkeys(urls, "download_bad_url"))
    assert not server.requests


def test_an_unknown_host_is_a_failure(server, names):
    url = server.url(host="unknown.test")
    assert fetch([url], allow_private=False) == ({}, {url: "download_failed"})


@pytest.mark.parametrize("host", ["127.0.0.1", "[::ffff:127.0.0.1]", "blog.test"])
def test_loopback_is_refused_however_it_is_named(server, names, host):
    url = server.url(host=host)
    assert fetch([url], allow_private=False) == ({}, {url: "download_not_public"})
    assert not server.requests


def test_every_redirect_is_checked(server, monkeypatch):
    # The server stands in for a public host under one spelling of its address, and for a private one under another.
    monkeypatch.setattr(module, "is_public_address", lambda address: address == "127.0.0.1")
    url = server.url("to=" + quote(server.url(host="[::ffff:127.0.0.1]"), safe=""))
    assert fetch([url], allow_private=False) == ({}, {url: "download_not_public"})
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "address", ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]
)
def test_public_addresses(address):
    assert is_public_address(address)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1", "192.0.0.192"),
        *("198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1%eth0", "fd00::1", "fec0::1", "ff0e::1", "2001:db8::1"),
        *("::ffff:10.1.2.3", "::ffff:100.64.0.1", "::10.1.2.3", "64:ff9b::a01:203", "2002:a01:203::", "2001::1"),
        *("", "localhost", "127.1", "2130706433"),
    ],
)
def test_other_addresses(address):
    assert not is_public_address(address)
