"""Azurite, and a stand-in for the part of Google Cloud Storage's XML API that obstore calls. Both are on loopback.

No installable emulator of Google's store speaks that API. The clients always get fixed credentials, so they never
look for a metadata server.
"""

import base64
import hashlib
import hmac
import itertools
import json
import re
import subprocess
import threading
import time
import uuid
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from jori.infra.storage import gcs_azure

_ACCOUNT, _KEY = "tests", b"not a secret"


@contextmanager
def azurite(folder):
    flags = "--blobHost 127.0.0.1 --blobPort 0 --inMemoryPersistence --silent --disableTelemetry --skipApiVersionCheck"
    command = ["env", f"AZURITE_ACCOUNTS={_ACCOUNT}:{base64.b64encode(_KEY).decode()}", "azurite-blob", *flags.split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stdout if (found := re.search(r"http://[\d.]+:\d+", line)))
        finally:
            process.kill()


def use_azure(monkeypatch, endpoint):
    """Points this process and its children at a server, and makes an empty container there."""
    name, date, version = f"c{uuid.uuid4().hex}", formatdate(usegmt=True), "2023-11-03"
    signed = (
        "PUT"
        + "\n" * 12
        + f"x-ms-date:{date}\nx-ms-version:{version}\n/{_ACCOUNT}/{_ACCOUNT}/{name}\nrestype:container"
    )
    signature = base64.b64encode(hmac.digest(_KEY, signed.encode(), "sha256")).decode()
    headers = {"x-ms-date": date, "x-ms-version": version, "Authorization": f"SharedKey {_ACCOUNT}:{signature}"}
    with closing(HTTPConnection(endpoint.removeprefix("http://"))) as connection:
        connection.request("PUT", f"/{_ACCOUNT}/{name}?restype=container", headers=headers)
        assert connection.getresponse().status == 201
    settings = {
        "ACCOUNT_NAME": _ACCOUNT,
        "ACCOUNT_KEY": base64.b64encode(_KEY).decode(),
        "ENDPOINT": f"{endpoint}/{_ACCOUNT}",
    }
    for setting, value in settings.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{setting}", value)
    gcs_azure._connect.cache_clear()
    return f"az://{name}"


def use_google(monkeypatch, endpoint):
    account = {
        "gcs_base_url": endpoint,
        "disable_oauth": True,
        "client_email": "",
        "private_key": "",
        "private_key_id": "",
    }
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    gcs_azure._connect.cache_clear()
    return f"gs://b{uuid.uuid4().hex}"


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Google(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    _PAGE = 3

    def handle_any(self):
        body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        name = unquote(url.path[1:])
        with self.server.lock:
            status, headers, content = (
                self.object(name, body) if "/" in name else self.list(name, dict(parse_qsl(url.query)))
            )
        self.send_response_only(status)
        for header, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_any

    def object(self, name, body):
        objects = self.server.objects
        generation = objects[name][1]["x-goog-generation"] if name in objects else "0"
        if self.headers.get("x-goog-if-generation-match", generation) != generation:
            return 412, {}, b""
        if self.command == "PUT":
            if source := self.headers.get("x-goog-copy-source"):
                if unquote(source) not in objects:
                    return 404, {}, b""
                body = objects[unquote(source)][0]
            headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"', "Last-Modified": formatdate(usegmt=True)}
            objects[name] = body, headers | {"x-goog-generation": str(time.time_ns())}
            return 200, objects[name][1], b""
        if name not in objects:
            return 404, {}, b""
        content, headers = objects.pop(name) if self.command == "DELETE" else objects[name]
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return 412, {}, b""
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
            return 206, headers | {"Content-Range": f"bytes {start}-{end}/{len(content)}"}, content[start : end + 1]
        return (204, {}, b"") if self.command == "DELETE" else (200, headers, content)

    def list(self, bucket, query):
        prefix, after = query.get("prefix", ""), query.get("continuation-token", query.get("start-after", ""))
        entries = {}
        for name, (content, headers) in sorted(self.server.objects.items()):
            if name.startswith(f"{bucket}/{prefix}"):
                key = name.partition("/")[2]
                if "delimiter" in query and "/" in key[len(prefix) :]:
                    key = key[: key.index("/", len(prefix)) + 1]
                    entries[key] = f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
                else:
                    changed = time.gmtime(int(headers["x-goog-generation"]) / 1e9)
                    facts = f"<Size>{len(content)}</Size><ETag>{headers['ETag']}</ETag>"
                    facts += time.strftime("<LastModified>%Y-%m-%dT%H:%M:%SZ</LastModified>", changed)
                    entries[key] = f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"
        page = list(itertools.islice((key for key in entries if key > after), self._PAGE))
        more = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if len(page) == self._PAGE else ""
        listed = "".join(sorted(map(entries.get, page), key=lambda xml: xml[:5]))  # folders apart from files
        return 200, {}, f"<ListBucketResult>{listed}{more}</ListBucketResult>".encode()


@contextmanager
def google_stand_in():
    with _Server(("127.0.0.1", 0), _Google) as server:
        server.objects, server.lock = {}, threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
