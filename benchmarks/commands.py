"""How long each command keeps a user waiting: python -m benchmarks.commands"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import boto3

from benchmarks.measuring import CHECKOUT, JORI, TEXT_ONLY, Timing, copies, run_jori, timed, warm_up, work_folder
from jori.infra import storage
from tests.seaweed import KEY, seaweedfs


def row(name: str, timing: Timing) -> None:
    print(f"| {name} | {timing.seconds:.2f} |")


def main() -> None:
    work = work_folder()
    output, source = work / "output", copies(work, 40)
    warm_up(work)
    print("| command | seconds |\n|---|---|")
    row("`jori --help`", timed(JORI, "--help"))
    row("a wrong setting", timed(JORI, "run", "interleaved", "--source=a", "--output=b", "--set=wrong=1", status=2))
    row("the example, into a new folder", run_jori(CHECKOUT / "examples/interleaved", output))

    first = run_jori(source, output, *TEXT_ONLY)
    row(f"a first run on {json.loads(first.stdout)['stages'][0]['in']:,} documents", first)
    row("the same run again", run_jori(source, output, *TEXT_ONLY, fresh=False))
    row("`jori tune`", timed(JORI, "tune", output, "--set=quality.min_alphabetic_share=0.6"))
    row(
        "a run with that threshold",
        run_jori(source, output, *TEXT_ONLY, "--set=quality.min_alphabetic_share=0.6", fresh=False),
    )
    row("`jori show` of the last record", timed(JORI, "show", output, _last_id(source)))
    row("`jori gc`", timed(JORI, "gc", output))
    for format in ("jsonl", "huggingface", "webdataset"):
        shutil.rmtree(work / "export", ignore_errors=True)
        row(
            f"`jori export --format {format}`",
            timed(JORI, "export", output, "--format", format, "--to", work / "export"),
        )
    if shutil.which("weed"):
        with tempfile.TemporaryDirectory() as folder, seaweedfs(Path(folder)) as endpoint:
            on_s3(endpoint, source)


def on_s3(endpoint: str, source: Path) -> None:
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=KEY)
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    boto3.client("s3").create_bucket(Bucket="bench")
    for shard in source.iterdir():
        storage.write(f"s3://bench/in/{shard.name}", shard.read_bytes())
    for name in ("the first run", "the same run again"):
        row(f"{name}, from and to S3", run_jori("s3://bench/in", "s3://bench/out", *TEXT_ONLY, fresh=False))
    row("`jori tune` on S3", timed(JORI, "tune", "s3://bench/out", "--set=quality.min_alphabetic_share=0.6"))


def _last_id(source: Path) -> str:
    return json.loads(max(source.iterdir()).read_bytes().splitlines()[-1])["id"]


if __name__ == "__main__":
    main()
