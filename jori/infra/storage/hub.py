"""Dataset repositories on the Hugging Face Hub, as a store that is only read. HF_TOKEN and HF_ENDPOINT configure it.

A path holds a commit, so it means the same file in every worker and on any later day. That also makes a listing
immutable: the Hub is asked once per machine, and `stat` looks files up in the listings on local disk.
"""

import bisect
import errno
import fcntl
import functools
import io
import os
import posixpath
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import pyarrow as pa
from huggingface_hub import HfApi, constants, errors, get_token, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx, parse_ratelimit_headers

from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.local_folders import cache_folder
from jori.infra.storage import local
from jori.infra.storage.base import File, RangeReader, TransientStoreError, answered, with_retries
from jori.infra.storage.hub_address import HubAddress, parse_address

Result = TypeVar("Result")
TIMEOUT_SECONDS = 30
_BLOCK_BYTES, _CACHED_BLOCKS = 2 << 20, 4
_FOLDERS_LISTED_SINGLY = 8  # after that many, the folder above them all is listed whole
_LISTING_LIFETIME_SECONDS = 30 * 86_400
_LISTING = pa.schema({"name": pa.large_string(), "size": pa.int64(), "stamp": pa.string()})
_LOG_IN = "Set HF_TOKEN, or run `hf auth login`"

_commits: dict[tuple[str, str], str] = {}  # by repository and revision
_listed_singly: dict[tuple[str, str], set[str]] = defaultdict(set)  # folders, by repository and commit
_whole_listings: dict[tuple[str, str], dict[str, pa.Table]] = defaultdict(dict)  # and then by folder
_LISTING_LOCK = threading.Lock()


def request(address: HubAddress, send: Callable[[], Result]) -> Result:
    """`send` is called again through rate limits and outages."""
    endpoint = constants.ENDPOINT.rpartition("@")[2]

    def once() -> Result:
        with _as_on_disk(address, endpoint):
            result = send()
        answered.add(endpoint)
        return result

    return with_retries(endpoint, once, "HF_ENDPOINT and the network")


class NoRepository(UserError):
    pass


@contextmanager
def _as_on_disk(address: HubAddress, endpoint: str) -> Iterator[None]:
    """The library's own messages are not passed on, since they may hold a signed URL."""
    path, name = str(address), f"The dataset {address.repository}"
    try:
        yield
    except errors.OfflineModeIsEnabled:
        raise UserError(f"Cannot reach {path}, since HF_HUB_OFFLINE is set.") from None
    except errors.HFValidationError as error:
        raise UserError(f"{path} names no dataset. {error}") from None
    except errors.HfHubHTTPError as error:
        answered.add(endpoint)
        status, headers = error.response.status_code, error.response.headers
        message = f"{status} {headers.get('X-Error-Message') or error.response.reason_phrase}".rstrip(".")
        if isinstance(error, errors.GatedRepoError):
            page = f"{endpoint}/datasets/{address.repository}"
            raise UserError(f"{name} is gated. Accept its terms at {page}. {_LOG_IN}, as that user.") from None
        # Without a token, a dataset that does not exist is answered like a private one.
        if isinstance(error, errors.RepositoryNotFoundError) or (status == 401 and not get_token()):
            raise NoRepository(f"{name} does not exist, or is private. {_LOG_IN}, to read a private one.") from None
        if isinstance(error, errors.RevisionNotFoundError):
            raise UserError(f"{name} has no branch, tag or commit {address.revision}.") from None
        if isinstance(error, errors.EgressLimitError | errors.DisabledRepoError) or status in (401, 403):
            raise UserError(f"The Hub refuses {path} ({message}). Check HF_TOKEN, and what it may do.") from None
        if status in (408, 429) or status >= 500:
            raise TransientStoreError(errno.ECONNABORTED, message, path).after(_asked_wait(headers)) from None
        raise OSError({404: errno.ENOENT, 412: errno.ESTALE}.get(status, errno.EINVAL), message, path) from None
    except (httpx.UnsupportedProtocol, httpx.InvalidURL):
        raise UserError("HF_ENDPOINT must start with http:// or https://.") from None
    except httpx.LocalProtocolError:
        raise UserError("HF_TOKEN holds characters that no token has.") from None
    except httpx.RequestError as error:
        raise TransientStoreError(errno.ECONNABORTED, type(error).__name__, path) from None


def _asked_wait(headers: Any) -> float:
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    return int(wait) if (wait := headers.get("Retry-After", "")).isdecimal() else 0


def head_commit(address: HubAddress) -> tuple[str, bool]:
    """The commit that its revision names now, and whether the repository is private."""
    ask = functools.partial(HfApi().dataset_info, revision=address.revision, timeout=TIMEOUT_SECONDS)
    info = request(address, lambda: ask(address.repository, expand=["sha", "private"]))
    return str(info.sha), bool(info.private)


def pinned(path: str) -> HubAddress:
    """A branch or a tag is looked up once per process, so all that a run reads of it is of one commit."""
    if (address := parse_address(path)).is_pinned:
        return address
    if (key := (address.repository, address.revision)) not in _commits:
        _commits[key] = head_commit(address)[0]
    return address._replace(revision=_commits[key])


