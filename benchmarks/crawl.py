"""Whole runs on web pages and Markdown posts: python -m benchmarks.crawl CHECKOUT PEER_PYTHON [--posts FOLDER]

CHECKOUT is one of scrapinghub/article-extraction-benchmark. PEER_PYTHON has what `crawl_peers.py` needs. In a copy of a
page the words of each long passage are shuffled, so that it costs full work and is not a duplicate.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from isal import igzip

from benchmarks.measuring import TEXT_ONLY, run_jori, timed, warm_up, work_folder
from tests.warcs import request, response

PEERS = Path(__file__).with_name("crawl_peers.py")
ENGLISH = ("--set", "preset=english", *TEXT_ONLY)
PASSAGE = re.compile(rb"(?s:<(?:script|style)\b.*?</(?:script|style)>|<!--.*?-->)|>([^<>]{80,})(?=<)", re.IGNORECASE)
PARAGRAPH = re.compile(rb"(?s:\A---.*?\n---|```.*?```)|^([^\n<>$|`*_\[\]#]{80,})$", re.MULTILINE)


def copies(originals: list[bytes], passage: re.Pattern[bytes]) -> Iterator[bytes]:
    rng = random.Random(0)
    spans = [[found.span(1) for found in passage.finditer(original) if found[1]] for original in originals]
    for original, passages in itertools.cycle(zip(originals, spans, strict=True)):
        copy = bytearray(original)
        for start, end in passages:
            words = original[start:end].split(b" ")
            rng.shuffle(words)
            copy[start:end] = b" ".join(words)
        yield bytes(copy)


def write_files(folder: Path, contents: Iterator[bytes], count: int, ending: str) -> Path:
    folder.mkdir(parents=True)
    for number, content in enumerate(itertools.islice(contents, count)):
        (folder / f"{number:05}.{ending}").write_bytes(content)
    return folder


def write_warcs(folder: Path, pages: list[Path], files: int) -> Path:
    folder.mkdir(parents=True)
    for first in range(files):
        with (folder / f"{first}.warc.gz").open("wb") as file:
            for page in pages[first::files]:
                url, identified = f"https://example.org/{page.name}", {"WARC-Identified-Payload-Type": "text/html"}
                file.write(igzip.compress(request(url)))
                file.write(igzip.compress(response(url, page.read_bytes(), warc=identified)))
    return folder


def show(name: str, count: int, kept: int, seconds: float) -> None:
    print(f"| {name} | {count:,} | {kept:,} | {seconds:.1f} | {count / seconds:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("peer_python")
    parser.add_argument("--posts", type=Path, help="a folder of Markdown posts, at any depth")
    parser.add_argument("--before", type=Path, help="a checkout of an earlier jori, to time on the posts too")
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    count, few, work = options.count, options.count // 4, work_folder() / "crawl"
    shutil.rmtree(work, ignore_errors=True)
    output = work / "output"

    def by_jori(name: str, source: Path, *flags: str, count: int = count) -> None:
        seconds = run_jori(source, output, *flags).seconds
        show(name, count, json.loads((output / "manifest.json").read_text())["tables"]["kept"]["rows"], seconds)

    def by_peer(name: str, pages: int, *arguments: object) -> None:
        timing = timed(options.peer_python, PEERS, *arguments)
        show(name, pages, int(timing.stdout.split()[-1]), timing.seconds)

    originals = [gzip.decompress(path.read_bytes()) for path in sorted(options.checkout.glob("html/*.html.gz"))]
    pages = write_files(work / "pages", copies(originals, PASSAGE), count, "html")
    paths = sorted(pages.iterdir())
    archive = write_warcs(work / "archive", paths, 1)
    # datatrove gives a file to one core.
    archives = write_warcs(work / "archives", paths[:few], len(os.sched_getaffinity(0)))
    warm_up(work)
    run_jori(write_files(work / "few", iter(originals), 20, "html"), output, *ENGLISH)
    os.sync()

    print("| | pages or posts | kept | seconds | per second |\n|---|---|---|---|---|")
    by_jori("jori, HTML files, whole run", pages, *ENGLISH)
    by_peer("trafilatura, the same files, extraction alone", count, "trafilatura", pages)
    by_jori("jori, one WARC, whole run", archive, *ENGLISH)
    by_jori("jori, the same WARC when Korean is wanted", archive, *TEXT_ONLY)
    by_peer("datatrove, WARC to Parquet, no filter", few, "datatrove", archives, work / "peer")
    if options.posts:
        originals = [path.read_bytes() for path in sorted(options.posts.rglob("*.md"))]
        posts = write_files(work / "posts", copies(originals, PARAGRAPH), 2 * count, "md")
        by_jori("jori, Markdown posts, whole run", posts, *TEXT_ONLY, count=2 * count)
        if options.before:
            os.environ["PYTHONPATH"] = str(options.before.resolve())
            warm_up(work)
            by_jori("the earlier jori, the same posts", posts, *TEXT_ONLY, count=2 * count)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
