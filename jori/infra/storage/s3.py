"""The S3 store, configured by the usual AWS_* variables and files."""

import errno
import functools
import io
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError
from botocore.exceptions import ConnectionError as NoConnection

from jori.infra.errors import UserError
from jori.infra.storage.files import File, changed_while_read

_CONNECTING = threading.Lock()
_DELETES_A_REQUEST = 1000
_MOST_BYTES_A_REQUEST = 1 << 30  # S3 refuses over 5 GB


class _StampMismatch(OSError):
    pass


@functools.cache
def _new_client() -> Any:
    config = Config(
        max_pool_connections=64,
        connect_timeout=10,
        retries={"mode": "standard", "max_attempts": 4},
        # Not every S3-compatible store takes the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.session.Session().client("s3", config=config)
    except ValueError as error:
        raise UserError(f"The AWS settings are wrong. {error}. An endpoint starts with http:// or https://.") from None


@contextmanager
def _request(path: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yields the client and the address of `path`, and turns failures into the OSErrors that a disk would give."""
    bucket, _, key = path.removeprefix("s3://").partition("/")
    try:
        with _CONNECTING:
            client = _new_client()
        yield client, {"Bucket": bucket, "Key": key}
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        message = error.response["Error"].get("Message") or error.response["Error"].get("Code")
        if status in (409, 412):
            raise _StampMismatch(errno.ESTALE, message, path) from None
        numbers = {400: errno.EINVAL, 401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT}
        raise OSError(numbers.get(status, errno.ECONNABORTED), message, path) from None
    except (NoConnection, HTTPClientError, IncompleteReadError) as error:
        raise OSError(errno.ECONNABORTED, str(error), path) from None
    except BotoCoreError as error:
        raise OSError(errno.EINVAL, str(error).splitlines()[0], path) from None


def stat(path: str) -> File | None:
    try:
        with _request(path) as (client, address):
            if not address["Key"]:
                return None
            head = client.head_object(**address)
    except FileNotFoundError:
        return None
    # Some stores answer for a folder as if it were an object.
    if "directory" in head.get("ContentType", "") or "ETag" not in head:
        return None
    return File(path, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())


def list_files(folder: str, wanted: Callable[[str], bool], depth: int | None) -> Iterator[File]:
    with _request(f"{folder}/") as (client, address):
        query = {"Bucket": address["Bucket"], "Prefix": address["Key"]} | ({"Delimiter": "/"} if depth == 1 else {})
        for page in client.get_paginator("list_objects_v2").paginate(**query):
            for entry in page.get("Contents", ()):
                name = entry["Key"].removeprefix(address["Key"])
                visible = name and not name.endswith("/") and "/." not in f"/{name}"
                if visible and (depth is None or name.count("/") < depth) and wanted(name):
                    yield File(f"{folder}/{name}", entry["Size"], entry["ETag"], entry["LastModified"].timestamp())


def read(path: str, start: int, length: int, **conditions: str) -> bytes:
    if start or length >= 0:
        conditions["Range"] = f"bytes={start}-{start + length - 1 if length >= 0 else ''}"
    with _request(path) as (client, address):
        return client.get_object(**address, **conditions)["Body"].read()


class _Ranges(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = self.file.size - self.position
        size = left if size < 0 else min(size, left)
        if size <= 0:
            return b""
        try:
            content = read(self.file.path, self.position, size, IfMatch=self.file.stamp)
        except _StampMismatch:
            raise changed_while_read(self.file) from None
        self.position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def open_file(file: File) -> io.RawIOBase:
    return _Ranges(file)


def write(path: str, content: bytes | memoryview, durable: bool, **conditions: str) -> None:
    with _request(path) as (client, address):
        if len(content) > _MOST_BYTES_A_REQUEST and not conditions:
            client.upload_fileobj(io.BytesIO(content), **address)
        else:
            client.put_object(**address, **conditions, Body=bytes(content))


def swap(path: str, content: bytes, expected: bytes | None) -> bool:
    condition = {"IfNoneMatch": "*"}
    try:
        if expected is not None:
            present = stat(path)
            if present is None or read(path, 0, -1, IfMatch=present.stamp) != expected:
                return False
            condition = {"IfMatch": present.stamp}
        write(path, content, True, **condition)
    except _StampMismatch:
        return False
    return True


def link(source: str, target: str) -> None:
    with _request(source) as (_, origin), _request(target) as (client, address):
        client.copy_object(**address, CopySource=origin)


def delete(paths: Sequence[str]) -> None:
    keys = iter(path.split("/", 3)[3] for path in paths)
    while batch := [{"Key": key} for key in itertools.islice(keys, _DELETES_A_REQUEST)]:
        with _request(paths[0]) as (client, address):
            reply = client.delete_objects(Bucket=address["Bucket"], Delete={"Objects": batch, "Quiet": True})
        for failure in reply.get("Errors", ()):
            raise OSError(errno.EACCES, failure["Message"], f"s3://{address['Bucket']}/{failure['Key']}")


def delete_folder(folder: str) -> None:
    delete([file.path for file in list_files(folder, bool, None)])
