"""Google Cloud Storage and Azure Blob Storage through obstore, which the GOOGLE_* and AZURE_* variables configure."""

import errno
import functools
import io
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from jori.infra.errors import UserError
from jori.infra.storage.base import (
    REQUESTS_AT_ONCE,
    File,
    RangeReader,
    StampMismatch,
    TransientStoreError,
    answered,
    changed_while_read,
    status_error,
    with_retries,
)

try:
    from obstore import exceptions
    from obstore.store import AzureStore, GCSStore
except ImportError:
    raise UserError(
        "gs:// and az:// need jori's extra `cloud`. In the environment that has jori, run: pip install 'jori[cloud]'"
    ) from None

Result = TypeVar("Result")
_STORES: dict[str, tuple[Any, str]] = {
    "gs": (GCSStore, "GOOGLE_APPLICATION_CREDENTIALS"),
    "az": (AzureStore, "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY"),
}
_BYTES_PER_REQUEST = 16 << 20
_STATUSES = {
    FileNotFoundError: 404,
    exceptions.NotFoundError: 404,
    exceptions.PreconditionError: 412,
    exceptions.AlreadyExistsError: 409,
    exceptions.PermissionDeniedError: 403,
    exceptions.UnauthenticatedError: 401,
}


def _split(path: str) -> tuple[str, str]:
    """The bucket's address, and the key."""
    scheme, _, bucket, *key = path.split("/", 3)
    return f"{scheme}//{bucket}", "".join(key)


@functools.cache
def _connect(bucket: str) -> Any:
    kind, settings = _STORES[bucket[:2]]
    options = {"connect_timeout": "4s", "timeout": "120s", "allow_http": True}  # only an endpoint that is named uses it
    try:
        return kind.from_url(bucket, client_options=options, retry_config={"max_retries": 0})
    except (exceptions.BaseError, ValueError) as error:
        raise UserError(f"Cannot open {bucket}: {str(error).splitlines()[0].rstrip('.')}. Check {settings}.") from None


def _request(path: str, send: Callable[[Any, str], Result]) -> Result:
    """`send` takes the client and the key, and is called again until the store is back."""
    bucket, key = _split(path)
    client, settings = _connect(bucket), _STORES[path[:2]][1]

    def once() -> Result:
        with _as_on_disk(path, bucket, settings):
            result = send(client, key)
        answered.add(bucket)
        return result

    return with_retries(bucket, once, settings)


@contextmanager
def _as_on_disk(path: str, bucket: str, settings: str) -> Iterator[None]:
    """obstore gives most statuses only in its message. That is not passed on, since its URL may hold a token."""
    try:
        yield
    except (exceptions.InvalidPathError, ValueError):
        raise OSError(errno.ENOENT, "No object can have that name", path) from None
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = str(error).partition("Debug source:")[0]
        stated = re.search(r"status code: (\d{3}) ?([\w ]*)", text)
        if not (status := int(stated[1]) if stated else _STATUSES.get(type(error))):
            cause = "no access token" if "token request" in text.lower() else "no answer"
            raise TransientStoreError(errno.ECONNABORTED, cause, path) from None
        answered.add(bucket)
        told = re.search(r"<Message>([^<\n]+)", text)
        raise status_error(status, told[1] if told else stated[2] if stated else "Refused", path, settings) from None


def _head(path: str) -> dict[str, Any] | None:
    try:
        return _request(path, lambda client, key: client.head(key)) if _split(path)[1] else None
    except FileNotFoundError:
        return None


def _described(path: str, entry: dict[str, Any]) -> File:
    """Azure quotes an ETag in a header, but not in a listing."""
    return File(path, entry["size"], '"{}"'.format(entry["e_tag"].strip('"')), entry["last_modified"].timestamp())


def stat(path: str) -> File | None:
    """With a hierarchical namespace, a folder is also an empty object."""
    entry = _head(path)
    is_folder = entry and not entry["size"] and _request(path, _has_objects)
    return _described(path, entry) if entry and not is_folder else None


