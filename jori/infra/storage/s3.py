"""The S3 store, configured by the usual AWS_* variables and files."""

import base64
import errno
import functools
import hashlib
import io
import itertools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError, NoCredentialsError
from botocore.exceptions import ConnectionError as NoConnection
from botocore.handlers import add_expect_header

from jori.infra.errors import UserError
from jori.infra.storage.base import (
    File,
    RangeReader,
    StampMismatch,
    TransientStoreError,
    answered,
    changed_while_read,
    status_error,
    with_retries,
)

Result = TypeVar("Result")
_CONNECTING = threading.Lock()
_DELETES_PER_REQUEST = 1000
_MAX_BYTES_PER_REQUEST = 1 << 30  # S3 refuses over 5 GB
_TRIES_PER_PART = 6
# The last two are a 409: another write of that key was under way, which may yet fail.
_TRANSIENT_CODES = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted")
_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


def _connect(tries: int) -> Any:
    config = Config(
        max_pool_connections=64,
        connect_timeout=4,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": tries},
        # Not every S3-compatible store takes the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.session.Session().client("s3", config=config)
    except ValueError as error:
        raise UserError(f"The AWS settings are wrong. {error}. An endpoint starts with http:// or https://.") from None


@functools.cache
def _new_client() -> Any:
    client = _connect(tries=1)
    client.meta.events.unregister("before-call.s3", add_expect_header)  # it costs each write a second round trip
    client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
    return client


def _add_md5(request: Any, **_: Any) -> None:
    """boto3 now sends a CRC32 in its place, which older MinIO and others do not take."""
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def arrow_filesystem() -> Any:
    """The same store for pyarrow's datasets. Both read their keys from the AWS_* variables and ~/.aws."""
    from pyarrow.fs import S3FileSystem

    meta = _new_client().meta
    is_amazon = meta.endpoint_url.endswith(".amazonaws.com")
    region = "us-east-1" if meta.region_name in (None, "aws-global") else meta.region_name
    return S3FileSystem(region=region, endpoint_override=None if is_amazon else meta.endpoint_url)


def _address(path: str) -> dict[str, str]:
    bucket, _, key = path.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _request(path: str, send: Callable[[Any], Result], connect: Callable[[], Any] = _new_client) -> Result:
    """`send` takes the client, and is called again until the store is back."""
    with _CONNECTING, _as_on_disk(path, ""):
        client = connect()
    endpoint = client.meta.endpoint_url.rpartition("@")[2]

    def once() -> Result:
        with _as_on_disk(path, endpoint):
            result = send(client)
        answered.add(endpoint)
        return result

    return with_retries(endpoint, once, "AWS_ENDPOINT_URL")


@contextmanager
def _as_on_disk(path: str, endpoint: str) -> Iterator[None]:
    """Turns failures into the OSErrors that a disk would give."""
    try:
        yield
    except ClientError as error:
        answered.add(endpoint)
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code")
        message = error.response["Error"].get("Message") or code
        raise status_error(408 if code in _TRANSIENT_CODES else status, message, path, _KEYS) from None
    except (NoConnection, HTTPClientError, IncompleteReadError) as error:
        raise TransientStoreError(
            errno.ECONNABORTED, str(error).splitlines()[0].partition(' URL: "')[0], path
        ) from None
    except NoCredentialsError:
        raise OSError(errno.EINVAL, f"There are no AWS credentials. Set {_KEYS}.", path) from None
    except BotoCoreError as error:
        raise OSError(errno.EINVAL, str(error).splitlines()[0], path) from None


def stat(path: str) -> File | None:
    if not _address(path)["Key"]:
        return None
    try:
        head = _request(path, lambda client: client.head_object(**_address(path)))
    except FileNotFoundError:
        return None
    # Some stores answer for a folder as if it were an object.
    if "directory" in head.get("ContentType", "") or "ETag" not in head:
        return None
    return File(path, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())


def list_files(folder: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[File]:
    bucket, prefix = _address(f"{folder}/").values()
    query = {"Bucket": bucket, "Prefix": prefix} | ({"Delimiter": "/"} if depth == 1 else {})
    while True:
        page = _request(f"{folder}/", lambda client: client.list_objects_v2(**query))
        for entry in page.get("Contents", ()):
            name = entry["Key"].removeprefix(prefix)
            visible = name and not name.endswith("/") and "/." not in f"/{name}"
            if visible and (depth is None or name.count("/") < depth) and wanted(name):
                yield File(f"{folder}/{name}", entry["Size"], entry["ETag"], entry["LastModified"].timestamp())
        if not page.get("IsTruncated"):
            return
        query["ContinuationToken"] = page["NextContinuationToken"]


def read(path: str, start: int, length: int, **conditions: str) -> bytes:
    if start or length >= 0:
        conditions["Range"] = f"bytes={start}-{start + length - 1 if length >= 0 else ''}"
    return _request(path, lambda client: client.get_object(**_address(path), **conditions)["Body"].read())


def open_file(file: File) -> io.RawIOBase:
    def fetch(start: int, size: int) -> bytes:
        try:
            return read(file.path, start, size, IfMatch=file.stamp)
        except StampMismatch:
            raise changed_while_read(file) from None

    return RangeReader(file, fetch)


def write(path: str, content: bytes | memoryview, durable: bool) -> None:
    if len(content) > _MAX_BYTES_PER_REQUEST:  # one part's hiccup should not undo the others
        connect = functools.partial(_connect, _TRIES_PER_PART)
        _request(path, lambda client: client.upload_fileobj(io.BytesIO(content), **_address(path)), connect)
    else:
        _request(path, lambda client: client.put_object(**_address(path), Body=bytes(content)))


def swap(path: str, content: bytes, expected: bytes | None) -> bool:
    if expected is None:
        return _put_if(path, content, IfNoneMatch="*")
    try:
        present = stat(path)
        if present is None or read(path, 0, -1, IfMatch=present.stamp) != expected:
            return False
    except StampMismatch:
        return False
    return _replace(present, content) is not None


def _replace(file: File, content: bytes) -> str | None:
    """The ETag in the form that the store took, or None if the file has changed."""
    if _put_if(file.path, content, IfMatch=file.stamp):
        return file.stamp
    # Ceph and DigitalOcean Spaces match an ETag only without its quotes.
    bare, now = file.stamp.strip('"'), stat(file.path)
    return bare if now and now.stamp == file.stamp and _put_if(file.path, content, IfMatch=bare) else None


def _put_if(path: str, content: bytes, **condition: str) -> bool:
    tries = 0

    def put(client: Any) -> None:
        nonlocal tries
        tries += 1
        client.put_object(**_address(path), **condition, Body=content)

    try:
        _request(path, put)
    except StampMismatch:
        # An earlier try may have landed, with only its answer lost.
        return tries > 1 and read(path, 0, -1) == content
    return True


def check_writable(folder: str) -> None:
    # Some stores would make a misspelt bucket at the first write.
    bucket, prefix = _address(f"{folder}/").values()
    _request(folder, lambda client: client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1))
    probe = f"{folder}/.{uuid.uuid4().hex}"
    write(probe, b"first", False)
    try:
        first = stat(probe)
        stale = first and _replace(first, b"second")
        if not stale or _put_if(probe, b"third", IfMatch=stale) or _put_if(probe, b"fourth", IfNoneMatch="*"):
            message = (
                "The store does not honour If-Match and If-None-Match on writes, which keep one run from overwriting "
                "another's version. Upgrade it, or use another store or a disk."
            )
            raise OSError(errno.ENOTSUP, message, folder)
    finally:
        with suppress(PermissionError):  # a run can do without deleting
            delete([probe])


def link(source: str, target: str) -> None:
    _request(target, lambda client: client.copy_object(**_address(target), CopySource=_address(source)))


def delete(paths: Sequence[str]) -> None:
    bucket, keys = _address(paths[0])["Bucket"], iter(_address(path)["Key"] for path in paths)
    while batch := [{"Key": key} for key in itertools.islice(keys, _DELETES_PER_REQUEST)]:
        _request(paths[0], functools.partial(_delete_batch, bucket, batch))


def _delete_batch(bucket: str, batch: list[dict[str, str]], client: Any) -> None:
    """The answer is 200 even if the store is too busy for some keys."""
    for failure in client.delete_objects(Bucket=bucket, Delete={"Objects": batch, "Quiet": True}).get("Errors", ()):
        path = f"s3://{bucket}/{failure['Key']}"
        if failure.get("Code") in ("InternalError", "ServiceUnavailable", "SlowDown"):
            raise TransientStoreError(errno.ECONNABORTED, failure["Message"], path)
        raise OSError(errno.EACCES, failure["Message"], path)


def delete_folder(folder: str) -> None:
    if paths := [file.path for file in list_files(folder, bool, None)]:
        delete(paths)
