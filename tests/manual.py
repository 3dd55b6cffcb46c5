"""The manual's code blocks, and a folder in which their placeholders exist."""

import base64
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from jori.schemas.clean import RATINGS
from tests import gui_runs, multi_image_runs, pdf_runs, reasoning_runs
from tests.helpers import article, document, photo, write_jsonl
from tests.tiny_models import tiny_model

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", "examples/README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
HOSTS = re.compile(r"https?://(gpu\d:8000|api\.example\.com)/v1")
_MARK = re.compile(r"needs? (a GPU|GPUs|Docker|Kubernetes)")


class Block(NamedTuple):
    language: str
    text: str
    is_marked: bool  # the paragraph before or after it, or the page's opening, says that it needs a GPU or Docker

    @property
    def commands(self):
        if self.language in ("text", "yaml", "json", "sql", "python", "mermaid"):
            return []
        return list(filter(None, (shlex.split(line, comments=True) for line in self._lines)))

    @property
    def _lines(self):
        return self.text.replace("\\\n", " ").splitlines()


def blocks(text):
    for_all = re.search(r"Every command here (needs \w+)", " ".join(text.partition("\n## ")[0].split()))
    for found in FENCE.finditer(text):
        before, after = text[: found.start()].rstrip(), text[found.end() :].lstrip()
        beside = " ".join([before.rpartition("\n\n")[2], after.partition("\n\n")[0], for_all[1] if for_all else ""])
        yield Block(found[1], found[2], bool(_MARK.search(" ".join(beside.split()))))


def blocks_of(page):
    return list(blocks((ROOT / page).read_text()))


def _gui(call):
    call.body["model"] = call.model.rpartition("/")[2]
    return gui_runs.as_told(call)


def _reasoning(call):
    own = {"Qwen/Qwen3-32B": "sage", "Qwen/Qwen2.5-VL-7B-Instruct": "student"}
    call.body["model"] = own.get(call.model, "eye" if call.urls else "pen")
    return reasoning_runs.script()(call)


SCRIPTS = dict.fromkeys(("pdf", "benchmark", "pipeline"), pdf_runs.script()) | {
    "clean": lambda call: dict.fromkeys(RATINGS, 4) if call.schema else "옮긴 글",
    "gui": _gui,
    "reasoning": _reasoning,
    "multi-image": multi_image_runs.script(),
    "evaluate": lambda call: "저장" if call.text.startswith("Translate") else "A",
}


def write_inputs(folder):
    """A model's name on the Hub is a relative path too, so that is where its tiny stand-in goes."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    tiny_model(folder / "Qwen/Qwen3-VL-4B-Instruct", "qwen3_vl")
    tiny_model(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    for name in ("sft", "trained"):
        shutil.copytree(folder / "Qwen/Qwen3-VL-4B-Instruct", folder / name)

    rows = [document(f"d{n}", article(n), ["a.jpg"], body=article(n), meta={"key": n}) for n in range(6)]
    for name in ("crawl", "blogs", "bucket/blogs"):
        write_jsonl(folder / name / "0.jsonl", rows)
    posts = {f"post-{n}": article(n) for n in range(6)} | {"short-note": article(9, 1)[:90]}
    (folder / "blog-dump/2024").mkdir(parents=True)
    for name, text in posts.items():
        (folder / f"blog-dump/2024/{name}.md").write_text(f"{text}\n\n![](a.jpg)\n")
    for name in (
        "crawl/a",
        "blogs/a",
        "bucket/blogs/a",
        "blog-dump/2024/a",
        "scans/a_1",
        "photos/a",
        "ScreenSpot-Pro/a",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.jpg").write_bytes(photo())

    for base in (folder, folder / "bucket"):
        pdf_runs.write_pdfs(base / "pdfs", a=1, b=1)
        pdf_runs.write_pdfs(base / "held-out-pdfs", c=1)
    shutil.copytree(folder / "photos", folder / "captioned")
    (folder / "captioned/a.txt").write_text("Grey noise.")
    gui_runs.write_samples(folder / "aguvis", [gui_runs.sample(f"s{n}") for n in range(4)])
    for name, file in (("mantis", "train.json"), ("data", "mantis.json")):
        chats = [
            multi_image_runs.chat(f"r{n}", "<image><image>What is the cat in image 2 doing?", "Sleeping.")
            for n in range(8)
        ]
        multi_image_runs.write_source(folder / name, chats, file)

    options = ["cat", "dog", "None of the choices provided"]
    twins = [multi_image_runs.quiz(str(n), options, "AC"[n]) | {"counterpart_idx": str(1 - n)} for n in range(2)]
    for name in ("muirbench", "data/MuirBench"):
        multi_image_runs.write_source(folder / name, twins)
    target = {"img_filename": "a.jpg", "bbox": [10, 10, 40, 40], "instruction": "Save", "img_size": [200, 150]}
    write_jsonl(folder / "ScreenSpot-Pro/web.jsonl", [target | {"ui_type": "icon", "application": "notes"}])
    (folder / "LMUData").mkdir()
    (folder / "LMUData/DocVQA_VAL.tsv").write_text(
        f"index\tquestion\tanswer\timage\n0\tWho?\t['Kim']\t{base64.b64encode(photo()).decode()}\n"
    )
    pdf_runs.write_pdfs(folder / "bucket/MMLongBench-Doc/documents", report=1)
    asked = {
        "doc_id": "report.pdf",
        "doc_type": "Report",
        "question": "How many?",
        "answer": "7",
        "answer_format": "Int",
    }
    write_jsonl(
        folder / "bucket/MMLongBench-Doc/rows.jsonl", [asked | {"evidence_pages": "[1]", "evidence_sources": "[]"}]
    )
    (folder / "models.yaml").write_text(next(one.text for one in blocks_of("docs/models.md") if one.language == "yaml"))
    return folder