def _has_objects(client: Any, key: str) -> bool:
    return any(next(iter(client.list(key or None, chunk_size=1)), ()))


def list_files(folder: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[File]:
    prefix = f"{_split(folder)[1]}/".lstrip("/")
    files: dict[str, File] = {}
    last: str | None = None

    def list_on(client: Any, key: str) -> None:
        """After an outage it goes on from the last name, so that a long listing can finish."""
        nonlocal last
        if depth == 1:
            listed = client.list_with_delimiter(key or None)
            pages = [[entry for entry in listed["objects"] if entry["path"] not in listed["common_prefixes"]]]
        else:
            pages = client.list(key or None, offset=last, chunk_size=1000)
        for entry in (entry for page in pages for entry in page):
            last, name = entry["path"], entry["path"][len(prefix) :]
            # A console makes a folder as an empty object, whose closing slash obstore drops.
            if (parent := files.get(name.rpartition("/")[0])) and not parent.size:
                del files[name.rpartition("/")[0]]
            if name and "/." not in f"/{name}" and (depth is None or name.count("/") < depth) and wanted(name):
                files[name] = _described(f"{folder}/{name}", entry)

    _request(folder, list_on)
    return iter(files.values())


def read(path: str, start: int, length: int, **options: Any) -> bytes:
    if start or length > 0:
        options["range"] = (start, start + length) if length > 0 else {"offset": start}
    return _request(path, lambda client, key: bytes(client.get(key, options=options).bytes())) if length else b""


def open_file(file: File) -> io.RawIOBase:
    def fetch(start: int, size: int) -> bytes:
        try:
            return read(file.path, start, size, if_match=file.stamp)
        except StampMismatch:
            raise changed_while_read(file) from None

    return RangeReader(file, fetch)


def write(path: str, content: bytes | memoryview, durable: bool) -> None:
    _request(path, lambda client, key: client.put(key, bytes(content), chunk_size=_BYTES_PER_REQUEST))


def swap(path: str, content: bytes, expected: bytes | None) -> bool:
    """Azure compares an ETag, and Google a generation."""
    mode: Any = "create"
    tries = 0

    def get(client: Any, key: str) -> tuple[dict[str, Any], bytes]:
        result = client.get(key)
        return result.meta, bytes(result.bytes())

    def put(client: Any, key: str) -> None:
        nonlocal tries
        tries += 1
        client.put(key, content, mode=mode, use_multipart=False)

    if expected is not None:
        try:
            entry, present = _request(path, get)
        except FileNotFoundError:
            return False
        if present != expected:
            return False
        mode = {name: entry[name] for name in ("e_tag", "version") if entry[name]}
    try:
        _request(path, put)
    except StampMismatch:
        # An earlier try may have landed, with only its answer lost.
        return tries > 1 and read(path, 0, -1) == content
    return True


def check_writable(folder: str) -> None:
    _request(folder, _has_objects)
    write(probe := f"{folder}/.{uuid.uuid4().hex}", b"", False)
    with suppress(PermissionError):  # a run can do without deleting
        delete([probe])


def link(source: str, target: str) -> None:
    _request(target, lambda client, key: client.copy(_split(source)[1], key))
    if target.startswith("az://") and (original := _head(source)):
        # Azure may answer before it has copied, and until then the copy is empty.
        def check(client: Any, key: str) -> None:
            if client.head(key)["size"] != original["size"]:
                raise TransientStoreError(errno.ECONNABORTED, "the copy is unfinished", target)

        _request(target, check)


def delete(paths: Sequence[str]) -> None:
    """One by one, since obstore ends a batch at the first file that has gone already."""

    def delete_file(path: str) -> None:
        with suppress(FileNotFoundError):
            _request(path, lambda client, key: client.delete(key))

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(delete_file, paths))


def delete_folder(folder: str) -> None:
    delete([file.path for file in list_files(folder, bool, None)])
