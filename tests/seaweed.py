"""A real S3 server on loopback, for tests and benchmarks."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY = "test"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def seaweedfs(folder):
    """Yields the endpoint."""
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", f"-logdir={folder}", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=200", "-master.electionTimeout=1s"]
    command += [f"-{service}.localSocket={folder}/{service}.sock" for service in ("filer", "s3")]
    command += [f"-{name}={port}" for name, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_until_writable(endpoint)
            yield endpoint
        finally:
            server.kill()


def _wait_until_writable(endpoint):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=endpoint, config=Config(retries={"max_attempts": 0}), **keys)
    for attempt in range(300):
        try:
            client.create_bucket(Bucket=f"ready{attempt}")
            client.put_object(Bucket=f"ready{attempt}", Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise TimeoutError("SeaweedFS did not start")
