"""The multi-image flow's rate, and how busy it keeps a verifier: python -m benchmarks.multi_image [ROWS ...]"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import JORI, SHARED, timed, work_folder
from benchmarks.slots import SLOTS, busy_share
from tests.model_server import ModelServer
from tests.multi_image_runs import script, verifier
from tests.processes import set_flags

_DATA = SHARED / "data/multi_image"
_PICTURES = 2000
_VERIFIED_ROWS = 2000


def make_source(count: int) -> Path:
    """Mantis conversations and MMMU-Pro questions by turns. Each names its own links to 2,000 photos."""
    folder = work_folder() / f"multi-image-{count}"
    if (folder / "rows.jsonl").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "images").mkdir(parents=True)
    photos = [path.read_bytes() for path in sorted(_DATA.rglob("*.jpg"))]
    conversations = json.loads((_DATA / "mantis/train.json").read_text())
    questions = list(map(json.loads, (_DATA / "mmmu_pro_replies.jsonl").read_text().splitlines()))
    made, lines = 0, []

    def new_image() -> str:
        nonlocal made
        name = f"images/{made}.jpg"
        if made < _PICTURES:  # bytes after its end give each another hash, so no request repeats
            (folder / name).write_bytes(photos[made % len(photos)] + str(made).encode())
        else:
            os.link(folder / f"images/{made % _PICTURES}.jpg", folder / name)
        made += 1
        return name

    for number in range(count):
        if number % 2:
            row = conversations[number // 2 % len(conversations)]
            row = row | {"images": [new_image() for _ in row["images"]]}
        else:
            row = questions[number // 2 % len(questions)]
            marks = sorted(set(re.findall(r"<image (\d)>", row["question"] + row["options"])))
            row = row | {f"image_{mark}": new_image() for mark in marks}
        lines.append(json.dumps(row | {"id": number}) + "\n")
    (folder / "rows.jsonl").write_text("".join(lines))
    return folder


def _command(count: int) -> tuple[object, ...]:
    shutil.rmtree(output := work_folder() / "multi-image-output", ignore_errors=True)
    return JORI, "run", "multi-image", "--source", make_source(count) / "rows.jsonl", "--output", output, "--json"


def measure_rate(count: int) -> None:
    command = _command(count)
    first, again, reseeded = timed(*command), timed(*command), timed(*command, *set_flags("seed=1"))
    twins = json.loads(first.stdout)["tables"]["kept"]["rows"] - count
    print(
        f"{count:>9,} rows, {twins:>7,} twins: {first.seconds:6.1f} s, {count / first.seconds:,.0f} rows/s, "
        f"largest process {first.largest_process_mb:.0f} MB, second run {again.seconds:.1f} s, "
        f"new seed {reseeded.seconds:.1f} s",
        flush=True,
    )


def measure_slots(count: int, seconds: float) -> None:
    with ModelServer(script(needed=[1]), slots=SLOTS, seconds=seconds, keep_bodies=False) as server:
        timing = timed(*_command(count), *set_flags(*verifier(server), f"models.concurrency={SLOTS}", "share=1"))
    print(
        f"{count:>9,} rows, {len(server.calls):>7,} calls at {seconds:g} s: {timing.seconds:6.1f} s, "
        f"busy {busy_share(server.calls, SLOTS):.1%}, largest process {timing.largest_process_mb:.0f} MB",
        flush=True,
    )


if __name__ == "__main__":
    sizes = list(map(int, sys.argv[1:])) or [10_000, 100_000]
    for size in sizes:
        measure_rate(size)
    measure_slots(min(*sizes, _VERIFIED_ROWS), 1)
