"""What `dedup.against` and `exclude.benchmarks` find and cost, in one process: python -m benchmarks.decontamination"""

import json
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path

from PIL import Image

from benchmarks.measuring import SHARED, copies, work_folder
from tests.helpers import TEXT_ONLY, write_jsonl
from tests.plugin_runs import rows, run_here

_TILES_PER_PHOTO = 100


def timed_run(label: str, *arguments: object):
    start = time.process_time()
    output = run_here(*arguments)
    seconds, reasons = time.process_time() - start, Counter(row["reason"] for row in rows(output, "rejected"))
    counts = output.manifest.stages[0].entered, len(rows(output)), reasons["duplicate"], reasons["benchmark_overlap"]
    print(f"| {label} | {' | '.join(f'{count:,}' for count in counts)} | {seconds:.1f} |", flush=True)
    return output


def against(work: Path) -> None:
    """The worst case: the same crawl again, so that every row is a duplicate."""
    for count in (4, 16):
        source, first = copies(work_folder(), count), work / f"first-{count}"
        timed_run(f"interleaved, {count} copies of the corpus", "interleaved", source, first, TEXT_ONLY)
        shutil.rmtree(first / "cache")
        again = TEXT_ONLY, f"dedup.against={first}"
        timed_run("the same, against that output", "interleaved", source, work / f"second-{count}", *again)


def write_pictures(folder: Path) -> tuple[list[str], list[str]]:
    """Random crops of the COCO photos. A tenth form the benchmark, and the source has those as resized JPEGs."""
    rng, held, listed = random.Random(0), [], []
    folder.mkdir()
    for path in sorted((SHARED / "data/coco/val2017").iterdir()):
        photo = Image.open(path).convert("RGB")
        for number in range(_TILES_PER_PHOTO):
            width, height = (int(side * rng.uniform(0.5, 0.9)) for side in photo.size)
            left, top = rng.randrange(photo.width - width), rng.randrange(photo.height - height)
            crop, name = photo.crop((left, top, left + width, top + height)), f"{path.stem}-{number}"
            if number % 10 == 0:
                crop.save(folder / f"{name}.png")
                held.append(name)
                scale = rng.uniform(0.5, 1.2)
                crop = crop.resize((round(width * scale), round(height * scale)), Image.Resampling.LANCZOS)
            crop.save(folder / f"{name}.jpg", quality=rng.randrange(60, 95))
            listed.append(name)
    return held, listed


def exclude(work: Path) -> None:
    held, listed = write_pictures(folder := work / "pictures")
    item = {"question": "What is it?", "options": ["a", "b"], "answer": "A"}
    benchmark = write_jsonl(folder / "quiz.jsonl", [item | {"id": name, "image": f"{name}.png"} for name in held])
    turns = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A photo."}]
    source = write_jsonl(
        folder / "rows.jsonl", [{"id": id, "images": [f"{id}.jpg"], "messages": turns} for id in listed]
    )
    for flow in ("clean", "multi-image"):
        timed_run(flow, flow, source, work / f"{flow}-plain")
        setting = f"exclude.benchmarks={json.dumps(str(benchmark))}"
        output = timed_run(f"the same, less {len(held)} benchmark images", flow, source, work / flow, setting)
        gone = {row["id"] for row in rows(output, "rejected") if row["stage"] == "exclude"}
        print(f"| of those, missed {len(set(held) - gone)} and wrongly excluded {len(gone - set(held))} | | | | | |")
        timed_run("the same run again", flow, source, work / flow, setting)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run_here("interleaved", SHARED / "data/interleaved", f"{name}/warm", TEXT_ONLY)
        print("| run | rows | kept | duplicates | excluded | CPU seconds |\n|---|--:|--:|--:|--:|--:|")
        against(Path(name))
        exclude(Path(name))
