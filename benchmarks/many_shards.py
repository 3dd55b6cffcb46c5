"""What a shard costs: `jori run` on many one-row files, against the same rows in one file.

python -m benchmarks.many_shards [SHARDS]
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import boto3

from benchmarks.measuring import TEXT_ONLY, run_jori
from jori.infra import storage
from tests.helpers import article, document
from tests.seaweed import KEY, seaweedfs


def timed_run(source: str, output: str, rows: int) -> float:
    timing = run_jori(source, output, *TEXT_ONLY, fresh=False)
    assert json.loads(timing.stdout)["stages"][0]["in"] == rows
    return timing.seconds


def compare(store: str, folder: str, lines: list[bytes]) -> None:
    storage.write(f"{folder}/one/all.jsonl", b"".join(lines))
    storage.overlapped(
        folder, lambda n: storage.write(f"{folder}/many/{n:05}.jsonl", lines[n], False), range(len(lines))
    )
    timed_run(f"{folder}/many/00000.jsonl", f"{folder}/warm", 1)  # compiles the kernels
    for run in ("first run", "rerun"):
        one, many = (timed_run(f"{folder}/{name}", f"{folder}/{name}-out", len(lines)) for name in ("one", "many"))
        print(f"| {store} | {run} | {one:.1f} | {many:.1f} | {1000 * (many - one) / len(lines):.2f} |", flush=True)


def main(shards: int) -> None:
    lines = [json.dumps(document(n, article(n)), ensure_ascii=False).encode() + b"\n" for n in range(shards)]
    print(f"| store | run | one file, s | {shards:,} files, s | ms a shard |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        compare("local", f"{folder}/local", lines)
        if not shutil.which("weed"):
            sys.exit("SeaweedFS is not installed, so S3 was not measured.")
        with seaweedfs(Path(folder)) as endpoint:
            os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY)
            boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="shards")
            compare("SeaweedFS", "s3://shards", lines)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
