"""What `clean` gains on captions with planted faults: python -m benchmarks.planted_faults PICTURES

PICTURES is a folder of photos that are named ID_WHAT_IT_SHOWS, such as n01443537_goldfish.JPEG.
Further flags, such as --set seeds=[0], go to `jori run ablation`.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from huggingface_hub import snapshot_download
from PIL import Image

import jori
from benchmarks.measuring import work_folder
from tests.helpers import write_jsonl

MODEL, MATCH_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/siglip-base-patch16-224"
COUNTS = {"unseen": 32, "leaked": 16, "good": 40, "wrong": 32}
COPIED, COPIES = 4, 3
TILE, PIXELS_PER_TOKEN = 256, 64
QUESTION = "Describe the image."
STEP, THRESHOLD = "curate.clean.settings", "signals.image_text_match.min"


def name_of(picture: Path) -> str:
    return picture.stem.partition("_")[2].replace("_", " ").capitalize()


def plant_faults(pictures: Path, data: Path) -> None:
    """Writes the training captions, whose ids begin with their kind, and two test sets."""
    files = sorted(file for file in pictures.iterdir() if re.fullmatch(r".+_.+\.(jpe?g|png)", file.name.lower()))
    if len(files) < (needed := sum(COUNTS.values()) + COUNTS["wrong"]):
        sys.exit(f"{pictures} must hold {needed} photos that are named like n01443537_goldfish.JPEG.")
    random.Random(0).shuffle(files)
    drawn = {kind: [files.pop() for _ in range(count)] for kind, count in COUNTS.items()}
    data.mkdir(parents=True, exist_ok=True)

    def saved(id: str, picture: Path, side: int) -> str:
        image = Image.open(picture).convert("RGB")
        image.resize([round(length * side / max(image.size)) for length in image.size]).save(data / f"{id}.jpg")
        return f"{id}.jpg"

    def row(id: str, picture: Path, side: int = 320, named_after: Path | None = None) -> dict[str, Any]:
        turns = {"user": f"<image>\n{QUESTION}", "assistant": f"{name_of(named_after or picture)}."}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return {"id": id, "images": [saved(id, picture, side)], "messages": messages}

    write_jsonl(data / "unseen.jsonl", [row(f"unseen-{n}", picture) for n, picture in enumerate(drawn["unseen"])])
    # These are asked, since a loss leaves out the near copies that a model has learned, and would hide the leak.
    items = [
        {"image": saved(f"leaked-{n}", picture, 320), "question": QUESTION, "answer": name_of(picture)}
        for n, picture in enumerate(drawn["leaked"])
    ]
    write_jsonl(data / "leaked.jsonl", items)
    rows = [row(f"good-{n}", picture) for n, picture in enumerate(drawn["good"])]
    rows += [row(f"wrong-{n}", picture, named_after=files.pop()) for n, picture in enumerate(drawn["wrong"])]
    rows += [row(f"copy-{n}", drawn["good"][n % COPIED], 300 - 4 * n) for n in range(COPIED * COPIES)]
    rows += [row(f"leak-{n}", picture, 280) for n, picture in enumerate(drawn["leaked"])]
    random.Random(1).shuffle(rows)
    write_jsonl(data / "training.jsonl", rows)


def with_small_tiles(folder: Path) -> str:
    """The same weights, with a processor that makes one small tile, at a quarter of the cost of the usual one."""
    if not folder.exists():
        shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder)
        changes = {
            "preprocessor_config.json": {key: {"longest_edge": TILE} for key in ("size", "max_image_size")},
            "processor_config.json": {"image_seq_len": (TILE // PIXELS_PER_TOKEN) ** 2},
        }
        for name, change in changes.items():
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return str(folder)


def ablation(model: str) -> dict[str, Any]:
    scores = {"image_text_match": True, "match_model": MATCH_MODEL}
    train = {"model": model, "steps": 18, "max_length": 160, "packs_a_step": 1, "held_out.share": 0}
    train |= {"freeze": ["vision", "projector"], "lora.rank": 16, "recompute": "none"}
    train |= {"optimiser.learning_rate": 1e-3, "optimiser.warmup_share": 0.1}
    return {
        "curate": {"clean": {"settings": {"scores": scores}}},
        "train": train,
        "variants": {
            "raw": {"mixture": [{"source": "data/training.jsonl"}]},
            "with-leak": {f"{STEP}.exclude.benchmarks": []},
            "match-off": {f"{STEP}.{THRESHOLD}": None},
            "match-strict": {f"{STEP}.{THRESHOLD}": 0.1},
        },
        "seeds": [0, 1, 2],
        "evaluate": {
            "benchmarks": [{"source": "unseen", "name": "unseen"}, {"source": "data/leaked.jsonl", "layout": "short"}],
            "max_tokens": 10,
            "score_cut_off": True,
        },
    }


def run(work: Path, flow: str, source: str, output: str, *flags: str) -> None:
    command = [sys.executable, "-m", "jori", "run", flow, "--source", source, "--output", output, *flags]
    subprocess.run(command, cwd=work, check=True)


def print_curation(work: Path) -> None:
    manifest = jori.open(str(work / "ablation")).manifest
    for part in (part for part in manifest.parts if part.flow == "clean"):
        ids = pq.read_table(work / f"ablation/clean/versions/{part.version}/kept")["id"].to_pylist()
        print(f"{part.name} keeps", dict(sorted(Counter(id.partition("-")[0] for id in ids).items())))
    print(f"Rows that this run scored, for all variants together: {manifest.work.signals}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--work", type=Path, help="A second run in this folder resumes the first.")
    arguments, flags = parser.parse_known_args()
    work = (arguments.work or work_folder() / "planted-faults").resolve()
    if not (work / "data/training.jsonl").exists():
        plant_faults(arguments.pictures, work / "data")
    run(work, "clean", "data/unseen.jsonl", "unseen")  # a loss is taken on an OUTPUT
    settings = ablation(with_small_tiles(work / "model"))
    (work / "ablation.yaml").write_text(json.dumps(settings, indent=2))
    run(work, "ablation", "data/training.jsonl", "ablation", "--config", "ablation.yaml", *flags)
    print_curation(work)


if __name__ == "__main__":
    main()