def _fetch_listing(folder: HubAddress, whole: bool) -> pa.Table:
    def fetch() -> list[tuple[str, int, str]]:
        tree = HfApi().list_repo_tree(
            folder.repository, folder.path, recursive=whole, revision=folder.revision, repo_type="dataset"
        )
        return sorted((entry.path, entry.size, entry.blob_id) for entry in tree if isinstance(entry, RepoFile))

    try:
        files = request(folder, fetch)
    except FileNotFoundError:
        files = []
    return pa.table([[file[column] for file in files] for column in range(len(_LISTING))], schema=_LISTING)


def _listing_file(folder: HubAddress, whole: bool) -> Path:
    return cache_folder() / "hub" / f"{fingerprint(constants.ENDPOINT, folder, whole)}.arrow"


@functools.lru_cache(256)
def _listing(folder: HubAddress, whole: bool) -> pa.Table:
    """Its files sorted by name, with those of its subfolders if `whole`. A machine's workers share the memory."""
    file = _listing_file(folder, whole)
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = (file.parent / ".lock").open("w")
    except OSError:  # a home folder that cannot be written to costs only requests
        return _fetch_listing(folder, whole)
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # one worker asks, and the others wait for it
        if not file.exists():
            table, sink = _fetch_listing(folder, whole), pa.BufferOutputStream()
            with pa.ipc.new_file(sink, _LISTING) as writer:
                writer.write_table(table)
            local.write(str(file), memoryview(sink.getvalue()), durable=True)
            if whole:
                _remove_old_listings(file.parent)
        os.utime(file)
        return pa.ipc.open_file(pa.memory_map(str(file))).read_all()


def _remove_old_listings(folder: Path) -> None:
    for file in folder.glob("*.arrow"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _LISTING_LIFETIME_SECONDS:
                file.unlink()


def _covering(folder: HubAddress, whole: bool) -> pa.Table:
    """A listing that has the folder's files, with as few requests as the folders asked for so far allow."""
    key, parts = folder[:2], folder.path.split("/")
    above = ["/".join(parts[:count]) for count in range(len(parts) + 1)]
    with _LISTING_LOCK:
        known, singly = _whole_listings[key], _listed_singly[key]
        if (path := next((path for path in above if path in known), None)) is not None:
            return known[path]
        if not whole and folder.path in singly:
            return _listing(folder, False)
        path = next((path for path in above if _listing_file(folder._replace(path=path), True).exists()), None)
        if path is None and len(singly) >= _FOLDERS_LISTED_SINGLY:
            path = posixpath.commonpath([*filter(None, singly), folder.path])
        if path is None and not whole:
            singly.add(folder.path)
            return _listing(folder, False)
        path = folder.path if path is None else path
        known[path] = _listing(folder._replace(path=path), True)
        return known[path]


def _position(listing: pa.Table, name: str) -> int:
    return bisect.bisect_left(listing["name"], name, key=lambda entry: entry.as_py())


def stat(path: str) -> File | None:
    """The Hub has no time of change that is cheap to ask for, and a commit's files never change."""
    if path.rstrip("/").count("/") < 4 or not (address := pinned(path)).path:
        return None
    listing = _covering(address._replace(path=posixpath.dirname(address.path)), whole=False)
    found = listing.slice(_position(listing, address.path), 1).to_pylist()
    return File(path, found[0]["size"], found[0]["stamp"], 0.0) if found and found[0]["name"] == address.path else None


def list_files(folder: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[File]:
    address = pinned(folder)
    listing, prefix = _covering(address, whole=depth != 1), f"{address.path}/".lstrip("/")
    if prefix:  # "0" is the character after "/"
        listing = listing[_position(listing, prefix) : _position(listing, f"{address.path}0")]
    for full_name, size, stamp in zip(*listing.to_pydict().values(), strict=True):
        name = full_name.removeprefix(prefix)
        if "/." not in f"/{name}" and (depth is None or name.count("/") < depth) and wanted(name):
            yield File(f"{folder}/{name}", size, stamp, 0.0)


def read(path: str, start: int, length: int) -> bytes:
    address = pinned(path)
    url = hf_hub_url(address.repository, address.path, repo_type="dataset", revision=address.revision)
    end = start + length if length >= 0 else None
    headers = {"Accept-Encoding": "identity"}
    if start or end:
        headers["Range"] = f"bytes={start}-{end - 1 if end else ''}"

    def get() -> bytes:
        # A large file redirects to a CDN, which the client does not send the token to.
        response = get_session().get(url, headers=build_hf_headers(headers=headers), timeout=TIMEOUT_SECONDS)
        if response.status_code == 416:
            return b""
        hf_raise_for_status(response)
        return response.content if response.status_code == 206 else response.content[start:end]

    return request(address, get) if length else b""


def open_file(file: File) -> io.RawIOBase:
    """Parquet reads each column of each row group apart, and requests are rationed, so small reads share blocks."""

    @functools.lru_cache(_CACHED_BLOCKS)
    def block(number: int) -> bytes:
        return read(file.path, number * _BLOCK_BYTES, _BLOCK_BYTES)

    def fetch(start: int, size: int) -> bytes:
        if size >= _BLOCK_BYTES:
            return read(file.path, start, size)
        first, offset = divmod(start, _BLOCK_BYTES)
        content = block(first)[offset : offset + size]
        return content if offset + size <= _BLOCK_BYTES else content + block(first + 1)[: size - len(content)]

    return RangeReader(file, fetch)


def _refuse(path: Any, *_: Any) -> NoReturn:
    raise OSError(
        errno.EROFS, "jori writes to the Hub only with `jori export`", path if isinstance(path, str) else path[0]
    )


write = swap = link = delete = delete_folder = check_writable = _refuse
