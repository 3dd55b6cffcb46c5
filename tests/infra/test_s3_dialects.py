"""Stores that differ from AWS in conditional writes and checksums, played by a proxy before moto."""

import base64
import hashlib

import pytest

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.storage import s3
from tests.store_proxy import store_proxy


@pytest.fixture
def proxy(bucket, moto_endpoint, monkeypatch):
    with store_proxy(moto_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        s3._new_client.cache_clear()
        yield proxy


def keys(bucket):
    return s3._new_client().list_objects_v2(Bucket=bucket.removeprefix("s3://")).get("Contents", [])


def ceph(request, body):
    if request.command == "PUT" and (tag := request.headers.get("If-Match")):
        if tag.startswith('"'):
            return 412, "PreconditionFailed"
        request.headers.replace_header("If-Match", f'"{tag}"')


def old_minio(request, body):
    digest = base64.b64encode(hashlib.md5(body).digest()).decode()
    if request.path.endswith("?delete") and request.headers.get("Content-MD5") != digest:
        return 400, "MissingContentMD5"


def busy_aws(request, body):
    if request.command == "PUT" and ("If-Match" in request.headers or "If-None-Match" in request.headers):
        request.server.faults["conditional"] += 1
        return (409, "ConditionalRequestConflict") if request.server.faults["conditional"] % 2 else None


@pytest.mark.parametrize("quirk", [ceph, old_minio, busy_aws])
def test_versions_commit_one_after_another_and_a_stale_one_does_not(proxy, bucket, quirk):
    proxy.quirk, path = quirk, f"{bucket}/out/manifest.json"
    storage.check_writable(f"{bucket}/out")
    assert not keys(bucket)
    assert storage.swap(path, b"1", None) and storage.swap(path, b"2", b"1") and storage.swap(path, b"3", b"2")
    assert not storage.swap(path, b"late", b"2") and not storage.swap(path, b"late", None)
    assert storage.read(path) == b"3"


def test_a_write_between_the_two_forms_of_an_etag_is_not_overwritten(proxy, bucket):
    def overtaken(request, body):
        if request.command == "PUT" and request.headers.get("If-Match", '"')[0] != '"':
            storage.write(path, b"theirs")
        return ceph(request, body)

    storage.write(path := f"{bucket}/manifest.json", b"1")
    proxy.quirk = overtaken
    assert not storage.swap(path, b"mine", b"1") and storage.read(path) == b"theirs"


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_a_condition_is_refused_at_the_start(proxy, bucket, ignored):
    proxy.quirk = lambda request, body: request.headers.__delitem__(ignored)
    with pytest.raises(UserError, match="does not honour If-Match and If-None-Match"):
        storage.check_writable(f"{bucket}/out")
    assert not keys(bucket)
