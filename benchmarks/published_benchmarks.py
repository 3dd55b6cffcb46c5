"""Reads benchmarks' published files with evaluate's readers: python -m benchmarks.published_benchmarks CLONES

CLONES holds a Git clone of each repository in COMMITS, as CLONES/OWNER/NAME. Spreadsheets need openpyxl. Most of these
files come without their images, so one small picture stands in for each. Each item's key is given as its reply.
"""

import base64
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from jori.infra.runner import InProcess
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.evaluation.items import Item
from jori.tasks.evaluation.judging import JUDGED
from jori.tasks.evaluation.reading import read_suite
from jori.tasks.evaluation.scoring import Answered, reply_row
from jori.tasks.evaluation.sources import find_input
from tests.helpers import photo

COMMITS = {
    "360CVGroup/lmm_evaluation": "3d79c45802",
    "EvolvingLMMs-Lab/lmms-eval": "75571cfe0f",
    "Linvyl/DAM-QA": "cf49b72011",
    "MMMU-Benchmark/MMMU": "bb0b95a945",
    "MMStar-Benchmark/MMStar": "88f243ab4a",
    "OpenGVLab/MM-NIAH": "2fd03ddcf0",
    "RUCAIBox/POPE": "3df3ba1b11",
    "TIGER-AI-Lab/MMLU-Pro": "f418b116db",
    "YosubShin/VLMEvalKit": "6f61d7041e",
    "Yuliang-Liu/MultimodalOCR": "794c36d642",
    "apple/ml-mia-bench": "5422852d98",
    "ddehun/k-viscuit": "162468e7b9",
    "haotian-liu/LLaVA": "32cebc3809",
    "maum-ai/KOFFVQA": "c6a861dd35",
    "mayubo2333/MMLongBench-Doc": "d73f0dc0be",
    "open-compass/VLMEvalKit": "e8e78f05f3",
    "princeton-nlp/CharXiv": "7ebe88f78d",
}
LLAVA_RESULTS = "playground/data/eval"


def published(repository: str, path: str, commit: str | None = None) -> bytes:
    command = ["git", "-C", f"{sys.argv[1]}/{repository}", "show", f"{commit or COMMITS[repository]}:{path}"]
    return subprocess.run(command, check=True, capture_output=True).stdout


def rows_of(content: bytes) -> list[dict[str, Any]]:
    return json.loads(content) if content.lstrip()[:1] == b"[" else list(map(json.loads, content.splitlines()))


def _sheet(repository: str, path: str) -> pd.DataFrame:
    return pd.read_excel(io.BytesIO(published(repository, path)), keep_default_na=False)


def mmstar_sheet() -> pd.DataFrame:
    return _sheet("MMStar-Benchmark/MMStar", "eval/submits/llava_next_yi_34b_MMStar.xlsx")


def mmbench_sheet() -> pd.DataFrame:
    return _sheet(
        "haotian-liu/LLaVA", f"{LLAVA_RESULTS}/mmbench/answers_upload/mmbench_dev_20230712/llava-v1.5-13b.xlsx"
    )


def as_tsv(sheet: pd.DataFrame) -> bytes:
    """A submission is the TSV without its images. Passes after the first get theirs by index, as in the TSV."""
    image = base64.b64encode(photo(32, 24)).decode()
    images = [image if index < 10**6 else index % 10**6 for index in sheet["index"]]
    return sheet.drop(columns="prediction").assign(image=images).to_csv(sep="\t", index=False).encode()


def read_items(files: dict[str, bytes], images: Iterable[str] = (), **given: Any) -> list[Item]:
    with tempfile.TemporaryDirectory() as name:
        folder, stand_in = Path(name, "source"), Path(name, "stand-in.jpg")
        stand_in.write_bytes(photo(32, 24))
        for path in {*files, *images}:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(files[path]) if path in files else os.link(stand_in, folder / path)
        source = find_input(Benchmark(source=str(folder), **given), f"{name}/out", EvaluateSettings())
        return read_suite(InProcess(), [source], EvaluateSettings(), None).items


