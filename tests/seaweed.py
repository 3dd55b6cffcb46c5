"""A real S3 server on loopback, for tests and benchmarks."""

import itertools
import json
import os
import random
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY = "test"
# Each of xdist's workers has a range of its own. The order is random, since two test runs may share a machine.
_FIRST_PORT = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
_PORTS = itertools.cycle(random.SystemRandom().sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def free_ports(count):
    """Below those that the kernel hands out, so that no other test's connection takes one before it is used."""
    ports = []
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            ports.append(port)
    return ports


@contextmanager
def seaweedfs(folder):
    """Yields the endpoint."""
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", f"-logdir={folder}", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=200", "-master.peers=none"]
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
    # A write that comes before the volume server has joined is held for many seconds.
    client = boto3.client(
        "s3", endpoint_url=endpoint, config=Config(retries={"max_attempts": 0}, read_timeout=1), **keys
    )
    for attempt in range(300):
        try:
            client.create_bucket(Bucket=f"ready{attempt}")
            client.put_object(Bucket=f"ready{attempt}", Key="ready", Body=b"ready")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise TimeoutError("SeaweedFS did not start")
