"""The gui flow's three speeds: python -m benchmarks.gui [slots] [screenshots] [predictions]"""

import itertools
import json
import os
import random
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.measuring import JORI, SHARED, Timing, timed, work_folder
from benchmarks.slots import SLOTS, busy_share
from tests.gui_runs import MODELS, as_told, sample, screenshot, verifiers
from tests.helpers import write_jsonl
from tests.model_server import ModelServer
from tests.processes import set_flags

OUTPUT = work_folder() / "gui-output"


def run(source: Path, *assignments: str, fresh: bool = True) -> Timing:
    if fresh:
        shutil.rmtree(OUTPUT, ignore_errors=True)
    return timed(JORI, "run", "gui", "--source", source, "--output", OUTPUT, "--json", *set_flags(*assignments))


def screenshots(size: tuple[int, int], count: int, questions: int) -> Path:
    """The real ones at this size, and one blank. Bytes after a PNG's end make each file another."""
    folder = work_folder() / f"gui-{size[0]}-{count}-{questions}"
    if not folder.exists():
        folder.mkdir()
        real = [Image.open(path).convert("RGB") for path in sorted((SHARED / "data/gui/images").glob("*.png"))]
        for number, image in enumerate(originals := [*real, Image.new("RGB", size, "white")]):
            image.resize(size, Image.Resampling.LANCZOS).save(folder / f"{number}.png")
        for number in range(len(originals), count):
            content = (folder / f"{number % len(originals)}.png").read_bytes()
            (folder / f"{number}.png").write_bytes(content + str(number).encode())
        places = itertools.product(range(count), range(questions))
        write_jsonl(folder / "data.jsonl", [sample(f"{n}-{q}", image=f"{n}.png") for n, q in places])
    return folder


def slots() -> None:
    for size, count, seconds in (((1920, 1080), 400, 0.5), ((3840, 2160), 400, 0.5), ((1920, 1080), 1200, 0)):
        source = screenshots(size, count, 8)
        first, second = (ModelServer(as_told, MODELS, SLOTS, seconds, keep_bodies=False) for _ in range(2))
        with first, second:
            limits = [f"models.{name}.concurrency={SLOTS}" for name in ("first", "second")]
            timing = run(source, *verifiers(first, second), *limits, "cross_check.classify_all=true")
        calls = first.calls + second.calls
        rate = len(calls) / (max(call.answered for call in calls) - min(call.started for call in calls))
        shares = " and ".join(f"{busy_share(server.calls, SLOTS):.1%}" for server in (first, second))
        print(
            f"{size[1]}p at {seconds:g} s: {len(calls):,} calls in {timing.seconds:.1f} s, {rate:.0f} a second, "
            f"busy {shares}, largest process {timing.largest_process_mb:.0f} MB",
            flush=True,
        )


def pillow_keeps(path: Path) -> bool:
    grey = np.asarray(Image.open(path).convert("L"))
    shares = np.histogram(grey, 256, (0, 256))[0] / grey.size
    shares = shares[shares > 0]
    return bool(grey.std() >= 4 and -(shares * np.log2(shares)).sum() >= 0.01)


def first_stage() -> None:
    start_up = run(screenshots((640, 360), 17, 1), "cross_check.enabled=false").seconds
    for size, count in (((1280, 720), 6000), ((1920, 1080), 3000), ((3840, 2160), 1000)):
        source = screenshots(size, count, 1)
        timing, paths = run(source, "cross_check.enabled=false"), sorted(source.glob("*.png"))
        files = json.loads(timing.stdout)["tables"]["kept"]["files"]
        kept = {images[0] for file in files for images in pq.read_table(OUTPUT / file)["images"].to_pylist()}
        began = time.perf_counter()
        with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            verdicts = list(pool.map(pillow_keeps, paths, chunksize=16))
        plain, own = time.perf_counter() - began, timing.seconds - start_up
        same = sum((str(path) in kept) == verdict for path, verdict in zip(paths, verdicts, strict=True))
        print(
            f"{size[1]}p: jori {count / own:.0f} a second ({start_up:.1f} s of start-up aside), Pillow "
            f"{count / plain:.0f}, {plain / own:.1f}x, same verdict on {same:,} of {count:,}",
            flush=True,
        )


def predicted(count: int) -> Path:
    """Eight samples to a small screenshot, and two verifiers that are right nine times in ten."""
    folder, rng = work_folder() / f"gui-predicted-{count}", random.Random(0)
    if not folder.exists():
        content = screenshot(folder / "in/first.png").read_bytes()
        for number in range(count // 8):
            (folder / f"in/{number % 500}").mkdir(exist_ok=True)
            (folder / f"in/{number % 500}/{number}.png").write_bytes(content)
        labels = [[round(rng.random(), 4), round(rng.random(), 4)] for _ in range(count)]
        rows = (
            {"id": f"s{n}", "image": f"{n // 8 % 500}/{n // 8}.png", "instruction": f"Open item {n}", "point": label}
            for n, label in enumerate(labels)
        )
        write_jsonl(folder / "in/data.jsonl", rows)
        for name in ("first", "second"):
            guesses = [label if rng.random() < 0.9 else [rng.random(), rng.random()] for label in labels]
            order = rng.sample(range(count), count)
            write_jsonl(folder / f"{name}.jsonl", ({"id": f"s{n}", "point": guesses[n]} for n in order))
    return folder


def predictions() -> None:
    for count in (100_000, 1_000_000):
        folder = predicted(count)
        flags = [f"models.{name}.predictions={folder}/{name}.jsonl" for name in ("first", "second")]
        timing, again = run(folder / "in", *flags), run(folder / "in", *flags, fresh=False)
        tune = timed(JORI, "tune", OUTPUT, "--set", "cross_check.distance=0.03")
        print(
            f"{count:,} samples: {timing.seconds:.1f} s, {count / timing.seconds:,.0f} a second, largest process "
            f"{timing.largest_process_mb:.0f} MB, second run {again.seconds:.1f} s, tune {tune.seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    parts = {"slots": slots, "screenshots": first_stage, "predictions": predictions}
    for name in sys.argv[1:] or parts:
        parts[name]()
