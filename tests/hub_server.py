"""A stand-in for the Hugging Face Hub on loopback, with the routes that huggingface_hub calls for datasets."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

from jori.infra.storage import hub

TOKEN = "hf_stand_in_token"
_REPOSITORY = r"(?P<name>[\w.-]+/[\w.-]+)"
_ROUTES = {
    "info": rf"GET /api/datasets/{_REPOSITORY}/revision/(?P<revision>[^/]+)",
    "tree": rf"GET /api/datasets/{_REPOSITORY}/tree/(?P<revision>[^/]+)/?(?P<path>.*)",
    "auth": rf"GET /api/datasets/{_REPOSITORY}/auth-check/write",
    "resolve": rf"GET /datasets/{_REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
    "cdn": r"GET /cdn/(?P<oid>\w+)",
    "create": r"POST /api/repos/create",
    "card": r"POST /api/validate-yaml",
    "preupload": rf"POST /api/datasets/{_REPOSITORY}/preupload/(?P<revision>[^/]+)",
    "batch": rf"POST /datasets/{_REPOSITORY}\.git/info/lfs/objects/batch",
    "upload": r"PUT /cdn/(?P<oid>\w+)",
    "commit": rf"POST /api/datasets/{_REPOSITORY}/commit/(?P<revision>[^/]+)",
}
_IN_LFS = (".parquet", ".tar", ".jpg", ".png")


@dataclass
class Repository:
    private: bool = False
    gated: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)  # each holds all its files

    def commit(self, changes, branch="main"):
        """None deletes a file."""
        files = self.commits.get(self.branches.get(branch), {".gitattributes": b""}) | changes
        self.branches[branch] = commit = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = {name: content for name, content in files.items() if content is not None}
        return commit

    @property
    def files(self):
        return self.commits[self.branches["main"]]


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files, self.calls = {}, {}, Counter()
        self.faults = {}  # by route: the statuses and headers of its next answers; status 0 hangs up
        self.before = {}  # by route: a function to call first
        self.page_size, self.bytes_sent = 1000, 0

    def add(self, name, files, **options):
        repository = self.repositories[name] = Repository(**options)
        return repository.commit(files)


class _Refusal(Exception):
    pass


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle_any(self):
        self.body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        matches = ((route, re.fullmatch(pattern, f"{self.command} {url.path}")) for route, pattern in _ROUTES.items())
        route, match = next(((route, match) for route, match in matches if match), (None, None))
        self.server.calls[route] += 1
        self.server.before.pop(route, lambda: None)()
        try:
            if faults := self.server.faults.get(route):
                raise _Refusal(*faults.pop(0))
            if not match:
                raise _Refusal(404, {})
            answer = getattr(self, route)(**{name: unquote(part) for name, part in match.groupdict().items()})
        except _Refusal as refusal:
            answer = (*refusal.args, b"")
        status, headers, content = answer if isinstance(answer, tuple) else (200, {}, answer)
        if not status:
            self.close_connection = True
            return
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = handle_any

    def find(self, name, revision="main", writing=False):
        repository = self.server.repositories.get(name)
        if not repository or ((repository.private or writing) and not self.has_token):
            raise _Refusal(404 if self.has_token else 401, {"X-Error-Code": "RepoNotFound"} if self.has_token else {})
        if (commit := repository.branches.get(revision, revision)) not in repository.commits:
            raise _Refusal(404, {"X-Error-Code": "RevisionNotFound"})
        return repository, commit, repository.commits[commit]

    def info(self, name, revision):
        repository, commit, _ = self.find(name, revision)
        return {"id": name, "sha": commit, "private": repository.private}

    def auth(self, name):
        return self.find(name, writing=True) and {}

    def tree(self, name, revision, path):
        files, prefix, entries = self.find(name, revision)[2], f"{path}/".lstrip("/"), {}
        for file in (file for file in files if file.startswith(prefix)):
            first, slash, _ = file.removeprefix(prefix).partition("/")
            if slash:
                entries[prefix + first] = {"type": "directory", "oid": "0"}
            if not slash or self.query["recursive"].lower() == "true":
                entries[file] = {"type": "file", "size": len(files[file]), "oid": _blob_id(files[file])}
        if not entries:
            raise _Refusal(404, {"X-Error-Code": "EntryNotFound"})
        start = int(self.query.get("cursor", 0))
        end = start + self.server.page_size
        following = f"{self.server.endpoint}{urlsplit(self.path).path}?recursive={self.query['recursive']}&cursor={end}"
        page = [{"path": path} | entry for path, entry in list(entries.items())[start:end]]
        return 200, {"Link": f'<{following}>; rel="next"'} if end < len(entries) else {}, page

    def resolve(self, name, revision, path):
        repository, _, files = self.find(name, revision)
        if repository.gated and not self.has_token:
            raise _Refusal(401, {"X-Error-Code": "GatedRepo"})
        if path not in files:
            raise _Refusal(404, {"X-Error-Code": "EntryNotFound"})
        if not path.endswith(_IN_LFS):
            return self.ranged(files[path])
        self.server.large_files[oid := hashlib.sha256(files[path]).hexdigest()] = files[path]
        return 302, {"Location": f"{self.server.endpoint}/cdn/{oid}?Signature=secret"}, b""

    def cdn(self, oid):
        return self.ranged(self.server.large_files[oid])

    def ranged(self, content):
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            content = content[int(asked[1]) : int(asked[2]) + 1 if asked[2] else None]
        self.server.bytes_sent += len(content)
        return (206 if content else 416) if asked else 200, {}, content

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if not self.has_token or asked["type"] != "dataset":
            raise _Refusal(403, {"X-Error-Message": "You don't have the rights to create a dataset"})
        if not (exists := name in self.server.repositories):
            self.server.add(name, {}, private=asked.get("visibility") == "private" or bool(asked.get("private")))
        return 409 if exists else 200, {}, {"url": f"{self.server.endpoint}/datasets/{name}"}

    def card(self):
        return {}

    def preupload(self, name, revision):
        files = self.find(name, revision, writing=True)[2]

        def described(path):
            in_lfs, content = path.endswith(_IN_LFS), files.get(path)
            oid = content and (hashlib.sha256(content).hexdigest() if in_lfs else _blob_id(content))
            return {"path": path, "uploadMode": "lfs" if in_lfs else "regular", "shouldIgnore": False, "oid": oid}

        return {"files": [described(file["path"]) for file in json.loads(self.body)["files"]]}

    def batch(self, name):
        self.find(name, writing=True)
        objects = json.loads(self.body)["objects"]
        for file in objects:
            if file["oid"] not in self.server.large_files:
                file["actions"] = {"upload": {"href": f"{self.server.endpoint}/cdn/{file['oid']}"}}
        return {"objects": objects}

    def upload(self, oid):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        return b""

    def commit(self, name, revision):
        repository, head, _ = self.find(name, revision, writing=True)
        (_, header), *operations = (json.loads(line).values() for line in self.body.splitlines())
        if header.get("parentCommit", head) != head:
            raise _Refusal(412, {})
        contents = {
            "file": lambda file: base64.b64decode(file["content"]),
            "lfsFile": lambda file: self.server.large_files[file["oid"]],
            "deletedFile": lambda file: None,
        }
        commit = repository.commit({file["path"]: contents[kind](file) for kind, file in operations}, revision)
        return {"commitUrl": f"{self.server.endpoint}/datasets/{name}/commit/{commit}", "commitOid": commit}


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


@contextmanager
def stand_in_hub(monkeypatch, home):
    """Points this process and its children at it. huggingface_hub reads its variables once, when it is imported."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in switches.items():
            monkeypatch.setenv(name, str(int(value)))
            monkeypatch.setattr(constants, name, value)
        for name, value in {"HF_ENDPOINT": server.endpoint, "HF_TOKEN": TOKEN, "XDG_CACHE_HOME": str(home)}.items():
            monkeypatch.setenv(name, value)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        new_process()
        try:
            yield server
        finally:
            server.shutdown()


def new_process():
    """Forgets what only this process knows of the Hub."""
    hub._listing.cache_clear()
    for memory in (hub._commits, hub._listed_singly, hub._whole_listings):
        memory.clear()
