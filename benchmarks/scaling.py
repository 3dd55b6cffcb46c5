"""Time and memory on inputs of each shape, at one size and at ten times it: python -m benchmarks.scaling [SHAPE...]"""

import html
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measuring import CHECKOUT, SHARED, TEXT_ONLY, copies, run_jori, warm_up, work_folder

WORK = work_folder()


def rows(count: int) -> Iterator[dict]:
    shards = sorted(copies(WORK, 40).iterdir())[:count]
    return (json.loads(line) for shard in shards for line in shard.read_bytes().splitlines())


def text_row(name: object, text: str) -> dict:
    return {"id": str(name), "texts": [text], "images": [None]}


def save(path: Path, records: Iterable[dict]) -> None:
    with pa.output_stream(path, buffer_size=1 << 20) as stream:  # compresses by the file's ending
        for record in records:
            stream.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")


def one_post() -> str:
    posts = (CHECKOUT / "examples/interleaved/posts.jsonl").read_text().splitlines()
    return "\n\n".join(filter(None, json.loads(posts[0])["texts"]))


def shards(folder: Path, size: int, count: int = 40) -> None:
    for shard in sorted(copies(WORK, count).iterdir())[: count // 10 * size]:
        (folder / shard.name).hardlink_to(shard)


def tiny_files(folder: Path, size: int) -> None:
    for number, row in enumerate(itertools.islice(rows(4), 1000 * size)):
        save(folder / f"{number:05}.jsonl", [row])


def short_documents(folder: Path, size: int) -> None:
    lines = (line for row in rows(40) for line in row["texts"][0].split("\n") if len(line) > 100)
    save(folder / "all.jsonl", itertools.starmap(text_row, zip(range(100_000 * size), lines, strict=False)))


def captions(folder: Path, size: int) -> None:
    save(folder / "all.jsonl", ({"text": f"고양이 사진 {n}"} for n in range(100_000 * size)))


def posts(folder: Path, size: int, ending: str, page: Callable[[str], str]) -> None:
    for number, row in enumerate(itertools.islice(rows(2), 500 * size)):
        (folder / f"{number}.{ending}").write_text(page(row["texts"][0]))


def web_page(text: str) -> str:
    paragraphs = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in text.split("\n\n"))
    return f"<html><body><nav><a href='/'>처음</a></nav><article>{paragraphs}</article></body></html>"


def long_documents(folder: Path, size: int) -> None:
    texts = (row["texts"][0] for row in rows(4 * size))
    joined = iter(lambda: "\n\n".join(itertools.islice(texts, 200)), "")
    save(folder / "all.jsonl", itertools.starmap(text_row, enumerate(joined)))


def same_document(folder: Path, size: int, ending: str = "") -> None:
    post = one_post()
    save(folder / "all.jsonl", (text_row(n, post + ending.format(n)) for n in range(10_000 * size)))


def with_images(folder: Path, size: int) -> None:
    photos = sorted((SHARED / "data").glob("[cg]*/**/*.*g"))
    for path in photos:
        (folder / path.name).write_bytes(path.read_bytes())
    (folder / "images").mkdir()
    records = []
    for number, row in enumerate(rows(size)):
        names = [f"images/{number}-{place}" for place in range(4)]
        for place, name in enumerate(names):
            (folder / name).hardlink_to(folder / photos[(number + place) % len(photos)].name)
        records.append(row | {"texts": row["texts"] + [None] * 4, "images": [None, *names]})
    save(folder / "all.jsonl", records)


SHAPES: dict[str, Callable[[Path, int], object]] = {
    "40 shards": shards,
    "400 shards": lambda folder, size: shards(folder, size, 400),
    "one JSONL file": lambda folder, size: save(folder / "all.jsonl", rows(4 * size)),
    "one gzip file": lambda folder, size: save(folder / "all.jsonl.gz", rows(4 * size)),
    "one zstd file": lambda folder, size: save(folder / "all.jsonl.zst", rows(4 * size)),
    "one Parquet row group": lambda folder, size: pq.write_table(
        pa.Table.from_pylist(list(rows(4 * size))), folder / "all.parquet"
    ),
    "a file a document": tiny_files,
    "short documents": short_documents,
    "captions": captions,
    "Markdown posts": lambda folder, size: posts(folder, size, "md", str),
    "HTML posts": lambda folder, size: posts(folder, size, "html", web_page),
    "long documents": long_documents,
    "copies of one document": same_document,
    "near-copies of one document": lambda folder, size: same_document(folder, size, " 글 번호 {0} 조회 {0}"),
    "four images a document": with_images,
}


def main(wanted: list[str]) -> None:
    warm_up(WORK)
    print(
        "| input | MB | documents | seconds | at a tenth | ratio | largest process, MB |\n|---|---|---|---|---|---|---|"
    )
    for name, make in SHAPES.items():
        if wanted and not any(word in name for word in wanted):
            continue
        timings = []
        for size in (1, 10):
            folder = WORK / f"{name}-{size}".replace(" ", "-")
            if not folder.exists():
                folder.mkdir()
                make(folder, size)
            timings.append(run_jori(folder, WORK / "output", *TEXT_ONLY))
        small, large = timings
        documents = json.loads(large.stdout)["stages"][0]["in"]
        megabytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
        print(
            f"| {name} | {megabytes:,.0f} | {documents:,} | {large.seconds:.1f} | {small.seconds:.1f} "
            f"| {large.seconds / small.seconds:.1f} | {large.largest_process_mb:,.0f} |"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
