"""The clean recipe: python -m benchmarks.clean [peer] [growth] [match]

`peer` times it beside cleanvision, `growth` on up to a million rows, and `match` counts the swapped captions that
SigLIP catches.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import orjson
from PIL import Image

import jori
from benchmarks.against_datatrove import peer_python
from benchmarks.measuring import CHECKOUT, JORI, SHARED, Timing, timed, work_folder
from jori.schemas.clean import MATCH, MIN_MATCH
from tests.processes import set_flags

PEER, COCO = SHARED / "peers/image_hygiene.py", SHARED / "data/coco"
_WORDS = [f"{first}{second}" for first in "bcdfghklmnprstvw" for second in ("an", "el", "ith", "orn", "ust", "ay")]


def clean(source: Path, output: Path, *assignments: str, fresh: bool = True) -> Timing:
    if fresh:
        shutil.rmtree(output, ignore_errors=True)
    return timed(JORI, "run", "clean", "--source", source, "--output", output, *set_flags(*assignments))


def peer(work: Path, count: int = 20_000) -> None:
    python = peer_python(PEER)
    if not (folder := work / f"hygiene-{count}").exists():
        timed(python, PEER, "make", COCO / "val2017", folder, count)
    for path in folder.rglob("*.jpg"):  # so that neither side waits for the disk
        path.read_bytes()
    timings = {
        "jori": clean(folder / "captions.jsonl", work / "clean"),
        "jori, with another threshold": clean(
            folder / "captions.jsonl", work / "clean", "images.min_side=64", fresh=False
        ),
        "cleanvision": timed(python, PEER, "time", folder),
    }
    for name, timing in timings.items():
        print(f"| {name} | {timing.seconds:.1f} | {count / timing.seconds:,.0f} | {timing.largest_process_mb:.0f} |")
    print(f"jori is {timings['cleanvision'].seconds / timings['jori'].seconds:.1f}x cleanvision.", flush=True)


def _small_images(folder: Path, count: int) -> None:
    """Each is a different pattern, and small, so that the time is not only that of decoding."""
    for number in range(count - 1, -1, -1):
        if (path := folder / f"{number // 1000}/{number}.jpg").exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (8, 8), random.Random(number).randbytes(64)).resize((32, 32)).save(path)


def growth(work: Path, counts: tuple[int, ...] = (100_000, 1_000_000)) -> None:
    _small_images(folder := work / "growth", max(counts))
    for shape, one_image, one_caption in (
        ("one image", True, False),
        ("one caption", False, True),
        ("both", True, True),
    ):
        for count in counts:
            rng = random.Random(0)
            with (source := folder / "rows.jsonl").open("wb") as file:
                for number in range(count):
                    image = "0/0.jpg" if one_image else f"{number // 1000}/{number}.jpg"
                    caption = "A grey pattern." if one_caption else " ".join(rng.choices(_WORDS, k=12))
                    file.write(orjson.dumps({"id": number, "image": image, "caption": caption}) + b"\n")
            timing = clean(source, work / "clean")
            kept = jori.open(work / "clean").manifest.tables["kept"].rows
            print(
                f"| {shape} | {count:,} | {kept:,} | {timing.seconds:.1f} | {timing.largest_process_mb:.0f} |",
                flush=True,
            )


def match(work: Path, draws: int = 10) -> None:
    """Each draw gives a fifth of the captions to another photo. One run scores all the pairs that occur."""
    coco = json.loads((COCO / "annotations/captions_val2017.json").read_text())
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    right = [(files[entry["image_id"]], entry["caption"]) for entry in coco["annotations"]]
    sets = []
    for rng in map(random.Random, range(draws)):
        swapped = set(rng.sample(range(len(right)), len(right) // 5))
        others = ([pair[1] for pair in right if pair[0] != image] for image, _ in right)
        sets += [(right[n][0], rng.choice(texts)) if n in swapped else right[n] for n, texts in enumerate(others)]
    pairs = list(dict.fromkeys(sets))
    rows = ({"id": number, "image": image, "caption": text} for number, (image, text) in enumerate(pairs))
    (source := work / "swapped.jsonl").write_bytes(b"\n".join(map(orjson.dumps, rows)))
    for model in MIN_MATCH:
        settings = f"images.root={COCO}/val2017", f"scores.{MATCH}=true", f"scores.match_model={model}"
        timing = clean(source, work / "clean", *settings, "dedup.threshold=null")
        gone = {pairs[int(id)] for id in jori.open(work / "clean").table("rejected")["id"].to_pylist()}
        caught, wrong = (
            sum(pair in gone and (pair in right) == is_right for pair in sets) for is_right in (False, True)
        )
        figures = f"{caught / (caught + wrong):.3f} | {caught / sum(pair not in right for pair in sets):.3f}"
        print(f"| {model} | {MIN_MATCH[model]} | {figures} | {len(pairs)} in {timing.seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    clean(CHECKOUT / "examples/captions.jsonl", work_folder() / "clean")  # compiles the kernels
    parts = {"peer": peer, "growth": growth, "match": match}
    for part in sys.argv[1:] or parts:
        parts[part](work_folder())