def _file(repository: str, path: str, image: str) -> list[Item]:
    content = published(repository, path)
    images = [row[image].split("://")[-1] for row in rows_of(content)]
    return read_items({path: content}, [f"{Path(path).parent}/{name}" for name in images])


def _benchmarks() -> Iterator[tuple[str, list[Item]]]:
    yield "OCRBench", _file("Yuliang-Liu/MultimodalOCR", "OCRBench/OCRBench/OCRBench.json", "image_path")
    yield "K-Viscuit", _file("ddehun/k-viscuit", "dataset/annotations.jsonl", "image_path")
    yield "MIA-Bench", _file("apple/ml-mia-bench", "instruction_benchmark_all.json", "image")
    yield "POPE", _file("RUCAIBox/POPE", "output/coco/coco_pope_adversarial.json", "image")
    charts = published("princeton-nlp/CharXiv", "data/reasoning_val.json")
    yield "CharXiv", read_items({"reasoning_val.json": charts}, [f"images/{id}.jpg" for id in json.loads(charts)])
    wild = {
        name: published("360CVGroup/lmm_evaluation", f"llava-bench-in-the-wild/{name}")
        for name in ("questions.jsonl", "answers_gpt4.jsonl", "context.jsonl")
    }
    yield "LLaVA-Bench", read_items(wild, [f"images/{row['image']}" for row in rows_of(wild["questions.jsonl"])])
    samples = published("mayubo2333/MMLongBench-Doc", "data/samples.json")
    pdfs = [f"documents/{row['doc_id']}" for row in rows_of(samples)]
    yield "MMLongBench-Doc", read_items({"samples.json": samples}, pdfs)
    for name, path in {
        "ChartQA, human": "chartqa/test_human.jsonl",
        "ChartQA, augmented": "chartqa/test_augmented.jsonl",
        "DocVQA": "docvqa/val.jsonl",
        "InfoVQA": "infographicvqa/infographicvqa_val.jsonl",
        "TextVQA": "textvqa/textvqa_val_updated.jsonl",
    }.items():
        yield name, _file("Linvyl/DAM-QA", f"data/{path}", "image")
    table = published("YosubShin/VLMEvalKit", "msc/LiveXiv_TQA_v4_local.tsv").replace(
        b"/home/yosubs/LMUData/images/", b""
    )
    paths = pd.read_csv(io.BytesIO(table), sep="\t")["image_path"]
    yield "LiveXiv, a TSV of VLMEvalKit", read_items({"LiveXiv.tsv": table}, [f"images/{path}" for path in paths])
    yield "MMStar", read_items({"MMStar.tsv": as_tsv(mmstar_sheet())})
    yield "MMBench", read_items({"MMBench_DEV_EN.tsv": as_tsv(mmbench_sheet())})
    results = published("TIGER-AI-Lab/MMLU-Pro", "eval_results/model_outputs_Yi-6B_5shots.zip")
    with zipfile.ZipFile(io.BytesIO(results)) as archive:
        rows = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith(".json"))))
    rows = [{name: row[name] for name in row.keys() - {"pred", "generated_text"}} for row in rows if type(row) is dict]
    yield "MMLU-Pro", read_items({"test.json": json.dumps(rows).encode()})


def _key(item: Item) -> str:
    if item.choices:
        return item.choices.alphabet[item.choices.right]
    return max(item.answers, key=item.answers.count)


def main() -> None:
    print(f"{'benchmark':30}{'layout':17}{'items':>7}  score of the keys")
    for name, items in _benchmarks():
        scores = [reply_row(None, {}, item, Answered(_key(item)))["score"] for item in items if item.kind not in JUDGED]
        mean = f"{sum(scores) / len(scores):.4f}" if scores else "needs a judge"
        print(f"{name:30}{items[0].layout:17}{len(items):7,}  {mean}", flush=True)


if __name__ == "__main__":
    main()
