"""Made-up inputs of awkward shapes, for every flow. Each function fills a folder with `count` of something."""

import functools
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests import gui_runs, multi_image_runs, reasoning_runs
from tests.helpers import article, document, photo, write_jsonl
from tests.pdfs import make_pdf


@functools.cache
def _large(size: tuple[int, int], kind: int) -> bytes:
    """Smooth with a little grain, so that it compresses as a photo does."""
    rng = np.random.default_rng(kind)
    coarse = Image.fromarray(rng.integers(256, size=(24, 32, 3), dtype=np.uint8)).resize(size, Image.Resampling.BICUBIC)
    grain = rng.integers(6, size=(size[1], size[0], 1), dtype=np.uint8)
    Image.fromarray(np.asarray(coarse).clip(0, 249) + grain).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def large_images(folder: Path, count: int, size: tuple[int, int] = (4000, 3000)) -> list[str]:
    """Bytes after a JPEG's end make each file another."""
    (folder / "images").mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"images/{number}.jpg").write_bytes(_large(size, number % 8) + str(number).encode())
    return [f"images/{number}.jpg" for number in range(count)]


def _a_file_each(folder: Path, rows: list[dict]) -> None:
    for number, row in enumerate(rows):
        write_jsonl(folder / f"{number:05}.jsonl", [row])


def post_files(folder: Path, count: int) -> None:
    _a_file_each(folder, [document(number, article(number)) for number in range(count)])


def posts(folder: Path, count: int) -> None:
    write_jsonl(folder / "all.jsonl", [document(number, article(number)) for number in range(count)])


def posts_holding_photos(folder: Path, count: int) -> None:
    images = ({"bytes": _large((4000, 3000), number % 8) + str(number).encode()} for number in range(count))
    rows = [document(number, article(number), [image]) for number, image in enumerate(images)]
    pq.write_table(pa.Table.from_pylist(rows), folder / "all.parquet")


def pdfs(folder: Path, count: int, pages: int = 1) -> None:
    for number in range(count):
        (folder / f"{number}.pdf").write_bytes(make_pdf([article(f"{number} {page}", 2) for page in range(pages)]))


def copies_of_a_pdf(folder: Path, count: int) -> None:
    content = make_pdf([article(page, 2) for page in range(3)])
    for number in range(count):
        (folder / f"{number}.pdf").write_bytes(content)


def scans(folder: Path, count: int) -> None:
    for number in range(count):
        (book := folder / f"book-{number // 10}").mkdir(exist_ok=True)
        (book / f"{number % 10 + 1}.jpg").write_bytes(_large((3000, 4200), number % 8) + str(number).encode())


def large_screens(folder: Path, count: int) -> None:
    names = large_images(folder, count, (3840, 2160))
    write_jsonl(folder / "all.jsonl", [gui_runs.sample(f"{name}-{n}", image=name) for name in names for n in range(2)])


def one_screen(folder: Path, count: int, apart: bool = False) -> None:
    gui_runs.screenshot(folder / "s.png", (1280, 720))
    rows = [gui_runs.sample(f"s{number}") for number in range(count)]
    _a_file_each(folder, rows) if apart else write_jsonl(folder / "all.jsonl", rows)


def _small_images(folder: Path) -> list[str]:
    (folder / "images").mkdir()
    for number in range(200):
        (folder / f"images/{number}.jpg").write_bytes(photo(64, 64, seed=number))
    return [f"images/{number}.jpg" for number in range(200)]


def _questions(count: int, names: list[str]) -> list[dict]:
    rows = multi_image_runs.mixed_rows(count)
    for number, row in enumerate(rows):
        row["images" if "images" in row else "image_list"] = [names[(2 * number + one) % len(names)] for one in (0, 1)]
    return rows


def question_array(folder: Path, count: int) -> None:
    (folder / "all.json").write_text(json.dumps(_questions(count, _small_images(folder))))


def question_files(folder: Path, count: int) -> None:
    _a_file_each(folder, _questions(count, _small_images(folder)))


def questions_on_photos(folder: Path, count: int) -> None:
    write_jsonl(folder / "all.jsonl", _questions(count, large_images(folder, 2 * count)))


def one_question_repeated(folder: Path, count: int) -> None:
    write_jsonl(folder / "all.jsonl", _questions(2, _small_images(folder)) * (count // 2))


def photos(folder: Path, count: int, copies: bool = False) -> None:
    names = large_images(folder, 1) * count if copies else large_images(folder, count)
    objects = [{"tag": "cup", "box": [0.1, 0.2, 0.4, 0.7]}]
    rows = [
        {"id": n, "image": name, "caption": reasoning_runs.CAPTION, "objects": objects} for n, name in enumerate(names)
    ]
    write_jsonl(folder / "all.jsonl", rows)


def _chats(folder: Path, count: int) -> list[dict]:
    names = _small_images(folder)
    return [
        multi_image_runs.chat(number, f"<image>What is {number}?", "It is a red square. " * 10)
        | {"images": [names[number % len(names)]]}
        for number in range(count)
    ]


def chat_files(folder: Path, count: int) -> None:
    _a_file_each(folder, _chats(folder, count))


def chat_array(folder: Path, count: int) -> None:
    (folder / "all.json").write_text(json.dumps(_chats(folder, count)))


def choices(folder: Path, count: int, large: bool = False) -> None:
    names = large_images(folder, count) if large else _small_images(folder)
    asked = {"options": ["a cat", "a dog", "a cup"], "answer": "B"}
    rows = [{"id": n, "question": f"What is {n}?", "images": [names[n % len(names)]], **asked} for n in range(count)]
    write_jsonl(folder / "all.jsonl", rows)


def questions_on_pdfs(folder: Path, count: int) -> None:
    (folder / "documents").mkdir()
    pdfs(folder / "documents", count, 50)
    asked = {
        "doc_type": "Guide",
        "answer": "B",
        "answer_format": "Str",
        "evidence_pages": "[1]",
        "evidence_sources": "[]",
    }
    rows = [{"doc_id": f"{n // 5}.pdf", "question": f"What is {n}?", **asked} for n in range(5 * count)]
    (folder / "samples.json").write_text(json.dumps(rows))


def chats_and_choices(folder: Path, count: int) -> None:
    for name, fill, size in (("chats", chat_array, 20 * count), ("choices", choices, count)):
        (folder / name).mkdir()
        fill(folder / name, size)
