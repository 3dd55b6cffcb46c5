"""The reasoning flow against scripted servers: python -m benchmarks.reasoning [slots] [scaling]"""

import json
import shutil
import sys
from pathlib import Path

from benchmarks.measuring import JORI, SHARED, timed, work_folder
from benchmarks.slots import SLOTS, busy_share
from tests.model_server import ModelServer
from tests.processes import set_flags
from tests.reasoning_runs import MODELS, script, servers, write_photos

OUTPUT = work_folder() / "reasoning-output"


def measure(name: str, source: Path, seconds: float, *assignments: str) -> None:
    shutil.rmtree(OUTPUT, ignore_errors=True)
    with ModelServer(script(), MODELS, SLOTS, seconds, keep_bodies=False) as server:
        flags = set_flags(*servers(server), f"models.concurrency={SLOTS}", *assignments)
        command = JORI, "run", "reasoning", "--source", source, "--output", OUTPUT, "--json", *flags
        timing, again = timed(*command), timed(*command)
    problems = json.loads(timing.stdout)["tables"]["problems"]["rows"]
    print(
        f"{name}: {problems:,} problems, {len(server.calls):,} calls at {seconds:g} s in {timing.seconds:.1f} s, "
        f"busy {busy_share(server.calls, SLOTS):.1%}, largest process {timing.largest_process_mb:.0f} MB, "
        f"second run {again.seconds:.1f} s and {json.loads(again.stdout)['work']['model_calls']} calls",
        flush=True,
    )


def slots() -> None:
    # The scripted questions differ in one word, so the real embedder runs but drops none.
    measure("COCO", SHARED / "data/coco", 1, "dedup.max_similarity=1")
    measure("its photos alone", SHARED / "data/coco/val2017", 1, "dedup.max_similarity=1")


def scaling() -> None:
    """Ten problems an image. Without the embedder and with few rollouts, the time is jori's own."""
    few = (
        "dedup.max_similarity=null",
        "measures.images=0",
        "rollouts.count=2",
        "traces.per_problem=1",
        "compose.checks=1",
    )
    objects = [{"tag": f"thing {number}", "box": [0.2 * number, 0.1, 0.2 * number + 0.15, 0.6]} for number in range(4)]
    for images in (1000, 10_000):
        folder = work_folder() / f"reasoning-{images}"
        source = folder / "rows.jsonl" if folder.exists() else write_photos(folder, images, objects=objects)
        measure(f"{images:,} images", source, 0, *few)


if __name__ == "__main__":
    parts = {"slots": slots, "scaling": scaling}
    for name in sys.argv[1:] or parts:
        parts[name]()
